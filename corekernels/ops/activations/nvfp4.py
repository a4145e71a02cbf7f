"""NVFP4 for a batch of experts: SwiGLU with quantisation, and the way back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import Floats, f32, put, rounded
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import FLOATS, INDICES, Array, Spec, dtype_name, numpy_dtype

from .gated import GATES
from .packed import halves

_kernel = kernels(__file__, "nvfp4.cu")

GROUP = 16
_MAX_ELEMENTS = 2**34  # of one expert, padded: the kernels count within it in 32 bits
_THREADS, _GROUPS_PER_THREAD, _OCCUPANCY = 256, 4, 4
_BAD_SCALE = "global_scale must be positive and finite for an expert with rows, got {number:g}"

# The axes of each result from outermost to innermost in memory.
_CODES_ORDER, _SCALES_ORDER = (2, 0, 1), (5, 2, 4, 0, 1, 3)
_E2M1, _E4M3 = numpy_dtype("float4_e2m1fn"), numpy_dtype("float8_e4m3fn")


def _scales_shape(experts: int, rows: int, cols: int) -> tuple[int, ...]:
    """Also refuses a size that the kernels can't index."""
    row_tiles, column_tiles = (rows + 127) // 128, (cols + 63) // 64
    if row_tiles * column_tiles > _MAX_ELEMENTS // (128 * 64):
        raise ValueError(f"an expert must have at most 2**34 elements, got {rows} x {cols}")
    return 32, 4, row_tiles, 4, column_tiles, experts


def _check_per_expert(t: Arrays, experts: int) -> None:
    checks.array(
        "row_counts", t.row_counts, dtypes=INDICES, shape=(experts,), why="for the experts"
    )
    checks.array("global_scale", t.global_scale, dtypes=("float32",))
    shape = t.global_scale.shape
    if len(shape) > 1 or (shape and shape[0] != 1 and shape[0] != experts):
        raise ValueError(f"global_scale must have shape ({experts},) or one element, got {shape}")


def _common(p: Plan, t: Arrays) -> dict[str, Any]:
    codes = t.codes.permute(*_CODES_ORDER)
    return {
        "codes": codes,
        "scales": t.scales.permute(*_SCALES_ORDER),
        "counts": t.row_counts,
        "global_scale": t.global_scale.broadcast_to(codes.shape[:1]),
        "flag": p.error_flag(_BAD_SCALE),
        "DENSE_CODES": codes.dense_rows and codes.alignment >= 8,
    }


def _live(row_counts: Floats | None, rows: int) -> Floats:
    """Whether each row counts, in a shape that broadcasts to (experts, rows, groups, 16)."""
    counts = rows if row_counts is None else row_counts[:, None, None, None]
    return np.arange(rows)[:, None, None] < counts


def _global_scales(t: Arrays, live: Floats) -> Floats:
    """Checked as in nvfp4.cu, in a shape that broadcasts like `live`."""
    g = f32(t.global_scale).reshape(-1, 1, 1, 1)
    used = np.where(live.any(-3, keepdims=True), g, 1)
    if (bad := used[~((used >= checks.SMALLEST_NORMAL) & (used <= checks.LARGEST))]).size:
        raise OutOfBoundsError(_BAD_SCALE.format(number=bad[0]))
    return used


def _by_row(scales: Floats) -> Floats:
    """The tiled scales as a view of shape (experts, rows / 128, 4, 32, groups / 4, 4)."""
    return scales.transpose(5, 2, 1, 0, 4, 3)


@dataclass(frozen=True)
class SiluAndMulNvfp4(Op):
    zero_masked_rows: bool

    name = "silu_and_mul_nvfp4"
    inputs = ("x", "global_scale", "row_counts")
    optional = ("row_counts",)
    results = metrics = ("codes", "scales")
    reads_indices = True

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="experts, rows, 2 * hidden")
        experts, rows, width = t.x.shape
        if width == 0 or width % (2 * GROUP):
            raise ValueError(
                f"x must have a last axis that is a positive multiple of 32, got {t.x.shape}"
            )
        _check_per_expert(t, experts)
        return {
            "codes": Spec((rows, width // 4, experts), "uint8", _CODES_ORDER),
            "scales": Spec(_scales_shape(experts, rows, width // 2), "uint8", _SCALES_ORDER),
        }

    def forward(self, p: Plan, t: Arrays) -> None:
        (gate, up), common, experts = halves(t.x), _common(p, t), t.x.shape[0]
        scales = common["scales"]
        if not scales.size:
            return
        # A thread takes several groups once the grid has two waves. It never has more than six,
        # since a block costs time even if all its rows are masked.
        most = scales[0].size // _THREADS
        wave = _OCCUPANCY * p.device.multiprocessors / experts
        each = min(most, max(2 * wave, most // _GROUPS_PER_THREAD), 6 * wave)
        each = max(1, int(each))
        p.launch(
            _kernel("silu_and_mul_nvfp4"),
            experts * each,
            _THREADS,
            occupancy=_OCCUPANCY if gate.aligned and gate.itemsize == 2 else 2,
            gate=gate,
            up=up,
            blocks_each=each,
            DENSE_SCALES=scales.contiguous and scales.reshape(scales.size).aligned,
            ZERO_MASKED=self.zero_masked_rows,
            **common,
        )

    def forward_numpy(self, t: Arrays) -> None:
        (experts, rows, width), (gate, up) = t.x.shape, map(f32, halves(t.x))
        groups, live = width // (2 * GROUP), _live(t.row_counts, rows)
        y = rounded(GATES["Silu"](gate)[0] * up, t.x.dtype).reshape(experts, rows, groups, GROUP)
        y, g = np.where(live, y, 0), _global_scales(t, live)
        peak = np.abs(y).max(-1, keepdims=True)
        s = rounded(np.clip(g * (peak * np.float32(1 / 6)), 0, 448), _E4M3)
        scaled = y * np.where(s > 0, 1 / (s * (1 / g)), 0)
        codes = np.clip(scaled, -6, 6).astype(_E2M1).view(np.uint8)
        codes = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(experts, rows, width // 4)
        written = True if self.zero_masked_rows else live[..., 0]
        np.copyto(t.codes.transpose(_CODES_ORDER), codes, where=written)

        tiles = _by_row(t.scales)
        padded = np.zeros((experts, 128 * tiles.shape[1], 4 * tiles.shape[4]), np.uint8)
        scales = np.where(np.isfinite(peak), s.astype(_E4M3).view(np.uint8), 0x7F)
        padded[:, :rows, :groups] = np.where(live, scales, 0)[..., 0]
        put(tiles, padded.reshape(tiles.shape))


@dataclass(frozen=True)
class DequantizeNvfp4(Op):
    dtype: str

    name = "dequantize_nvfp4"
    inputs = ("codes", "scales", "global_scale", "row_counts")
    optional = ("row_counts",)
    results = ("y",)
    reads_indices = True

    def check(self, t: Arrays) -> Outputs:
        checks.one_of("dtype", self.dtype, FLOATS)
        checks.array("codes", t.codes, dtypes=("uint8",), axes="rows, hidden / 2, experts")
        rows, width, experts = t.codes.shape
        if width == 0 or width % (GROUP // 2):
            raise ValueError(
                f"codes must have a second axis that is a positive multiple of 8, "
                f"got {t.codes.shape}"
            )
        checks.array(
            "scales",
            t.scales,
            dtypes=("uint8", "float8_e4m3fn"),
            shape=_scales_shape(experts, rows, 2 * width),
            why="to match codes",
        )
        _check_per_expert(t, experts)
        return {"y": Spec((experts, rows, 2 * width), self.dtype)}

    def forward(self, p: Plan, t: Arrays) -> None:
        experts, rows, cols = t.y.shape
        each = (rows * cols // 8 + _THREADS - 1) // _THREADS
        kernel = _kernel("dequantize_nvfp4")
        p.launch(kernel, experts * each, _THREADS, y=t.y, blocks_each=each, **_common(p, t))

    def forward_numpy(self, t: Arrays) -> None:
        (experts, rows, cols), tiles = t.y.shape, _by_row(t.scales)
        groups, pairs = cols // GROUP, t.codes.transpose(_CODES_ORDER)
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(experts, rows, groups, GROUP)
        padded = tiles.reshape(experts, 128 * tiles.shape[1], 4 * tiles.shape[4])
        s = f32(padded[:, :rows, :groups, None].view(_E4M3))
        live = _live(t.row_counts, rows)
        y = f32(codes.view(_E2M1)) * (s / _global_scales(t, live))
        put(t.y, np.where(live, y, 0).reshape(t.y.shape))


def silu_and_mul_nvfp4(
    x: Array,
    global_scale: Array,
    row_counts: Array | None = None,
    *,
    zero_masked_rows: bool = True,
    out: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """Quantise `silu_and_mul(x)` to NVFP4, in the layout of Blackwell's grouped products.

    For each group y of 16 columns, with G the expert's global scale:

        s = E4M3(G * (max(abs(y)) * (1/6))),  code = E2M1(y * (1 / (s * (1/G))))

    Both conversions round to nearest even and saturate. If s is 0 the codes are zeros. A group
    that holds a NaN or an infinity gets the scale NaN.

    Args:
        x: Shape (experts, rows, 2 * hidden), with hidden a multiple of 16.
        global_scale: float32, shape (experts,) or one element. Usually 448 * 6 over the
            expert's largest magnitude. It must be positive and finite unless all the expert's
            rows are masked; see `check_errors`.
        row_counts: Integers of shape (experts,), read on the device. An expert's rows from its
            count on are masked: they are not read, and their scales are 0. None masks nothing.
        zero_masked_rows: If false, the codes of masked rows are not written, which saves their
            memory traffic.
        out: Where to write (codes, scales).

    Returns:
        (codes, scales), both uint8 with the experts outermost in memory. `codes` has shape
        (rows, hidden / 2, experts), with an even column in the low bits. `scales` has shape
        (32, 4, ceil(rows / 128), 4, ceil(hidden / 64), experts) and zeros as padding. The E4M3
        byte of row m and group c is `scales[m % 32, m % 128 // 32, m // 128, c % 4, c // 4]`.

    Example:
        >>> x = np.float32([[[32] * 16 + [3 / 16, -1 / 32] * 8]])  # y is 6, -1, 6, -1, ...
        >>> codes, scales = silu_and_mul_nvfp4(x, np.float32([1]))
        >>> hex(codes[0, 0, 0]), hex(scales[0, 0, 0, 0, 0, 0])
        ('0xa7', '0x38')
    """
    options = SiluAndMulNvfp4.options(zero_masked_rows=zero_masked_rows)
    found = call(SiluAndMulNvfp4, (x, global_scale, row_counts), options, out)
    return found[0], found[1]


def dequantize_nvfp4(
    codes: Array,
    scales: Array,
    global_scale: Array,
    row_counts: Array | None = None,
    *,
    dtype: Any = "float32",
    out: Array | None = None,
) -> Array:
    """Turn the results of `silu_and_mul_nvfp4` back into numbers.

        y = code * (s / G)

    Args:
        codes, scales: As `silu_and_mul_nvfp4` returns them. `scales` may be float8_e4m3fn.
        global_scale: The one that they were made with.
        row_counts: If given, masked rows are not read and come out as 0.
        dtype: Of the result: float32, float16 or bfloat16, as a name or a dtype.
        out: Where to write the result.

    Returns:
        An array of shape (experts, rows, hidden).

    Example:
        >>> x, one = np.float32([[[32] * 16 + [3 / 16, -1 / 32] * 8]]), np.float32([1])
        >>> dequantize_nvfp4(*silu_and_mul_nvfp4(x, one), one)[0, 0, :4]
        array([ 6., -1.,  6., -1.], dtype=float32)
    """
    arrays = (codes, scales, global_scale, row_counts)
    return call(DequantizeNvfp4, arrays, DequantizeNvfp4.options(dtype=dtype_name(dtype)), out)[0]
