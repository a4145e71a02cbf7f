"""RMSNorm of each head of q and k, then their rotary embedding, in one launch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.angles import check_rotary_dim, warn_if_ambiguous
from corekernels.ops.shared.copy import aligned, copy
from corekernels.ops.shared.host import Floats, column_sum, f32, put, row_mean
from corekernels.ops.shared.rows import column_sum as plan_column_sum
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Cuts, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, Array, Spec, View, ceil_div, next_power_of_two

from .attention import AXES

_kernel = kernels(__file__, "qk_norm_rope.cu")
_backward = kernels(__file__, "qk_norm_rope_backward.cu")("qk_norm_rope_backward")

_MAX_DIM, _THREADS, _HEADS = 1024, 128, 2
_OCCUPANCY = 6
_BACKWARD_THREADS, _BACKWARD_OCCUPANCY = 256, 3


def cut_tables(shape: Sequence[int]) -> Cuts:
    """How cos and sin go with rows of shape (batch, tokens, ...)."""
    return (0 if shape[0] != 1 else None, 1, None)[-len(shape) :]


def _sharing(dim: int, pairs: int, itemsize: int, views: Iterable[View | None]) -> dict[str, Any]:
    """How the kernels' lanes share a head."""
    vec, given = VECTOR_BYTES // itemsize, [view for view in views if view]
    while vec > 1 and (
        pairs % vec
        or dim % vec
        or not all(
            v.dense_rows and v.alignment >= min(vec * v.itemsize, VECTOR_BYTES) for v in given
        )
    ):
        vec //= 2
    vectors = next_power_of_two((dim - pairs) // vec)
    lanes = min(vectors, 32)
    return {
        "VEC": vec,
        "LANES": lanes,
        "ITEMS": vectors // lanes,
        "HEADS": _HEADS if vectors == lanes else 1,
        "WHOLE": dim == 2 * pairs == 2 * vectors * vec,
    }


def _is_light(sharing: dict[str, Any], itemsize: int, views: Iterable[View | None]) -> bool:
    """Whether the kernel needs few enough registers for its usual occupancy."""
    narrow = all(view.itemsize <= itemsize for view in views if view)
    return sharing["WHOLE"] and sharing["ITEMS"] == 1 and narrow


@dataclass(frozen=True)
class QkNormRope(Op):
    q_eps: float
    k_eps: float
    rotary_dim: int | None

    name = "qk_norm_rope"
    inputs = ("q", "k", "cos", "sin", "q_weight", "k_weight")
    optional = ("q_weight", "k_weight")
    results = ("q_out", "k_out")
    in_place = {"q_out": ("q",), "k_out": ("k",)}
    differentiable = ("q", "k", "q_weight", "k_weight")
    saves = inputs
    row_wise = ("q", "k")

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        return (0, 1)

    def cut_with(self, name: str, shape: Sequence[int], rows: Sequence[int]) -> Cuts:
        return cut_tables(shape) if name in ("cos", "sin") else super().cut_with(name, shape, rows)

    def rotated(self, t: Arrays) -> int:
        """How many channels of a head are rotated."""
        return t.cos.shape[-1] if self.rotary_dim is None else self.rotary_dim

    def check(self, t: Arrays, caller: str = name) -> Outputs:
        checks.array("q", t.q, axes=AXES)
        checks.array("k", t.k, dtypes=(t.q.dtype,), axes=AXES)
        batch, tokens, _, dim = t.q.shape
        checks.array("k", t.k, shape=(batch, tokens, t.k.shape[2], dim), why="to match q")
        checks.number("the head size", dim, least=1, most=_MAX_DIM)
        checks.array("cos", t.cos, axes="..., tokens, width")
        width = t.cos.shape[-1]
        if t.cos.shape[:-1] not in [(batch, tokens), (1, tokens), (tokens,)]:
            raise ValueError(
                f"cos must have shape {(batch, tokens, width)}, or a batch of 1, to match q, "
                f"got {t.cos.shape}"
            )
        check_rotary_dim(self.rotary_dim, dim)
        if self.rotary_dim is None:
            if width % 2 or width > dim:
                raise ValueError(
                    f"cos must have an even width of at most {dim}, got {width}; "
                    "for one angle to each pair of channels, pass rotary_dim"
                )
        elif width != self.rotary_dim // 2 and width != self.rotary_dim:
            raise ValueError(
                f"cos must be {self.rotary_dim // 2} or {self.rotary_dim} wide to rotate "
                f"{self.rotary_dim} channels, got {width}"
            )
        checks.array("sin", t.sin, shape=t.cos.shape, why="to match cos")
        checks.per_column("q_weight", t.q_weight, t.q, "q")
        checks.per_column("k_weight", t.k_weight, t.k, "k")
        checks.number("q_eps", self.q_eps, least=0)
        checks.number("k_eps", self.k_eps, least=0)
        if self.rotary_dim is None:
            warn_if_ambiguous(caller, dim, width, whole=False, other="rope")
        return {"q_out": Spec(t.q.shape, t.q.dtype), "k_out": Spec(t.k.shape, t.k.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        (batch, tokens, _, dim), pairs, width = t.q.shape, self.rotated(t) // 2, t.cos.shape[-1]
        arrays = {name: getattr(t, name) for name in self.inputs + self.results}
        for name in ("cos", "sin"):
            arrays[name] = arrays[name].broadcast_to((batch, tokens, width))
        # The kernel reads both weights as one type. A missing one is never read.
        weights = [w for w in (t.q_weight, t.k_weight) if w] or [None]
        if weights[0] and weights[0].dtype != weights[-1].dtype:
            weights = [aligned(p, w, "float32") for w in weights]
        arrays.update(q_weight=weights[0], k_weight=weights[-1])
        sharing = _sharing(dim, pairs, t.q.itemsize, arrays.values())
        lanes, heads = sharing["LANES"], sharing["HEADS"]
        q_groups, k_groups = (ceil_div(x.shape[2], heads) for x in (t.q, t.k))
        count = batch * tokens * (q_groups + k_groups)
        p.launch(
            _kernel("qk_norm_rope"),
            ceil_div(count * lanes, _THREADS),
            _THREADS,
            occupancy=_OCCUPANCY if _is_light(sharing, t.q.itemsize, arrays.values()) else 1,
            **sharing,
            TABLE_SIDES=1 if width < 2 * pairs else 2,
            NORM_Q=t.q_weight is not None,
            NORM_K=t.k_weight is not None,
            INDEX="u32" if count * lanes < 2**31 else "u64",
            count=count,
            tokens=tokens,
            groups=q_groups + k_groups,
            q_groups=q_groups,
            pairs=pairs,
            per_channel=1 / dim,
            q_eps=self.q_eps,
            k_eps=self.k_eps,
            **arrays,
        )

    def backward(self, p: Plan, t: Arrays) -> None:
        self.turn_back(p, t, self.q_eps, t.q, t.q_weight, t.dq_out, t.dq, t.dq_weight)
        self.turn_back(p, t, self.k_eps, t.k, t.k_weight, t.dk_out, t.dk, t.dk_weight)

    def turn_back(
        self,
        p: Plan,
        t: Arrays,
        eps: float,
        x: View | None,
        weight: View | None,
        dy: View | None,
        dx: View | None,
        dweight: View | None,
        accumulate: bool = False,
    ) -> None:
        """Plan the gradients of q or of k. Of `t`, only the tables are read."""
        if dy is None or not (dx or dweight):
            for zero in filter(None, (dx, None if accumulate else dweight)):
                copy(p, None, zero)
            return
        (batch, tokens, heads, dim), pairs, width = dy.shape, self.rotated(t) // 2, t.cos.shape[-1]
        cos, sin = (table.broadcast_to((batch, tokens, width)) for table in (t.cos, t.sin))
        arrays = {"x": weight and x, "weight": weight, "dy": dy, "dx": dx, "cos": cos, "sin": sin}
        sharing = _sharing(dim, pairs, dy.itemsize, arrays.values())
        if weight:  # it reads two arrays, and has no registers for more heads
            sharing["HEADS"] = 1
        groups = ceil_div(heads, sharing["HEADS"])
        count, light = batch * tokens * groups, _is_light(sharing, dy.itemsize, arrays.values())
        blocks = ceil_div(count * sharing["LANES"], _BACKWARD_THREADS)
        if dweight:
            blocks = min(blocks, _BACKWARD_OCCUPANCY * p.device.multiprocessors)
        partials = dweight and p.empty((blocks, dim), "float32")
        p.launch(
            _backward,
            blocks,
            _BACKWARD_THREADS,
            shared=4 * sharing["VEC"] * _BACKWARD_THREADS if dweight else 0,
            occupancy=_BACKWARD_OCCUPANCY if light else 1,
            **sharing,
            TABLE_SIDES=1 if width < 2 * pairs else 2,
            INDEX="u32" if count < 2**31 else "u64",
            count=count,
            tokens=tokens,
            groups=groups,
            pairs=pairs,
            per_channel=1 / dim,
            eps=eps,
            partials=partials,
            **arrays,
        )
        if partials and dweight:
            plan_column_sum(p, partials, dweight, accumulate=accumulate)

    def _tables_numpy(self, t: Arrays) -> tuple[Floats, Floats, int]:
        cos, sin = (f32(table[..., None, :]) for table in (t.cos, t.sin))
        if cos.shape[-1] < (width := self.rotated(t)):
            cos, sin = np.tile(cos, 2), np.tile(sin, 2)
        return cos, sin, width

    def turn_back_numpy(
        self, t: Arrays, eps: float, x: Floats, weight: Floats | None, dy: Floats
    ) -> tuple[Floats, Floats]:
        """The gradients of q or k, and of its weight."""
        (cos, sin, width), dn = self._tables_numpy(t), f32(dy)
        low, high = np.split(dn[..., :width] * sin, 2, -1)
        dn[..., :width] = dn[..., :width] * cos + np.concatenate([high, -low], -1)
        if weight is None:
            return dn, f32(None)
        rstd = 1 / np.sqrt(row_mean(np.square(f32(x))) + eps)
        h, m = f32(x) * rstd, dn * f32(weight)
        return rstd * (m - h * row_mean(m * h)), column_sum(dn * h)

    def backward_numpy(self, t: Arrays) -> None:
        for x, weight, eps, dy, *outs in (
            (t.q, t.q_weight, self.q_eps, t.dq_out, t.dq, t.dq_weight),
            (t.k, t.k_weight, self.k_eps, t.dk_out, t.dk, t.dk_weight),
        ):
            found = (0, 0) if dy is None else self.turn_back_numpy(t, eps, x, weight, dy)
            for out, values in zip(outs, found, strict=True):
                put(out, values)

    def forward_numpy(self, t: Arrays) -> None:
        cos, sin, width = self._tables_numpy(t)
        for x, weight, eps, y in (
            (t.q, t.q_weight, self.q_eps, t.q_out),
            (t.k, t.k_weight, self.k_eps, t.k_out),
        ):
            n = f32(x)
            if weight is not None:
                n = n / np.sqrt(row_mean(n * n) + eps) * f32(weight)
            turned = np.concatenate([-n[..., width // 2 : width], n[..., : width // 2]], -1)
            n[..., :width] = n[..., :width] * cos + turned * sin
            put(y, n)


def qk_norm_rope(
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    *,
    q_eps: float = 1e-6,
    k_eps: float = 1e-6,
    rotary_dim: int | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Normalise each head of `q` and `k`, then rotate it.

    With h = rotary_dim / 2 and i < h:

        n = x / sqrt(mean(x**2) + eps) * weight
        y[i] = n[i] * cos[i] - n[i + h] * sin[i]
        y[i + h] = n[i + h] * cos[i + h] + n[i] * sin[i + h]

    Later channels are normalised but not rotated. Computes in float32 and rounds once.

    Args:
        q, k: Shapes (batch, tokens, heads, dim), with dim up to 1024. Head counts may differ.
        cos, sin: Shape (batch, tokens, width), (1, tokens, width) or (tokens, width), where width
            is 2h, or h if column i is also to serve as column i + h. They get no gradient.
        q_weight, k_weight: Shape (dim,). Without a weight, that array is not normalised.
        q_eps, k_eps: Keep a head of zeros finite.
        rotary_dim: How many channels to rotate. By default the tables' width. Give it with tables
            half a head wide, which `rope` reads another way: without it they warn, once.
        out: Where to write the results. They may be `q` and `k`.

    Returns:
        The new (q, k).

    Example:
        >>> x, cos, sin = np.float32([[[[1, 7]]]]), np.float32([[0, 0]]), np.float32([[1, 1]])
        >>> qk_norm_rope(x, x, cos, sin, np.float32([5, 10]), q_eps=0)
        (array([[[[-14.,   1.]]]], dtype=float32), array([[[[-7.,  1.]]]], dtype=float32))
    """
    options = QkNormRope.options(q_eps=q_eps, k_eps=k_eps, rotary_dim=rotary_dim)
    found = call(QkNormRope, (q, k, cos, sin, q_weight, k_weight), options, out)
    return found[0], found[1]


qk_norm_rope_forward, qk_norm_rope_backward = explicit(QkNormRope, qk_norm_rope)
