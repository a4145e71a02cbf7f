"""Linear attention and its convolutions: recorded results, state, packing and bad input."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.adapters.fla import chunk_gated_delta_rule
from corekernels.adapters.torch import nn
from corekernels.runtime.views import numpy_dtype
from tests.cases import linear_attention as cases
from tests.harness import (
    BF16,
    F32,
    STEP,
    assert_close,
    assert_same_bits,
    check_against_formula,
)
from tests.targets import to_torch

CASES = {str(case).removeprefix("linear_attention-"): case for case in cases.CASES}
PER_TOKEN = ("q", "k", "v", "gate", "beta", "b", "c", "x")
STATEFUL = ["delta", "mamba", "rwkv", "causal_conv-plain", "short_conv-plain"]
PACKED = ["delta-packed-odd", "causal_conv-packed-odd"]


def put(target, values):
    return {name: target.put(value) for name, value in values.items()}


def call(case, target, values, **more):
    found = getattr(ck, case.op)(**put(target, values) | case.options | more)
    return [target.get(array) for array in found]


def tokens(values, start, end):
    return {name: v[:, start:end] if name in PER_TOKEN else v for name, v in values.items()}


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "name", ["gated_delta_rule_l2norm", "gated_delta_rule_plain", "short_conv"]
)
def test_gives_what_mnn_recorded(name, dtype, target):
    golden = np.load(Path(__file__).parent / "golden" / f"{name}.npz")
    qkv = golden["qkv"].swapaxes(1, 2).astype(numpy_dtype(dtype))
    weight, past, state, outputs = target.put(golden["conv_weight"][:, 0]), None, None, []
    for start, end in pairwise([0, *np.cumsum(golden["chunks"])]):
        if name == "short_conv":
            parts = map(target.put, np.split(qkv[:, start:end], 3, 2))
            y, past = ck.short_conv(*parts, weight, state=past)
        else:
            mixed, past = ck.causal_conv(target.put(qkv[:, start:end]), weight, state=past)
            keys = golden["num_k_heads"] * golden["head_k_dim"]
            parts = np.split(target.get(mixed), [keys, 2 * keys], 2)
            sizes = (golden[f"head_{x}_dim"] for x in "kkv")
            y, state = ck.linear_attention(
                *(
                    target.put(x.reshape(*x.shape[:2], -1, n))
                    for x, n in zip(parts, sizes, strict=True)
                ),
                *(target.put(golden[x][:, start:end]) for x in ("gate", "beta")),
                state=state,
                qk_l2norm=bool(golden["use_qk_l2norm"]),
            )
        outputs.append(target.get(y))
    found, expected = np.concatenate(outputs, 1).reshape(golden["out"].shape), golden["out"]
    if dtype == F32:
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    else:  # the inputs and the convolution's result are rounded too
        assert_close(found, expected, slack=6 * STEP[BF16])


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("name", STATEFUL)
def test_prefill_then_steps_in_place_equal_one_long_call(name, dtype, target):
    case = CASES[name]
    values = case.values(dtype)
    state, outputs = target.put(values["state"]), []
    for start, end in pairwise([0, 66, 67, 69, 70]):  # two tokens are fewer than a state holds
        part = tokens(values, start, end)
        outputs.append(call(case, target, part, state=state, out=(None, state))[0])
    found = [np.concatenate(outputs, 1), target.get(state)]
    check_against_formula(case, dtype, values, found)
    if dtype == F32:
        assert_same_bits(found, call(case, target, values))


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize(("dtype", "offsets"), [(F32, [0, 3, 7]), (BF16, [0, 5, 75, 133])])
def test_packed_sequences_equal_separate_calls(name, dtype, offsets, target):
    case = CASES[name]
    values = tokens(case.values(dtype), 0, offsets[-1])
    del values["cu_seqlens"]
    values["state"] = values["state"][: len(offsets) - 1]
    values["v" if "v" in values else "x"][:, 2] = np.nan  # must stay in the first sequence
    y, state = call(case, target, values | {"cu_seqlens": np.int32(offsets)})
    for n, (start, end) in enumerate(pairwise(offsets)):
        alone = tokens(values, start, end) | {"state": values["state"][n : n + 1]}
        assert_same_bits([y[:, start:end], state[n : n + 1]], call(case, target, alone))
    assert np.isfinite(y[:, offsets[1] :].astype(F32)).all()


@pytest.mark.parametrize("name", ["delta", "mamba", "rwkv"])
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("often", [0.1, 1.0])
def test_strong_decay_stays_finite_and_right(name, dtype, often, target):
    case = CASES[name]
    values, rng = case.values(dtype), np.random.default_rng(0)
    strong = rng.random(values["gate"].shape) < often
    values["gate"][strong] = rng.choice([-20, -1e4, -1e30, -np.inf], strong.sum())
    found = call(case, target, values)
    assert all(np.isfinite(array.astype(F32)).all() for array in found)
    check_against_formula(case, dtype, values, found)


def test_the_delta_rule_overwrites_a_repeated_key(target):
    # Equal keys with beta 1 make the chunk's triangular system as dense as it can be. Each
    # output is then a sum of up to 64 rounded differences, whose errors add up to sqrt(64) steps.
    case = CASES["delta"].but("repeated", slack=8)
    values = case.values(BF16)
    values["k"][:], values["beta"][:], values["gate"][:] = values["k"][:, :1], 1, 0
    check_against_formula(case, BF16, values, call(case, target, values))


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize(("at", "bad"), [(0, 1), (1, -5), (2, 2**31 - 1), (-1, 132)])
def test_bad_offsets_raise_and_leave_the_state(name, at, bad, target):
    case = CASES[name]
    values = case.values(BF16)
    values["cu_seqlens"][at] = bad
    state = target.put(values["state"])
    with pytest.raises(ck.OutOfBoundsError, match=f"{case.op}: cu_seqlens must rise from 0"):
        y, _ = call(case, target, values, state=state, out=(None, state))
        assert np.isnan(y.astype(F32)).all()
        ck.check_errors()
    assert_same_bits([target.get(state)], [values["state"]])


def zeros(*shape, dtype=F32):
    return np.zeros(shape, numpy_dtype(dtype))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("delta", {"attn_type": "hyena"}, ValueError, "attn_type must be .*, got 'hyena'"),
        ("delta", dict.fromkeys("qk", zeros(1, 70, 3, 32)), ValueError, "of the 3 heads .* got 2"),
        ("delta", dict.fromkeys("qk", zeros(1, 70, 1, 257)), ValueError, "at most 256, got 257"),
        ("delta", {"v": zeros(1, 69, 2, 16)}, ValueError, "v must have shape"),
        ("delta", {"k": zeros(1, 70, 1, 32, dtype=BF16)}, TypeError, "k must be float32"),
        ("delta", {"gate": zeros(1, 70, 2, 32)}, ValueError, "gate must have shape"),
        ("delta", {"bonus": zeros(2, 32)}, ValueError, "bonus needs attn_type 'rwkv'"),
        ("delta", {"cu_seqlens": np.int32([0, 3, 70])}, ValueError, "state must have shape"),
        ("delta", {"cu_seqlens": np.float32([0, 70])}, TypeError, "cu_seqlens must be int64"),
        ("mamba", {"cu_seqlens": np.int32([0, 3, 70])}, ValueError, "a batch of 1"),
        ("causal_conv-plain", {"weight": zeros(15, 4)}, ValueError, "weight must have shape"),
        ("causal_conv-plain", {"weight": zeros(16, 33)}, ValueError, "at most 32, got 33"),
        ("causal_conv-plain", {"activation": "relu"}, ValueError, "activation must be"),
        ("short_conv-plain", {"b": zeros(2, 70, 8)}, ValueError, "b must have shape"),
    ],
)
def test_bad_input_raises_and_leaves_the_state(name, change, error, message, target):
    case = CASES[name]
    values = case.values(F32)
    state = target.put(values["state"])
    change = {n: v if isinstance(v, str) else target.put(v) for n, v in change.items()}
    with pytest.raises(error, match=f"{case.op}: .*{message}"):
        call(case, target, values, state=state, out=(None, state), **change)
    assert_same_bits([target.get(state)], [values["state"]])


def test_modules_run_their_ops(device):
    case = CASES["mamba"]
    tensors = {name: to_torch(value, device) for name, value in case.values(F32).items()}
    expected = ck.linear_attention(**tensors, **case.options)
    torch.testing.assert_close(nn.LinearAttention("mamba")(**tensors), expected)
    x = tensors["v"].flatten(2)
    plain, gated = (
        kind(144, 4, bias=True, device=device) for kind in (nn.CausalConv, nn.ShortConv)
    )
    torch.testing.assert_close(plain(x), ck.causal_conv(x, plain.weight, plain.bias))
    torch.testing.assert_close(gated(x, -x, x), ck.short_conv(x, -x, x, gated.weight, gated.bias))


@pytest.mark.gpu
@pytest.mark.parametrize("name", STATEFUL)
def test_a_decode_step_replays_in_a_graph(name):
    case = CASES[name]
    values = tokens(case.values(BF16), 0, 1)
    captured, eager = ({n: to_torch(v, "cuda") for n, v in values.items()} for _ in range(2))

    def step(tensors):
        return getattr(ck, case.op)(**tensors, **case.options, out=(None, tensors["state"]))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(captured)
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(found, step(eager), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 9])
def test_2048_sequences_of_32_heads(length):
    q, k, v = torch.randn(3, 2048, length, 32, 32, device="cuda", dtype=torch.bfloat16)
    found = ck.linear_attention(q, k, v, qk_l2norm=True)
    alone = ck.linear_attention(q[-1:], k[-1:], v[-1:], qk_l2norm=True)
    torch.testing.assert_close([x[-1:] for x in found], list(alone), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["linear_attention", "causal_conv"])
def test_the_last_token_past_2_to_the_31_elements(op):
    token = torch.randn(1, 1, 32, 128, device="cuda", dtype=torch.bfloat16)

    def last_output(length):  # of equal tokens, with nothing remembered for long
        x = token.expand(1, length, 32, 128)
        if op == "causal_conv":
            return ck.causal_conv(x.flatten(2), token.reshape(-1, 1).repeat(1, 4))[0][0, -1].clone()
        gate = torch.full(x.shape[:3], -torch.inf, device="cuda")
        return ck.linear_attention(x, x, x, gate, attn_type="gla")[0][0, -1].clone()

    torch.testing.assert_close(last_output(2**19 + 64), last_output(128), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "batch", "dk"),  # a batch of 40 puts two blocks on each multiprocessor
    [("gated_delta_rule", 1, 128), ("gated_delta_rule", 40, 128), ("rwkv", 1, 256)],
)
def test_many_chunks_agree_with_the_recurrence(kind, batch, dk):
    gate = "channel" if kind == "rwkv" else "head"
    case = cases.attention("long", kind, 330, dk, 128, batch=batch, gate=gate, qk_l2norm=True)
    tensors = {name: to_torch(value, "cuda") for name, value in case.values(BF16).items()}
    found = ck.linear_attention(**tensors, **case.options)
    expected = ck.linear_attention(**{n: t.float() for n, t in tensors.items()}, **case.options)
    for got, want in zip(found, expected, strict=True):
        got, want = got.float().cpu().numpy(), want.cpu().numpy()
        assert_close(got, want, slack=(cases.CHUNKED_SLACK + 1) * STEP[BF16])


def test_flas_signature(device):
    q, k, v = torch.randn(3, 1, 7, 2, 8, device=device)
    (g, beta), state = (
        torch.randn(2, 1, 7, 2, device=device),
        torch.randn(2, 2, 8, 8, device=device),
    )
    offsets, logs = torch.tensor([0, 3, 7], device=device), torch.tensor([0.5, -1], device=device)
    gate = -logs.exp() * torch.nn.functional.softplus(g)
    options = {"state": state.mT, "cu_seqlens": offsets, "qk_l2norm": True, "scale": 0.3}
    y, final = ck.linear_attention(q, k, v, gate, 2 * beta.sigmoid(), **options)
    flags = [True] * 5
    found = chunk_gated_delta_rule(
        q, k, v, g, beta, 0.3, state, *flags, offsets, use_gate_in_kernel=True, A_log=logs
    )
    torch.testing.assert_close(found, (y, final.mT))
    assert chunk_gated_delta_rule(q, k, v, gate, beta)[1] is None
    with pytest.raises(NotImplementedError, match="cp_context"):
        chunk_gated_delta_rule(q, k, v, gate, beta, cp_context=object())
