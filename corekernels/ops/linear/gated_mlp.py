"""The MLP of Llama and its kin, with the activation inside the products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from corekernels.ops.activations.gated import GATES, launch_gated
from corekernels.ops.activations.gated_replay import launch_replay, replay_numpy
from corekernels.ops.shared.copy import copy
from corekernels.ops.shared.fp8 import empty_coded
from corekernels.ops.shared.host import f32, put, rounded
from corekernels.ops.shared.product import launch_product
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, View, dtype_name, numpy_dtype

from .linear import project
from .low_rank import LowRank, check_factors, host_term_back, host_terms
from .matrices import SHARE_IF_FUSED, Autocasting, matrix, multiply, takes_tiles, worth_fusing
from .skinny import MAX_ROWS, MAX_WIDTH

_kernel = kernels(__file__, "gated_mlp.cu")

ACTIVATIONS = {"silu": "Silu", "gelu_tanh": "GeluTanh", "gelu": "Gelu"}
_WEIGHTS = ("gate_weight", "up_weight", "down_weight")


@dataclass(frozen=True)
class GatedMlp(Autocasting):
    activation: str
    compute_dtype: str | None

    name = "gated_mlp"
    inputs: ClassVar[tuple[str, ...]] = ("x", *_WEIGHTS, "residual")
    differentiable: ClassVar[tuple[str, ...]] = inputs
    optional: ClassVar[tuple[str, ...]] = ("residual",)
    results = ("y",)
    extras: ClassVar[tuple[str, ...]] = ("gate", "up")
    saves: ClassVar[tuple[str, ...]] = ("x", *_WEIGHTS, *extras)
    row_wise = ("x", "residual")
    accumulates: ClassVar[tuple[str, ...]] = _WEIGHTS
    addend = "residual"

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., hidden")
        checks.one_of("activation", self.activation, ACTIVATIONS)
        for name in _WEIGHTS:
            self.check_parameter(t, name)
        lead, hidden, inner = t.x.shape[:-1], t.x.shape[-1], t.gate_weight.shape[0]
        self.check_parameter(t, "gate_weight", (inner, hidden), "to match the last axis of x")
        self.check_parameter(t, "up_weight", (inner, hidden), "to match gate_weight")
        outs = t.down_weight.shape[0]
        self.check_parameter(t, "down_weight", (outs, inner), "to match the rows of gate_weight")
        checks.array("residual", t.residual, shape=(*lead, outs), why="to match the result")
        checks.number("each size of a weight", max(hidden, inner), most=MAX_WIDTH)
        dtype = self.product_dtype(t)
        kept = Spec((*lead, inner), dtype)
        y = Spec((*lead, outs), dtype if t.residual is None else t.residual.dtype)
        return {"y": y, "gate": kept, "up": kept, **check_factors(self, t)}

    def forward(self, p: Plan, t: Arrays) -> None:
        dtype, gating = self.product_dtype(t), ACTIVATIONS[self.activation]
        x, *weights, down = (matrix(p, getattr(t, name), dtype) for name in ("x", *_WEIGHTS))
        shape, rights = (x.shape[0], down.shape[1]), [weight.T for weight in weights]
        h, gate, up = p.empty(shape, dtype), *(v and v.reshape(*shape) for v in (t.gate, t.up))
        factors, many = LowRank(self, p, t), shape[0] > MAX_ROWS and takes_tiles(h) and not self.fp8
        term = factors.term("inner_ranks", x)
        if many and worth_fusing(p, [x], rights, 2 * shape[1], SHARE_IF_FUSED, term):
            arrays: Any = {"h": h, "gate": gate, "up": up, "GATE": gating, "term": term}
            launch_product(p, _kernel("gate_and_up"), [x], rights, join="paired", **arrays)
        else:
            gate, up, left = gate or h, up or p.empty(shape, dtype), self.left(p, x)
            for at, out in enumerate((gate, up)):
                project(p, left, weights[at], None, out, dtype, term=term and term.of(at))
            direct = self.fp8 and shape[1] % 16 == 0 and not factors.layers.get("outer_ranks")
            y = empty_coded(p, *shape, dtype) if direct else h
            launch_gated(p, gating, gate.read_only(), up.read_only(), y)
            if direct:
                project(p, y, down, t.residual, t.y, dtype)
                return
        h = h.read_only()
        term = factors.term("outer_ranks", h)
        project(p, self.left(p, h), down, t.residual, t.y, dtype, term=term)

    def backward(self, p: Plan, t: Arrays) -> None:
        dtype, gating = self.product_dtype(t), ACTIVATIONS[self.activation]
        dy, down, gate, up = (matrix(p, v, dtype) for v in (t.dy, t.down_weight, t.gate, t.up))
        h, dgate, dup = (p.empty(gate.shape, dtype) for _ in range(3))
        factors, tiled = LowRank(self, p, t, backward=True), takes_tiles(h, gate, up)
        tiled = tiled and not self.fp8
        term = factors.term_back("outer_ranks", [dy])
        if tiled and worth_fusing(p, [dy], [down], h.shape[1], SHARE_IF_FUSED, term):
            arrays: Any = {"gate": gate, "up": up, "h": h, "dgate": dgate, "dup": dup}
            kernel = _kernel("gate_and_up_gradients")
            launch_product(p, kernel, [dy], [down], term=term, GATE=gating, **arrays)
        else:
            multiply(p, [self.left(p, dy)], [down], h, term=term)
            launch_replay(p, gating, gate, up, h.read_only(), h, dgate, dup)
        self.weight_gradient(p, t, "down_weight", dy, h)
        factors.take_input("outer_ranks", term, h)
        term = factors.term_back("inner_ranks", [dgate, dup])
        trained = self.wants(t, "gate_weight") or self.wants(t, "up_weight")
        if trained or factors.needs_input("inner_ranks"):
            x: View = matrix(p, t.x, dtype)
            right = self.right(p, x) if trained else x
            self.weight_gradient(p, t, "gate_weight", dgate, right)
            self.weight_gradient(p, t, "up_weight", dup, right)
            factors.take_input("inner_ranks", term, x)
        factors.finish()
        if t.dx:
            weights = [matrix(p, weight, dtype) for weight in (t.gate_weight, t.up_weight)]
            multiply(p, [self.left(p, dgate), self.left(p, dup)], weights, t.dx, term=term)
        if t.dresidual:
            copy(p, t.dy, t.dresidual)

    def forward_numpy(self, t: Arrays) -> None:
        dtype = numpy_dtype(self.product_dtype(t))
        x, *weights, down = (self.host_matrix(t, getattr(t, name)) for name in ("x", *_WEIGHTS))
        terms = host_terms(self, t, "inner_ranks", x, 2)
        pairs = zip(weights, terms, strict=True)
        gate, up = (rounded(self.host_product(x, w.T) + term, dtype) for w, term in pairs)
        h = rounded(rounded(GATES[ACTIVATIONS[self.activation]](gate)[0], dtype) * up, dtype)
        y = self.host_product(h, down.T) + host_terms(self, t, "outer_ranks", h)[0]
        put(t.y, y.reshape(t.y.shape) + f32(t.residual))
        if t.gate is not None:
            t.gate[...], t.up[...] = gate.reshape(t.gate.shape), up.reshape(t.up.shape)

    def backward_numpy(self, t: Arrays) -> None:
        dtype = numpy_dtype(self.product_dtype(t))
        dy, x, *weights, down, gate, up = (
            self.host_matrix(t, getattr(t, name)) for name in ("dy", *GatedMlp.saves)
        )
        gating = ACTIVATIONS[self.activation]
        h = rounded(rounded(GATES[gating](gate)[0], dtype) * up, dtype)
        dh = self.host_product(dy, down) + host_term_back(self, t, "outer_ranks", [dy], h)
        found = replay_numpy(gating, gate, up, rounded(dh, dtype), dtype)
        h, dgate, dup = (rounded(each, dtype) for each in found)
        term = host_term_back(self, t, "inner_ranks", [dgate, dup], x)
        for prefix, g, given in (("down_", dy, h), ("gate_", dgate, x), ("up_", dup, x)):
            self.put_layer_gradients(t, prefix, g, given)
        if t.dx is not None:
            dx = self.host_product(dgate, weights[0]) + self.host_product(dup, weights[1])
            put(t.dx, (dx + term).reshape(t.dx.shape))
        put(t.dresidual, f32(t.dy))


def gated_mlp(
    x: Array,
    gate_weight: Array,
    up_weight: Array,
    down_weight: Array,
    residual: Array | None = None,
    *,
    activation: str = "silu",
    compute_dtype: Any = None,
    out: Array | None = None,
) -> Array:
    """A gated MLP without biases, as in Llama and Gemma.

        y = (f(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T + residual

    The values between the products are rounded as separate layers would round them. Backward keeps
    the two inner projections, and not their product.

    Args:
        x: Shape (..., hidden).
        gate_weight, up_weight: Shape (inner, hidden).
        down_weight: Shape (out_features, inner).
        residual: Shaped like the result, which then has its dtype.
        activation: f: "silu", "gelu" or "gelu_tanh".
        compute_dtype: The dtype of the products and the result. By default that of torch's
            autocast, or else that of `x`, which the weights must then have too.
        out: Where to write the result.

    Returns:
        An array of shape (..., out_features).

    Example:
        >>> gated_mlp(np.float32([[10]]), *np.float32([[[2]], [[1]], [[0.5]]]))
        array([[100.]], dtype=float32)
    """
    arrays = (x, gate_weight, up_weight, down_weight, residual)
    return call(GatedMlp, arrays, (activation, dtype_name(compute_dtype)), out)[0]


gated_mlp_forward, gated_mlp_backward = explicit(GatedMlp, gated_mlp)
