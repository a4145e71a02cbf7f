"""A repeated call skips work, but no check: what differs from the first call is noticed."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import corekernels.adapters.torch as ck
from corekernels.adapters.torch import _dispatch, _eager
from corekernels.runtime import execute
from corekernels.runtime.gradients import RUNNERS
from corekernels.runtime.op import OPS
from corekernels.runtime.shortcuts import shortcut
from corekernels.runtime.toolchain import driver_library
from tests.emulator import BACKEND
from tests.targets import NEEDS_X86, TARGETS
from tests.test_torch import Recorder


@pytest.fixture(params=[2, 4], ids=["twice", "in-a-row"])
def arrays(device, request, forget_programs):
    """x, weight and out, after calls with `out` and some without."""
    x, weight, out = (torch.randn(*s, device=device) for s in ((8, 8), (8,), (8, 8)))
    for _ in range(request.param):
        ck.rms_norm(x, weight, out=out)
    for _ in range(request.param):
        ck.rms_norm(x, weight)
    return x, weight, out


def assert_right(x, weight, eps=1e-6):
    expected = torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)
    torch.testing.assert_close(ck.rms_norm(x, weight, eps=eps), expected)


def test_a_repeated_call_takes_the_shortcut_and_bumps_the_version(arrays, monkeypatch):
    x, weight, out = (t.clone() for t in arrays)
    ck.rms_norm(x, weight, out=x)
    monkeypatch.delattr(_eager, "run")
    assert_right(x, weight)
    for target in (out, x):
        version = target._version
        assert ck.rms_norm(x, weight, out=target) is target
        assert target._version > version


def test_a_call_repeated_in_a_row_is_not_looked_up(arrays, monkeypatch):
    x, weight, _ = arrays
    for _ in range(2):
        ck.rms_norm(x, weight)
    monkeypatch.delattr(_dispatch, "recall")
    assert_right(x + 1, weight + 1)


def test_a_forgotten_call_is_planned_again(arrays, monkeypatch, forget_programs):
    monkeypatch.setattr(execute, "prepare", prepare := Mock(wraps=execute.prepare))
    assert_right(*arrays[:2])
    prepare.assert_not_called()
    forget_programs()
    assert_right(*arrays[:2])
    prepare.assert_called_once()


def test_another_signature_of_the_same_size_gets_its_own_plan(arrays, device):
    x, weight, _ = arrays
    shifted = torch.randn(65, device=device)[1:].view(8, 8)
    for _ in range(2):
        for other in (x.T, x.view(2, 4, 8), x[:1].expand(8, 8), shifted, x._neg_view()):
            assert_right(other, weight)
        assert_right(x, None)
        assert_right(x, weight, eps=1.0)
        assert_right(x.half(), weight.half())


def test_bad_input_is_still_refused(arrays, device):
    x, weight, out = arrays
    both, freed = torch.zeros(9, 8, device=device), x.clone()
    freed.untyped_storage().resize_(0)
    for call, error in [
        (lambda: ck.rms_norm(both[1:], weight, out=both[:-1]), ValueError),
        (lambda: ck.rms_norm(x, out[0], out=out), ValueError),
        (lambda: ck.rms_norm(x, weight[:4]), ValueError),
        (lambda: ck.rms_norm(x, weight.cpu().numpy()), TypeError),
        (lambda: ck.rms_norm(x.to_sparse(), weight), TypeError),
        (lambda: ck.rms_norm(x, weight, eps=[1]), TypeError),
        (lambda: ck.rms_norm(x, weight, eps=np.ones(2)), TypeError),
        (lambda: ck.rms_norm(x, weight, eps=torch.ones(2)), TypeError),
        (lambda: ck.rms_norm(freed, weight), ValueError),
    ]:
        with pytest.raises(error):
            call()


def test_autograd_and_modes_still_see_the_call(arrays):
    x, weight, _ = arrays
    with Recorder() as recorder:
        ck.rms_norm(x, weight)
    assert recorder.calls
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        ck.rms_norm(forward_ad.make_dual(x, x), weight)
    weight.requires_grad_()
    for _ in range(2):
        assert ck.rms_norm(x, weight).requires_grad
        with torch.no_grad():
            assert not ck.rms_norm(x, weight).requires_grad


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_or_a_transform_takes_no_shortcut(arrays, monkeypatch):
    x, weight, other = arrays
    traced = torch.jit.trace(ck.rms_norm, (x, weight), check_trace=False)
    torch.testing.assert_close(traced(other + 1, weight), ck.rms_norm(other + 1, weight))
    routed, route = [], _dispatch._route
    monkeypatch.setattr(_dispatch, "_route", lambda *call: routed.append(1) or route(*call))
    torch.func.vmap(lambda row: row + ck.rms_norm(x, weight))(other)
    assert routed == [1]


def test_a_repeated_call_with_autograd_has_the_first_ones_gradients(arrays, monkeypatch):
    x, weight, dy = arrays
    leaves = x.requires_grad_(), weight.requires_grad_()
    expected = torch.autograd.grad(ck.rms_norm(*leaves), leaves, dy)
    with monkeypatch.context() as patch:
        patch.delattr(_eager, "run")
        y = ck.rms_norm(*leaves)
    torch.testing.assert_close(torch.autograd.grad(y, leaves, dy), expected, rtol=0, atol=0)
    frozen = torch.autograd.grad(ck.rms_norm(x, weight.detach()), x, dy)
    torch.testing.assert_close(frozen, expected[:1])
    with pytest.raises(ValueError, match="records no gradient"):
        ck.rms_norm(*leaves, out=dy)


@pytest.fixture(params=[0, 201])
def bound(request, monkeypatch, forget_programs):
    """The addresses that the emulator binds, as a driver would that accepts or refuses launches."""
    bound, device, status = [], BACKEND.devices[90], request.param

    def binder(launch):
        def bind(*values):
            bound.append(values)
            return lambda: status or device.launcher(launch)(*values) or 0

        return bind

    monkeypatch.setattr(device, "binder", binder, raising=False)
    monkeypatch.setattr(BACKEND, "current_device", lambda: 90, raising=False)
    return bound


@NEEDS_X86
def test_a_bound_launch_is_checked_once_and_falls_back_if_refused(bound):
    values = np.random.default_rng(0).standard_normal((9, 256), "float32")
    x, outs = TARGETS["emulator"].put(values), TARGETS["emulator"].put(values.reshape(2, 9, 128))
    for out in (outs[0], outs[1], outs[0], None):
        outs[...] = 0
        np.testing.assert_allclose(ck.silu_and_mul(x, out=out), ck.silu_and_mul(values), 1e-5)
    assert len(bound) == 3
    for _ in range(2):
        with pytest.raises(ValueError, match="overlaps x"):
            ck.silu_and_mul(x, out=x.reshape(2, 9, 128)[1])


@NEEDS_X86
def test_a_written_out_call_fills_what_is_given_and_allocates_the_rest(bound):
    values = np.random.default_rng(0).standard_normal((2, 9, 256), "float32")
    stage, options, ran = OPS["fused_add_rms_norm"].forward_stage, (1e-6, 0.0, False, True), []
    x, residual = map(TARGETS["emulator"].put, values)
    arrays = (x, residual, None, None, residual)
    run, one_launch = execute.program_for(BACKEND, stage, arrays, options)
    address, scope = "address({})", {"ran": ran}
    more = {"one_launch": one_launch, "after": "ran.append(1)"}
    call = shortcut(run, arrays, ["t0.ndim == 2"], address, scope, **more)
    for other in [(x[0], *arrays[1:]), (*arrays[:4], x), (x, residual, x, None, residual)]:
        assert call(other) is None
    assert call((x[:, 1:], *arrays[1:])) is None
    y, s, rstd = call(arrays)
    assert s is residual
    assert (rstd, ran, len(bound)) == (None, [1], 1)
    np.testing.assert_allclose([y, s], ck.fused_add_rms_norm(*values), 1e-5)


@pytest.mark.gpu
def test_a_repeated_cupy_call_notices_every_change(monkeypatch, forget_programs):
    import cupy

    x, weight = cupy.asarray(np.random.default_rng(0).standard_normal((2, 8, 8), "float32"))
    shifted = cupy.arange(65, dtype="float32")[1:].reshape(8, 8)
    calls = [(x, weight[0]), (x.T, weight[0]), (x, weight[:, 0]), (shifted, weight[0]), (x, None)]
    for pair in 2 * [*calls, (x.astype("float16"), weight[0])]:
        expected = ck.rms_norm(*(a if a is None else a.get() for a in pair))
        np.testing.assert_allclose(ck.rms_norm(*pair).get(), expected, 2e-3)
    with pytest.raises(ValueError, match="weight must have shape"):
        ck.rms_norm(x, weight[0, :4])
    with pytest.raises(ValueError, match="is on the CPU"):
        ck.rms_norm(x, weight[0].get())
    forget_programs()
    for _ in range(2):
        expected = ck.rms_norm(x, weight[1], out=cupy.empty_like(x))
    monkeypatch.delitem(RUNNERS, cupy.ndarray)
    assert ck.rms_norm(x, weight[1], out=shifted.copy()).tolist() == expected.tolist()


@pytest.mark.gpu
def test_a_thread_with_no_context_repeats_a_call():
    x, out = torch.randn(4, 256, device="cuda"), torch.zeros(4, 128, device="cuda")
    expected = ck.silu_and_mul(x, out=out.clone())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ck.silu_and_mul, x, out=out).result()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_a_repeated_call_keeps_to_its_own_context_while_another_is_current():
    """As when another device is current: the default stream's handle then means another stream."""
    x, out = torch.randn(4, 256, device="cuda"), torch.zeros(4, 128, device="cuda")
    expected, late, other = ck.silu_and_mul(x), torch.zeros_like(x), ctypes.c_void_p()
    ck.silu_and_mul(late, out=out)
    driver = driver_library()
    assert not driver.cuCtxCreate_v2(ctypes.byref(other), 0, torch.cuda.current_device())
    try:
        assert not driver.cuCtxPopCurrent_v2(ctypes.byref(other))
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
        assert not driver.cuCtxPushCurrent_v2(other)
        ck.silu_and_mul(late, out=out)
    finally:
        driver.cuCtxDestroy_v2(other)
    assert torch.equal(out, expected)
