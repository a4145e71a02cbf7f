"""Gradients of experts' weights that stay the operands of their products until they are needed.

An expert sees few tokens, so the operands are smaller than the gradient, and AdamW can apply each
tile of the product without writing it. These ops take 16-bit arrays on Hopper, and only the torch
adapter calls them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from corekernels.ops.optimizers.adamw import AdamW
from corekernels.ops.shared.copy import copy
from corekernels.ops.shared.product import TERMS, TILE_COLUMNS, TILE_ROWS, hopper_form
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Device, Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import Spec, View, ceil_div

from .backward import Kept, Operands, launch_backward
from .experts import ACTIVATIONS, Moe
from .grouped import most_tiles

_kernel = kernels(__file__, "update.cu")

WEIGHTS = ("w_gate", "w_down")


def operands(kept: Kept, transposed: bool) -> Iterator[tuple[str, Operands]]:
    pairs = (kept.both_rows, kept.x_rows), (kept.dy_rows, kept.h_rows)
    for name, pair in zip(WEIGHTS, pairs, strict=True):
        left, right = pair[::-1] if transposed else pair
        yield name, Operands(left, right, kept.runs, kept.ranked)


def _kept(t: Any, transposed: bool) -> Kept:
    experts, (hidden, inner) = t.w_down.shape[0], t.w_down.shape[1:][:: 1 - 2 * transposed]
    height = most_tiles(math.prod(t.expert_ids.shape), experts, TILE_ROWS) * TILE_ROWS
    x, h, both = (Spec((height, width), t.x.dtype) for width in (hidden, inner, 2 * inner))
    return Kept(x, x, h, both, Spec((experts, 4), "int32"), Spec((experts,), "int32"))


def may_defer(device: Device, t: Arrays, transposed: bool) -> bool:
    """Whether the kernels take these views of a fused `moe`, and it saves memory."""
    if device.arch != 90 or t.x.itemsize != 2 or any(n % 64 for n in t.w_down.shape[1:]):
        return False
    rows = _kept(t, transposed)[:4]
    size = sum(math.prod(each.shape) for each in rows)
    return t.x.size > 0 and rows[0].shape[0] < 2**24 and size <= 3 * t.w_down.size


class _Backward(Moe):
    """Its `wants` name the inputs other than WEIGHTS that get a gradient."""

    def check(self, t: Arrays) -> Outputs:
        gradients = {"d" + name: getattr(t, name) for name in t.needs}
        return gradients | _kept(t, self.transposed)._asdict()

    def forward(self, p: Plan, t: Arrays) -> None:
        kept = Kept(*(getattr(t, name) for name in Kept._fields))
        launch_backward(p, t, self._layout(t), ACTIVATIONS[self.activation][0], kept)


DeferringBackward = _Backward.variant(
    reads_indices=False,
    inputs=Moe.backward_stage.inputs,
    results=(*Moe.backward_stage.outputs, *Kept._fields),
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


def _update(p: Plan, of: Operands, state: list[Any], factors: View, stochastic: bool) -> None:
    experts, height, width = of.shape
    claims = p.empty((4,), "int32")
    copy(p, None, claims.viewed_as("float32"))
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
        claims=claims,
        factors=factors,
        STOCHASTIC=stochastic,
        **form,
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
        factors = self._plan_factors(p, t, weights)
        self._plan_updates(p, weights[:plain], factors)
        for at, of in enumerate(map(Operands, t.left, t.right, t.runs, t.ranked), plain):
            state = [each[at] for each in (t.weights, t.exp_avgs, t.exp_avg_sqs)]
            _update(p, of, state, factors[at], weights[at].stochastic)


DeferredAdamW = _Step.variant(
    inputs=(*AdamW.inputs, *Operands._fields), lists=(*AdamW.lists, *Operands._fields)
)
