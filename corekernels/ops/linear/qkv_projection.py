"""What comes before attention: the q, k and v projections, the QK norm and the rotary embedding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from corekernels.ops.attention.qk_norm_rope import QkNormRope, cut_tables
from corekernels.ops.shared.copy import aligned, copy
from corekernels.ops.shared.fp8 import Coded, both_lefts, room
from corekernels.ops.shared.host import Floats, f32, put, rounded
from corekernels.ops.shared.product import TILE_COLUMNS, launch_product
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Cuts, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, View, dtype_name, numpy_dtype, round_up

from .linear import project
from .low_rank import LowRank, check_factors, host_term_back, host_terms
from .matrices import SHARE_IF_FUSED, Autocasting, Term, matrix, multiply, takes_tiles, worth_fusing
from .skinny import MAX_ROWS, MAX_WIDTH

_kernel = kernels(__file__, "qkv_projection.cu")

_WEIGHTS, _BIASES = ("q_weight", "k_weight", "v_weight"), ("q_bias", "k_bias", "v_bias")
_NORMS = ("q_norm", "k_norm")


def _each(t: Arrays, names: Sequence[str]) -> list[Any]:
    return [getattr(t, name) for name in names]


def _joined_gradients(p: Plan, dys: Sequence[View], x: Any, outs: Sequence[View]) -> list[Coded]:
    """Those of two weights as one product in FP8, since either alone leaves most of the card idle.

    Returns `dys` as left operands.
    """
    (tokens, first), total = dys[0].shape, sum(dy.shape[1] for dy in dys)
    parts, flipped = (slice(first), slice(first, total)), room(p, (total, tokens), dys[0].dtype)
    lefts = [both_lefts(p, dy, flipped.rows(own))[0] for dy, own in zip(dys, parts, strict=True)]
    both = p.empty(
        (total, x.shape[1]), outs[0].dtype if outs[0].dtype == outs[1].dtype else "float32"
    )
    multiply(p, [flipped], [x], both)
    for out, own in zip(outs, parts, strict=True):
        copy(p, both[own], out)
    return lefts


@dataclass(frozen=True)
class QkvProjection(Autocasting):
    head_dim: int
    eps: float
    rotary_dim: int | None
    compute_dtype: str | None

    name = "qkv_projection"
    inputs: ClassVar[tuple[str, ...]] = ("x", *_WEIGHTS, "cos", "sin", *_BIASES, *_NORMS)
    optional: ClassVar[tuple[str, ...]] = (*_BIASES, *_NORMS)
    results = ("q", "k", "v")
    extras: ClassVar[tuple[str, ...]] = ("raw_q", "raw_k")
    saves: ClassVar[tuple[str, ...]] = ("x", *_WEIGHTS, "cos", "sin", *_NORMS, *extras)
    accumulates: ClassVar[tuple[str, ...]] = (*_WEIGHTS, *_BIASES, *_NORMS)
    differentiable: ClassVar[tuple[str, ...]] = ("x", *accumulates)
    row_wise = ("x",)

    def cut_with(self, name: str, shape: Sequence[int], rows: Sequence[int]) -> Cuts:
        return cut_tables(shape) if name in ("cos", "sin") else super().cut_with(name, shape, rows)

    @property
    def _rotation(self) -> QkNormRope:
        return QkNormRope(self.eps, self.eps, self.rotary_dim)

    def _rotated(self, t: Arrays, **arrays: Any) -> Arrays:
        """The arrays of `_rotation`."""
        return Arrays(cos=t.cos, sin=t.sin, q_weight=t.q_norm, k_weight=t.k_norm, **arrays)

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="batch, tokens, hidden")
        checks.number("head_dim", self.head_dim, least=1)
        checks.number("eps", self.eps, least=0)
        checks.number("hidden", t.x.shape[-1], most=MAX_WIDTH)
        found: dict[str, Spec | None] = {}
        for name, weight, bias in zip(self.results, _WEIGHTS, _BIASES, strict=True):
            self.check_parameter(t, weight)
            outs = getattr(t, weight).shape[0]
            self.check_parameter(t, weight, (outs, t.x.shape[-1]), "to match the last axis of x")
            self.check_parameter(t, bias, (outs,), f"to match {weight}")
            if outs % self.head_dim:
                raise ValueError(
                    f"{weight} must have whole heads of {self.head_dim} rows, got {outs}"
                )
            shape = (*t.x.shape[:2], outs // self.head_dim, self.head_dim)
            found[name] = Spec(shape, self.product_dtype(t))
        for name, norm in zip("qk", _NORMS, strict=True):
            checks.array(norm, getattr(t, norm), shape=(self.head_dim,), why="to match head_dim")
            found["raw_" + name] = getattr(t, norm) and found[name]
        self._rotation.check(self._rotated(t, q=found["q"], k=found["k"]), self.name)
        return found | check_factors(self, t)

    def forward(self, p: Plan, t: Arrays) -> None:
        dtype = self.product_dtype(t)
        x, weights = matrix(p, t.x, dtype), [self.weight(p, t, name) for name in _WEIGHTS]
        biases = [bias and aligned(p, bias, dtype) for bias in _each(t, _BIASES)]
        outs = [v if v.contiguous else p.empty(v.shape, dtype) for v in (t.q, t.k, t.v)]
        term = LowRank(self, p, t).term("ranks", x)
        if self.fp8 or not self._fused(p, t, x, weights, biases, outs, term):
            raw, left = [t.raw_q or outs[0], t.raw_k or outs[1], outs[2]], self.left(p, x)
            for at, weight in enumerate(weights):
                y = raw[at].reshape(x.shape[0], weight.shape[0])
                project(p, left, weight, biases[at], y, dtype, term=term and term.of(at))
            arrays = {"q": raw[0].read_only(), "k": raw[1].read_only()}
            self._rotation.forward(p, self._rotated(t, **arrays, q_out=outs[0], k_out=outs[1]))
        for made, out in zip(outs, (t.q, t.k, t.v), strict=True):
            if made is not out:
                copy(p, made, out)

    def _fused(
        self,
        p: Plan,
        t: Arrays,
        x: View,
        weights: list[View],
        biases: list[Any],
        outs: list[View],
        term: Term | None,
    ) -> bool:
        """Plan it all as one launch, if that can be done and pays."""
        rows, rights, pairs = x.shape[0], [w.T for w in weights], self._rotation.rotated(t) // 2
        ys = tuple(y.reshape(rows, w.shape[0]) for y, w in zip(outs, weights, strict=True))
        uniform = len(set(map(bool, biases))) == 1 and bool(t.q_norm) == bool(t.k_norm)
        whole = TILE_COLUMNS % self.head_dim == self.head_dim % 8 == pairs % 8 == 0 and pairs > 0
        columns = sum(round_up(y.shape[1], TILE_COLUMNS) for y in ys)
        fits = rows > MAX_ROWS and uniform and whole and takes_tiles(*ys)
        if not (fits and worth_fusing(p, [x], rights, columns, SHARE_IF_FUSED, term)):
            return False
        tables = t.cos.dtype if t.cos.dtype == t.sin.dtype else "float32"
        cos, sin = (aligned(p, matrix(p, table, tables)) for table in (t.cos, t.sin))
        norms = t.q_norm and (t.q_norm, t.k_norm)
        if norms and t.q_norm.dtype != t.k_norm.dtype:
            norms = tuple(aligned(p, norm, "float32") for norm in norms)
        launch_product(
            p,
            _kernel("project_and_rotate"),
            [x],
            rights,
            term=term,
            results=2,
            y=ys,
            raw=t.raw_q and (t.raw_q.reshape(*ys[0].shape), t.raw_k.reshape(*ys[1].shape)),
            biases=biases[0] and tuple(biases),
            norms=norms,
            cos=cos,
            sin=sin,
            pairs=pairs,
            eps=self.eps,
            DIM=self.head_dim,
            WHOLE=2 * pairs == self.head_dim,
            TABLE_SIDES=1 if cos.shape[1] < 2 * pairs else 2,
            BIASED=bool(biases[0]),
            NORMED=bool(norms),
            KEEPS=bool(t.raw_q),
        )
        return True

    def _heads(self, t: Arrays, weight: Any) -> tuple[int, ...]:
        return (*t.x.shape[:2], weight.shape[0] // self.head_dim, self.head_dim)

    def backward(self, p: Plan, t: Arrays) -> None:
        dtype, grads = self.product_dtype(t), []
        for name, norm in zip("qk", _NORMS, strict=True):
            dy, raw, weight = _each(t, ("d" + name, "raw_" + name, name + "_weight"))
            grads.append(p.empty(self._heads(t, weight), dtype))
            gain, (dgain, onto) = getattr(t, norm), self.gradient_of(t, norm)
            self._rotation.turn_back(p, t, self.eps, raw, gain, dy, grads[-1], dgain, bool(onto))
        if t.dv is None:
            t.dv = p.empty(self._heads(t, t.v_weight), dtype)
            copy(p, None, t.dv)
        grads = [matrix(p, grad, dtype, axes=2) for grad in (*grads, t.dv)]
        factors = LowRank(self, p, t, backward=True)
        term = factors.term_back("ranks", grads)
        trained = any(self.wants(t, name) for name in _WEIGHTS)
        x = matrix(p, t.x, dtype) if trained or factors.needs_input("ranks") else t.x
        right = self.right(p, x) if trained else x
        factors.take_input("ranks", term, x)
        lefts, layers, joined = [], {}, bool(self.fp8 and t.dx and t.dk_weight and t.dv_weight)
        for weight, grad in zip(_WEIGHTS[:1] if joined else _WEIGHTS, grads):
            straight, flipped = self.lefts(p, grad, t.dx, self.wants(t, weight))
            lefts.append(straight)
            layers[weight] = flipped, right
        self.weight_gradients(p, t, **layers)
        if joined:
            lefts += _joined_gradients(p, grads[1:], right, [t.dk_weight, t.dv_weight])
        for bias, grad in zip(_BIASES, grads, strict=True):
            self.bias_gradient(p, t, bias, grad)
        if t.dx:
            weights = [self.weight(p, t, name, back=True) for name in _WEIGHTS]
            multiply(p, lefts, weights, t.dx, term=term)

    def forward_numpy(self, t: Arrays) -> None:
        dtype, x, raw = numpy_dtype(self.product_dtype(t)), self.host_matrix(t, t.x), []
        terms = host_terms(self, t, "ranks", x, 3)
        for weight, bias, term in zip(_each(t, _WEIGHTS), _each(t, _BIASES), terms, strict=True):
            y = self.host_product(x, self.host_matrix(t, weight).T)
            y = y + rounded(f32(bias), dtype) + term
            raw.append(rounded(y, dtype).reshape(self._heads(t, weight)))
        for out, values in zip((t.raw_q, t.raw_k, t.v), raw, strict=True):
            put(out, values)
        self._rotation.forward_numpy(self._rotated(t, q=raw[0], k=raw[1], q_out=t.q, k_out=t.k))

    def backward_numpy(self, t: Arrays) -> None:
        x, dx, dys = self.host_matrix(t, t.x), f32(0), []
        for name, weight in zip(self.results, _each(t, _WEIGHTS), strict=True):
            dy: Floats = np.broadcast_to(f32(getattr(t, "d" + name)), self._heads(t, weight))
            if name != "v":
                raw, gain = _each(t, ("raw_" + name, name + "_norm"))
                dy, dgain = self._rotation.turn_back_numpy(t, self.eps, raw, gain, dy)
                self.put_gradient(t, name + "_norm", dgain)
            dy = self.host_matrix(t, dy, axes=2)
            self.put_layer_gradients(t, name + "_", dy, x)
            dys.append(dy)
            if t.dx is not None:
                dx = dx + self.host_product(dy, self.host_matrix(t, weight))
        dx = dx + host_term_back(self, t, "ranks", dys, x)
        if t.dx is not None:
            put(t.dx, dx.reshape(t.dx.shape))


def qkv_projection(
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
    *,
    head_dim: int,
    eps: float = 1e-6,
    rotary_dim: int | None = None,
    compute_dtype: Any = None,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Project `x` to heads of queries, keys and values, then normalise and rotate q and k.

    It is `linear` three times and then `qk_norm_rope`, with their roundings.

    Args:
        x: Shape (batch, tokens, hidden).
        q_weight, k_weight, v_weight: Shape (heads * head_dim, hidden). Head counts may differ.
        cos, sin, rotary_dim: As in `qk_norm_rope`. The tables get no gradient.
        q_bias, k_bias, v_bias: Shape (heads * head_dim,).
        q_norm, k_norm: Shape (head_dim,): the weights of an RMSNorm of each head, if it has one.
        eps: That of the norms.
        compute_dtype: The dtype of the products and the results. By default that of torch's
            autocast, or else that of `x`, which the weights and biases must then have too.
        out: Where to write the results.

    Returns:
        (q, k, v), each of shape (batch, tokens, heads, head_dim).

    Example:
        >>> x, w = np.float32([[[1, 7]]]), np.eye(2, dtype="float32")
        >>> cos, sin = np.float32([[[0, 0]], [[1, 1]]])
        >>> [y.ravel().tolist() for y in qkv_projection(x, w, 2 * w, w, cos, sin, head_dim=2)]
        [[-7.0, 1.0], [-14.0, 2.0], [1.0, 7.0]]
    """
    arrays = (x, q_weight, k_weight, v_weight, cos, sin, q_bias, k_bias, v_bias, q_norm, k_norm)
    options = QkvProjection.options(
        head_dim=head_dim, eps=eps, rotary_dim=rotary_dim, compute_dtype=dtype_name(compute_dtype)
    )
    found = call(QkvProjection, arrays, options, out)
    return found[0], found[1], found[2]


qkv_projection_forward, qkv_projection_backward = explicit(QkvProjection, qkv_projection)
