"""Hyper-connections: training, Liger's interface, edges and bad input."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import corekernels as ck
from corekernels.adapters import liger
from corekernels.adapters.torch import nn
from tests.cases import FIRST
from tests.cases import mhc as formulas
from tests.harness import BF16, F32, as_tuple, assert_same_bits, exact
from tests.harness import assert_close as assert_within_a_step

PARAMETERS = ("phi", "b", "alpha_pre", "alpha_post", "alpha_res")


def plain_block(block, x, **options):
    parameters = [getattr(block, name).float() for name in PARAMETERS]
    h_pre, h_post, h_res = formulas.mhc_coeffs(None, x, *parameters, **options)
    f_out = block.layer(formulas.mhc_pre(None, x, h_pre))
    return formulas.mhc_post_res(None, x, f_out, h_post, h_res)


def loss_curve(model, run_block, tokens):
    embedding, *blocks, head = model
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(25):
        x = embedding(tokens[:, :-1])[:, :, None].expand(-1, -1, 4, -1)
        for block in blocks:
            x = run_block(block, x)
        loss = F.cross_entropy(head(x.mean(-2)).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_a_small_model_trains_like_its_plain_twin(device):
    mlps = [torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.Tanh()) for _ in range(2)]
    blocks = [
        nn.MHC(mlps[0], streams=4, hidden_size=24),
        liger.LigerMHC(mlps[1], hc=4, c=24, phi_dtype=torch.float32, allow_fp32=True),
    ]
    model = torch.nn.ModuleList([torch.nn.Embedding(11, 24), *blocks, torch.nn.Linear(24, 11)])
    twin = copy.deepcopy(model.to(device))
    tokens = (torch.arange(36, device=device) * 3 % 11).view(4, 9)

    ours = loss_curve(model, lambda block, x: block(x), tokens)

    assert_close(ours, loss_curve(twin, plain_block, tokens), rtol=1e-3, atol=1e-5)
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    assert ours[-1] < ours[0] / 10


def test_ligers_module_has_its_parameters_and_casts_for_the_layer():
    block = liger.LigerMHC(torch.nn.Linear(8, 8), hc=3, c=8, **formulas.OPTIONS)
    x = torch.randn(5, 3, 8, dtype=torch.bfloat16)

    y = block(x)

    state = {name: (t.shape, t.dtype) for name, t in block.named_parameters(recurse=False)}
    scalars = dict.fromkeys(PARAMETERS[2:], ((), torch.float32))
    assert state == {"phi": ((24, 15), torch.float16), "b": ((15,), torch.float32), **scalars}
    expected = plain_block(block, x.float(), **formulas.OPTIONS)
    assert_close(y, expected.bfloat16(), rtol=2**-7, atol=2**-7)


def test_ligers_functions_and_classes_agree():
    x, *parameters = map(torch.from_numpy, FIRST["mhc_coeffs"].values(F32).values())
    options = {"allow_fp32": True, **formulas.OPTIONS}

    y, coeffs = liger.liger_mhc_forward(x, torch.sin, *parameters, **options, return_coeffs=True)

    assert_close(coeffs, formulas.mhc_coeffs(None, x, *parameters, **options))
    assert_close(liger.liger_mhc_coeffs(x, *parameters, **options), coeffs)
    assert_close(liger.LigerMHCCoeffsFunction.apply(x, *parameters, *options.values()), coeffs)
    x_in = liger.LigerMHCPreFunction.apply(x, coeffs[0])
    assert_close(liger.LigerMHCPostResFunction.apply(x, x_in.sin(), *coeffs[1:]), y)
    assert_close(liger.liger_mhc_apply(x, x_in.sin(), *coeffs), y)
    assert_close(liger.liger_mhc_apply(x, x_in.sin(), *coeffs, return_x_in=True), (y, x_in))
    with pytest.raises(AssertionError, match="pass allow_fp32=True"):
        liger.liger_mhc_coeffs(x, *parameters)


def test_inputs_that_feed_only_unused_results_get_zeros(target):
    values = FIRST["mhc_coeffs"].values(BF16)
    (h_pre, _, _), saved = ck.mhc_coeffs_forward(*map(target.put, values.values()))

    found = ck.mhc_coeffs_backward(saved, target.put(np.ones(h_pre.shape, F32)), None, None)

    leaves = [exact(value).requires_grad_() for value in values.values()]
    total = formulas.mhc_coeffs(None, *leaves)[0].sum()
    expected = torch.autograd.grad(total, leaves, materialize_grads=True)
    for name, got, want in zip(values, found, expected, strict=True):
        assert_within_a_step(target.get(got), want, name)
    assert target.get(found[-1]) == target.get(found[-2]) == 0


@pytest.mark.parametrize("name", ["mhc_coeffs", "mhc_pre", "mhc_post_res"])
def test_a_token_has_the_same_bits_beside_any_others(name, target):
    values = FIRST[name].values(BF16)
    values["x"][0] = np.nan
    alone = {key: v[1:, 3:] if v.ndim > 2 else v for key, v in values.items()}

    together, apart = (
        [target.get(r) for r in as_tuple(getattr(ck, name)(*map(target.put, given.values())))]
        for given in (values, alone)
    )

    assert_same_bits([r[1:, 3:] for r in together], apart)


def test_post_res_can_update_the_streams_in_place(target):
    x, *rest = map(target.put, FIRST["mhc_post_res"].values(BF16).values())
    expected = target.get(ck.mhc_post_res(x, *rest))

    ck.mhc_post_res(x, *rest, out=x)

    assert_same_bits([target.get(x)], [expected])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mhc_coeffs", {"tmax": 0}, "tmax must be at least 1, got 0"),
        ("mhc_coeffs", {"sinkhorn_eps": -1}, "sinkhorn_eps must be at least 0"),
        ("mhc_coeffs", {"x": (1, 17, 8)}, "x must have 1 to 16 streams"),
        ("mhc_coeffs", {"x": (1, 4, 0)}, "x must have at least one column"),
        ("mhc_coeffs", {"phi": (24, 96)}, r"phi must have shape \(96, 24\) for 4 streams of 24"),
        ("mhc_coeffs", {"b": (16,)}, r"b must have shape \(24,\)"),
        ("mhc_coeffs", {"alpha_res": (2,)}, "alpha_res must have one element"),
        ("mhc_pre", {"x": (64,)}, r"x must have shape \(\.\.\., streams, hidden\)"),
        ("mhc_pre", {"h_pre": (4,)}, r"h_pre must have shape \(2, 9, 4\)"),
        ("mhc_post_res", {"f_out": (2, 9, 4, 64)}, r"f_out must have shape \(2, 9, 64\)"),
        ("mhc_post_res", {"h_res": (2, 9, 16)}, r"h_res must have shape \(2, 9, 4, 4\)"),
    ],
)
def test_bad_input_is_named(name, changes, message):
    changes = {key: np.zeros(v, F32) if isinstance(v, tuple) else v for key, v in changes.items()}
    with pytest.raises(ValueError, match=f"^{name}: {message}"):
        getattr(ck, name)(**FIRST[name].values(F32) | changes)


def test_a_module_with_too_many_streams_is_refused():
    with pytest.raises(ValueError, match="1 to 16 streams, got 17"):
        liger.LigerMHC(torch.nn.Identity(), hc=17, c=8)
