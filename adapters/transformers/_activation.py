"""Which gated op an MLP's activation stands for, and whether it still does."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

import corekernels as ck

from ._binding import bare
from ._watch import Forward, Unrecognised, Watch, changed, names_in, originals


@dataclass(frozen=True, eq=False)
class Gate:
    op: Forward
    """`swiglu` or `geglu`."""
    kind: type
    settings: tuple[tuple[str, Any], ...]
    """The attributes that the activation's forward reads."""
    watch: Watch

    @property
    def activation(self) -> str:
        """As `gated_mlp` names it."""
        return "silu" if self.op is ck.swiglu else "gelu_tanh"

    def fits(self, activation: Any) -> bool:
        if type(activation) is not self.kind or not bare(activation) or changed(self.watch):
            return False
        for name, value in self.settings:
            if _setting(getattr(activation, name, None)) != value:
                return False
        return True


def _setting(value: Any) -> Any:
    """An attribute in a form that equals that of a copy of the module."""
    if isinstance(value, functools.partial):
        return value.func, value.args, dict(value.keywords)
    return getattr(value, "__func__", value)


def gate_for(activation: Any) -> Gate:
    # The values reach far enough to meet any clamp.
    kind, x = type(activation), torch.linspace(-10, 10, 128, dtype=torch.float32).sinh()
    watch = originals(kind, "forward") + originals(F, "silu", "gelu")
    if bare(activation) and not activation.state_dict() and not changed(watch):
        read = [name for name in names_in(kind.forward) if name in vars(activation)]
        settings = tuple((name, _setting(getattr(activation, name))) for name in read)
        y = activation(x.clone())
        for op in (ck.swiglu, ck.geglu):
            if y.shape == x.shape and torch.allclose(op(x, torch.ones_like(x)), y, 1e-5, 1e-5):
                return Gate(op, kind, settings, watch)
    name = kind.__name__
    raise Unrecognised(f"its activation, {name}, is not plain SiLU or GELU in the tanh form")
