"""Attention in training: packed rows, what has no gradient, and flash-attn's functions."""

import inspect

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.adapters import flash_attn
from tests.cases.attention import attention as formula
from tests.emulator import emulating
from tests.harness import F32, assert_same_bits
from tests.test_attention import assert_attends, out_of_bounds, qkv, random


def both_ways(target, q, k, v, **arrays):
    placed = {name: target.put(np.int32(x)) for name, x in arrays.items()}
    out, saved = ck.attention_forward(*map(target.put, (q, k, v)), **placed)
    gradients = ck.attention_backward(saved, target.put(random(*out.shape)))[:3]
    return [target.get(x) for x in (out, *gradients)]


@pytest.mark.parametrize("arch", [80, 90])
def test_a_nan_stays_in_its_document(target, arch):
    arrays, others = qkv(150), np.r_[:37, 90:150]
    with emulating(arch):
        clean = both_ways(target, *arrays, cu_seqlens=[0, 37, 90, 150])
        for x in arrays:
            x[:, 37:90] = np.nan
        found = both_ways(target, *arrays, cu_seqlens=[0, 37, 90, 150])
    assert_same_bits(*([x[:, others] for x in each] for each in (clean, found)))


@pytest.mark.parametrize("arch", [80, 90])
def test_keys_beyond_the_length_get_zeros_and_spoil_nothing(target, arch):
    q, k, v = qkv(40, 150)
    k[:, 48:] = v[:, 48:] = np.nan
    with emulating(arch):
        found = [x.astype(F32) for x in both_ways(target, q, k, v, lengths=[48])]
    assert all(np.isfinite(x).all() for x in found)
    assert not found[2][:, 48:].any() and not found[3][:, 48:].any()


@pytest.mark.parametrize(
    ("tokens", "keys", "window"),
    [(65, 65, None), (193, 193, None), (257, 700, None), (330, 90, None), (450, 450, 140)],
)
def test_hoppers_first_task_may_lack_any_number_of_rows(target, tokens, keys, window):
    q, k, v = (x[:, :, :1] for x in qkv(tokens, keys))
    with emulating(90):
        found = target.get(ck.attention(*map(target.put, (q, k, v)), window=window))
    assert_attends(found, q, k, v, window=window)


@pytest.mark.parametrize("levels", [(-300, -200, -100), (-3, 200, -200), (-300, 1, 300)])
def test_the_scores_of_later_tiles_may_lie_far_above_or_below(target, levels):
    q, k, v = (x[:, :, :1] for x in qkv(70, 384))
    q[..., 0], k[0, :, 0, 0] = 8, np.repeat(levels, 128)
    with emulating(90):
        found = target.get(ck.attention(*map(target.put, (q, k, v))))
    assert_attends(found, q, k, v)


@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seqlens_k"])
@pytest.mark.parametrize("offsets", [[0, 90, 40, 100], [0, 40, 90, 101], [-3, 40, 90, 100]])
def test_bad_offsets_are_reported(target, name, offsets):
    given = dict.fromkeys(("cu_seqlens", "cu_seqlens_k"), (0, 40, 90, 100)) | {name: offsets}
    with out_of_bounds("must rise from 0"):
        found = both_ways(target, *qkv(100), **given)
        assert all(np.isnan(x.astype(F32)).all() for x in found)


@pytest.mark.parametrize("position", [-1, 4])
def test_a_position_outside_the_tables_is_reported(target, position):
    x, table = target.put(random(1, 2, 2, 16)), target.put(random(4, 16))
    with out_of_bounds(f"must be a row of cos and sin, got {position}"):
        q, _ = ck.rope(x, x, table, table, positions=target.put(np.int64([3, position])))
        assert np.isnan(target.get(q).astype(F32)).all((0, 1, 3)).tolist() == [False, True]


def test_interleaved_tables_that_could_mean_two_things_are_refused():
    x, table = random(1, 2, 2, 16), random(2, 16)
    with pytest.raises(ValueError, match="one column for each of the 8 pairs, got 16"):
        ck.rope(x, x, table, table, interleaved=True)


def test_a_gradient_that_would_be_lost_is_refused():
    q = torch.randn(1, 3, 1, 8, requires_grad=True)
    with pytest.raises(NotImplementedError, match="attention: mask gets no gradient"):
        ck.attention(q, q, q, mask=torch.zeros(3, 3, requires_grad=True)).sum().backward()
    with pytest.raises(NotImplementedError, match="a KVCache is for inference"):
        ck.KVCache(4).attend(q, q.detach(), q.detach()).sum().backward()


OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)


def test_flash_attn_signatures():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return ", ".join(str(p.replace(annotation=p.empty)) for p in found)

    assert parameters(flash_attn.flash_attn_func) == f"q, k, v, {OPTIONS}"
    assert parameters(flash_attn.flash_attn_varlen_func) == (
        f"q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, {OPTIONS}, "
        "block_table=None"
    )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"causal": True, "window_size": (2, 5)}, {"causal": True, "window": 3}),
        ({"window_size": (0, 1), "softcap": 2.0}, {"window": (1, 2), "softcap": 2.0}),
        ({"window_size": (-1, 0), "softmax_scale": 0.7}, {"causal": True, "scale": 0.7}),
    ],
)
def test_flash_attn_conventions(device, theirs, ours):
    shapes = [(2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8)]
    arrays = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    out, lse = formula(None, *arrays, return_lse=True, **{"causal": False} | ours)
    expected = out, lse.transpose(1, 2), *torch.autograd.grad(out.sin().sum(), arrays)

    offsets = [torch.arange(3, dtype=torch.int32, device=device) * n for n in (5, 7)]
    rows = [x.flatten(0, 1) for x in arrays]
    theirs = theirs | {"return_attn_probs": True}
    out, lse, _ = flash_attn.flash_attn_varlen_func(*rows, *offsets, 5, 7, **theirs)
    packed = out.unflatten(0, (2, 5)), lse.unflatten(1, (2, 5)).transpose(0, 1)
    for out, lse in (packed, flash_attn.flash_attn_func(*arrays, **theirs)[:2]):
        found = out, lse, *torch.autograd.grad(out.sin().sum(), arrays)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["dropout_p", "alibi_slopes", "block_table"])
def test_flash_attn_refuses_by_name(name):
    x, offsets = torch.ones(2, 1, 8), torch.tensor([0, 2])
    with pytest.raises(NotImplementedError, match=f"varlen_func: {name} is not offered"):
        flash_attn.flash_attn_varlen_func(x, x, x, offsets, offsets, 2, 2, **{name: 0.1})
