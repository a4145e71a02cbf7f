"""Tensor maps, and attention on Hopper's own instructions beside the portable kernel."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.ops.attention import launch, launch_backward
from corekernels.runtime.phantom import Phantom
from corekernels.runtime.tensor_map import TensorMap
from corekernels.runtime.views import View
from tests.cases.attention import ONE_PASS
from tests.harness import (
    BF16,
    F32,
    assert_rows_close,
    assert_same_bits,
    check_against_formula,
    run,
    small_card,
)
from tests.planning import Recorder, emulated_variants
from tests.targets import TARGETS
from tests.test_attention import qkv


def test_a_tensor_map_needs_aligned_rows_and_positive_strides():
    view = View((4, 16, 128), BF16, (2048, 128, 1))
    assert TensorMap.fits(view[1:, ::2, 8:]) and TensorMap.fits(view[:1, None])
    for unfit in (view[..., 1:], view[::-1], view[:0], view[0].broadcast_to(view.shape), view.T):
        assert not TensorMap.fits(unfit)
    with pytest.raises(RuntimeError, match="in boxes of"):
        TensorMap(view, (1, 8, 32))


@pytest.mark.parametrize(
    ("arch", "dtype", "strides", "kernel"),
    [
        (90, BF16, None, "attention_prefill_hopper"),
        (90, BF16, (0, 128, 64, 1), "attention_prefill"),
        (90, F32, None, "attention_prefill"),
        (80, BF16, None, "attention_prefill"),
        (100, BF16, None, "attention_prefill"),
    ],
)
def test_the_hopper_kernel_is_chosen_where_it_can_run(arch, dtype, strides, kernel):
    device = Recorder(arch)
    ck.attention(*[Phantom(device, (2, 100, 2, 64), dtype, strides)] * 3)
    assert [found.variant.kernel.name for found in device.launches] == [kernel]


def test_nan_beyond_the_length_is_cleared_from_a_box(target):
    (q, k, v), outs = qkv(40, 128), []
    for filler in (0, np.nan):
        k[:, 48:] = v[:, 48:] = filler
        out = ck.attention(*map(target.put, (q, k, v)), lengths=target.put(np.int32([48])))
        outs.append(target.get(out))
    assert np.isfinite(outs[1]).all()
    assert_same_bits(outs[:1], outs[1:])


@pytest.mark.parametrize("case", ONE_PASS, ids=str)
def test_the_emulator_takes_these_in_one_pass(case):
    *_, (backward, _) = emulated_variants([(case, BF16)])
    assert "Array<float, 3, Access::aligned> sums" in backward.members


@pytest.mark.gpu
@pytest.mark.parametrize("case", ONE_PASS, ids=str)
def test_one_pass_on_a_gpu(case):
    values = case.values(BF16)
    with small_card():
        check_against_formula(case, BF16, values, *run(case, values, TARGETS["cupy"]))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": False},
        {"window": 700},
        {"cu_seqlens": [0, 5000, 5001, 5001, 9000, 20011]},
    ],
    ids=str,
)
def test_one_pass_repeats_and_agrees_with_two(dim, options):
    """Here tasks wait for others that run beside them, which the emulator can't show."""
    q, k, v, dout = (torch.randn(1, 20011, n, dim, device="cuda").half() for n in (8, 4, 4, 8))
    options = {n: torch.tensor(x).cuda() if n == "cu_seqlens" else x for n, x in options.items()}

    def gradients(wrt):
        saved = ck.attention_forward(q, k, v, wrt=wrt, **options)[1]
        return [g for g in ck.attention_backward(saved, dout) if g is not None]

    found = gradients(None)
    for _ in range(5):
        torch.testing.assert_close(gradients(None), found, rtol=0, atol=0)
    for got, expected in zip(found, gradients(("q",)) + gradients(("k", "v")), strict=True):
        size = expected.abs().amax(-1, keepdim=True).float() + 1e-3
        assert ((got - expected).abs() / size).max() <= 2.0**-9


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "dtype", "options"),
    [
        (128, torch.bfloat16, {}),
        (128, torch.float16, {"lengths": [1500, 0, 777], "window": 300}),
        (64, torch.bfloat16, {"lengths": [1, 1499, 1024], "causal": False}),
        (80, torch.float16, {"mask": (3, 1, 1100, 1500), "causal": False}),
        (64, torch.bfloat16, {}),
        (64, torch.bfloat16, {"mask": (3, 1, 1, 1500)}),
        (192, torch.bfloat16, {}),
        (256, torch.bfloat16, {}),
        (256, torch.bfloat16, {"softcap": 5.0}),
    ],
)
def test_hopper_and_portable_kernels_agree(monkeypatch, forget_programs, dim, dtype, options):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with torch.device("cuda"):  # several tasks for each block, and ragged ends
        q, k, v = (torch.randn(3, *s, dim, dtype=dtype) for s in [(1100, 20), *[(1500, 4)] * 2])
        k *= torch.linspace(0.5, 5, 1500, device="cuda")[:, None, None]  # the peaks keep rising
        makers = {"lengths": torch.tensor, "mask": torch.randn}
        options = {n: makers[n](x) if n in makers else x for n, x in options.items()}
    dout = torch.randn_like(q)

    def results(earlier=None):
        (out, lse), saved = ck.attention_forward(q, k, v, return_lse=True, **options)
        return out, lse, *ck.attention_backward(earlier or saved, dout, None)[:3], saved

    (*found, saved), (*again, _), unsuited = results(), results(), Mock(return_value=False)
    for module in (launch, launch_backward):
        monkeypatch.setattr(module, "suits_hopper", unsuited)
    forget_programs()
    # Where one key has nearly all the weight, dq magnifies the last bit of `out`. So both kernels
    # differentiate the same result.
    out, lse, *gradients, _ = results(saved)

    assert unsuited.call_count == 2
    torch.testing.assert_close(found, again, rtol=0, atol=0)
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(found[0], out, rtol=step, atol=2 * step)
    torch.testing.assert_close(found[1], lse, rtol=1e-5, atol=1e-5)
    for got, expected in zip(found[2:], gradients, strict=True):
        assert_rows_close(*(x.float().cpu().numpy() for x in (got, expected)), "", 4 * step)
