"""Finds the parts of a model, patches those that it recognises, and reports on all."""

from __future__ import annotations

import collections
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from . import _layers, _loss, _probes
from ._binding import (
    Fusion,
    Unrecognised,
    bind,
    fusion_of,
    method_of,
    supported,
    unbind,
    wrapped,
)
from ._families import FAMILIES, Family
from ._recompute import plain_linear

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


@dataclass(frozen=True)
class Report:
    """What `patch` did. Print it for a table."""

    fused: dict[str, list[str]] = field(default_factory=dict)
    """For each part ("norms", "residual adds", "RoPE", "MLP", "masks", "loss", "recomputed
    inputs"), the names of the modules in which it is fused."""
    left: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each part, the names of the modules in which it is not, each with the reason."""

    def __str__(self) -> str:
        rows = [("fused", part, _count(len(names))) for part, names in self.fused.items()]
        for part, reasons in self.left.items():
            counts = collections.Counter(reasons.values())
            rows += [("left", part, f"{_count(n)}: {why}") for why, n in counts.items()]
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
    def __init__(self, model: nn.Module, logits: str) -> None:
        self.logits, self.report = logits, Report()
        self.modules = dict(model.named_modules())
        self.probed: set[Any] = set()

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
                members = [m for m in members if _layers.mask_makers(m[2].forward)]
            for name, module, kind, family in members:
                try:
                    self.note(part, name, self.fuse(part, module, kind, family))
                except Unrecognised as error:
                    unbind(module)
                    self.note(part, name, str(error))
            if not members:
                self.note(part, "", f"found none from the families {', '.join(FAMILIES)}")
        for name, module, _, family in self.members(_PARTS["residual adds"]):
            self.note("recomputed inputs", name, _recompute_obstacle(module, family))
        for name in self.modules:
            if name.rpartition(".")[2] in ("visual", "vision_tower"):
                self.note("vision tower", name, "only the language model is fused")
        return self.report

    def once(self, probe: Any, *args: Any) -> None:
        """Modules of one class and fusion pass or fail together."""
        key = (probe, *(type(arg) if isinstance(arg, nn.Module) else arg for arg in args))
        if key not in self.probed:
            probe(*args)
            self.probed.add(key)

    def fuse(self, part: str, module: Any, kind: type[nn.Module], family: Family) -> str | None:
        """Patch a module. Returns what keeps its part unfused for now, if anything does."""
        if wrapped(module) and "_corekernels" not in vars(module):
            raise Unrecognised("something else has replaced this module's forward")
        if inspect.unwrap(type(module).forward).__globals__["__name__"] != kind.__module__:
            raise Unrecognised(f"the forward of {type(module).__name__} is not transformers' own")
        _require_supported(
            *(p for p in module.parameters() if p.is_floating_point() and p.itemsize > 1)
        )
        fusion, obstacle = Fusion(family), None
        if part == "norms":
            self.once(_probes.norm, module, fusion)
            forward: Any = _layers.norm_forward
        elif part == "RoPE":
            forward = self.attention(kind)
        elif part == "MLP":
            fusion = Fusion(family, gated=_probes.gated_op(module, family))
            self.once(_probes.mlp, module, fusion)
            forward = _layers.mlp_forward
        elif part == "residual adds":
            self.once(_probes.layer, module, fusion)
            forward = _layers.layer_forward
            if fusion_of(getattr(module, family.mlp_norm)) is None:
                obstacle = f"{family.mlp_norm} is hooked or unfused"
        elif part == "masks":
            forward = _layers.stack_forward(kind.forward)
        else:
            fusion = Fusion(family, logits=self.logits)
            _probes.model(module, Fusion(family))
            forward = _loss.model_forward(kind.forward)
            obstacle = _loss.head_obstacle(_loss.active_head(module), _supported_later)
            obstacle = 'logits is "always"' if self.logits == "always" else obstacle
            obstacle = obstacle and f"{obstacle}, so the logits are formed"
            obstacle = _loss.loss_obstacle(module) or obstacle
        bind(module, method_of(kind.forward, forward), fusion)
        return obstacle

    def attention(self, kind: type[nn.Module]) -> Any:
        # The op reads half of each table, which is enough only if the halves are equal.
        for name, module in self.modules.items():
            if name.endswith("rotary_emb") and type(module).__module__ != kind.__module__:
                raise Unrecognised(f"{name} is a {type(module).__name__}, not the family's own")
        stock = getattr(sys.modules[kind.__module__], _layers.ROPE, None)
        if stock is None:
            raise Unrecognised(f"this version of the family has no {_layers.ROPE}")
        self.once(_probes.rope, stock)
        return _layers.attention_forward(kind.forward, stock)


def _recompute_obstacle(layer: Any, family: Family) -> str | None:
    if not vars(layer).get("_corekernels"):
        return "the layer is unfused"
    for name in ("input_layernorm", "self_attn", family.mlp_norm, "mlp"):
        if fusion_of(getattr(layer, name)) is None:
            return f"{name} is hooked or unfused"
    owners = {
        layer.self_attn: family.attention_inputs,
        layer.mlp: (*family.mlp_inputs, "down_proj"),
    }
    linears = {name: getattr(owner, name) for owner, names in owners.items() for name in names}
    others = [
        name for name, linear in linears.items() if not plain_linear(linear, _supported_later)
    ]
    return f"not a plain Linear: {', '.join(others)}" if others else None


def _check_model(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def patch(model: nn.Module, *, logits: str = "on_request") -> Report:
    """Fuse the norms, residual adds, RoPE, MLP and loss of this model, and of no other.

    Parameters, buffers and `state_dict` keys stay as they are. Whatever can't be fused exactly is
    left alone. Patching again is harmless, and reports on the model as it is by then.

    A call with `labels` now returns `logits=None`. It also takes `return_logits`,
    `return_token_accuracy` and `return_predicted_tokens`; only the first forms the logits.

    Args:
        model: A Llama, Mistral, Qwen2, Qwen3, Qwen2-VL, Gemma 2, Gemma 3, Phi-3 or Granite, or a
            module that holds one, such as PEFT's or DDP's.
        logits: When a call with labels returns logits unless it says otherwise: "on_request",
            "eval" (after `model.eval()`, for Trainer's `compute_metrics` and `predict`) or
            "always".

    Returns:
        What was fused, what was left, and why.
    """
    _check_model("patch", model)
    if logits not in _LOGITS:
        raise ValueError(f"patch: logits must be one of {_LOGITS}, got {logits!r}")
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):  # for the probes
        return _Patcher(model, logits).run()


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. A model that is not patched stays as it is."""
    _check_model("unpatch", model)
    for module in model.modules():
        unbind(module)
