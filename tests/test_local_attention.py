"""Neighborhood and multi-token attention: edge cases, bad input, layers and Liger's names."""

import copy

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.adapters import liger
from corekernels.adapters.torch import nn
from corekernels.ops.shared import rows
from corekernels.runtime.phantom import Phantom
from corekernels.runtime.plan import Plan
from tests.cases.local_attention import mixed, multi_token, neighborhood, window
from tests.harness import BF16, F16, F32, Input, assert_same_bits, check_against_formula, run
from tests.planning import Recorder
from tests.targets import NEEDS_X86, TARGETS


def check(case, target, **changed):
    dtype = case.dtypes[0]
    values = case.values(dtype) | changed
    found = run(case, values, target)
    check_against_formula(case, dtype, values, *found)
    return found


def test_float32_products_keep_every_bit(target):
    # TF32 keeps 10 bits, so it would see two equal keys and two equal values.
    query, key = np.zeros((2, 1, 1, 2, 32), F32)
    query[..., 0], key[..., 0] = 2**14, [1, 1 + 2**-14]
    y = ck.fused_neighborhood_attention(*map(target.put, (query, key, (key - 1) * 2**14)), scale=1)
    np.testing.assert_allclose(target.get(y)[..., 0], 1 / (1 + np.exp(-1)), rtol=2e-3)

    weight = np.zeros((2, 2, 3, 3), F32)
    weight[0, 0, 1, 1] = 1 + 2**-20
    scores = target.put(np.zeros((1, 2, 24, 24), F32))
    y = ck.multi_token_attention(scores, target.put(weight), padding=1)
    assert target.get(y)[0, 0, 0, 0] == np.float32(1 + 2**-20)


def test_scores_beyond_float16_stay_finite(target):
    heads = target.put(np.full((1, 1, 20, 32), 200, F16))
    y = ck.fused_neighborhood_attention(heads, heads, heads)
    np.testing.assert_array_equal(target.get(y), 200)


@pytest.mark.parametrize("options", [{"kernel_size": 1}, {"dilation": 2**40}])
def test_a_window_of_one_key_returns_the_values(target, options):
    values = window("alone", 1, 2, 20, 32).values(BF16)
    y = ck.fused_neighborhood_attention(*map(target.put, values.values()), **options)
    assert_same_bits([target.get(y)], [values["value"]])


@pytest.mark.parametrize(
    "case", [window("batch", 3, 2, 21, 13), mixed("batch", 3, 24, 2, 2, 3, 3, padding=1)], ids=str
)
def test_a_sequence_does_not_depend_on_its_batch(target, case):
    values, function = case.values(case.dtypes[0]), getattr(ck, case.op)
    last = {n: v if n in ("weight", "bias") else v[2:] for n, v in values.items()}
    among, alone = (
        target.get(function(*map(target.put, given.values()), **case.options))
        for given in (values, last)
    )
    assert_same_bits([among[2:]], [alone])


def test_the_masked_half_may_hold_anything(target):
    case = mixed("masked", 2, 24, 2, 2, 3, 3, padding=1)
    values, future = case.values(F32), np.triu(np.full((24, 24), np.nan, F32), 1)
    (y,), (dy,), gradients = run(case, values, target)

    values["scores"] += future
    again, saved = ck.multi_token_attention_forward(*map(target.put, values.values()), padding=1)
    found = ck.multi_token_attention_backward(saved, target.put(dy + future))

    assert_same_bits([y, *gradients.values()], map(target.get, (again, *found)))
    assert not np.triu(y, 1).any() and not np.triu(gradients["scores"], 1).any()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_row_as_low_as_the_mask_shares_its_probability_with_it(target, sparse):
    case = mixed("padded", 2, 24, 2, 2, 3, 3, padding=1, sparse=sparse)
    scores = case.values(F32)["scores"]
    scores[:, :, 3], scores[:, :, 9] = -1e9, -np.inf
    check(case, target, scores=scores)


@pytest.mark.parametrize(
    "case",
    [
        mixed("sparse-bfloat16", 1, 24, 2, 2, 3, 3, padding=1, sparse=True, dtypes=(BF16,)),
        mixed("non-square", 1, 24, 2, 2, 3, 3, padding=(0, 4)),
        mixed("stride-remainder", 1, 24, 2, 2, 3, 3, stride=2),
    ],
    ids=str,
)
def test_accepts_what_liger_refuses(target, case):
    check(case, target)


@NEEDS_X86
@pytest.mark.parametrize("spread", [{"stream": True}, {"parts": 2}], ids=["streamed", "cluster"])
def test_the_mask_holds_in_the_layouts_of_very_long_rows(monkeypatch, forget_programs, spread):
    # Scores that reach them by their width have hundreds of millions of elements.
    monkeypatch.setattr(rows, "choose_layout", lambda *_, **__: rows.Layout(64, 64, 1, **spread))
    check(mixed("long-rows", 1, 261, 1, 1, 3, 3, padding=1), TARGETS["emulator"])


def test_out_takes_any_strides(target):
    for case in (window("out", 1, 2, 20, 32), mixed("out", 1, 24, 2, 2, 3, 3, padding=1)):
        inputs = [target.put(v) for v in case.values(case.dtypes[0]).values()]
        expected = target.get(getattr(ck, case.op)(*inputs, **case.options))
        out = target.put(np.ones_like(expected).T).T
        getattr(ck, case.op)(*inputs, **case.options, out=out)
        assert_same_bits([target.get(out)], [expected])


def planned(monkeypatch, name, shapes, **options):
    """(blocks, bytes of scratch) of a forward and backward."""
    device, scratch, empty = Recorder(90), [], Plan.empty
    monkeypatch.setattr(Plan, "empty", lambda *a: scratch.append(empty(*a)) or scratch[-1])
    arrays = [Phantom(device, shape, BF16) for shape in shapes]
    y, saved = getattr(ck, name + "_forward")(*arrays, **options)
    getattr(ck, name + "_backward")(saved, y)
    return sum(x.blocks for x in device.launches), sum(v.size * v.itemsize for v in scratch)


def test_neighborhood_work_and_scratch_grow_linearly(monkeypatch):
    short, long = (
        planned(monkeypatch, "fused_neighborhood_attention", [(4, 8, tokens, 64)] * 3)
        for tokens in (4096, 40960)
    )
    assert long == (10 * short[0], 10 * short[1])


def test_multi_token_training_needs_only_partial_sums_as_scratch(monkeypatch):
    shapes = [(4, 8, 2048, 2048), (8, 8, 3, 3), (8,)]
    assert planned(monkeypatch, "multi_token_attention", shapes, padding=1)[1] < 2**20


HEADS = dict.fromkeys(("query", "key", "value"), (1, 2, 5, 8))
SCORES = {"scores": (1, 4, 5, 5), "weight": (2, 4, 3, 3), "bias": (2,)}


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (HEADS, {"query": (2, 5, 8)}, r"query must have shape \(batch, heads, tokens, dim\)"),
        (HEADS, {"key": (1, 1, 5, 8)}, r"key must have shape \(1, 2, 5, 8\) to match query"),
        (HEADS, {"value": Input((1, 2, 5, 8), dtype=F16)}, "value must be float32, got float16"),
        (HEADS, dict.fromkeys(HEADS, (1, 1, 2, 257)), "the head size must be at most 256, got 257"),
        (HEADS, {"kernel_size": 0}, "kernel_size must be at least 1, got 0"),
        (HEADS, {"dilation": 0}, "dilation must be at least 1, got 0"),
        (HEADS, {"scale": float("nan")}, "scale must be finite"),
        (SCORES, {"scores": (1, 4, 5, 6)}, "scores must have shape .* to be square"),
        (SCORES, {"weight": (2, 3, 3, 3)}, "weight must have shape .* for 4 channels in 1 groups"),
        (
            SCORES,
            {"weight": (2, 1, 3, 3), "groups": 4},
            r"weight must have shape \(a multiple of 4",
        ),
        (SCORES, {"weight": (2, 4, 0, 3)}, "weight must not be empty"),
        (SCORES, {"bias": (4,)}, r"bias must have shape \(2,\)"),
        (SCORES, {"dilation": 3}, "weight must fit in the padded scores, but spans 7 of 5"),
        (SCORES, {"stride": 0}, "stride must be at least 1"),
        (SCORES, {"stride": [1, 2, 3]}, "stride must be an int or a pair"),
        (SCORES, {"padding": -1}, "padding must be at least 0"),
        (SCORES, {"padding": 2**16 + 1}, "padding must be at most 65536"),
        (SCORES, {"padding": "same"}, "each of padding must be of type int"),
        (SCORES, {"groups": 0}, "groups must be at least 1"),
    ],
)
def test_bad_input_is_named(target, good, bad, message):
    def made(value):
        value = Input(value, dtype=F32) if isinstance(value, tuple) else value
        return target.put(np.zeros(value.shape, value.dtype)) if isinstance(value, Input) else value

    name = "fused_neighborhood_attention" if good is HEADS else "multi_token_attention"
    with pytest.raises((TypeError, ValueError), match=f"^{name}: {message}"):
        getattr(ck, name)(**{n: made(value) for n, value in (good | bad).items()})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.MultiTokenAttention(4, 6, 3, groups=4), "groups must divide"),
        (lambda: liger.LigerFusedNeighborhoodAttention(10, 4), "must be divisible by num_heads"),
        (lambda: liger.LigerFusedNeighborhoodAttention(8, 4, 4), "kernel_size must be odd"),
        (lambda: liger.LigerFusedNeighborhoodAttentionLayer(8, 4, 3, 0), "must be positive"),
    ],
)
def test_layers_refuse_bad_sizes(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_ligers_functions_take_their_options_by_position():
    x, weight, bias = torch.randn(1, 2, 9, 9), torch.randn(2, 1, 2, 2), torch.randn(2)
    torch.testing.assert_close(
        liger.LigerFusedNeighborhoodAttentionFunction.apply(x, -x, x, 3, 2, 0.1),
        nn.FusedNeighborhoodAttention(kernel_size=3, dilation=2, scale=0.1)(x, -x, x),
    )
    torch.testing.assert_close(
        liger.LigerMultiTokenAttentionFunction.apply(x, weight, bias, 2, 1, 3, 2, True),
        multi_token(lambda p: p, x, weight, bias, True, stride=2, padding=1, dilation=3, groups=2),
    )


class WindowModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = liger.LigerFusedNeighborhoodAttentionLayer(64, 2, 5, 2)

    def forward(self, x, plain):
        if not plain:
            return self.layer(x)
        inner, h = self.layer.attention, self.layer.layer_norm(x)
        heads = (f(h).view(2, 24, 2, 32) for f in (inner.q_proj, inner.k_proj, inner.v_proj))
        y = neighborhood(None, *(t.transpose(1, 2) for t in heads), 5, 2)
        return x + inner.out_proj(y.transpose(1, 2).reshape(x.shape))


class MixingModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(64, 192)
        self.mix = liger.LigerMultiTokenAttention(2, 2, 3, padding=1)

    def forward(self, x, plain):
        q, k, v = self.project(x).view(2, 24, 3, 2, 32).permute(2, 0, 3, 1, 4)
        scores, mix = q @ k.mT / 6, self.mix
        p = (
            multi_token(lambda p: p, scores, mix.weight, mix.bias, padding=1)
            if plain
            else mix(scores)
        )
        return x + (p @ v).transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize("kind", [WindowModel, MixingModel])
def test_a_model_trains_like_its_plain_twin(kind, device):
    start, x = kind().to(device), torch.randn(2, 24, 64, device=device)

    def losses(plain, dtype):
        model, inputs = copy.deepcopy(start).to(dtype), x.to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
        for _ in range(25):
            optimizer.zero_grad()
            loss = (model(inputs, plain) - inputs - inputs.roll(2, 1)).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours, twin = list(losses(False, torch.float32)), list(losses(True, torch.float64))
    np.testing.assert_allclose(ours, twin, rtol=1e-3)
    assert ours[-1] < 0.9 * ours[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        *(
            window(f"{dim}-{size}", 1, 2, 300, dim, kernel_size=size, dtypes=(dtype,))
            for dim, size, dtype in ((64, 7, BF16), (80, 99, F16), (128, 99, BF16), (256, 7, BF16))
        ),
        mixed("long", 1, 1100, 8, 8, 3, 3, padding=1),
    ],
    ids=str,
)
def test_sizes_too_slow_to_emulate(case):
    check(case, TARGETS["cupy"])
