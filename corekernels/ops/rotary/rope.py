"""Rotary position embeddings: the usual kind, and Qwen2-VL's with three position planes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.angles import check_rotary_dim, warn_if_ambiguous
from corekernels.ops.shared.host import f32, put
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays, Cuts, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import INDICES, VECTOR_BYTES, Array, Spec, View, ceil_div

_kernel = kernels(__file__, "rope.cu")

_TOKEN_MAJOR = (0, 2, 1, 3)
_THREADS, _HEADS = 64, 2
_BAD_POSITION = "each of positions must be a row of cos and sin, got {}"


class _Rotary(Op):
    interleaved: bool
    by_position: bool

    inputs = ("q", "k", "cos", "sin", "positions")
    optional = ("positions",)
    results = ("q_out", "k_out")
    differentiable = row_wise = ("q", "k")
    saves = inputs[2:]
    in_place = {"q_out": ("q",), "k_out": ("k",)}
    gradient_order = _TOKEN_MAJOR

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        return (0, 1, 2)

    def cut_with(self, name: str, shape: Sequence[int], rows: Sequence[int]) -> Cuts:
        if name == "positions":
            return (0 if shape[0] != 1 else None, 2)[-len(shape) :]
        if name not in ("cos", "sin"):
            return super().cut_with(name, shape, rows)
        if self.by_position:
            return (None, None)
        batch = 0 if len(shape) > 2 and shape[-3] != 1 else None
        return (None, batch, 2, None)[-len(shape) :]  # planes, batch, tokens, width

    def half(self, dim: int) -> int:
        return dim // 2

    def boundaries(self) -> tuple[int, int] | None:
        """The first columns that use the second and third planes, if the tables have planes."""
        return None

    def check(self, t: Arrays) -> Outputs:
        checks.array("q", t.q, axes="batch, heads, tokens, dim")
        checks.array("k", t.k, axes="batch, heads, tokens, dim")
        batch, _, tokens, dim = t.q.shape
        checks.array("k", t.k, shape=(batch, t.k.shape[1], tokens, dim), why="to match q")
        checks.array("cos", t.cos, axes="..., tokens, width")
        checks.array("sin", t.sin, shape=t.cos.shape, why="to match cos")
        planes = (3,) if self.boundaries() else ()
        leads = [(*planes, batch, tokens), (*planes, 1, tokens), *([] if planes else [(tokens,)])]
        if t.positions is not None:
            checks.array("cos", t.cos, axes="positions, width")
            checks.array("positions", t.positions, dtypes=INDICES)
            if t.positions.shape not in leads:
                raise ValueError(
                    f"positions must have shape {leads[0]}, or a batch of 1, to match q, "
                    f"got {t.positions.shape}"
                )
        elif t.cos.shape[:-1] not in leads:
            raise ValueError(
                f"cos must have shape {(*leads[0], dim)}, or a batch of 1, to match q, "
                f"got {t.cos.shape}"
            )
        half, width = self.half(dim), t.cos.shape[-1]
        if self.interleaved and width != half:  # wider ones repeat their angles in either order
            raise ValueError(
                f"with interleaved, cos must have one column for each of the {half} pairs, got "
                f"{width}; for partial rotary, pass rope's rotary_dim"
            )
        if width != half and width < 2 * half:
            raise ValueError(
                f"cos must be {half} or at least {2 * half} wide to rotate {2 * half} channels, "
                f"got {width}; for partial rotary, pass rope's rotary_dim"
            )
        return {
            n + "_out": Spec(x.shape, x.dtype, _TOKEN_MAJOR) for n, x in (("q", t.q), ("k", t.k))
        }

    def forward(self, p: Plan, t: Arrays) -> None:
        self._launch(p, t, 1.0, q=t.q, k=t.k, q_out=t.q_out, k_out=t.k_out)

    def backward(self, p: Plan, t: Arrays) -> None:
        self._launch(p, t, -1.0, q=t.dq_out, k=t.dk_out, q_out=t.dq, k_out=t.dk)

    def _launch(self, p: Plan, t: Arrays, sign: float, **arrays: View | None) -> None:
        outs = arrays["q_out"], arrays["k_out"]
        batch, _, tokens, dim = next(out for out in outs if out).shape
        half, boundaries = self.half(dim), self.boundaries()
        planes = 3 if boundaries else 1
        for name in ("cos", "sin"):
            table = getattr(t, name)
            arrays[name] = table.broadcast_to((planes, batch, *table.shape[-2:]))
        views = [view for view in arrays.values() if view]

        def fits(vec: int) -> bool:
            whole = all(edge % vec == 0 for edge in (half, dim, *(boundaries or ())))
            return whole and all(
                view.dense_rows and view.alignment >= min(vec * view.itemsize, VECTOR_BYTES)
                for view in views
            )

        widest = VECTOR_BYTES // next(out for out in outs if out).itemsize
        vec = next((v for v in (8, 4, 2) if v <= widest and fits(v)), 1)
        q_groups, k_groups = (ceil_div(out.shape[1], _HEADS) if out else 0 for out in outs)
        vectors = (dim - half) // vec
        count = batch * tokens * (q_groups + k_groups) * vectors
        second, third = boundaries or (0, 0)
        p.launch(
            _kernel("rope"),
            ceil_div(count, _THREADS),
            _THREADS,
            VEC=vec,
            HEADS=_HEADS,
            PLANES=planes > 1,
            INTERLEAVED=self.interleaved,
            positions=t.positions and t.positions.broadcast_to((batch, tokens)),
            bad_position=t.positions and p.error_flag(_BAD_POSITION),
            INDEX="u32" if count < 2**31 else "u64",
            count=count,
            tokens=tokens,
            groups=q_groups + k_groups,
            q_groups=q_groups,
            vectors=vectors,
            pairs=half,
            second=second,
            third=third,
            sign=sign,
            **arrays,  # type: ignore[arg-type]
        )

    def forward_numpy(self, t: Arrays) -> None:
        self._rotate(t, 1, (t.q, t.q_out), (t.k, t.k_out))

    def backward_numpy(self, t: Arrays) -> None:
        self._rotate(t, -1, (t.dq_out, t.dq), (t.dk_out, t.dk))

    def _rotate(self, t: Arrays, sign: int, *pairs: tuple[Any, Any]) -> None:
        tables, at = (t.cos, t.sin), t.positions
        if at is not None:
            if (bad := at[(at < 0) | (at >= len(t.cos))]).size:
                raise OutOfBoundsError(_BAD_POSITION.format(bad[0]))
            tables = t.cos[at], t.sin[at]
        for x, y in pairs:
            if y is None:
                continue
            half = self.half(y.shape[-1])
            cos, sin = (f32(table[..., None, :, :half]) for table in tables)
            if boundaries := self.boundaries():
                plane = np.searchsorted(boundaries, np.arange(half), "right")
                cos, sin = np.choose(plane, cos), np.choose(plane, sin)
            values, sin = np.array(np.broadcast_to(f32(x), y.shape)), sign * sin
            low, high = values[..., :half], values[..., half : 2 * half]
            if self.interleaved:
                low, high = values[..., : 2 * half : 2], values[..., 1 : 2 * half : 2]
            low[...], high[...] = low * cos - high * sin, high * cos + low * sin
            put(y, values)


@dataclass(frozen=True)
class Rope(_Rotary):
    rotary_dim: int | None
    interleaved: bool
    by_position: bool

    name = "rope"
    reads_indices = True

    def half(self, dim: int) -> int:
        check_rotary_dim(self.rotary_dim, dim)
        return (dim if self.rotary_dim is None else self.rotary_dim) // 2

    def check(self, t: Arrays) -> Outputs:
        outputs = super().check(t)
        if self.rotary_dim is None and not self.interleaved:
            dim, width = t.q.shape[-1], t.cos.shape[-1]
            warn_if_ambiguous(self.name, dim, width, whole=True, other="qk_norm_rope")
        return outputs


@dataclass(frozen=True)
class Qwen2VlMrope(_Rotary):
    sections: tuple[int, ...]

    name = "qwen2vl_mrope"
    interleaved = by_position = False

    def half(self, dim: int) -> int:
        if sum(self.sections) != dim // 2:
            raise ValueError(f"sections must sum to {dim // 2}, half a head, got {self.sections}")
        return dim // 2

    def boundaries(self) -> tuple[int, int]:
        if len(self.sections) != 3 or min(self.sections) < 0:
            raise ValueError(f"sections must be three sizes, got {self.sections}")
        return self.sections[0], self.sections[0] + self.sections[1]


def rope(
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Rotate each head of `q` and `k` by its token's angles. With h = rotary_dim / 2 and i < h:

        y[i] = x[i] * cos[i] - x[i + h] * sin[i]
        y[i + h] = x[i + h] * cos[i] + x[i] * sin[i]

    Args:
        q, k: Shapes (batch, heads, tokens, dim). Their head counts may differ.
        cos, sin: Shape (batch, tokens, width), (1, tokens, width) or (tokens, width), where width
            is h or at least 2h. Only the first h columns are read. They get no gradient.
        positions: Integers of shape (batch, tokens), (1, tokens) or (tokens,). The tables then
            have shape (positions, width), and each token takes the row of its position.
        interleaved: Whether channel 2i turns with 2i + 1, by angle i. The width must then be h.
        rotary_dim: How many channels to rotate; the rest pass through. By default all, or all
            but the last of an odd `dim`. Give it with tables half a head wide, which
            `qk_norm_rope` reads another way: without it they warn, once.
        out: Where to write the results. They may be `q` and `k`.

    Returns:
        The rotated (q, k), in their own dtypes, laid out as (batch, tokens, heads, dim) in memory.

    Example:
        >>> q = np.float32([[[[1, 2]]]])
        >>> rope(q, q, np.float32([[0]]), np.float32([[1]]))[0]
        array([[[[-2.,  1.]]]], dtype=float32)
    """
    options = Rope.options(
        rotary_dim=rotary_dim, interleaved=interleaved, by_position=positions is not None
    )
    found = call(Rope, (q, k, cos, sin, positions), options, out)
    return found[0], found[1]


def qwen2vl_mrope(
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    *,
    sections: Sequence[int],
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """`rope` with separate positions for time, height and width, as Qwen2-VL has.

    Args:
        q, k, out: As in `rope`.
        cos, sin: Shape (3, batch, tokens, width) or (3, 1, tokens, width).
        sections: How many of the dim / 2 angles come from each of the three planes, in order.

    Returns:
        The rotated (q, k), as in `rope`.

    Example:
        >>> q = np.float32([[[[1, 2]]]])
        >>> cos, sin = np.float32([[1, 0, 1], [0, 1, 0]]).reshape(2, 3, 1, 1, 1)
        >>> qwen2vl_mrope(q, q, cos, sin, sections=(0, 1, 0))[0]
        array([[[[-2.,  1.]]]], dtype=float32)
    """
    found = call(Qwen2VlMrope, (q, k, cos, sin, None), Qwen2VlMrope.options(sections=sections), out)
    return found[0], found[1]


rope_forward, rope_backward = explicit(Rope, rope)
qwen2vl_mrope_forward, qwen2vl_mrope_backward = explicit(Qwen2VlMrope, qwen2vl_mrope)
