"""Casts to and from FP8, and the row ops that write it themselves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.activations.packed import SiluAndMul
from corekernels.ops.norms.rms_norm import RmsNorm
from corekernels.ops.shared import fp8
from corekernels.ops.shared.host import Floats, put
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import FLOATS, Array, Spec, dtype_name


def _coded(x: Spec, block: fp8.Block) -> Outputs:
    return {"codes": Spec(x.shape, fp8.E4M3), "scales": fp8.scales_of("x", x, block)}


def _put_coded(t: Arrays, x: Floats, block: fp8.Block) -> None:
    t.codes.view(np.uint8)[...], t.scales[...] = fp8.quantize_numpy(x, block)


@dataclass(frozen=True)
class QuantizeFp8(Op):
    block: tuple[int, ...] | None

    name = "quantize_fp8"
    inputs = ("x",)
    results = ("codes", "scales")

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x)
        return _coded(t.x, self.block)

    def forward(self, p: Plan, t: Arrays) -> None:
        fp8.quantize(p, t.x, t.codes, t.scales, self.block)

    def forward_numpy(self, t: Arrays) -> None:
        _put_coded(t, t.x, self.block)


@dataclass(frozen=True)
class DequantizeFp8(Op):
    block: tuple[int, ...] | None
    dtype: str

    name = "dequantize_fp8"
    inputs = ("codes", "scales")
    results = ("y",)

    def check(self, t: Arrays) -> Outputs:
        checks.one_of("dtype", self.dtype, FLOATS)
        fp8.check_coded(self.inputs, t.codes, t.scales, self.block)
        return {"y": Spec(t.codes.shape, self.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        fp8.dequantize(p, t.codes, t.scales, t.y, self.block)

    def forward_numpy(self, t: Arrays) -> None:
        put(t.y, fp8.dequantize_numpy(t.codes, t.scales, self.block))


class _WritingFp8(Op):
    """A row op whose result `y` leaves its kernel as codes."""

    results = ("codes", "scales")

    def plain(self) -> Any:
        raise NotImplementedError

    def check(self, t: Arrays) -> Outputs:
        return _coded(self.plain().check(t)["y"], fp8.STRIP)

    def forward(self, p: Plan, t: Arrays) -> None:
        output = fp8.coded_output(t.codes, t.scales, t.x.dtype)
        self.plain().forward(p, self.inputs_with(t, y=output.pop("y"), rstd=None), **output)

    def forward_numpy(self, t: Arrays) -> None:
        y = np.empty(t.codes.shape, t.x.dtype)
        self.plain().forward_numpy(self.inputs_with(t, y=y, rstd=None))
        _put_coded(t, y, fp8.STRIP)


@dataclass(frozen=True)
class RmsNormFp8(_WritingFp8):
    eps: float
    offset: float
    round_before_weight: bool

    name = "rms_norm_fp8"
    inputs = ("x", "weight")
    optional = ("weight",)

    def plain(self) -> RmsNorm:
        return RmsNorm(self.eps, self.offset, self.round_before_weight)


class SiluAndMulFp8(_WritingFp8):
    name = "silu_and_mul_fp8"
    inputs = ("x",)

    def plain(self) -> SiluAndMul:
        return SiluAndMul(enable_pdl=True)


def quantize_fp8(x: Array, *, block: tuple[int, int] | None = None) -> tuple[Array, Array]:
    """Round to E4M3, with a scale for each row or block.

        scale = max(max(abs(x)) / 448, 2**-80),  code = E4M3(x / scale)

    The maximum is of the block's finite values, and the others become NaN. There is no gradient.

    Args:
        x: Shape (..., columns).
        block: The rows and columns that share a scale, such as (1, 128) or (128, 128). The last
            blocks may be partial. By default each row is one.

    Returns:
        (codes, scales). The codes are shaped like `x`, in float8_e4m3fn; CuPy, which lacks that,
        gets uint8. The scales are float32, of shape (..., blocks down, blocks across).

    Example:
        >>> codes, scales = quantize_fp8(np.float32([[896, -3]]))
        >>> codes.astype("float32").tolist(), scales.tolist()
        ([[448.0, -1.5]], [[2.0]])
    """
    codes, scales = call(QuantizeFp8, (x,), QuantizeFp8.options(block=block))
    return codes, scales


def dequantize_fp8(
    codes: Array,
    scales: Array,
    *,
    block: tuple[int, int] | None = None,
    dtype: Any = "float32",
    out: Array | None = None,
) -> Array:
    """Each code times its block's scale.

    Args:
        codes, scales, block: As in `quantize_fp8`. The codes may be given as uint8.
        dtype: That of the result.
        out: Where to write the result.

    Example:
        >>> dequantize_fp8(*quantize_fp8(np.float32([[896, 17]])))
        array([[896.,  16.]], dtype=float32)
    """
    options = DequantizeFp8.options(block=block, dtype=dtype_name(dtype))
    return call(DequantizeFp8, (codes, scales), options, out)[0]


def rms_norm_fp8(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Array, Array]:
    """`quantize_fp8(rms_norm(...), block=(1, 128))` in one pass.

    Example:
        >>> rms_norm_fp8(np.float32([[1, 7]]), np.float32([5, 320]), eps=0)[1]
        array([[1.]], dtype=float32)
    """
    options = RmsNormFp8.options(eps=eps, offset=offset, round_before_weight=round_before_weight)
    codes, scales = call(RmsNormFp8, (x, weight), options)
    return codes, scales


def silu_and_mul_fp8(x: Array) -> tuple[Array, Array]:
    """`quantize_fp8(silu_and_mul(x), block=(1, 128))` in one pass.

    Example:
        >>> silu_and_mul_fp8(np.float32([[32, 28]]))[1]
        array([[2.]], dtype=float32)
    """
    codes, scales = call(SiluAndMulFp8, (x,), ())
    return codes, scales
