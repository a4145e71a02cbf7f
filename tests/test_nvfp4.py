"""NVFP4's codes, scales and layout, to the bit."""

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.adapters.flashinfer import silu_and_mul_scaled_nvfp4_experts_quantize
from corekernels.runtime.phantom import Phantom
from corekernels.runtime.views import FLOATS, numpy_dtype
from tests import nvfp4
from tests.emulator import emulating
from tests.harness import BF16, F32, Placed, assert_same_bits
from tests.nvrtc import compile_source
from tests.planning import Recorder
from tests.targets import from_torch, to_torch

ONE = np.float32([1])


def giving(y, dtype=F32):
    """An x for which silu_and_mul is exactly y: silu(32) is 32."""
    y = np.float32(y)
    return np.concatenate([np.full_like(y, 32), y / 32], -1).astype(numpy_dtype(dtype))


def quantize(target, x, global_scale, counts=None, **options):
    counts = np.int32([x.shape[1]] * len(x) if counts is None else counts)
    found = ck.silu_and_mul_nvfp4(*map(target.put, (x, global_scale, counts)), **options)
    return [target.get(array) for array in found]


def activations(dtype, *shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 3, (*shape[:-1], 1))
    return x.astype(numpy_dtype(dtype))


@pytest.mark.parametrize(("global_scale", "scale"), [(1, 0x38), (448, 0x7E)])
def test_a_worked_example(target, global_scale, scale):
    y = [0, 0.25, 0.5, 0.75, 1, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.1, -0.75, -2.5, -5, -6]
    codes, scales = quantize(target, giving([[y]], BF16), np.float32([global_scale]))
    assert codes.tobytes().hex(" ") == "00 21 22 44 66 87 ca fe"
    assert scales.flat[0] == scale == scales.sum()


@pytest.mark.parametrize("dtype", FLOATS)
def test_quantises_its_own_silu_and_mul_to_the_bit(target, dtype):
    x = activations(dtype, 3, *((4000, 512) if target.name == "cupy" else (140, 256)))
    y = target.get(ck.silu_and_mul(target.put(x)))
    global_scale = np.float32([1, 2688 / np.abs(y[1].astype(F32)).max(), 30000])
    assert_same_bits(quantize(target, x, global_scale), nvfp4.quantize(y, global_scale))


def around_ties(table):
    middles = (table[1:] + table[:-1]) / 2
    return np.concatenate([table, middles, *(np.nextafter(middles, to) for to in (0, np.inf))])


@pytest.mark.parametrize("arch", [90, 100])
def test_codes_round_to_nearest_even_on_both_sides_of_every_tie(target, arch):
    y = np.zeros((1, 29, 16), F32)
    y[..., 0], y[..., 1], y[..., 2] = 6, around_ties(nvfp4.E2M1), -around_ties(nvfp4.E2M1)
    y[0, 0, 3] = -0.0
    with emulating(arch):
        assert_same_bits(quantize(target, giving(y), ONE), nvfp4.quantize(y, ONE))


def test_scales_round_to_nearest_even_underflow_and_saturate(target):
    # Each expert's global scale is what gets rounded, since 6 * (1/6) is 1 in float32.
    global_scale = np.float32([*around_ties(nvfp4.E4M3)[1:], 464, 1e6, 1e-20])
    y = np.tile(np.linspace(-6, 6, 16, dtype=F32), (len(global_scale), 1, 1))
    codes, scales = quantize(target, giving(y), global_scale)
    assert_same_bits((codes, scales), nvfp4.quantize(y, global_scale))
    assert list(scales[0, 0, 0, 0, 0, -3:]) == [0x7E, 0x7E, 0]
    assert not (codes[..., -1] & 0x77).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_group_that_is_not_finite_dequantises_to_nan(target, bad):
    y = np.full((1, 1, 32), 6.0)
    y[..., 20] = bad
    found = quantize(target, giving(y, BF16), ONE)
    back = target.get(ck.dequantize_nvfp4(*map(target.put, (*found, ONE))))
    np.testing.assert_array_equal(back[0, 0], [6] * 16 + [np.nan] * 16)


@pytest.mark.parametrize("bad", [-2, 0, np.inf, np.nan])
def test_a_bad_global_scale_is_reported_unless_its_expert_has_no_rows(target, bad):
    x, good, mixed = giving(np.full((2, 1, 32), 6), BF16), np.float32([1, 1]), np.float32([1, bad])

    def back(found, global_scale, counts):
        arrays = (*found, global_scale, np.int32(counts))
        return target.get(ck.dequantize_nvfp4(*map(target.put, arrays)))[:, 0, 0]

    np.testing.assert_array_equal(back(quantize(target, x, mixed, [1, 0]), mixed, [1, 0]), [6, 0])
    ck.check_errors()
    for op, scales in (("silu_and_mul", (mixed, good)), ("dequantize", (good, mixed))):
        with pytest.raises(ck.OutOfBoundsError, match=f"{op}_nvfp4: global_scale .* got {bad}"):
            found = back(quantize(target, x, scales[0]), scales[1], [1, 1])
            np.testing.assert_array_equal(found, [6, np.nan])
            ck.check_errors()


@pytest.mark.parametrize(
    ("zero_masked_rows", "layout"), [(True, None), (False, None), (False, "offset")]
)
def test_padding_and_masked_scales_end_up_zero_and_masked_rows_are_not_read(
    target, zero_masked_rows, layout
):
    counts, x = np.int32([3, 0, 130]), activations(BF16, 3, 131, 96)
    y, masked = target.get(ck.silu_and_mul(target.put(x))), np.arange(131)[:, None] >= counts
    x[masked.T] = np.nan
    codes, scales = nvfp4.quantize(y, ONE, counts)
    if not zero_masked_rows:
        codes = np.where(masked[:, None], np.uint8(0xFF), codes)

    orders = ((2, 0, 1), (5, 2, 4, 0, 1, 3))
    buffers = [
        Placed(target, np.full_like(like, 0xFF).transpose(order), layout or "dense")
        for like, order in zip((codes, scales), orders, strict=True)
    ]
    out = [b.array.transpose(np.argsort(o).tolist()) for b, o in zip(buffers, orders, strict=True)]
    found = quantize(target, x, ONE, counts, zero_masked_rows=zero_masked_rows, out=out)

    assert_same_bits(found, (codes, scales))
    for buffer in buffers:
        buffer.assert_unchanged(inside=False)


def test_a_round_trip_is_within_a_sixth_of_each_groups_peak(target):
    x = np.random.default_rng(0).standard_normal((2, 9, 128)).astype(numpy_dtype(BF16))
    y = ck.silu_and_mul(x).astype(F32).reshape(2, -1, 16)
    global_scale = 448 * 6 / np.abs(y).max((1, 2))
    found = quantize(target, x, global_scale)
    back = target.get(ck.dequantize_nvfp4(*map(target.put, (*found, global_scale))))
    # Half the widest gap between codes is 1/6 of the peak, and a scale is off by up to 1/16.
    assert (abs(back.reshape(y.shape) - y) <= abs(y).max(-1, keepdims=True) * 17 / 96).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_flashinfers_form_has_its_shapes_strides_and_dtypes(device, compiled):
    function = silu_and_mul_scaled_nvfp4_experts_quantize
    if compiled:
        backend = "inductor" if device == "cuda" else "aot_eager"
        function = torch.compile(function, fullgraph=True, backend=backend)
    a, mask = to_torch(activations(BF16, 3, 130, 160), device), np.int32([130, 1, 200])
    given = to_torch(mask, device), torch.nn.Parameter(torch.ones(1, device=device))
    q, sf = function(a, *given)

    assert (q.shape, q.stride(), q.dtype) == ((130, 40, 3), (40, 1, 5200), torch.uint8)
    assert (sf.shape, sf.stride()) == ((32, 4, 2, 4, 2, 3), (16, 4, 1024, 1, 512, 2048))
    assert sf.dtype == torch.float8_e4m3fn
    expected = nvfp4.quantize(from_torch(ck.silu_and_mul(a)), ONE, mask)
    assert_same_bits(
        [from_torch(q)[:, :, ::2], from_torch(sf)], [expected[0][:, :, ::2], expected[1]]
    )
    back = ck.dequantize_nvfp4(q, sf, given[1].detach(), given[0], dtype=torch.float32)
    np.testing.assert_array_equal(from_torch(back), nvfp4.dequantize(*expected, ONE, mask))


@pytest.mark.gpu
def test_a_graph_reads_the_row_counts_at_each_replay():
    x, one = to_torch(activations(BF16, 2, 300, 128), "cuda"), to_torch(ONE, "cuda")
    counts, graph = torch.zeros(2, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = ck.silu_and_mul_nvfp4(x, one, counts)
    for now in ([300, 7], [0, 129]):
        counts.copy_(torch.tensor(now))
        graph.replay()
        expected = nvfp4.quantize(from_torch(ck.silu_and_mul(x)), ONE, now)
        assert_same_bits(map(from_torch, found), expected)


@pytest.mark.compiles
def test_blackwell_compiles_the_conversion_instruction():
    device = Recorder(100)
    ck.silu_and_mul_nvfp4(Phantom(device, (2, 3, 64), BF16), Phantom(device, (2,), F32))
    source = device.launches[0].variant.source()
    assert compile_source(source, 100)[1] == []
    with pytest.raises(AssertionError, match="ptxas"):  # so the assembler does get that line
        compile_source(source.replace("cvt.rn.satfinite.e2m1x2", "cvt.rn.satfinite.e0m0x2"), 100)


X, CODES = np.ones((2, 3, 64), F32), np.zeros((3, 16, 2), np.uint8)
SCALES = np.zeros((32, 4, 1, 4, 1, 2), np.uint8)
HUGE = np.broadcast_to(ONE, (1, 2**20, 2**16))


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (ck.silu_and_mul_nvfp4, (X[0], ONE), ValueError, r"x must have shape \(experts, rows"),
        (ck.silu_and_mul_nvfp4, (X[..., :48], ONE), ValueError, "positive multiple of 32"),
        (ck.silu_and_mul_nvfp4, (X[..., :0], ONE), ValueError, "positive multiple of 32"),
        (ck.silu_and_mul_nvfp4, (X, ONE.repeat(3)), ValueError, r"shape \(2,\) or one element"),
        (ck.silu_and_mul_nvfp4, (X, np.int32([3, 3]), ONE), TypeError, "row_counts must be int"),
        (ck.silu_and_mul_nvfp4, (X, ONE, np.int32([3])), ValueError, r"must have shape \(2,\)"),
        (ck.silu_and_mul_nvfp4, (X, np.float16([1])), TypeError, "global_scale must be float32"),
        (ck.silu_and_mul_nvfp4, (HUGE, ONE), ValueError, r"at most 2\*\*34 elements"),
        (ck.dequantize_nvfp4, (CODES[:, :4], SCALES, ONE), ValueError, "multiple of 8"),
        (ck.dequantize_nvfp4, (CODES, SCALES[..., :1], ONE), ValueError, "to match codes"),
        (ck.dequantize_nvfp4, (X, SCALES, ONE), TypeError, "codes must be uint8"),
    ],
)
def test_refuses_bad_input(function, arguments, error, message):
    with pytest.raises(error, match=f"{function.__name__}: .*{message}"):
        function(*arguments)
