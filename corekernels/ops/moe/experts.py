"""A mixture of gated MLPs, for inference."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from corekernels.ops.activations.gated import GATES
from corekernels.ops.linear.linear import affine
from corekernels.ops.linear.skinny import MAX_WIDTH
from corekernels.ops.shared.copy import padded
from corekernels.ops.shared.host import Floats, f32, put, rounded, sigmoid
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import INDICES, Array

from .grouped import BAD_ID, combine, group, product
from .route import MAX_EXPERTS

_MAX_SLOTS = 2**30


def _clamped_silu(gate: Floats, up: Floats) -> Floats:
    gate = np.minimum(gate, 7)
    return (np.clip(up, -7, 7) + 1) * gate * sigmoid(1.702 * gate)


_ACTIVATIONS: dict[str, tuple[str, Callable[[Floats, Floats], Floats]]] = {
    "silu": ("Times<Silu>", lambda gate, up: GATES["Silu"](gate)[0] * up),
    "gelu_tanh": ("Times<GeluTanh>", lambda gate, up: GATES["GeluTanh"](gate)[0] * up),
    "clamped_silu": ("ClampedSilu", _clamped_silu),
}
"""Each one's type in grouped.cuh, and its NumPy form."""


@dataclass(frozen=True)
class Moe(Op):
    activation: str

    name = "moe"
    optional = ("gate_bias", "up_bias", "down_bias")
    inputs = ("x", "routing_weights", "expert_ids", "w_gate", "w_up", "w_down", *optional)
    results = ("y",)
    row_wise = ("x", "routing_weights", "expert_ids")
    in_place = {"y": ("x",)}
    reads_indices = True

    def check(self, t: Arrays) -> Outputs:
        checks.one_of("activation", self.activation, _ACTIVATIONS)
        checks.array("x", t.x, axes="..., hidden")
        checks.array("expert_ids", t.expert_ids, dtypes=INDICES, axes="..., top_k")
        slots = (*t.x.shape[:-1], t.expert_ids.shape[-1])
        why = "to give top_k for each token of x"
        checks.array("expert_ids", t.expert_ids, dtypes=INDICES, shape=slots, why=why)
        checks.array("routing_weights", t.routing_weights, shape=slots, why=why)
        checks.array("w_gate", t.w_gate, axes="experts, inner, hidden")
        (experts, inner, _), hidden = t.w_gate.shape, t.x.shape[-1]
        shapes = {
            "w_gate": (experts, inner, hidden),
            "w_up": (experts, inner, hidden),
            "w_down": (experts, hidden, inner),
            "gate_bias": (experts, inner),
            "up_bias": (experts, inner),
            "down_bias": (experts, hidden),
        }
        for name, shape in shapes.items():
            why = "to match x" if name == "w_gate" else "to match w_gate"
            checks.array(name, getattr(t, name), dtypes=(t.x.dtype,), shape=shape, why=why)
        checks.number("the number of experts", experts, least=1, most=MAX_EXPERTS)
        checks.number("hidden", hidden, least=1, most=MAX_WIDTH)
        checks.number("inner", inner, least=1, most=MAX_WIDTH)
        checks.number("top_k", slots[-1], least=1)
        checks.number("tokens times top_k", math.prod(slots), most=_MAX_SLOTS)
        return {"y": t.x}

    def forward(self, p: Plan, t: Arrays) -> None:
        if not t.y.size:
            return
        (experts, inner, hidden), slots = t.w_gate.shape, t.expert_ids.size
        groups = group(p, t.expert_ids, experts)
        h, parts = (padded(p, (slots, width), t.x.dtype) for width in (inner, hidden))
        gate, biases = _ACTIVATIONS[self.activation][0], {"bias": t.gate_bias, "up_bias": t.up_bias}
        product(p, groups, t.x, t.w_gate, t.w_up, h, GATE=gate, **biases)
        product(p, groups, h, t.w_down, None, parts, bias=t.down_bias)
        combine(p, parts, t.routing_weights, t.expert_ids, t.y, experts)

    def forward_numpy(self, t: Arrays) -> None:
        x, ids = f32(t.x).reshape(-1, t.x.shape[-1]), t.expert_ids.reshape(-1)
        if (bad := ids[(ids < -1) | (ids >= len(t.w_gate))]).size:
            raise OutOfBoundsError(BAD_ID.format(bad[0]))
        top_k, weights = t.expert_ids.shape[-1], f32(t.routing_weights).reshape(-1, 1)
        parts = np.zeros((ids.size, x.shape[1]), np.float32)
        order = np.argsort(ids, kind="stable")
        experts, starts = np.unique(ids[order], return_index=True)
        for expert, slots in zip(experts, np.split(order, starts)[1:], strict=True):
            if expert >= 0:
                parts[slots] = weights[slots] * self._expert_numpy(t, expert, x[slots // top_k])
        put(t.y, parts.reshape(-1, top_k, x.shape[1]).sum(1).reshape(t.y.shape))

    def _expert_numpy(self, t: Arrays, expert: int, x: Floats) -> Floats:
        def layer(x: Floats, weights: Floats, biases: Floats | None) -> Floats:
            return affine(x, weights[expert], None if biases is None else biases[expert])

        activate = _ACTIVATIONS[self.activation][1]
        h = activate(layer(x, t.w_gate, t.gate_bias), layer(x, t.w_up, t.up_bias))
        return rounded(layer(rounded(h, t.x.dtype), t.w_down, t.down_bias), t.x.dtype)


def moe(
    x: Array,
    routing_weights: Array,
    expert_ids: Array,
    w_gate: Array,
    w_up: Array,
    w_down: Array,
    *,
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    activation: str = "silu",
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
        w_gate, w_up: Shape (experts, inner, hidden), in x's dtype. They may be the halves, or
            the even and odd rows, of one array.
        w_down: Shape (experts, hidden, inner), in x's dtype.
        gate_bias, up_bias, down_bias: Added to the three products. Each has its weight's dtype
            and first two axes.
        activation: "silu" is `silu(gate) * up`, and "gelu_tanh" is `gelu(gate) * up`.
            "clamped_silu" is gpt-oss's `(clip(up, -7, 7) + 1) * g * sigmoid(1.702 * g)`, with
            `g = min(gate, 7)`.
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
    return call(Moe, (x, routing_weights, expert_ids, *weights), (activation,), out)[0]
