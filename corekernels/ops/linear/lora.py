"""Linear layers with LoRA's factors: alone, as a gated MLP, and as q, k and v."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from corekernels.ops.shared.add import add
from corekernels.ops.shared.copy import aligned, copy
from corekernels.ops.shared.host import f32, put
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import Array, Spec, dtype_name

from .gated_mlp import GatedMlp
from .linear import project
from .low_rank import LowRank, check_factors, host_term_back, host_terms
from .matrices import Autocasting, matrix, multiply
from .qkv_projection import QkvProjection
from .skinny import MAX_WIDTH


@dataclass(frozen=True)
class LoraLinear(Autocasting):
    scale: float
    compute_dtype: str | None
    fp8: bool = False

    name = "lora_linear"
    inputs = differentiable = ("x", "weight", "lora_a", "lora_b", "bias", "residual", "lora_input")
    optional = inputs[2:]
    results = ("y",)
    extras = ("ranks",)
    saves = ("x", "weight", "lora_a", "lora_b", "lora_input", *extras)
    row_wise = ("x", "residual", "lora_input")
    accumulates = ("weight", "lora_a", "lora_b", "bias")
    adapted = {"ranks": ("lora_",)}
    addend = "residual"

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="..., in_features")
        self.check_parameter(t, "weight")
        outs, ins = t.weight.shape[0], t.x.shape[-1]
        self.check_parameter(t, "weight", (outs, ins), "to match the last axis of x")
        self.check_parameter(t, "bias", (outs,), "to match weight")
        checks.number("in_features", ins, most=MAX_WIDTH)
        shape = (*t.x.shape[:-1], outs)
        checks.array("residual", t.residual, shape=shape, why="to match the result")
        checks.array("lora_input", t.lora_input, shape=t.x.shape, why="to match x")
        if t.lora_input and not t.lora_a:
            raise TypeError("lora_input needs lora_a and lora_b")
        dtype = self.product_dtype(t) if t.residual is None else t.residual.dtype
        return {"y": Spec(shape, dtype), **check_factors(self, t)}

    def forward(self, p: Plan, t: Arrays) -> None:
        dtype = self.product_dtype(t)
        x = matrix(p, t.x, dtype)
        given = matrix(p, t.lora_input, dtype) if t.lora_input else x
        term = LowRank(self, p, t).term("ranks", given)
        addend = aligned(p, t.bias, dtype) if t.bias else t.residual
        weight = self.weight(p, t, "weight") if self.fp8 else t.weight
        project(p, self.left(p, x), weight, addend, t.y, dtype, term=term)
        if t.bias and t.residual:
            add(p, t.residual, t.y, t.y)

    def backward(self, p: Plan, t: Arrays) -> None:
        dtype, factors = self.product_dtype(t), LowRank(self, p, t, backward=True)
        dy = matrix(p, t.dy, dtype)
        term = factors.term_back("ranks", [dy])
        straight, flipped = self.lefts(p, dy, t.dx, self.wants(t, "weight"))
        if t.dx:
            own = None if t.lora_input else term
            weight = self.weight(p, t, "weight", back=True)
            multiply(p, [straight], [weight], t.dx, term=own, ours=True)
        if t.dlora_input and term:
            multiply(p, [term.left], term.rights, t.dlora_input)
        if flipped:
            self.weight_gradients(p, t, weight=(flipped, matrix(p, t.x, dtype)))
        if factors.needs_input("ranks"):
            factors.take_input("ranks", term, matrix(p, t.lora_input or t.x, dtype))
        self.bias_gradient(p, t, "bias", dy)
        if t.dresidual:
            copy(p, t.dy, t.dresidual)

    def _host_inputs(self, t: Arrays) -> tuple[Any, Any]:
        x = self.host_matrix(t, t.x)
        return x, x if t.lora_input is None else self.host_matrix(t, t.lora_input)

    def forward_numpy(self, t: Arrays) -> None:
        x, given = self._host_inputs(t)
        y = self.host_product(x, self.host_matrix(t, t.weight).T)
        y += host_terms(self, t, "ranks", given)[0]
        if t.bias is not None:
            y += self.host_matrix(t, t.bias)
        put(t.y, y.reshape(t.y.shape) + f32(t.residual))

    def backward_numpy(self, t: Arrays) -> None:
        (x, given), dy = self._host_inputs(t), self.host_matrix(t, t.dy)
        term = host_term_back(self, t, "ranks", [dy], given)
        if t.dx is not None:
            dx = self.host_product(dy, self.host_matrix(t, t.weight))
            dx += term if t.lora_input is None else 0
            put(t.dx, dx.reshape(t.dx.shape))
        if t.dlora_input is not None:
            put(t.dlora_input, term.reshape(t.x.shape))
        self.put_layer_gradients(t, "", dy, x)
        put(t.dresidual, f32(t.dy))


_MLP_FACTORS = ("gate_a", "gate_b", "up_a", "up_b", "down_a", "down_b")
_QKV_FACTORS = ("q_a", "q_b", "k_a", "k_b", "v_a", "v_b")


@dataclass(frozen=True)
class LoraGatedMlp(GatedMlp):
    gate_scale: float
    up_scale: float
    down_scale: float
    fp8: bool = False

    name = "lora_gated_mlp"
    inputs = differentiable = (*GatedMlp.inputs, *_MLP_FACTORS)
    optional = (*GatedMlp.optional, *_MLP_FACTORS)
    adapted = {"inner_ranks": ("gate_", "up_"), "outer_ranks": ("down_",)}
    extras = (*GatedMlp.extras, *adapted)
    saves = (*GatedMlp.saves, *_MLP_FACTORS, *adapted)
    accumulates = (*GatedMlp.accumulates, *_MLP_FACTORS)


@dataclass(frozen=True)
class LoraQkvProjection(QkvProjection):
    q_scale: float
    k_scale: float
    v_scale: float
    fp8: bool = False

    name = "lora_qkv_projection"
    inputs = (*QkvProjection.inputs, *_QKV_FACTORS)
    optional = (*QkvProjection.optional, *_QKV_FACTORS)
    adapted = {"ranks": ("q_", "k_", "v_")}
    extras = (*QkvProjection.extras, *adapted)
    saves = (*QkvProjection.saves, *_QKV_FACTORS, *adapted)
    accumulates = (*QkvProjection.accumulates, *_QKV_FACTORS)
    differentiable = ("x", *accumulates)


def lora_linear(
    x: Array,
    weight: Array,
    lora_a: Array | None,
    lora_b: Array | None,
    bias: Array | None = None,
    residual: Array | None = None,
    lora_input: Array | None = None,
    *,
    scale: float = 1.0,
    compute_dtype: Any = None,
    fp8: bool = False,
    out: Array | None = None,
) -> Array:
    """A linear layer with low-rank factors, as one product.

        y = x @ weight.T + scale * (x @ lora_a.T) @ lora_b.T + bias + residual

    Args:
        x: Shape (..., in_features).
        weight: Shape (out_features, in_features).
        lora_a, lora_b: Shapes (rank, in_features) and (out_features, rank), or both None. They may
            have any float dtype, and are rounded to that of the products.
        bias: Shape (out_features,).
        residual: Shaped like the result, which then has its dtype.
        lora_input: What `lora_a` takes in place of `x`, such as `x` after dropout.
        compute_dtype: The dtype of the products and the result. By default that of torch's
            autocast, or else that of `x`, which `weight` and `bias` must then have too.
        fp8: Multiply by `weight`, and for its gradient, in FP8. The factors stay as they are.
            Of the GPUs only Hopper can.
        out: Where to write the result.

    Returns:
        An array of shape (..., out_features).

    Example:
        >>> lora_linear(np.float32([[2]]), *np.float32([[[1]], [[3]], [[5]]]), scale=0.5)
        array([[17.]], dtype=float32)
    """
    arrays = (x, weight, lora_a, lora_b, bias, residual, lora_input)
    options = LoraLinear.options(scale=scale, compute_dtype=dtype_name(compute_dtype), fp8=fp8)
    return call(LoraLinear, arrays, options, out)[0]


def lora_gated_mlp(
    x: Array,
    gate_weight: Array,
    up_weight: Array,
    down_weight: Array,
    residual: Array | None = None,
    gate_a: Array | None = None,
    gate_b: Array | None = None,
    up_a: Array | None = None,
    up_b: Array | None = None,
    down_a: Array | None = None,
    down_b: Array | None = None,
    *,
    gate_scale: float = 1.0,
    up_scale: float = 1.0,
    down_scale: float = 1.0,
    activation: str = "silu",
    compute_dtype: Any = None,
    fp8: bool = False,
    out: Array | None = None,
) -> Array:
    """`gated_mlp`, with the factors, scales and `fp8` of `lora_linear` for each projection.

    Example:
        >>> gate, up, down, a, b = np.float32([[[2]], [[1]], [[0.5]], [[1]], [[2]]])
        >>> lora_gated_mlp(np.float32([[10]]), gate, up, down, up_a=a, up_b=b)
        array([[300.]], dtype=float32)
    """
    arrays = (x, gate_weight, up_weight, down_weight, residual)
    factors = (gate_a, gate_b, up_a, up_b, down_a, down_b)
    options = LoraGatedMlp.options(
        activation=activation,
        compute_dtype=dtype_name(compute_dtype),
        gate_scale=gate_scale,
        up_scale=up_scale,
        down_scale=down_scale,
        fp8=fp8,
    )
    return call(LoraGatedMlp, arrays + factors, options, out)[0]


def lora_qkv_projection(
    x: Array,
    q_weight: Array,
    k_weight: Array,
    v_weight: Array,
    cos: Array,
    sin: Array,
    q_bias: Array | None = None,
    k_bias: Array | None = None,
    v_bias: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    q_a: Array | None = None,
    q_b: Array | None = None,
    k_a: Array | None = None,
    k_b: Array | None = None,
    v_a: Array | None = None,
    v_b: Array | None = None,
    *,
    head_dim: int,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    eps: float = 1e-6,
    rotary_dim: int | None = None,
    compute_dtype: Any = None,
    fp8: bool = False,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """`qkv_projection`, with the factors, scales and `fp8` of `lora_linear` for each projection.

    Example:
        >>> x, w = np.float32([[[1, 7]]]), np.eye(2, dtype="float32")
        >>> cos, sin = np.float32([[[1, 1]], [[0, 0]]])
        >>> lora_qkv_projection(x, w, w, w, cos, sin, v_a=w, v_b=w, head_dim=2)[2].ravel()
        array([ 2., 14.], dtype=float32)
    """
    arrays = (x, q_weight, k_weight, v_weight, cos, sin, q_bias, k_bias, v_bias, q_norm, k_norm)
    options = LoraQkvProjection.options(
        head_dim=head_dim,
        eps=eps,
        rotary_dim=rotary_dim,
        compute_dtype=dtype_name(compute_dtype),
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        fp8=fp8,
    )
    found = call(LoraQkvProjection, (*arrays, q_a, q_b, k_a, k_b, v_a, v_b), options, out)
    return found[0], found[1], found[2]


lora_linear_forward, lora_linear_backward = explicit(LoraLinear, lora_linear)
lora_gated_mlp_forward, lora_gated_mlp_backward = explicit(LoraGatedMlp, lora_gated_mlp)
lora_qkv_projection_forward, lora_qkv_projection_backward = explicit(
    LoraQkvProjection, lora_qkv_projection
)
