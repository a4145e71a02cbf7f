"""What the dense layers share: their operands, and the choice between our product and cuBLAS."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from corekernels.ops.shared import product
from corekernels.ops.shared.copy import copy, operand
from corekernels.ops.shared.fp8 import DOUBLE, Coded, both_lefts, cast_weight, coded, product_numpy
from corekernels.ops.shared.host import Floats, column_sum, f32, rounded
from corekernels.ops.shared.product import SQUARE, TERMS
from corekernels.ops.shared.product import Term as Term
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.op import Arrays, Op
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import FLOATS, Spec, View, ceil_div, numpy_dtype, round_up

_kernel = kernels(__file__, "matrices.cu")

Operand = View | Coded

# cuBLAS has tiles of many sizes and we have one. These say how many steps of 64 terms our last,
# partly idle wave may waste: those that a launch costs, and a share of the useful ones.
_STEPS_OF_A_LAUNCH = 6
_STEPS_OF_A_CALL = 28  # of cuBLAS on the host, which limits models with LoRA or changing sizes
SHARE_IF_FUSED, _SHARE_IF_PLAIN = 0.15, 0.04
_LEAST_BUSY = 0.85  # the share of the card that a layer's weight gradients must fill


def matrix(p: Plan, x: View, dtype: str, axes: int = 1) -> View:
    """`x` as an operand in `dtype`, whose columns are its last `axes` axes."""
    rows, cols = math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:])
    if x.contiguous:
        return operand(p, x.reshape(rows, cols), dtype)
    if axes == 1 and x.merged(keep=1).ndim == 2:
        return operand(p, x.merged(keep=1), dtype)
    whole = p.empty(x.shape, dtype)
    copy(p, x, whole)
    return whole.reshape(rows, cols).read_only()


def worth_fusing(
    p: Plan,
    lefts: Sequence[View],
    rights: Sequence[View],
    columns: int,
    share: float,
    term: Term | None = None,
    *,
    halves: bool = False,
) -> bool:
    """Whether our product can read these, and fills the card with a result this wide.

    The operands are left[rows, terms] and right[terms, any], and the terms add up over `lefts`.
    `halves` counts on a last wave that may be half as long, which is tuned for `store_product`.
    """
    if term:
        lefts, rights = [*lefts, term.left], [*rights, *term.rights]
    for group in (lefts, [right.T for right in rights]):
        flipped = [view.T for view in group]
        if not (product.suits(p.device, *group) or product.suits(p.device, *flipped)):
            return False
    rows, clusters = lefts[0].shape[0], p.device.multiprocessors // 2
    steps = sum(ceil_div(left.shape[1], TERMS) for left in lefts)
    useful = rows * columns / (SQUARE * SQUARE * clusters)
    parts = 1 + halves
    waves, busy = product.waves([(rows, columns)], clusters, parts), False
    if rows % SQUARE:  # such counts change at each step, and the mean keeps to one plan for them
        waves, busy = max(useful + 0.5 / parts, 1 / parts), halves and useful >= 0.5
    allowed = _STEPS_OF_A_CALL * len(rights) if term or busy else _STEPS_OF_A_LAUNCH
    return (waves - useful * (1 + share)) * steps <= allowed


def takes_tiles(*matrices: View) -> bool:
    """Whether an epilogue can read or write these, 8 columns at a time."""
    return all(m.ndim == 2 and m.aligned and m.shape[1] % 8 == 0 for m in matrices)


def _finish(p: Plan, sums: View, addend: View | None, y: View) -> None:
    """y = the float32 matrix `sums` + `addend`."""
    is_bias = addend is not None and addend.ndim < y.ndim
    arrays: Any = {"sums": sums.split(0, *y.shape[:-1]).read_only(), "y": y}
    arrays["addend"] = addend.read_only() if addend and not is_bias else None
    bias = {"bias": addend if is_bias else None}
    launch_rows(p, _kernel("linear_add_bias"), y, mode="split", parameters=bias, **arrays)


def _multiply_fp8(
    p: Plan, pairs: Sequence[Any], y: View, addend: View | None, term: Term | None
) -> None:
    lefts, flat = [left for left, _ in pairs], y.merged(keep=1)
    rights = [r if isinstance(r, Coded) else coded(p, r, right=True) for _, r in pairs]
    extra, dtype = addend and addend.broadcast_to(y.shape).merged(keep=1), lefts[0].dtype
    late = term if dtype == "float32" else None
    if y.dtype == "float32":
        direct = addend is None or addend is y
    else:
        direct = y.dtype == dtype and (
            extra is None or (extra.dtype == dtype and takes_tiles(extra))
        )
    if direct and takes_tiles(flat) and not late:
        arrays: Any = {"y": flat, "addend": extra and extra.read_only()}
        product.launch_fp8_product(p, None, lefts, rights, term, **arrays)
        return
    sums = p.empty((lefts[0].shape[0], round_up(y.shape[-1], 8)), "float32")[:, : y.shape[-1]]
    product.launch_fp8_product(p, None, lefts, rights, None if late else term, y=sums, addend=None)
    if late:
        p.product(late.left, late.rights[0], sums, beta=1.0, tf32=True)
    _finish(p, sums, addend, y)


def multiply(
    p: Plan,
    lefts: Sequence[Any],
    rights: Sequence[Any],
    y: View,
    addend: View | None = None,
    *,
    tf32: bool = True,
    term: Term | None = None,
    ours: bool = False,
) -> None:
    """y = the sum of each left @ right, plus `addend`: y itself, an array like it, or a bias.

    The operands come from `matrix`. Where the left ones are `Coded`, the right ones may be, or
    else are cast here. The leading axes of `y` are the rows. With `ours`, even a plain product
    avoids cuBLAS where it can.
    """
    pairs = [pair for pair in zip(lefts, rights, strict=True) if pair[0].shape[1]]
    count = len(pairs)
    pairs += [(term.left, term.rights[0])] if term else []
    if not (y.size and pairs):
        if addend is not y:
            copy(p, addend and addend.broadcast_to(y.shape), y)
        return
    if isinstance(pairs[0][0], Coded):
        _multiply_fp8(p, pairs[:count], y, addend, term)
        return
    (lefts, rights), flat = zip(*pairs, strict=True), y.merged(keep=1)
    is_bias = addend is not None and addend.ndim < y.ndim
    extra = addend and addend.broadcast_to(y.shape).merged(keep=1)
    direct = flat.ndim == 2 and y.dtype in (lefts[0].dtype, "float32")
    # cuBLAS would need a pass for an addend other than y, and for each further pair.
    saves_a_pass = y.itemsize == 2 and (ours or len(pairs) > 1 or (extra and addend is not y))
    alike = extra is None or (extra.dtype == y.dtype and takes_tiles(extra))
    share = SHARE_IF_FUSED if is_bias else _SHARE_IF_PLAIN
    fits = direct and saves_a_pass and alike and takes_tiles(flat)
    operands = lefts[:count], rights[:count]
    if fits and worth_fusing(p, *operands, flat.shape[1], share, term, halves=True):
        product.store_product(p, lefts, rights, flat, extra)
        return

    direct = direct and flat.dense_rows and (flat.shape[0] == 1 or flat.strides[0] >= flat.shape[1])
    direct = direct and not is_bias and (addend is None or addend.dtype == y.dtype)
    sums = flat if direct else p.empty((lefts[0].shape[0], y.shape[-1]), "float32")
    if direct and addend is not None and addend is not y:
        copy(p, addend, y)
    for at, (left, right) in enumerate(pairs):
        p.product(left, right, sums, beta=float(at > 0 or (direct and bool(addend))), tf32=tf32)
    if not direct:
        _finish(p, sums, addend, y)


class _Gradient(NamedTuple):
    """out = left @ right, plus `onto`."""

    left: Any
    right: Any
    out: View
    onto: View | None


def _store_together(p: Plan, gradients: Sequence[_Gradient]) -> bool:
    """Plan these together, if that suits them. No count of tokens changes whether it does."""
    lefts, rights, ys, ontos = zip(*gradients, strict=True)
    if not all(isinstance(x, View) and x.dtype == y.dtype for x in (*lefts, *rights) for y in ys):
        return False
    if not (product.suits(p.device, *(left.T for left in lefts), *rights) and takes_tiles(*ys)):
        return False
    clusters = p.device.multiprocessors // 2
    waves = product.waves([y.shape for y in ys], clusters, 2)
    busy = sum(y.size for y in ys) >= _LEAST_BUSY * waves * clusters * SQUARE * SQUARE
    if suited := busy and all(ontos) == any(ontos):
        product.store_products(p, lefts, rights, ys, all(ontos))
    return suited


def _find_weight_gradients(p: Plan, groups: Sequence[Sequence[_Gradient]], tf32: bool) -> None:
    """Each group is an op's, and all have the same tokens."""
    if len(groups) > 1 and _store_together(p, [each for group in groups for each in group]):
        return
    for group in groups:
        if not _store_together(p, group):
            for left, right, out, onto in group:
                multiply(p, [left], [right], out, onto, tf32=tf32)


class Dense(Op):
    """An op of linear layers on `x`. It lists their parameters in `accumulates`."""

    tf32 = True
    fp8 = False
    """Whether the products with the layers' weights, and for their gradients, are in FP8."""
    adapted: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For each extra of low_rank.py, the prefixes of the layers that may have factors."""

    def product_dtype(self, t: Arrays) -> str:
        return str(t.x.dtype)

    def left(self, p: Plan, x: View, span: int = DOUBLE) -> Operand:
        return coded(p, x, span=span) if self.fp8 else x

    def right(self, p: Plan, x: View) -> Operand:
        """For an operand that several products share."""
        return coded(p, x, right=True) if self.fp8 else x

    def lefts(self, p: Plan, dy: View, straight: Any, flipped: Any) -> tuple[Any, Any]:
        """dy and dy.T, or None for one that is not wanted."""
        if self.fp8 and straight and flipped:
            return both_lefts(p, dy)
        return self.left(p, dy) if straight else None, self.left(p, dy.T) if flipped else None

    def weight(self, p: Plan, t: Arrays, name: str, *, back: bool = False) -> Any:
        """A weight as a matrix. Forward multiplies by its transpose, and backward by itself."""
        dtype = self.product_dtype(t)
        values = functools.partial(matrix, p, getattr(t, name), dtype)
        if not self.fp8:
            return values()
        cast = cast_weight(p, t, name, dtype, values, transposed=not back, again=back)
        return cast if back else cast.T

    def host_product(self, left: Floats, right: Floats, span: int = DOUBLE) -> Floats:
        return product_numpy(left, right, (span, DOUBLE)) if self.fp8 else left @ right

    def weight_gradients(self, p: Plan, t: Arrays, **layers: tuple[Operand, Operand]) -> None:
        """dy.T @ x of each weight's pair, if that gradient is wanted."""
        group = []
        for name, (left, right) in layers.items():
            out, onto = self.gradient_of(t, name)
            if out:
                group.append(_Gradient(left, right, out, onto))
        if group:
            p.join(_find_weight_gradients, group, self.tf32)

    def bias_gradient(self, p: Plan, t: Arrays, name: str, dy: View) -> None:
        out, onto = self.gradient_of(t, name)
        if out:
            kernel = _kernel("bias_gradient")
            more: Any = {"dy": dy.read_only()}
            launch_rows(
                p, kernel, dy, mode="split", totals={"dbias": out}, accumulate=bool(onto), **more
            )

    def gradient_of(self, t: Arrays, name: str) -> tuple[View | None, View | None]:
        """Where a parameter's gradient goes, and that array again if the gradient adds to it."""
        onto = getattr(t, "onto_" + name)
        return onto or getattr(t, "d" + name), onto

    def wants(self, t: Arrays, name: str) -> bool:
        return getattr(t, "d" + name) is not None or getattr(t, "onto_" + name) is not None

    def put_gradient(self, t: Arrays, name: str, values: Floats) -> None:
        """On the host."""
        if (onto := getattr(t, "onto_" + name)) is not None:
            onto[...] = f32(onto) + values
        elif (out := getattr(t, "d" + name)) is not None:
            out[...] = values

    def put_layer_gradients(self, t: Arrays, prefix: str, dy: Floats, x: Floats) -> None:
        if self.wants(t, prefix + "weight"):
            self.put_gradient(t, prefix + "weight", self.host_product(dy.T, x))
        if prefix + "bias" in self.inputs and self.wants(t, prefix + "bias"):
            self.put_gradient(t, prefix + "bias", column_sum(dy))

    def host_matrix(self, t: Arrays, x: Floats, axes: int = 1) -> Floats:
        """`matrix` on the host, in float32. A float32 array is not copied."""
        dtype = numpy_dtype(self.product_dtype(t))
        x = np.asarray(x, np.float32) if x.dtype == dtype else rounded(x, dtype)
        return x.reshape(math.prod(x.shape[:-axes]), math.prod(x.shape[-axes:]))


class Autocasting(Dense):
    """The same with an option that gives the products another dtype than the arrays'."""

    compute_dtype: str | None

    autocast = "compute_dtype"

    def product_dtype(self, t: Arrays) -> str:
        return self.compute_dtype or str(t.x.dtype)

    def check_parameter(
        self, t: Arrays, name: str, shape: Sequence[int] | None = None, why: str = ""
    ) -> None:
        spec: Spec | None = getattr(t, name)
        axes = "out_features, in_features" if name.endswith("weight") else "out_features"
        checks.one_of("compute_dtype", self.compute_dtype, (*FLOATS, None))
        checks.array(name, spec, axes=axes, shape=shape, why=why)
        if spec and self.compute_dtype is None and spec.dtype != t.x.dtype:
            raise TypeError(
                f"{name} must be {t.x.dtype} like x, got {spec.dtype}; "
                "to mix dtypes, give compute_dtype or use autocast"
            )
