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
from corekernels.runtime.op import Arrays, Cuts, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import VECTOR_BYTES, Array, Spec, View, ceil_div

_kernel = kernels(__file__, "rope.cu")

_TOKEN_MAJOR = (0, 2, 1, 3)
_THREADS, _HEADS = 64, 2


class _Rotary(Op):
    inputs = ("q", "k", "cos", "sin")
    results = ("q_out", "k_out")
    differentiable = row_wise = ("q", "k")
    saves = ("cos", "sin")
    in_place = {"q_out": ("q",), "k_out": ("k",)}
    gradient_order = _TOKEN_MAJOR

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        return (0, 1, 2)

    def cut_with(self, name: str, shape: Sequence[int], rows: Sequence[int]) -> Cuts:
        if name not in ("cos", "sin"):
            return super().cut_with(name, shape, rows)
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
        if t.cos.shape[:-1] not in leads:
            raise ValueError(
                f"cos must have shape {(*leads[0], dim)}, or a batch of 1, to match q, "
                f"got {t.cos.shape}"
            )
        half, width = self.half(dim), t.cos.shape[-1]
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
            arrays[name] = table.broadcast_to((planes, batch, tokens, table.shape[-1]))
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
        for x, y in pairs:
            if y is None:
                continue
            half = self.half(y.shape[-1])
            cos, sin = (f32(table[..., None, :, :half]) for table in (t.cos, t.sin))
            if boundaries := self.boundaries():
                plane = np.searchsorted(boundaries, np.arange(half), "right")
                cos, sin = np.choose(plane, cos), np.choose(plane, sin)
            low, high, rest = np.split(np.broadcast_to(f32(x), y.shape), [half, 2 * half], -1)
            sin = sign * sin
            put(y, np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], -1))


@dataclass(frozen=True)
class Rope(_Rotary):
    rotary_dim: int | None

    name = "rope"

    def half(self, dim: int) -> int:
        check_rotary_dim(self.rotary_dim, dim)
        return (dim if self.rotary_dim is None else self.rotary_dim) // 2

    def check(self, t: Arrays) -> Outputs:
        outputs = super().check(t)
        if self.rotary_dim is None:
            dim, width = t.q.shape[-1], t.cos.shape[-1]
            warn_if_ambiguous(self.name, dim, width, whole=True, other="qk_norm_rope")
        return outputs


@dataclass(frozen=True)
class Qwen2VlMrope(_Rotary):
    sections: tuple[int, ...]

    name = "qwen2vl_mrope"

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
    found = call(Rope, (q, k, cos, sin), (rotary_dim,), out)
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
    found = call(Qwen2VlMrope, (q, k, cos, sin), (sections,), out)
    return found[0], found[1]


rope_forward, rope_backward = explicit(Rope, rope)
qwen2vl_mrope_forward, qwen2vl_mrope_backward = explicit(Qwen2VlMrope, qwen2vl_mrope)
