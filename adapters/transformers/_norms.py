"""RMSNorm in its several forms, and the gated one of linear attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import corekernels as ck
from corekernels.adapters.torch._internals import shard_of

from ._binding import Fusion, fusion_of, supported
from ._probes import Operators, Probe, first_form, numbers, require_same
from ._watch import Unrecognised

_OPERATORS = ("pow", "mean", "add", "rsqrt", "sqrt", "div", "mul")


class Form(NamedTuple):
    eps: str
    """The attribute's name."""
    weighted: bool
    offset: float = 0.0
    round_first: bool = False
    widens: bool = False
    """Whether the result has the wider of the two dtypes, and not that of x."""
    gate: str | None = None


@dataclass
class Norm:
    """A norm as it is at this call."""

    weight: Any
    options: dict[str, Any]
    """Those of `rms_norm`."""
    widens: bool

    def keeps(self, dtype: torch.dtype) -> bool:
        return not self.widens or dtype in (self.weight.dtype, torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        if self.keeps(x.dtype):
            return ck.rms_norm(x, self.weight, **self.options)
        return self.weight * ck.rms_norm(x, **self.options)


def _now(form: Form, module: Any, row: Sequence[int] | None) -> Norm | None:
    """None if the op does not take this norm's weight or epsilon."""
    eps, weight = getattr(module, form.eps), module.weight if form.weighted else None
    if form.weighted and (weight is None or (row is not None and weight.shape != row)):
        return None
    if not isinstance(eps, (float, int)) or eps < 0:
        return None
    options = {"eps": eps, "offset": form.offset, "round_before_weight": form.round_first}
    return Norm(weight, options, form.widens)


def plain_norm(module: Any, row: Sequence[int] | None) -> Norm | None:
    """A norm of rows of this shape, if we may run it in place of a call of the module."""
    fusion = fusion_of(module, "norms")
    norm = _now(fusion.detail, module, row) if fusion and not fusion.detail.gate else None
    return norm if norm and norm.weight is not None and supported(norm.weight) else None


def _forward(fusion: Fusion, self: Any, *args: Any, **kwargs: Any) -> Tensor:
    gate = fusion.detail.gate
    if len(args) == 1 + bool(gate) and not kwargs and args[-1] is not None:
        norm = _now(fusion.detail, self, args[0].shape[-1:])
        if norm and supported(*map(shard_of, (*args, norm.weight))):  # the ops take DTensors too
            if not gate:
                return norm(*args)
            if args[0].shape == args[1].shape:
                return ck.gated_rms_norm(
                    args[0], args[1], norm.weight, eps=norm.options["eps"], activation=gate
                )
    return fusion.stock(self, *args, **kwargs)


def recognise(probe: Probe) -> Fusion:
    gated = "Gated" in probe.kind.__name__
    weight = getattr(probe.module, "weight", None)
    shape = (2, 3, 8 if weight is None else weight.shape[-1])
    x = numbers(*shape) * torch.tensor([[0.01], [1.0], [100.0]])
    given = (x, 3 * numbers(*shape).flip(1))[: 1 + gated]
    with Operators() as operators:
        probe.bare(probe.spy(), *given)
    operators.require_only(*_OPERATORS, *("silu", "sigmoid") * gated)
    if len(probe.floats()) != 1 or probe.tensors.keys() - {"weight"}:
        raise Unrecognised("its forward is not one we know: it has other settings than an epsilon")
    (eps,), weighted = probe.floats(), "weight" in probe.tensors
    spy, narrow = probe.spy(**{eps: 0.25}), [each.bfloat16() for each in given]

    def fusion(form: Form) -> Fusion:
        return probe.fusion("norms", _forward, form, settings=probe.settings(eps))

    def same(form: Form) -> None:
        require_same(_forward(fusion(form), spy, *given), probe.bare(spy, *given))

    if gated:
        forms = [Form(eps, weighted, gate=gate) for gate in ("silu", "sigmoid")]
    else:
        forms = [Form(eps, weighted, offset) for offset in (0.0, 1.0)]
    form, stock = first_form(forms, same), probe.bare(spy, *narrow)
    if stock.dtype != torch.bfloat16:
        if gated or form.offset or not weighted:
            raise Unrecognised("its forward is not one we know: it returns a wider dtype")
        return fusion(form._replace(round_first=True, widens=True))
    roundings = [fusion(form._replace(round_first=first)) for first in (False, True)]
    return min(roundings, key=lambda each: int((_forward(each, spy, *narrow) != stock).sum()))
