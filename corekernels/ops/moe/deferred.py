"""Gradients of experts' weights that stay the operands of their products until they are needed.

An expert sees few tokens, so the operands are smaller than the gradient, and AdamW can apply each
tile of the product without writing it. These ops take 16-bit arrays on Hopper, and only the torch
adapter calls them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from corekernels.ops.optimizers.adamw import AdamW
from corekernels.ops.shared.product import TERMS, TILE_COLUMNS, TILE_ROWS, hopper_form
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Device, Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import Spec, ceil_div

from .backward import Operands
from .experts import Moe
from .grouped import Kept, counters, group_shapes

_kernel = kernels(__file__, "update.cu")

WEIGHTS = ("w_gate", "w_down")
_EARLY, _LATE = Kept._fields[:5], Kept._fields[5:]  # made by forward, and by backward


def operands(
    saved: Sequence[Any], found: Sequence[Any], transposed: bool
) -> Iterator[tuple[str, Operands]]:
    """From the inputs and the outputs of DeferringBackward."""
    kept = Kept(*saved[-len(_EARLY) :], *found[-len(_LATE) :])
    pairs = (kept.both_rows, kept.x_rows), (kept.dy_rows, kept.h_rows)
    for name, pair in zip(WEIGHTS, pairs, strict=True):
        left, right = pair[::-1] if transposed else pair
        yield name, Operands(left, right, kept.runs, kept.ranked)


def _kept(t: Arrays, transposed: bool) -> dict[str, Spec]:
    experts, (hidden, inner) = t.w_down.shape[0], t.w_down.shape[1:][:: 1 - 2 * transposed]
    groups = group_shapes(math.prod(t.expert_ids.shape), experts, TILE_ROWS)
    height = groups["tiles"][0] * TILE_ROWS
    widths = {"x_rows": hidden, "dy_rows": hidden, "h_rows": inner, "both_rows": 2 * inner}
    specs = {name: Spec(shape, "int32") for name, shape in groups.items()}
    return specs | {name: Spec((height, width), t.x.dtype) for name, width in widths.items()}


def may_defer(device: Device, t: Arrays, transposed: bool) -> bool:
    """Whether the kernels take these views of a fused `moe`, and it saves memory."""
    if device.arch != 90 or t.x.itemsize != 2 or any(n % 64 for n in t.w_down.shape[1:]):
        return False
    kept = _kept(t, transposed)
    smaller = sum(each.nbytes for each in kept.values()) <= 3 * t.w_down.size * t.x.itemsize
    return smaller and t.x.size > 0 and kept["x_rows"].shape[0] < 2**24


class _Forward(Moe):
    """It keeps x in the slots' order, on which its own first product is a tenth faster."""

    def check(self, t: Arrays) -> Outputs:
        return {**super().check(t), **_kept(t, self.transposed)}


DeferringMoe = _Forward.variant(extras=(*Moe.extras, *_EARLY), saves=(*Moe.saves, *_EARLY))


class _Backward(Moe):
    """Its `wants` name the inputs other than WEIGHTS that get a gradient."""

    def check(self, t: Arrays) -> Outputs:
        return {"d" + name: getattr(t, name) for name in t.needs} | _kept(t, self.transposed)

    forward = Moe.backward


DeferringBackward = _Backward.variant(
    reads_indices=False,
    inputs=DeferringMoe.backward_stage.inputs,
    results=(*Moe.backward_stage.outputs, *_LATE),
    extras=(),
    in_place={},
)


class _Gradient(Op):
    def check(self, t: Arrays) -> Outputs:
        return {"out": Spec(Operands(t.left, t.right, t.runs, t.ranked).shape, t.left.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        Operands(t.left, t.right, t.runs, t.ranked).multiply(p, t.out)


Gradient = _Gradient.variant(
    name=Moe.backward_stage.name, inputs=Operands._fields, results=("out",)
)


def _update(p: Plan, of: Operands, state: list[Any], stochastic: bool, **arrays: Any) -> None:
    experts, height, width = of.shape
    lines = [each.split(2, width // 64, 64).split(1, height // 16, 16) for each in state]
    threads, form = hopper_form(of.left.dtype, staged=True)
    p.launch(
        _kernel("moe_adamw"),
        experts * ceil_div(height, TILE_ROWS) * ceil_div(width, TILE_COLUMNS),
        threads,
        persistent=1,
        left=TensorMap(of.left, (TERMS, 64)),
        right=TensorMap(of.right, (TERMS, 64)),
        streams=tuple(TensorMap(each, (1, 8, 4, 4, 64)) for each in lines),
        **dict(zip("wmv", state, strict=True)),
        runs=of.runs,
        ranked=of.ranked,
        STOCHASTIC=stochastic,
        **form | arrays,
    )


class _Step(AdamW):
    """The last weights have Operands in place of `grads`. They and their moments must be
    contiguous and aligned, have the operands' dtype, and use no AMSGrad. Nothing may clip."""

    def _standing_in(self, t: Arrays) -> Arrays:
        return self.inputs_with(t, grads=(*t.grads, *t.weights[len(t.grads) :]))

    def check(self, t: Arrays) -> Outputs:
        return super().check(self._standing_in(t))

    def forward(self, p: Plan, t: Arrays) -> None:
        weights, plain = list(self._weights(self._standing_in(t))), len(t.grads)
        factors, claims = self._plan_factors(p, t, weights), counters(p, len(t.left))
        self._plan_updates(p, weights[:plain], factors)
        for at, of in enumerate(map(Operands, t.left, t.right, t.runs, t.ranked), plain):
            state = [each[at] for each in (t.weights, t.exp_avgs, t.exp_avg_sqs)]
            _update(p, of, state, weights[at].stochastic, factors=factors[at], claims=next(claims))


DeferredAdamW = _Step.variant(
    inputs=(*AdamW.inputs, *Operands._fields), lists=(*AdamW.lists, *Operands._fields)
)
