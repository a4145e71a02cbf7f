"""Finds the parts of a model, patches those that it recognises, and reports on all."""

from __future__ import annotations

import collections
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from corekernels.adapters.torch._internals import children_of, parameters_of

from . import (
    _delta_net,
    _experts,
    _heads,
    _layers,
    _loss,
    _mlp,
    _norms,
    _padding,
    _rotary,
    _routers,
    _stack,
    _trl,
)
from ._binding import Fusion, bare, bind, fusion_of, supported, unbind, wrapped, wraps_ours
from ._foreign import check_plain
from ._linears import is_adapted, lora_of, plain_linear
from ._methods import STATE
from ._probes import Probe, trial
from ._watch import Unrecognised, original, unmet

_MODULES: dict[str, tuple[str, Any]] = {
    "norms": (r".*Norm(Gated)?", _norms.recognise),
    "RoPE": (r".*Attention", _heads.recognise),
    "linear attention": (r".*GatedDeltaNet", _delta_net.recognise),
    "MLP": (r".*(MLP|Mlp|FeedForward)", _mlp.recognise),
    "experts": (r".*Experts", _experts.recognise_experts),
    "routers": (r".*(Router|MoeGate|MoEGate)", _routers.recognise),
    "expert blocks": (r".*", _experts.recognise_block),
    "residual adds": (r".*DecoderLayer", _layers.recognise),
    "loss": (r".*For(CausalLM|ConditionalGeneration)", _loss.recognise),
    "masks": (r".*Model", _stack.recognise),
}
"""For each part, the class names worth a probe, and that. A part follows those it builds on."""
_KEEP_THEIR_FORWARD = (
    _stack.recognise,
    _rotary.recognise_tables,
    _experts.recognise_block,
    _delta_net.recognise,
)
_OF_ANY_MODEL = ("norms", "RoPE", "MLP", "residual adds", "masks", "loss")
PARTS = (
    *_MODULES,
    "attention",
    "padding",
    "recomputed inputs",
    "LoRA",
    "log-probabilities",
    "FP8 casts",
)
_TOWER = re.compile(r"(.*\.)?(visual|(vision|audio)_(tower|model|encoder))")
_TRL = "TRL's trainers compute the loss themselves; patch(trainer) fuses that too"


@dataclass(frozen=True)
class Report:
    """What `patch` did. Print it for a table."""

    fused: dict[str, list[str]] = field(default_factory=dict)
    """For each part, the names of the modules in which it is fused. `patch` lists the parts."""
    left: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each part, the names of the modules in which it is not, each with the reason.
    A later call that has to leave "attention" or "padding" adds its reason here."""

    def __str__(self) -> str:
        rows = [("fused", part, _count(len(names))) for part, names in self.fused.items()]
        for part, reasons in self.left.items():
            counts = collections.Counter(reasons.values())
            rows += [("left", part, f"{_count(n)}: {why}") for why, n in counts.items()]
        if "loss" in self.fused and "trl" in sys.modules:  # its trainer may be yet to come
            rows.append(("note", "loss", _TRL))
        return "\n".join(f"{state:<6} {part:<18} {text}" for state, part, text in rows)


def _count(modules: int) -> str:
    return f"{modules} module{'s' * (modules != 1)}"


def _family_class(module: nn.Module) -> Any:
    """The model's class that this module is, or derives from as under FSDP. None for torch's."""
    kinds = [k for k in type(module).__mro__ if not k.__module__.startswith(("torch.", "peft."))]
    stock = (k for k in kinds if k.__module__.startswith("transformers.models."))
    return next(stock, None) or next((k for k in kinds if "forward" in vars(k)), None)


def _require_supported(*tensors: torch.Tensor) -> None:
    """Sharded and meta tensors pass: by the time of a call they may be plain."""
    for t in tensors:
        if not supported(torch.empty(0, dtype=t.dtype, device="cpu")):
            raise Unrecognised(f"the ops do not take {t.dtype}")
        if t.device.type not in ("cpu", "cuda", "meta"):
            raise Unrecognised(f"the ops do not run on {t.device.type}")


def _supported_later(*tensors: Any) -> bool:
    """Between calls, a weight may be a shard of FSDP's or wait on the meta device."""
    return all(supported(t) or hasattr(t, "placements") or t.is_meta for t in tensors)


def _belongs(part: str, module: Any) -> bool:
    """What a class's name leaves open."""
    if part in ("MLP", "expert blocks"):
        return ("experts" in children_of(module)) == (
            part != "MLP"
        ) and "self_attn" not in children_of(module)
    return part != "masks" or "layers" in children_of(module)


def _likeness(module: nn.Module) -> tuple[Any, ...]:
    """Modules that agree in this, and in the settings that a probe has read, share its result."""
    children = tuple((name, type(child)) for name, child in children_of(module).items())
    shapes = tuple((n, getattr(p, "shape", None)) for n, p in parameters_of(module).items())
    return type(module), children, shapes


class Patcher:
    def __init__(
        self,
        model: nn.Module,
        logits: str,
        unpad: bool | None,
        skip: frozenset[str],
        fp8: bool,
        max_scratch_bytes: int | None,
    ) -> None:
        self.logits, self.unpad, self.skip, self.report = logits, unpad, skip, Report()
        self.fp8, self.scratch, self.modules = fp8, max_scratch_bytes, dict(model.named_modules())
        self.towers = tuple(name + "." for name in self.modules if _TOWER.fullmatch(name))
        self.fusions: dict[Any, list[Fusion]] = collections.defaultdict(list)

    def note(self, part: str, name: str, obstacle: str | None) -> None:
        if obstacle := "it is in skip" if part in self.skip else obstacle:
            self.report.left.setdefault(part, {})[name] = obstacle
        else:
            self.report.fused.setdefault(part, []).append(name)

    def members(self, part: str) -> Iterator[tuple[str, Any]]:
        for name, module in self.modules.items():
            kind = None if (name + ".").startswith(self.towers) else _family_class(module)
            if kind and re.fullmatch(_MODULES[part][0], kind.__name__) and _belongs(part, module):
                yield name, module

    def run(self) -> Report:
        for part in _MODULES:
            members = list(self.members(part))
            for name, module in members:
                try:
                    self.note(part, name, self.fuse(part, name, module))
                except Unrecognised as error:
                    unbind(module)
                    self.note(part, name, str(error))
            if (
                not members
                and part in _OF_ANY_MODEL
                and not (part == "MLP" and any(self.members("experts")))
            ):
                self.note(part, "", "found none")
        for name, layer in self.members("residual adds"):
            self.note("recomputed inputs", name, _recompute_obstacle(layer, self.skip))
        for name, stack in self.members("masks"):
            fused = name in self.report.fused.get("masks", ())
            why = _stack.attention_obstacle(stack, {}) if fused else "the masks are left"
            self.note("attention", name, why)
            why = self.padding_obstacle(name) or (why and "the attention is left")
            self.note("padding", name, why or _padding.obstacle(stack))
        for name, module in self.modules.items():
            if is_adapted(module):
                self.note("LoRA", name, self.lora_obstacle(name))
            if self.fp8 and self.multiplies(name):
                self.note("FP8", name, self.fp8_obstacle(name))
            if _trl.head_of(module):
                self.note("log-probabilities", name, self.fuse_head(module))
        for name in self.towers:
            self.note("vision tower", name[:-1], "only the language model is fused")
        return self.report

    def bind(self, recognise: Any, module: Any, *more: Any) -> None:
        if wrapped(module) and not (STATE in vars(module) or wraps_ours(module)):
            raise Unrecognised(_wrapper_obstacle(module))
        kind, forward = _family_class(module), type(module).forward
        home = getattr(inspect.unwrap(forward), "__globals__", {}).get("__name__")
        if not original(forward, kind.__module__) or home != kind.__module__:
            raise Unrecognised(f"the forward of {type(module).__name__} is not its family's own")
        if not home.startswith("transformers."):
            check_plain(forward, recognise not in _KEEP_THEIR_FORWARD)
        _require_supported(
            *(p for p in module.parameters() if p.is_floating_point() and p.itemsize > 1)
        )
        known = self.fusions[recognise, _likeness(module), more]
        fusion = next((each for each in known if _suits(each, module)), None)
        if fusion is None:
            with trial():
                known.append(fusion := recognise(Probe(module, kind, self.skip, self.fp8), *more))
        if name := fusion.obstacle(module):
            raise Unrecognised(f"something else has replaced {name}")
        bind(module, fusion)

    def fuse(self, part: str, name: str, module: Any) -> str | None:
        """Patch a module. Returns what keeps its part unfused for now, if anything does."""
        if part in self.skip and part != "RoPE":  # whose module also has the attention
            raise Unrecognised
        late = functools.partial(_note_call, self.report, name)
        unpad = False if part == "masks" and self.padding_obstacle(name) else self.unpad
        more = {"loss": (self.logits, self.scratch), "masks": (unpad, late)}.get(part, ())
        self.bind(_MODULES[part][1], module, *more)
        if wrapped(module) and (not wraps_ours(module) or _trl.head_of(module)):
            return _wrapper_obstacle(module)
        detail = module._corekernels.detail
        if part == "RoPE":
            why = self.tables(name)
            if not detail.ropes:
                return "it has no RoPE that we know"
            return why if any(rope.doubled for rope in detail.ropes.values()) else None
        if part == "experts":
            return _experts.experts_obstacle(module)
        if part == "residual adds" and (norm := detail.feeding.before or detail.feeding.after):
            return (
                None
                if fusion_of(getattr(module, norm), "norms")
                else f"{norm} is hooked or unfused"
            )
        if part == "loss":
            obstacle = _loss.head_obstacle(_loss.active_head(module), _supported_later)
            obstacle = 'logits is "always"' if self.logits == "always" else obstacle
            obstacle = obstacle and f"{obstacle}, so the logits are formed"
            return _loss.loss_obstacle(module) or obstacle
        return None

    def padding_obstacle(self, stack: str) -> str | None:
        if self.unpad is False:
            return "unpad is False"
        for name in self.report.left.get("loss", ()):
            above = self.modules[name]
            tells = STATE in vars(above) or _trl.head_of(above)
            if stack.startswith(name) and hasattr(above, "lm_head") and not tells:
                return "the loss is left, and it may read padded positions"
        return None

    def tables(self, name: str) -> str | None:
        """Patch the rotary embedding that serves an attention: that of its nearest ancestor."""
        while (rotary := getattr(self.modules[name], "rotary_emb", None)) is None:
            if not name:
                return "found no rotary_emb that makes its tables"
            name = name.rpartition(".")[0]
        try:
            if _family_class(rotary) is None:
                raise Unrecognised(f"it is a {type(rotary).__name__}")
            self.bind(_rotary.recognise_tables, rotary)
        except Unrecognised as error:
            unbind(rotary)
            return f"in rotary_emb, {error}"
        if not rotary._corekernels.detail:
            return f"{type(rotary).__name__} does not make tables with two equal halves"
        return None if bare(rotary) else "rotary_emb has a hook, or a forward of its own"

    def lora_obstacle(self, name: str) -> str | None:
        found = lora_of(self.modules[name], _supported_later)
        if isinstance(found, str):
            return found
        if found.base.weight.dtype == torch.float16 and not found.dtype(torch.float16, None):
            return self.reach_obstacle(name) or "float32 adapters on float16 fuse only in autocast"
        return self.reach_obstacle(name)

    def reach_obstacle(self, name: str) -> str | None:
        fusion = vars(self.modules[name.rpartition(".")[0]]).get(STATE)
        in_reach = fusion and fusion.part in ("RoPE", "MLP", "linear attention")
        return None if in_reach else "it is not in a fused attention or MLP"

    def multiplies(self, name: str) -> bool:
        """Whether a module is a linear layer or experts, and no part of one of PEFT's."""
        path, module = name.split("."), self.modules[name]
        if any(is_adapted(self.modules[".".join(path[:at])]) for at in range(len(path))):
            return False
        return isinstance(module, nn.Linear) or is_adapted(module) or path[-1] == "experts"

    def fp8_obstacle(self, name: str) -> str | None:
        module = self.modules[name]
        if name.endswith("experts"):
            return None if name in self.report.fused.get("experts", ()) else "the experts are left"
        if is_adapted(module):
            return "LoRA is in skip" if "LoRA" in self.skip else self.lora_obstacle(name)
        plain = plain_linear(module, _supported_later)
        return self.reach_obstacle(name) if plain else "it is not a plain Linear"

    def fuse_head(self, model: Any) -> str | None:
        try:
            if "log-probabilities" not in self.skip:
                _trl.fuse_head(model)
        except Unrecognised as error:
            return str(error)
        return None


def _suits(fusion: Fusion, module: Any) -> bool:
    """Whether what was found for a like module holds for this one."""
    suits = getattr(fusion.detail, "fits", lambda module: True)
    return not unmet(module, fusion.settings) and suits(module)


def _note_call(report: Report, name: str, part: str, why: str) -> None:
    report.left.setdefault(part, {})[name] = why


def _wrapper_obstacle(module: nn.Module) -> str:
    if _trl.head_of(module):
        return "TRL's trainers compute the loss themselves, from the log-probabilities"
    return "something else has replaced this module's forward"


def _recompute_obstacle(layer: Any, skip: frozenset[str]) -> str | None:
    """Of the halves that have a norm before an attention or a dense MLP."""
    if STATE not in vars(layer):
        return "the layer is unfused"
    others = []
    for half, inputs in zip(
        layer._corekernels.detail, (_layers.attention_inputs, _layers.mlp_inputs), strict=False
    ):
        main = getattr(layer, half.main)
        if half.before and not fusion_of(getattr(layer, half.before), "norms"):
            return f"{half.before} is hooked or unfused"
        if getattr(vars(main).get(STATE), "part", None) in ("linear attention", "expert blocks"):
            continue
        if not (linears := inputs(main)):
            return f"{half.main} is hooked or unfused"
        if inputs is _layers.mlp_inputs:
            linears.append(getattr(main, main._corekernels.detail.output))
        others += [
            n
            for n, child in children_of(main).items()
            if child in linears and not _joins(child, skip)
        ]
    return f"not a plain Linear: {', '.join(others)}" if others else None


def _joins(linear: Any, skip: frozenset[str]) -> bool:
    if "LoRA" not in skip and is_adapted(linear):
        return getattr(lora_of(linear, _supported_later), "joins", False)
    return plain_linear(linear, _supported_later)
