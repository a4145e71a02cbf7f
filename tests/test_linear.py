"""What the sweep does not cover of `linear`."""

import numpy as np
import pytest

import corekernels as ck
from tests.cases.linear import FEW, MANY, layer
from tests.harness import BF16, F32, Placed, assert_close, assert_same_bits
from tests.targets import TARGETS


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_row_has_the_same_bits_alone_and_among_sixteen(target, dtype):
    if target.on_host:
        pytest.skip("BLAS orders its sums by the number of rows")
    x, weight = map(target.put, layer("rows", (16,), 17, 1208, bias=False).values(dtype).values())
    alone, together = (target.get(ck.linear(rows, weight)) for rows in (x[15:], x))
    assert_same_bits([alone], [together[15:]])


@pytest.mark.parametrize("case", [FEW, MANY], ids=str)
@pytest.mark.parametrize("layout", ["padded", "transposed"])
def test_out_may_have_any_strides(target, case, layout):
    arrays = {name: target.put(value) for name, value in case.values(BF16).items()}
    expected = target.get(ck.linear(**arrays))
    out = Placed(target, np.zeros_like(expected), layout)

    ck.linear(**arrays, out=out.array)

    assert_close(target.get(out.array), expected.astype(F32))
    out.assert_unchanged(inside=False)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.ones((296, 40), F32)}, ValueError, "weight must .* the last axis of x"),
        ({"weight": np.ones(296, F32)}, ValueError, r"weight must have shape \(out_features, in"),
        ({"weight": np.ones((40, 296), "float16")}, TypeError, "weight must be float32"),
        ({"bias": np.ones(296, F32)}, ValueError, r"bias must have shape \(40,\)"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match="linear: " + message):
        ck.linear(**FEW.values(F32) | change)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [FEW, MANY], ids=str)
def test_cupy_can_capture_it(case):
    import cupy

    gpu, values = TARGETS["cupy"], case.values(BF16)
    arrays = {name: gpu.put(value) for name, value in values.items()}
    with cupy.cuda.Stream() as stream:
        expected = gpu.get(ck.linear(**arrays))
        out = gpu.put(np.zeros_like(expected))
        stream.begin_capture()
        ck.linear(**arrays, out=out)
        stream.end_capture().launch()
        assert_same_bits([gpu.get(out)], [expected])
