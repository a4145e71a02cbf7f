"""What the sweep does not cover of routing and the mixture of experts."""

from pathlib import Path

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.adapters.torch import nn
from corekernels.runtime.views import numpy_dtype
from tests.cases.moe import CASES, DECODE, fused, mixture, moe, moe_route
from tests.emulator import Emulator
from tests.harness import (
    BF16,
    F32,
    STEP,
    assert_close,
    assert_same_bits,
    check_against_formula,
    exact,
    rounder,
)
from tests.harness import run as run_case
from tests.targets import NEEDS_X86, TARGETS

PREFILL = next(case for case in CASES if case.name == "prefill-several-grouping-blocks")
both_paths = pytest.mark.parametrize("case", [DECODE, PREFILL], ids=str)


def run(target, values, **options):
    return target.get(ck.moe(**{name: target.put(v) for name, v in values.items()}, **options))


@pytest.mark.parametrize("copies", [1, 4], ids=["decode", "prefill"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-5), (BF16, 3 * STEP[BF16])])
def test_matches_what_mnn_computes(target, dtype, tolerance, copies):
    golden = np.load(Path(__file__).parent / "golden" / "moe.npz")
    names = ("hidden_states", "routing_weights", "selected_experts", "out")
    x, weights, ids, expected = (np.tile(golden[name], (copies, 1)) for name in names)
    values = {"x": x, **{name: golden[name] for name in ("w_gate", "w_up", "w_down")}}
    values = {name: value.astype(numpy_dtype(dtype)) for name, value in values.items()}

    y = run(target, values | {"routing_weights": weights, "expert_ids": ids})

    scale = 1 if dtype == F32 else expected.std()
    np.testing.assert_allclose(y.astype(F32), expected, rtol=tolerance, atol=tolerance * scale)


@both_paths
def test_padding_and_unused_experts_add_nothing_even_if_they_hold_nan(target, case):
    values = case.values(BF16)
    ids = values["expert_ids"]
    ids[(ids == 0) | (ids == len(values["w_gate"]) - 1)] = -1
    expected = run(target, values)

    values["routing_weights"][ids == -1] = np.nan
    for name in ("w_gate", "w_up", "w_down"):
        values[name][[0, -1]] = np.nan

    assert np.isfinite(expected.astype(F32)).all()
    assert_same_bits([run(target, values)], [expected])


@both_paths
def test_tokens_with_only_padding_give_zeros(target, case):
    values = case.values(BF16)
    values["expert_ids"][...] = -1
    assert not run(target, values).astype(F32).any()


@both_paths
@pytest.mark.parametrize("bad", [-2, "experts", 2**32 + 1])
def test_a_bad_id_is_reported_and_spoils_only_its_token(target, case, bad):
    values = case.values(BF16)
    bad = len(values["w_gate"]) if bad == "experts" else bad
    expected = run(target, values).reshape(-1, values["x"].shape[-1])
    values["expert_ids"] = values["expert_ids"].astype("int64" if bad > 2**31 else "int32")
    values["expert_ids"].flat[0] = bad

    with pytest.raises(ck.OutOfBoundsError, match=f"moe: expert_ids must be .* got {bad}"):
        y = run(target, values).reshape(expected.shape)
        ck.check_errors()

    if not target.on_host:
        assert np.isnan(y[0].astype(F32)).all()
        assert_same_bits([y[1:]], [expected[1:]])


@pytest.mark.parametrize(("case", "kept"), [(DECODE, 1), (PREFILL, 40)], ids=["decode", "prefill"])
def test_a_token_has_the_same_bits_in_a_smaller_batch(target, case, kept):
    if target.on_host:
        pytest.skip("BLAS orders its sums by the number of rows")
    values = case.values(BF16)
    fewer = {name: values[name][-kept:] for name in ("x", "routing_weights", "expert_ids")}
    assert_same_bits([run(target, values | fewer)], [run(target, values)[-kept:]])


@both_paths
def test_gate_and_up_may_be_rows_of_one_array_and_out_may_be_x(target, case):
    values = case.values(BF16)
    expected = run(target, values)
    fused = np.stack([values.pop("w_gate"), values.pop("w_up")], 2)
    arrays, fused = {name: target.put(v) for name, v in values.items()}, target.put(fused)

    ck.moe(**arrays, w_gate=fused[:, :, 0], w_up=fused[:, :, 1], out=arrays["x"])

    assert_same_bits([target.get(arrays["x"])], [expected])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": np.zeros((2, 3, 3), F32)}, TypeError, "expert_ids must be int64 or int32"),
        ({"expert_ids": np.zeros((6, 3), int)}, ValueError, r"expert_ids must .* \(2, 3, 3\)"),
        ({"routing_weights": np.ones((2, 3, 2), F32)}, ValueError, "routing_weights must have"),
        ({"w_gate": np.ones((5, 40, 8), F32)}, ValueError, "w_gate must have shape .* to match x"),
        ({"w_down": np.ones((5, 40, 136), F32)}, ValueError, r"w_down must .* \(5, 136, 40\)"),
        ({"w_up": np.ones((5, 40, 136), "float16")}, TypeError, "w_up must be float32"),
        ({"up_bias": np.ones(40, F32)}, ValueError, r"up_bias must have shape \(5, 40\)"),
        ({"activation": "relu"}, ValueError, "activation must be 'silu', .* got 'relu'"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match="moe: " + message):
        ck.moe(**DECODE.values(F32) | change)


@pytest.mark.parametrize("top_k", [0, 5])
def test_routing_refuses_a_top_k_out_of_range(top_k):
    with pytest.raises(ValueError, match=f"moe_route: top_k must be at .* got {top_k}"):
        ck.moe_route(np.ones((2, 4), F32), top_k=top_k)


def test_routing_gives_distinct_ids_for_ties_infinities_and_nan(target):
    inf, nan = np.inf, np.nan
    logits = np.float32(
        [[-0.0, 0, 0, 0], [-inf, -inf, 1e30, -inf], [inf, -nan, 2, 0], [-inf, -inf, -inf, -inf]]
    )
    weights, ids = map(target.get, ck.moe_route(target.put(logits), top_k=2))

    np.testing.assert_array_equal(ids, [[0, 1], [2, 0], [1, 0], [0, 1]])
    np.testing.assert_array_equal(weights, [[0.5, 0.5], [1, 0], [nan, nan], [nan, nan]])


def test_the_module_routes_and_mixes(device):
    layer, x = nn.MoE(16, 24, experts=4, top_k=2).to(device), torch.randn(5, 16)
    p = {name: value.cpu().double() for name, value in layer.named_parameters()}
    routing = moe_route(None, x.double() @ p.pop("router").T, top_k=2)
    assert_close(layer(x.to(device)).cpu().numpy(), moe(rounder(F32), x.double(), *routing, **p))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 1500])
def test_many_blocks_at_once_match_the_formula(tokens):
    values = mixture("large", (tokens,), 4, 6, 1032, 136).values(BF16)
    tensors = {name: exact(value) for name, value in values.items()}
    choices = torch.eye(4)[:, None] * tensors.pop("routing_weights")
    terms = np.stack([moe(rounder(BF16), routing_weights=w, **tensors) for w in choices])

    error = abs(run(TARGETS["cupy"], values).astype(F32) - terms.sum(0))

    # Each term is rounded, so where they cancel the error follows them and not their sum.
    np.testing.assert_array_less(error, 2 * STEP[BF16] * (abs(terms).sum(0) + terms.sum(0).std()))


@pytest.mark.gpu
def test_the_last_token_is_right_with_more_than_2_to_the_31_partial_results():
    layer = nn.MoE(4096, 8, experts=8, top_k=8, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(2**16 + 64, 4096, device="cuda", dtype=torch.bfloat16)
    weights, ids = ck.moe_route(x[:, :8], top_k=8)
    experts = (layer.w_gate, layer.w_up, layer.w_down)
    last = ck.moe(x[-64:], weights[-64:], ids[-64:], *experts)
    assert torch.equal(ck.moe(x, weights, ids, *experts)[-64:], last)


@NEEDS_X86
@pytest.mark.parametrize("multiprocessors", [6, 8])
def test_uneven_experts_all_get_their_gradients(multiprocessors, monkeypatch, forget_programs):
    """The clusters take several rounds of them, and a last one that is not full."""
    monkeypatch.setattr(Emulator, "multiprocessors", multiprocessors)
    case = fused(mixture("uneven", (70,), 2, 14, 16, 8))
    values = case.values(BF16)
    values["expert_ids"] = np.maximum(values["expert_ids"] * 2 - 13, 0)  # ties, and empty ones
    check_against_formula(case, BF16, values, *run_case(case, values, TARGETS["emulator"]))


def test_experts_stored_backwards_take_the_portable_kernel_and_agree(target):
    values = PREFILL.values(BF16)
    arrays = {name: target.put(value) for name, value in values.items()}
    for name in ("w_gate", "w_up", "w_down"):  # Hopper's box copies take no negative stride
        arrays[name] = target.put(values[name][::-1])[::-1]
    expected = run(target, values).astype(F32)
    assert_close(target.get(ck.moe(**arrays)), expected, slack=STEP[BF16])
