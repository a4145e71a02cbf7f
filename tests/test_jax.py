"""JAX arrays through the array API, and every differentiable op under jit and grad."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import corekernels as ck
from corekernels.adapters import _dlpack
from corekernels.runtime.op import OPS
from tests.cases import FIRST
from tests.harness import as_tuple, check_against_formula, incoming
from tests.targets import TARGETS

jax = pytest.importorskip("jax")
jnp, cj = jax.numpy, pytest.importorskip("corekernels.adapters.jax")

TRAINABLE = sorted(name for name in FIRST if OPS[name].differentiable)
X = np.random.default_rng(0).standard_normal((3, 8)).astype("float32")
WEIGHT = np.linspace(0.5, 2, 8, dtype="float32")
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


@pytest.fixture
def place(device):
    """Makes the device JAX's default, and gives the target whose arrays the array API returns."""
    with jax.default_device(jax.devices(device)[0]):
        yield TARGETS["numpy" if device == "cpu" else "cupy"]


def plain_norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_array_api_reads_jax_memory_where_it_lies(place, dtype, monkeypatch):
    x, weight = jnp.asarray(X, dtype), jnp.asarray(WEIGHT, dtype)
    addresses, execute = [], _dlpack.execute

    def recording(backend, stage, arrays, *rest):
        addresses.extend(map(backend.address, arrays))
        return execute(backend, stage, arrays, *rest)

    monkeypatch.setattr(_dlpack, "execute", recording)
    y = place.get(ck.rms_norm(x, weight))

    assert addresses == [x.unsafe_buffer_pointer(), weight.unsafe_buffer_pointer()]
    assert y.dtype == x.dtype
    close(y.astype("float32"), plain_norm(X, WEIGHT), rtol=2e-2)


def test_the_array_api_never_writes_a_jax_array(place):
    x, target = jnp.asarray(X), jnp.zeros(3, "int32")
    for source in (x, place.put(X)):
        with pytest.raises(ValueError, match=r"rms_norm: .*writable"):
            ck.rms_norm(source, out=x)
    loss, saved = ck.cross_entropy_forward(x, target, overwrite_logits=True)
    with pytest.raises(ValueError, match="writable"):
        ck.cross_entropy_backward(saved, loss)
    np.testing.assert_array_equal(x, X)


def test_the_array_api_sends_a_tracer_to_the_adapter():
    with pytest.raises(TypeError, match=r"x is a JAX tracer.*corekernels\.adapters\.jax"):
        jax.jit(ck.rms_norm)(X)


def test_the_adapter_has_every_differentiable_op():
    assert sorted(cj.__all__) == TRAINABLE


@pytest.mark.parametrize("name", TRAINABLE)
def test_matches_its_formula_under_jit_and_grad(name, place):
    case, op = FIRST[name], OPS[name]
    dtype = case.dtypes[-1]
    values = case.values(dtype)
    arrays = {n: jnp.asarray(value) for n, value in values.items()}

    def function(arrays):
        return as_tuple(getattr(cj, name)(**arrays, **case.options))

    @jax.jit
    def both(arrays, grads):
        def total(leaves):
            found = function(arrays | leaves)
            carried = [r for n, r in zip(op.results, found, strict=False) if n not in op.metrics]
            terms = zip(carried, grads, strict=True)
            return sum((r.astype("float32") * g).sum() for r, g in terms if r is not None), found

        return jax.grad(total, has_aux=True)({n: arrays[n] for n in case.gradients})

    results = jax.device_get(jax.jit(function)(arrays))
    check_against_formula(case, dtype, values, results)
    grads = incoming(case, results)
    gradients, results = jax.device_get(both(arrays, grads))
    check_against_formula(case, dtype, values, results, grads, gradients)
    for n, array in arrays.items():
        np.testing.assert_array_equal(array, values[n])


@pytest.mark.parametrize("wrt", [0, 1])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.checkpoint,
        lambda f: jax.vmap(f, (0, None)),
        lambda f: lambda x, w: jax.lax.scan(lambda h, _: (f(h, w), None), x, length=2)[0],
    ],
    ids=["eager", "checkpoint", "vmap", "scan"],
)
def test_composes_with_transforms(transform, wrt, place):
    def gradient(norm):
        return jax.grad(lambda *args: jnp.sin(transform(norm)(*args)).sum(), wrt)(X, WEIGHT)

    close(gradient(cj.rms_norm), gradient(plain_norm))


def test_an_unused_result_and_no_rows(place):
    def only_sum(x):
        return cj.fused_add_rms_norm(x, x, WEIGHT)[1].sum()

    close(jax.grad(only_sum)(X), np.full_like(X, 2))
    close(jax.grad(lambda w: cj.rms_norm(X[:0], w).sum())(WEIGHT), np.zeros(8))


@pytest.mark.parametrize("x64", [False, True])
def test_metrics_come_in_jax_integer_type(x64, place):
    def loss(logits):
        found = cj.cross_entropy(logits, np.int64([1, -100, 2]), return_predicted_tokens=True)
        return found.loss, found.predicted_tokens

    with jax.enable_x64(x64):
        _, tokens = jax.jit(jax.grad(loss, has_aux=True))(X)
    assert tokens.dtype == ("int64" if x64 else "int32")
    assert tokens.tolist() == [X[0].argmax(), -1, X[2].argmax()]


def test_bad_input_raises_while_tracing():
    with pytest.raises(ValueError, match=r"rms_norm: weight must have shape \(8,\)"):
        jax.eval_shape(cj.rms_norm, X, WEIGHT[:7])
    with pytest.raises(ValueError, match="rms_norm: out must be None"):
        cj.rms_norm(X, out=jnp.asarray(X))
    with pytest.raises(TypeError, match="rms_norm: eps"):
        jax.jit(lambda eps: cj.rms_norm(X, eps=eps))(0.1)
    with pytest.raises((TypeError, ValueError), match=r"JVP|forward-mode"):
        jax.hessian(lambda x: cj.rms_norm(x).sum())(X)


def test_sharded_over_four_devices_it_has_the_results_and_gradients_of_one():
    command = [sys.executable, "-m", "tests.jax_devices"]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
