"""A mixture of gated MLPs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from corekernels.ops.linear.skinny import MAX_WIDTH
from corekernels.ops.shared.copy import copy, padded
from corekernels.ops.shared.fp8 import coded
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import INDICES, Array, Spec, View, round_up

from . import host, host_fp8
from .backward import activate, clear_unplaced, gather, launch_backward
from .grouped import (
    PADDED,
    POSITION,
    SLOT,
    TOKEN,
    Kept,
    cast_experts,
    combine,
    group,
    product,
    token_rows,
)
from .route import MAX_EXPERTS
from .weights import Layout

_MAX_SLOTS = 2**30

ACTIVATIONS: dict[str, tuple[str, host.Activation]] = {
    "silu": ("Times<Silu>", host.times("Silu")),
    "gelu_tanh": ("Times<GeluTanh>", host.times("GeluTanh")),
    "clamped_silu": ("ClampedSilu", host.clamped_silu),
}
"""Each one's type in grouped.cuh, and its NumPy form."""

_PARAMETERS = ("w_gate", "w_up", "w_down", "gate_bias", "up_bias", "down_bias")


@dataclass(frozen=True)
class Moe(Op):
    activation: str
    interleaved: bool
    transposed: bool
    fp8: bool = False

    name = "moe"
    optional = ("w_up", *_PARAMETERS[3:])
    inputs = ("x", "routing_weights", "expert_ids", *_PARAMETERS)
    differentiable = ("x", "routing_weights", *_PARAMETERS)
    extras = ("projected",)
    saves = (*inputs, *extras)
    results = ("y",)
    row_wise = ("x", "routing_weights", "expert_ids")
    in_place = {"y": ("x",)}
    reads_indices = True

    def _layout(self, t: Arrays) -> Layout:
        return Layout(t.w_up is None, self.interleaved, self.transposed, self.fp8)

    def _check_parameters(self, t: Arrays) -> tuple[int, int]:
        """Returns the number of experts, and their inner size."""
        fused, hidden = t.w_up is None, t.x.shape[-1]
        if not fused and (self.interleaved or self.transposed):
            raise ValueError("interleaved and transposed need both projections in w_gate")
        if self.fp8 and not fused:
            raise ValueError("fp8 needs both projections in w_gate")
        if fused and t.up_bias is not None:
            raise TypeError("without w_up, gate_bias holds both biases, and up_bias must be None")
        checks.array("w_gate", t.w_gate, axes="experts, inner, hidden")
        experts, both = t.w_gate.shape[0], t.w_gate.shape[1 + self.transposed]
        if fused and both % 2:
            raise ValueError(f"without w_up, w_gate must have an even inner size, got {both}")
        inner, order = both // 2 if fused else both, -1 if self.transposed else 1
        sizes = ((both, hidden), (inner, hidden), (hidden, inner), (both,), (inner,), (hidden,))
        for name, size in zip(_PARAMETERS, sizes, strict=True):
            why, shape = (
                "to match x" if name == "w_gate" else "to match w_gate",
                (experts, *size[::order]),
            )
            checks.array(name, getattr(t, name), dtypes=(t.x.dtype,), shape=shape, why=why)
        return experts, inner

    def check(self, t: Arrays) -> Outputs:
        checks.one_of("activation", self.activation, ACTIVATIONS)
        checks.array("x", t.x, axes="..., hidden")
        checks.array("expert_ids", t.expert_ids, dtypes=INDICES, axes="..., top_k")
        slots = (*t.x.shape[:-1], t.expert_ids.shape[-1])
        why = "to give top_k for each token of x"
        checks.array("expert_ids", t.expert_ids, dtypes=INDICES, shape=slots, why=why)
        checks.array("routing_weights", t.routing_weights, shape=slots, why=why)
        (experts, inner), hidden = self._check_parameters(t), t.x.shape[-1]
        checks.number("the number of experts", experts, least=1, most=MAX_EXPERTS)
        checks.number("hidden", hidden, least=1, most=MAX_WIDTH)
        checks.number("inner", inner, least=1, most=MAX_WIDTH)
        checks.number("top_k", slots[-1], least=1)
        checks.number("tokens times top_k", math.prod(slots), most=_MAX_SLOTS)
        return {"y": t.x, "projected": Spec((*slots, 2 * round_up(inner, 8)), t.x.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        if not t.y.size:
            return
        layout, gating, slots = self._layout(t), ACTIVATIONS[self.activation][0], t.expert_ids.size
        experts, hidden, inner = layout.plain(t.w_down).shape
        kept = t.projected and t.projected.reshape(slots, t.projected.shape[-1])
        groups = group(p, t, experts, tiled=bool(kept) or not layout.paired, stable=bool(kept))
        h, parts = (padded(p, (slots, width), t.x.dtype) for width in (inner, hidden))
        if kept:
            clear_unplaced(p, groups, kept)
        x, source = t.x, TOKEN
        if rows := Kept.of(t).x_rows:
            x, source = gather(p, groups, token_rows(p, x), rows), PADDED

        def operands(x: View, name: str) -> tuple[Any, Any]:
            if not self.fp8:
                return x, layout.plain(getattr(t, name))
            weights = cast_experts(p, t, name, transposed=not self.transposed, again=False)
            return coded(p, token_rows(p, x)), weights

        if not layout.paired:
            both = kept[:, : 2 * inner] if kept else padded(p, (slots, 2 * inner), t.x.dtype)
            product(p, groups, *operands(x, "w_gate"), both, source, POSITION, bias=t.gate_bias)
            activate(p, groups, *layout.split(both.read_only()), h, gating)
        else:
            gate, up = layout.pair(t.w_gate, t.w_up)
            more = dict(zip(("bias", "up_bias"), layout.pair(t.gate_bias, t.up_bias), strict=True))
            if kept:
                more["kept_gate"], more["kept_up"] = layout.kept(kept, inner)
            product(p, groups, x, gate, h, source, POSITION, up=up, GATE=gating, **more)
        product(p, groups, *operands(h, "w_down"), parts, POSITION, SLOT, bias=t.down_bias)
        combine(p, parts, t.routing_weights, t.expert_ids, t.y, experts)

    def backward(self, p: Plan, t: Arrays) -> None:
        if t.x.size:
            return launch_backward(p, t, self._layout(t), ACTIVATIONS[self.activation][0])
        for out in filter(None, (getattr(t, "d" + name) for name in _PARAMETERS)):
            copy(p, None, out)

    def forward_numpy(self, t: Arrays) -> None:
        (host_fp8 if self.fp8 else host).forward(
            t, self._layout(t), ACTIVATIONS[self.activation][1]
        )

    def backward_numpy(self, t: Arrays) -> None:
        (host_fp8 if self.fp8 else host).backward(
            t, self._layout(t), ACTIVATIONS[self.activation][1]
        )


def moe(
    x: Array,
    routing_weights: Array,
    expert_ids: Array,
    w_gate: Array,
    w_up: Array | None,
    w_down: Array,
    *,
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    activation: str = "silu",
    interleaved: bool = False,
    transposed: bool = False,
    fp8: bool = False,
    out: Array | None = None,
) -> Array:
    """Run each token through its experts, which are gated MLPs, and sum their results.

        expert(e, x) = w_down[e] @ activation(w_gate[e] @ x, w_up[e] @ x)
        y[t] = sum_j routing_weights[t, j] * expert(expert_ids[t, j], x[t])

    The activation's result and each expert's are rounded to x's dtype. There is no capacity
    limit, and a repeated id counts twice.

    Args:
        x: Shape (..., hidden).
        routing_weights: Shape (..., top_k), of any floating dtype. They are used as given.
        expert_ids: Shape (..., top_k), int32 or int64. -1 is padding, and adds nothing.
        w_gate, w_up: Shape (experts, inner, hidden), in x's dtype. If `w_up` is None, `w_gate`
            and `gate_bias` have 2 * inner rows, those of the gate and then those of up. Train a
            fused weight so: its gradient is then written once.
        w_down: Shape (experts, hidden, inner), in x's dtype.
        gate_bias, up_bias, down_bias: Added to the three products. Each has its weight's dtype
            and first two axes.
        activation: "silu" is `silu(gate) * up`, and "gelu_tanh" is `gelu(gate) * up`.
            "clamped_silu" is gpt-oss's `(clip(up, -7, 7) + 1) * g * sigmoid(1.702 * g)`, with
            `g = min(gate, 7)`.
        interleaved: Whether the rows of a fused `w_gate` take turns, starting with the gate's.
        transposed: Whether a fused `w_gate` and `w_down` have their last two axes swapped.
        fp8: Multiply in FP8, as `lora_linear` does. It needs a fused `w_gate`.
        out: Where to write the result. It may be `x`.

    Returns:
        An array with the shape and dtype of `x`.

    Raises:
        OutOfBoundsError: For an id out of range. On a GPU that token becomes NaN, and the error
            comes from `check_errors` or the next call.

    Example:
        >>> w = np.float32([[[20]], [[30]]])
        >>> moe(np.float32([[1]]), np.float32([[0.5, 9]]), np.int32([[0, -1]]), w, w, w)
        array([[4000.]], dtype=float32)
    """
    weights = (w_gate, w_up, w_down, gate_bias, up_bias, down_bias)
    options = Moe.options(
        activation=activation, interleaved=interleaved, transposed=transposed, fp8=fp8
    )
    return call(Moe, (x, routing_weights, expert_ids, *weights), options, out)[0]


moe_forward, moe_backward = explicit(Moe, moe)
