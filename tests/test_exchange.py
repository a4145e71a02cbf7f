"""Arrays in and out: DLPack producers, `out`, ownership and bad arguments."""

import gc
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.runtime import execute
from corekernels.runtime.dlpack import Capsule
from tests.harness import Placed
from tests.producers import OldProducer, Producer
from tests.targets import bits, from_torch

X, NORMED = np.float32([[1, 7], [7, -1]]), np.float32([[0.2, 1.4], [1.4, -0.2]])


def on_host(array):
    return array.get() if hasattr(array, "get") else array


@pytest.mark.parametrize("producer", [Producer, OldProducer])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_any_producer_works_without_a_copy_or_widening(producer, dtype, device):
    x, weight = (
        torch.randn(8, 2, device=device).to(dtype).T,
        torch.randn(8, device=device).to(dtype),
    )
    expected = ck.rms_norm(x, weight)
    y = ck.rms_norm(producer(x), producer(weight))
    assert type(y).__module__ == ("numpy" if device == "cpu" else "cupy")
    np.testing.assert_array_equal(bits(on_host(y)), bits(from_torch(expected)))

    out = producer(torch.empty_like(x))
    assert ck.rms_norm(producer(x), producer(weight), out=out) is out
    assert torch.equal(out.array, expected)


def test_a_producer_trains_through_the_explicit_backward(device):
    x, dy = torch.randn(2, 3, 8, device=device)
    dx, _ = ck.rms_norm_backward(ck.rms_norm_forward(Producer(x))[1], Producer(dy))
    expected = ck.rms_norm_backward(ck.rms_norm_forward(x)[1], dy)[0]
    np.testing.assert_array_equal(on_host(dx), expected.cpu().numpy())


def test_kinds_of_array_may_be_mixed():
    np.testing.assert_allclose(ck.rms_norm(X, torch.ones(2)), NORMED, rtol=1e-6)
    with pytest.raises(TypeError, match=r"weight must be a torch\.Tensor .* got ndarray"):
        ck.rms_norm(torch.ones(2), X[0])


@pytest.mark.parametrize("wrap", [np.asarray, Producer])
def test_a_read_only_array_is_an_input_but_no_output(wrap):
    frozen = X.copy()
    frozen.flags.writeable = False
    np.testing.assert_allclose(ck.rms_norm(wrap(frozen)), NORMED, rtol=1e-6)
    with pytest.raises(ValueError, match="must be writable"):
        ck.rms_norm(X, out=wrap(frozen))
    np.testing.assert_array_equal(frozen, X)


def test_each_capsule_is_released_once_even_when_the_call_raises():
    x = X.copy()
    references = sys.getrefcount(x)
    for i in range(200):
        ck.rms_norm((Producer, OldProducer)[i % 2](x))
        with pytest.raises(ValueError, match="weight"):
            ck.rms_norm(Producer(x), Producer(x))
    gc.collect()
    assert sys.getrefcount(x) == references


def test_no_cache_keeps_an_array_alive():
    x = np.ones((3, 11), "float32")
    alive = weakref.ref(x)
    ck.rms_norm(x, out=x)
    del x
    assert alive() is None


def test_a_negative_stride_exported_as_unsigned_is_recovered():
    from corekernels.runtime import dlpack

    class Faulty(OldProducer):
        def __dlpack__(self, stream=None):
            capsule = self.array.__dlpack__()
            dlpack._Tensor.from_address(dlpack._pointer(capsule, b"dltensor")).strides[1] = (
                2**62 - 1
            )
            return capsule

    assert Capsule(Faulty(X[:, ::-1]), -1).byte_strides == (8, -4)
    np.testing.assert_allclose(ck.rms_norm(Faulty(X[:, ::-1])), NORMED[:, ::-1], rtol=1e-6)


@pytest.mark.parametrize("cols", [64, 127])
def test_one_slice_of_a_buffer_is_normed_in_place_and_its_neighbours_kept(target, cols):
    values = np.random.default_rng(0).standard_normal((5, 8, cols)).astype(ml_dtypes.bfloat16)
    qkv = target.put(values)
    expected = target.get(ck.rms_norm(target.put(values[:, :4])))
    q = qkv[:, :4]
    assert ck.rms_norm(q, out=q) is q
    np.testing.assert_array_equal(
        bits(target.get(qkv)), bits(np.concatenate([expected, values[:, 4:]], 1))
    )

    ck.rms_norm(qkv[:, 4:], out=q)  # their address ranges interleave, but share no element
    expected = target.get(ck.rms_norm(target.put(values[:, 4:])))
    np.testing.assert_array_equal(bits(target.get(q)), bits(expected))


def test_an_overlapping_output_is_refused_even_when_the_plan_is_cached(target):
    buffer = Placed(target, np.arange(64, dtype="float32").reshape(8, 8))
    a = buffer.array
    ck.rms_norm(a[:2], out=target.put(np.zeros((2, 8), "float32")))
    with pytest.raises(ValueError, match="rms_norm: the array for y overlaps x"):
        ck.rms_norm(a[:2], out=a[1:3])
    with pytest.raises(ValueError, match="overlaps weight"):
        ck.rms_norm(a[:2], a[4], out=a[4:6])
    with pytest.raises(ValueError, match="overlaps x"):
        ck.rms_norm(a, out=a.T)
    with pytest.raises(ValueError, match="overlaps s"):
        ck.fused_add_rms_norm(a[:2], a[2:4], out=(a[:2], a[:2]))
    with pytest.raises(ValueError, match="must not overlap itself"):
        ck.rms_norm(a[:2], out=target.window(buffer.buffer, (2, 8), 32, (0, 1)))
    buffer.assert_unchanged()


def test_forward_refuses_to_overwrite_what_backward_reads():
    x = X.copy()
    for out in (x, x[:]):
        with pytest.raises(ValueError, match="overlaps x"):
            ck.rms_norm_forward(x, out=out)
    np.testing.assert_array_equal(x, X)


def test_writing_to_a_tensor_is_known_to_autograd(device):
    x = torch.randn(2, 8, device=device, requires_grad=True)
    y = x.exp()
    with pytest.raises(ValueError, match="no_grad"):
        ck.rms_norm(y, out=y)
    with torch.no_grad():
        ck.rms_norm(y, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out_compiles(device):
    def step(x, residual):
        ck.fused_add_rms_norm(x, residual, out=(x, residual))
        return x + 1

    x, residual = torch.randn(2, 3, 8, device=device).unbind()
    x, residual = x.clone(), residual.clone()
    y, s = ck.fused_add_rms_norm(x, residual)
    found = torch.compile(step, fullgraph=True, backend="aot_eager")(x, residual)
    torch.testing.assert_close((found, x, residual), (y + 1, y, s), rtol=0, atol=0)


def test_a_lazily_negated_tensor_is_read_with_its_sign(device):
    z = torch.randn(2, 8, dtype=torch.complex64, device=device)
    torch.testing.assert_close(ck.rms_norm(z.conj().imag), -ck.rms_norm(z.imag))


def test_a_gradient_that_two_branches_share_is_not_overwritten(device):
    h, r = (torch.randn(4, 8, device=device, requires_grad=True) for _ in range(2))
    g = torch.randn(4, 8, device=device)
    kept = g.clone()
    assert torch.equal(torch.autograd.grad(r + ck.rms_norm(h), (h, r), g)[1], kept)


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_may_go_unused(device, used):
    x, r = (torch.randn(4, 8, device=device, requires_grad=True) for _ in range(2))
    found = ck.fused_add_rms_norm(x, r)[used].sum()
    expected = (torch.rms_norm(x + r, (8,), eps=1e-6), x + r)[used].sum()
    torch.testing.assert_close(*(torch.autograd.grad(v, (x, r)) for v in (found, expected)))

    q, k = (torch.randn(1, 2, 3, 8, device=device, requires_grad=True) for _ in range(2))
    cos, sin = torch.ones(3, 8, device=device), torch.zeros(3, 8, device=device)
    gradients = torch.autograd.grad(ck.rope(q, k, cos, sin)[used].sum(), (q, k))
    assert [g.unique().item() for g in gradients] == [1 - used, used]


def test_the_plan_cache_is_bounded(monkeypatch, forget_programs):
    monkeypatch.setattr(execute, "MAX_PROGRAMS", 4)
    for rows in sorted([*range(40)] * 2):  # a signature is kept once it recurs
        ck.rms_norm(np.ones((rows, 2), "float32"))
    assert len(execute._programs) == 4 and len(execute._seen) <= 16


LABELS, Q, TABLE = np.int64([0, 1]), np.ones((1, 2, 3, 8), "float32"), np.ones((3, 8), "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ck.rms_norm(X, X[0, :1]),
            ValueError,
            r"rms_norm: weight must have shape \(2,\) to match the last axis of x, got \(1,\)",
        ),
        (
            lambda: ck.rms_norm(X.astype("float64")),
            TypeError,
            "rms_norm: x must be float32.* got float64",
        ),
        (lambda: ck.rms_norm(torch.ones(2).double()), TypeError, "x must be float32.*float64"),
        (
            lambda: ck.rms_norm(Producer(X.astype("complex64"))),
            TypeError,
            "x has an unsupported dtype",
        ),
        (lambda: ck.rms_norm(X.astype(">f4")), TypeError, "got >f4"),
        (
            lambda: ck.rms_norm(LABELS),
            TypeError,
            "x must be float32, float16 or bfloat16, got int64",
        ),
        (lambda: ck.rms_norm([1.0]), TypeError, "x must be an array with __dlpack__, got list"),
        (lambda: ck.rms_norm(None), TypeError, "x must be an array, got None"),
        (lambda: ck.rms_norm(np.ma.array(X)), TypeError, "masked"),
        (lambda: ck.rms_norm(torch.eye(2).to_sparse()), TypeError, "x must be a dense tensor"),
        (lambda: ck.rms_norm(np.float32(1)), ValueError, r"x must have shape \(\.\.\., hidden\)"),
        (lambda: ck.rms_norm(X, eps=-1), ValueError, "eps must be at least 0, got -1"),
        (lambda: ck.rms_norm(X, eps=float("nan")), ValueError, "eps must be finite"),
        (lambda: ck.rms_norm(X, eps="1"), TypeError, "eps must be of type float, got str"),
        (lambda: ck.rms_norm(X, eps=X), TypeError, "eps must be of type float, got ndarray"),
        (lambda: ck.rms_norm(X, out=X[:1].copy()), ValueError, r"out must have shape \(2, 2\)"),
        (
            lambda: ck.rms_norm(X, out=X.astype("float16")),
            TypeError,
            "out must be float32, got float16",
        ),
        (lambda: ck.fused_add_rms_norm(X, X, out=X.copy()), ValueError, "out must hold 2 arrays"),
        (lambda: ck.swiglu(X, X[0]), ValueError, "up must have shape .* to match gate"),
        (lambda: ck.swiglu(X, None), TypeError, "up must be an array"),
        (lambda: ck.rope(Q, Q, TABLE[:, :6], TABLE[:, :6]), ValueError, "pass rope's rotary_dim"),
        (
            lambda: ck.rope(Q, Q, TABLE[:2], TABLE[:2]),
            ValueError,
            r"cos must have shape \(1, 3, 8\)",
        ),
        (
            lambda: ck.rope(Q, Q, TABLE, TABLE, rotary_dim=10),
            ValueError,
            "rotary_dim must be at most 8",
        ),
        (lambda: ck.rope(Q, Q, TABLE, TABLE, rotary_dim=3), ValueError, "rotary_dim must be even"),
        (
            lambda: ck.cross_entropy(X, LABELS, reduction="avg"),
            ValueError,
            "'mean', 'sum' or 'none', got 'avg'",
        ),
        (lambda: ck.cross_entropy(X, X[0]), TypeError, "target must be int64 or int32"),
        (lambda: ck.cross_entropy(X, LABELS, softcap=0), ValueError, "softcap must be above 0"),
        (
            lambda: ck.cross_entropy(X, LABELS, divisor=X),
            ValueError,
            "divisor must have one element",
        ),
        (
            lambda: ck.fused_linear_cross_entropy(X, X.astype("float16"), LABELS),
            TypeError,
            "give compute_dtype",
        ),
        (
            lambda: ck.fused_linear_cross_entropy(X, X, LABELS, max_scratch_bytes=8),
            ValueError,
            "at least 32, one row",
        ),
        (lambda: ck.rms_norm_forward(X, wrt=["bias"]), ValueError, "wrt must be 'x' or 'weight'"),
        (
            lambda: ck.rms_norm_backward(ck.rms_norm_forward(X)[1], X[0]),
            ValueError,
            "dy must have shape",
        ),
        (
            lambda: ck.rms_norm_backward(ck.rms_norm_forward(X)[1], grad=X),
            TypeError,
            r"rms_norm_backward: takes \(saved, dy\)",
        ),
        (
            lambda: ck.cross_entropy_backward(ck.cross_entropy_forward(X, LABELS)[1], 1.0),
            TypeError,
            "cross_entropy_backward: dloss must be an array, got float",
        ),
        (lambda: ck.rms_norm_forward(X, epsilon=1), TypeError, "rms_norm_forward: .*'epsilon'"),
        (lambda: ck.rms_norm(X, eps=10**400), ValueError, "eps must be finite"),
        (lambda: ck.silu_and_mul(X, enable_pdl=2), TypeError, "must be True or False, got 2"),
        (
            lambda: ck.swiglu_backward(ck.rms_norm_forward(X)[1], X),
            TypeError,
            "must come from swiglu_forward",
        ),
    ],
)
def test_bad_input_gets_an_error_that_names_it(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_import_and_numpy_calls_load_neither_torch_nor_cupy():
    program = (
        "import sys, numpy, corekernels\n"
        "corekernels.rms_norm(numpy.ones(4, 'float32'))\n"
        "assert not {'torch', 'cupy'} & set(sys.modules)\n"
        "assert 'libcuda' not in open('/proc/self/maps').read()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
