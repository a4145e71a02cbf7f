"""Finds the parts of a model, patches those that it recognises, and reports on all."""

from __future__ import annotations

import collections
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from . import _layers, _loss, _padding, _parts, _stack
from ._activation import gate_for
from ._binding import Fusion, bare, bind, fusion_of, supported, unbind, wrapped, wraps_ours
from ._families import FAMILIES, Family
from ._methods import STATE
from ._recompute import plain_linear
from ._watch import Unrecognised, layers_of, original, package_of

_LOGITS = ("on_request", "eval", "always")
_PARTS = {
    "norms": r".*RMSNorm",
    "RoPE": r"(?!Vision|.*Vision).*Attention",
    "MLP": r".*MLP",
    "residual adds": r".*DecoderLayer",
    "masks": r".*Model",
    "loss": r".*For(CausalLM|ConditionalGeneration)",
}
"""The class names of each part, in an order in which a part follows those that it builds on."""
_MAKERS = {
    "norms": _parts.norm,
    "RoPE": _parts.attention,
    "MLP": _parts.mlp,
    "residual adds": _parts.layer,
    "masks": _parts.stack,
    "loss": _parts.model,
}
_TRL = "TRL's trainers compute the loss themselves, and never call the fused one"


@dataclass(frozen=True)
class Report:
    """What `patch` did. Print it for a table."""

    fused: dict[str, list[str]] = field(default_factory=dict)
    """For each part ("norms", "residual adds", "RoPE", "MLP", "masks", "attention", "padding",
    "loss", "recomputed inputs"), the names of the modules in which it is fused."""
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


def _stock_class(module: nn.Module) -> tuple[type[nn.Module], Family] | None:
    """The class of a known family that this module is, or derives from as under FSDP."""
    for kind in type(module).__mro__:
        found = re.fullmatch(r"transformers\.models\.(\w+)\.modeling_\1", kind.__module__)
        if found and found[1] in FAMILIES:
            return kind, FAMILIES[found[1]]
    return None


def _require_supported(*tensors: torch.Tensor) -> None:
    """Sharded and meta tensors pass: by the time of a call they may be plain."""
    for t in tensors:
        if not supported(torch.empty(0, dtype=t.dtype)):
            raise Unrecognised(f"the ops do not take {t.dtype}")
        if t.device.type not in ("cpu", "cuda", "meta"):
            raise Unrecognised(f"the ops do not run on {t.device.type}")


def _supported_later(*tensors: Any) -> bool:
    """Between calls, a weight may be a shard of FSDP's or wait on the meta device."""
    return all(supported(t) or hasattr(t, "placements") or t.is_meta for t in tensors)


class _Patcher:
    def __init__(self, model: nn.Module, logits: str, unpad: bool | None) -> None:
        self.logits, self.unpad, self.report = logits, unpad, Report()
        self.modules = dict(model.named_modules())
        self.fusions: dict[Any, Fusion] = {}

    def note(self, part: str, name: str, obstacle: str | None) -> None:
        if obstacle is None:
            self.report.fused.setdefault(part, []).append(name)
        else:
            self.report.left.setdefault(part, {})[name] = obstacle

    def members(self, pattern: str) -> Iterator[tuple[str, Any, type[nn.Module], Family]]:
        for name, module in self.modules.items():
            found = _stock_class(module)
            if found and re.fullmatch(pattern, found[0].__name__):
                yield name, module, *found

    def run(self) -> Report:
        for part, pattern in _PARTS.items():
            members = list(self.members(pattern))
            if part == "masks":
                members = [m for m in members if _makes_masks(m[1], m[2])]
            for name, module, kind, family in members:
                try:
                    self.note(part, name, self.fuse(part, name, module, kind, family))
                except Unrecognised as error:
                    unbind(module)
                    self.note(part, name, str(error))
            if not members:
                self.note(part, "", f"found none from the families {', '.join(FAMILIES)}")
        for name, module, _, family in self.members(_PARTS["residual adds"]):
            self.note("recomputed inputs", name, _recompute_obstacle(module, family))
        for name in self.report.fused.get("masks", ()):
            stack = self.modules[name]
            self.note("attention", name, why := _stack.attention_obstacle(stack, {}))
            why = "unpad is False" if self.unpad is False else why and "the attention is left"
            self.note("padding", name, why or _padding.obstacle(stack))
        for name in self.modules:
            if name.rpartition(".")[2] in ("visual", "vision_tower"):
                self.note("vision tower", name, "only the language model is fused")
        return self.report

    def bind(self, make: Any, module: Any, kind: Any, family: Family, *more: Any) -> None:
        """Patch a module. Those of one class share a fusion, so each is probed once."""
        if wrapped(module) and not (STATE in vars(module) or wraps_ours(module)):
            raise Unrecognised(_wrapper_obstacle(module))
        forward = type(module).forward
        home = getattr(inspect.unwrap(forward), "__globals__", {}).get("__name__")
        if not original(forward) or home != kind.__module__:
            raise Unrecognised(f"the forward of {type(module).__name__} is not transformers' own")
        _require_supported(
            *(p for p in module.parameters() if p.is_floating_point() and p.itemsize > 1)
        )
        key: tuple[Any, ...] = (make, type(module), *more)
        if make is _parts.mlp:
            gate = gate_for(getattr(module, family.activation, None))
            key, more = (*key, gate.kind, repr(gate.settings)), (gate,)
        if key not in self.fusions:
            self.fusions[key] = make(module, kind, family, *more)
        if name := self.fusions[key].obstacle(module):
            raise Unrecognised(f"something else has replaced {name}")
        bind(module, self.fusions[key])

    def fuse(self, part: str, name: str, module: Any, kind: Any, family: Family) -> str | None:
        """Patch a module. Returns what keeps its part unfused for now, if anything does."""
        late = functools.partial(_note_call, self.report, name)
        more = {"loss": (self.logits,), "masks": (self.unpad, late)}.get(part, ())
        self.bind(_MAKERS[part], module, kind, family, *more)
        if wrapped(module) and not wraps_ours(module):
            return _wrapper_obstacle(module)
        if part == "RoPE":
            return self.tables(name)
        if part == "residual adds" and not fusion_of(getattr(module, family.mlp_norm, 0), "norms"):
            return f"{family.mlp_norm} is hooked or unfused"
        if part == "loss":
            obstacle = _loss.head_obstacle(_loss.active_head(module), _supported_later)
            obstacle = 'logits is "always"' if self.logits == "always" else obstacle
            obstacle = obstacle and f"{obstacle}, so the logits are formed"
            return _loss.loss_obstacle(module) or obstacle
        return None

    def tables(self, name: str) -> str | None:
        """Patch the rotary embedding that serves an attention: that of its nearest ancestor."""
        while (rotary := getattr(self.modules[name], "rotary_emb", None)) is None:
            if not name:
                return "found no rotary_emb that makes its tables"
            name = name.rpartition(".")[0]
        found = _stock_class(rotary)
        if not found or not re.fullmatch(r"(?!.*Vision).*RotaryEmbedding", found[0].__name__):
            return f"rotary_emb is a {type(rotary).__name__}, not the family's own"
        try:
            self.bind(_parts.tables, rotary, *found)
        except Unrecognised as error:
            unbind(rotary)
            return f"in rotary_emb, {error}"
        return None if bare(rotary) else "rotary_emb has a hook, or a forward of its own"


def _note_call(report: Report, name: str, part: str, why: str) -> None:
    report.left.setdefault(part, {})[name] = why


def _makes_masks(module: nn.Module, kind: Any) -> bool:
    """If its forward has been replaced, a stack is known by its layers."""
    return bool(_parts.mask_makers(kind)) or "layers" in module._modules


def _wrapper_obstacle(module: nn.Module) -> str:
    by_trl = any(package_of(function) == "trl" for function in layers_of(module.forward))
    return _TRL if by_trl else "something else has replaced this module's forward"


def _recompute_obstacle(layer: Any, family: Family) -> str | None:
    if STATE not in vars(layer):
        return "the layer is unfused"
    with torch.enable_grad():
        inputs = {
            "input_layernorm": fusion_of(layer.input_layernorm, "norms"),
            "self_attn": _layers.attention_inputs(layer.self_attn),
            family.mlp_norm: fusion_of(getattr(layer, family.mlp_norm), "norms"),
            "mlp": _layers.mlp_inputs(layer.mlp),
        }
    for name, found in inputs.items():
        if not found:
            return f"{name} is hooked or unfused"
    owners = {
        layer.self_attn: layer.self_attn._corekernels.family.attention_inputs,
        layer.mlp: (*layer.mlp._corekernels.family.mlp_inputs, "down_proj"),
    }
    linears = {name: getattr(owner, name) for owner, names in owners.items() for name in names}
    others = [
        name for name, linear in linears.items() if not plain_linear(linear, _supported_later)
    ]
    return f"not a plain Linear: {', '.join(others)}" if others else None


def _check_model(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def patch(model: nn.Module, *, logits: str = "on_request", unpad: bool | None = None) -> Report:
    """Fuse the norms, residual adds, RoPE, attention, MLP and loss of this model, and of no other.

    Parameters, buffers and `state_dict` keys stay as they are. Whatever can't be fused exactly is
    left alone. Patching again is harmless, and reports on the model as it is by then.

    A call with `labels` now returns `logits=None`. It also takes `return_logits`,
    `return_token_accuracy` and `return_predicted_tokens`; only the first forms the logits.
    `skip_logits` is its opposite. Trainer's `predict` and `compute_metrics` get their logits.

    Args:
        model: A Llama, Mistral, Qwen2, Qwen3, Qwen2-VL, Gemma 2, Gemma 3, Phi-3 or Granite, or a
            module that holds one, such as PEFT's or DDP's.
        logits: When a call with labels returns logits unless it says otherwise: "on_request",
            "eval" (after `model.eval()`) or "always".
        unpad: When the tokens that `attention_mask` marks as padding are dropped. By default, in
            calls that return a loss but neither logits nor hidden states. With True in the others
            too, and then the hidden states at padded positions are zeros. With False, never.

    Returns:
        What was fused, what was left, and why. If nothing was fused, there is also a warning.
    """
    _check_model("patch", model)
    if logits not in _LOGITS:
        raise ValueError(f"patch: logits must be one of {_LOGITS}, got {logits!r}")
    if not (unpad is None or isinstance(unpad, bool)):
        raise TypeError(f"patch: unpad must be True, False or None, got {unpad!r}")
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):  # for the probes
        report = _Patcher(model, logits, unpad).run()
    if not report.fused:
        reason = next(why for reasons in report.left.values() for why in reasons.values())
        warnings.warn(f"patch: fused nothing in {type(model).__name__}: {reason}", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    _check_model("unpatch", model)
    for module in model.modules():
        unbind(module)
