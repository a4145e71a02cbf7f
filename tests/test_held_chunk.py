"""The chunk of the fused cross entropy that waits for backward, to scale the weight's gradient."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import corekernels as ck
from corekernels.ops.losses import fused_linear, live_rows
from corekernels.runtime.phantom import Phantom
from tests.cases.cross_entropy import fused
from tests.emulator.for_torch import emulating_torch
from tests.harness import BF16, assert_close, assert_same_bits, check_against_formula, normal, run
from tests.planning import Recorder
from tests.targets import NEEDS_X86, TARGETS, from_torch

CLASSES = 70


@pytest.fixture
def chunks_of_512(monkeypatch, forget_programs):
    monkeypatch.setattr(fused_linear, "DEFAULT_SCRATCH_BYTES", 512 * 72 * 2)


@pytest.mark.parametrize("live", [0, 1, 512, 513, 1100, 2040])
@pytest.mark.parametrize("kind", ["plain", "bias", "tall", "head alone"])
def test_any_number_of_four_chunks_may_be_live(target, chunks_of_512, monkeypatch, kind, live):
    if kind == "tall":
        monkeypatch.setattr(live_rows, "TALL_TERMS", 512)
    extra = {"bias": normal(CLASSES)} if kind == "bias" else None
    hidden, wrt = 264 if kind == "tall" else 72, ("weight",) if kind == "head alone" else None
    case = fused("held", (2040,), CLASSES, extra, hidden=hidden, wrt=wrt)
    values, rng = case.values(BF16), np.random.default_rng(0)
    values["target"] = np.where(rng.permutation(2040) < live, rng.integers(0, CLASSES, 2040), -100)
    results, grads, gradients = run(case, values, target)
    dx = gradients.pop("x", None)
    check_against_formula(case, BF16, values, results, grads, gradients)
    if dx is not None and not target.on_host:
        limited = replace(case, options={"max_scratch_bytes": fused_linear.DEFAULT_SCRATCH_BYTES})
        assert_same_bits([dx], [run(limited, values, target)[2]["x"]])


def launches(tokens=8192, arch=90, strides=None, **options):
    """Those of forward and of backward, at full size."""
    gpu = Recorder(arch)
    x, weight = Phantom(gpu, (tokens, 4096), BF16), Phantom(gpu, (128_256, 4096), BF16, strides)
    labels = Phantom(gpu, (tokens,), "int64")
    loss, saved = ck.fused_linear_cross_entropy_forward(x, weight, labels, **options)
    forward, gpu.launches = gpu.launches, []
    ck.fused_linear_cross_entropy_backward(saved, loss)
    return forward, gpu.launches


def names(found):
    return [launch.variant.kernel.name for launch in found]


@pytest.mark.parametrize(("tokens", "early"), [(8192, 3), (2048, 0)])
def test_backward_has_one_of_the_products_and_no_pass_over_the_weight(tokens, early):
    forward, backward = launches(tokens)
    assert names(forward).count("product_of_live_rows") == early
    assert names(backward) == ["copy", "product_of_live_rows"]


def test_backward_need_not_compile_a_product_after_four_chunks():
    forward, backward = launches()
    assert backward[-1].variant in [launch.variant for launch in forward]


@pytest.mark.parametrize(
    "change",
    [
        {"max_scratch_bytes": 512 << 20},
        {"accumulate_in_float32": True},
        {"arch": 80},
        {"strides": (1, 128_256)},
        {"tokens": 511},
    ],
    ids=str,
)
def test_otherwise_forward_keeps_no_logits(change):
    assert names(launches(**change)[1]) == ["copy", "copy"]


@pytest.fixture(
    params=[pytest.param("cpu", marks=NEEDS_X86), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def hopper(request, chunks_of_512):
    """A torch device that runs our kernels."""
    with emulating_torch() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


@pytest.mark.parametrize("tokens", [512, 1530])
@pytest.mark.parametrize("way", ["eager", "watched forward", "watched backward", "twice"])
def test_each_way_through_autograd_gives_the_scaled_gradients(hopper, tokens, way):
    x, weight = (0.4 * torch.randn(n, 72, device=hopper).bfloat16() for n in (tokens, CLASSES))
    labels = torch.randint(CLASSES, (tokens,), device=hopper)
    wide = [each.double().requires_grad_() for each in (x, weight)]
    reference = torch.nn.functional.cross_entropy(wide[0] @ wide[1].T, labels)
    expected = torch.autograd.grad(reference / 3, wide)

    def watching(name):
        return FlopCounterMode(display=False) if way.endswith(name) else contextlib.nullcontext()

    leaves = [x.requires_grad_(), weight.requires_grad_()]
    with watching("forward"):
        loss = ck.fused_linear_cross_entropy(*leaves, labels) / 3
    with watching("backward"):
        for _ in range(1 + (way == "twice")):
            found = torch.autograd.grad(loss, leaves, retain_graph=True)
            for got, want in zip(found, expected, strict=True):
                assert_close(from_torch(got), want.cpu(), slack=2 * 2**-7)


def test_the_operator_returns_the_extras_that_a_tracer_expects(hopper):
    x, weight = (torch.randn(n, 72, device=hopper).bfloat16() for n in (1530, CLASSES))
    labels = torch.randint(CLASSES, (1530,), device=hopper)
    shapes = []

    class Noting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            found = func(*args, **kwargs or {})
            if func.namespace == "corekernels":
                shapes.extend(tuple(each.shape) for each in found[-4:])
            return found

    with Noting():
        ck.fused_linear_cross_entropy(x, weight.requires_grad_(), labels)
    assert shapes == [(0,), (CLASSES, 72), (0,), ()]


@pytest.mark.gpu
def test_a_cupy_graph_keeps_the_chunk_that_backward_drops(chunks_of_512):
    import cupy

    gpu, case = TARGETS["cupy"], fused("held", (1530,), CLASSES, hidden=72)
    arrays = {name: gpu.put(value) for name, value in case.values(BF16).items()}
    half, pool = gpu.put(np.float32(0.5)), cupy.cuda.MemoryPool()

    def step():
        loss, saved = ck.fused_linear_cross_entropy_forward(**arrays)
        return ck.fused_linear_cross_entropy_backward(saved, half), loss, saved

    with cupy.cuda.Stream(), cupy.cuda.using_allocator(pool.malloc):
        stream, expected = cupy.cuda.get_current_stream(), gpu.get(step()[0][1])
        stream.begin_capture()
        found = step()
        graph = stream.end_capture()
        bystanders = [cupy.zeros((513, 72), "float32") for _ in range(8)]
        graph.launch()
        np.testing.assert_array_equal(gpu.get(found[0][1]), expected)
        assert not any(each.get().any() for each in bystanders)
