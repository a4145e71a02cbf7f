"""MNN's modules as layers that compute: recorded outputs, state, binding and errors."""

import copy
import inspect
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import corekernels as ck
from corekernels.adapters import mnn

SIZES = ("num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim", "use_qk_l2norm")
FOLD = " gate_fold=False gate_coef=None gate_bias=None"


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def golden(request, device):
    """Loads a recorded case, with `matches(found, key)` to compare a result with it."""
    tolerance = 1e-5 if request.param == torch.float32 else 3e-2  # the inputs are rounded too

    def load(name):
        arrays = dict(np.load(Path(__file__).parent / "golden" / f"{name}.npz"))

        def converted(array):
            dtype = request.param if array.dtype.kind == "f" else None
            return torch.tensor(array, device=device, dtype=dtype) if array.ndim else array.item()

        def matches(found, key="out"):
            expected = torch.tensor(arrays[key])
            assert found.dtype == request.param
            scale = 1 if found.itemsize == 4 else max(1, expected.square().mean().sqrt())
            assert_close(found.float().cpu(), expected, rtol=tolerance, atol=tolerance * scale)

        steps = [slice(*ends) for ends in pairwise([0, *np.cumsum(arrays.get("chunks", []))])]
        fields = {key: converted(array) for key, array in arrays.items()}
        return SimpleNamespace(**fields, matches=matches, steps=steps)

    return load


def sharing_pair(hidden_size=64):
    layers = [mnn.FusedAttention(hidden_size, True, f"layer{i}", i, i - 1) for i in range(2)]
    return torch.nn.ModuleList(layers)


def test_an_additive_mask_matches_mnn(golden):
    g, layer = golden("attention_additive_mask"), mnn.FusedAttention(64, False, "attention")
    for _ in range(2):
        g.matches(layer(g.query, g.key, g.value, g.attention_mask))


def test_a_shared_cache_matches_mnn_in_a_copy_and_after_a_reset(golden):
    g, original = golden("attention_kv_cache_shared"), sharing_pair()
    mnn.share_caches(original)
    owner, sharer = copy.deepcopy(original)
    for causal in (torch.zeros(()), None):
        found = [
            (
                owner(g.query[:, at], g.key[:, at], g.value[:, at], causal),
                sharer(g.query_shared[:, at], g.key_ignored[:, at], g.value_ignored[:, at], causal),
            )
            for at in g.steps
        ]
        for parts, key in zip(zip(*found, strict=True), ("out", "out_shared"), strict=True):
            g.matches(torch.cat(parts, 1), key)
        owner.reset()
    assert original[0].cache.k is None and not list(sharer.children())


def test_a_softcap_bounds_the_scores():
    q, k, v = torch.randn(3, 1, 4, 1, 16)
    scores = 0.5 * torch.tanh(q[0, :, 0] @ k[0, :, 0].T / 4 / 0.5)
    expected = (scores + torch.full((4, 4), -torch.inf).triu(1)).softmax(1) @ v[0, :, 0]
    for kv_cache in (False, True):
        layer = mnn.FusedAttention(16, kv_cache, "attention", -1, -1, 16, 0.5)
        assert_close(layer(q, k, v, None)[0], expected)


def test_every_generation_of_arguments_gives_the_same_result():
    q, k, table = torch.randn(1, 3, 4, 8), torch.randn(1, 3, 2, 8), torch.randn(1, 3, 1, 8)
    inputs, norms = (q, k, table, table), (0.0, 0.0, 0, 0, "rope")
    sizes = {"num_head": 4, "kv_num_head": 2, "head_dim": 8}
    expected = mnn.FusedRoPE(8, "rope")(*inputs)
    for found in [
        mnn.FusedRoPE(rope_cut_head_dim=8, name="rope")(*inputs),
        mnn.FusedRoPE(8, 4, 2, 8, "rope")(*inputs),
        mnn.FusedRoPE(8, **sizes, name="rope")(*inputs),
        mnn.FusedRoPEOp.apply(*inputs, None, None, 8, *norms),
        mnn.FusedRoPEOp.apply(*inputs, None, None, 8, 4, 2, 8, *norms),
    ]:
        assert_close(found, expected)
    for later in [(), (8,), (8, 0.0)]:
        found = mnn.FusedAttentionOp.apply(q, k, k, None, 32, 0, "attention", -1, -1, *later)
        assert_close(found, ck.attention(q, k, k).flatten(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_folded_gates_equal_those_made_beforehand(device, dtype):
    shapes = (2, 32, 3), (2, 3, 2), (2, 3, 2), (32, 1, 4)
    qkv, a, b, weight = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    coef, bias = -torch.rand(2, device=device), torch.randn(2, device=device)
    sizes = "mixer", "gated_delta_rule", 1, 2, 8, 8, True
    plain = mnn.FusedLinearAttention(*sizes)
    folded = mnn.FusedLinearAttention(*sizes, gate_fold=True, gate_coef=coef, gate_bias=bias)
    for _ in range(2):
        expected = plain(qkv, coef * (a + bias).exp().log1p(), b.float().sigmoid(), weight)
        assert_close(folded(qkv, a, b, weight), expected)
        coef = coef * 2
        folded.gate_coef = coef.tolist()


@pytest.mark.parametrize("name", ["rope_norm", "rope_partial"])
def test_rope_matches_mnn(golden, name):
    g = golden(name)
    q_norm = SimpleNamespace(weight=g.q_norm_weight, variance_epsilon=g.q_norm_eps, eps=1.0)
    k_norm = SimpleNamespace(weight=g.k_norm_weight, eps=g.k_norm_eps) if g.k_norm_eps else None
    q, k = mnn.FusedRoPE(g.rope_cut_head_dim, "rope")(g.query, g.key, g.cos, g.sin, q_norm, k_norm)
    g.matches(q, "query_out")
    g.matches(k, "key_out")


def test_moe_matches_mnn(golden):
    g = golden("moe")
    layer = mnn.MoE(4, 2, 0).bind(g.w_gate, g.w_up, g.w_down)
    g.matches(layer(g.hidden_states, g.routing_weights, g.selected_experts))


@pytest.mark.parametrize(
    "name", ["gated_delta_rule_l2norm", "gated_delta_rule_plain", "short_conv"]
)
def test_linear_attention_matches_mnn_in_steps_and_after_a_reset(golden, name):
    g = golden(name)
    layer = mnn.FusedLinearAttention("mixer", g.attn_type, *(getattr(g, size) for size in SIZES))
    for steps in (g.steps, [slice(None)]):
        found = [layer(g.qkv[..., at], g.gate[:, at], g.beta[:, at], g.conv_weight) for at in steps]
        g.matches(torch.cat(found, 1))
        layer.reset()


@pytest.mark.parametrize("attn_type", ["mamba", "rwkv", "gla", "retnet"])
def test_the_other_recurrences_share_the_front_end(attn_type):
    qkv, weight = torch.randn(2, 20, 5), torch.randn(20, 1, 3, requires_grad=True)
    gate, beta = -torch.rand(2, 5, 4), torch.rand(2, 5, 4)
    layer = mnn.FusedLinearAttention("mixer", attn_type, 2, 4, 2, 3, True)
    with torch.inference_mode():  # whose states must stay usable outside it
        first = layer(qkv[..., :1], gate[:, :1], beta[:, :1], weight)
    found = torch.cat([first, layer(qkv[..., 1:], gate[:, 1:], beta[:, 1:], weight)], 1)

    mixed = F.silu(F.conv1d(F.pad(qkv, (2, 0)), weight, groups=20)).mT.split([4, 4, 12], 2)
    heads = (x.unflatten(2, (n, -1)) for x, n in zip(mixed, (2, 2, 4), strict=True))
    y, state = ck.linear_attention(*heads, gate, beta, attn_type=attn_type, qk_l2norm=True)
    assert_close((found, layer.rnn_state, layer.conv_state), (y, state, qkv[..., 3:]))
    with pytest.raises(NotImplementedError, match="no backward"):
        found.sum().backward()


@pytest.mark.parametrize("width", [3, 8])  # the new tokens, and all
def test_a_mask_on_a_cache_is_not_causal(device, width):
    q, k, v = torch.randn(3, 2, 8, 2, 16, device=device)
    layer, mask = mnn.FusedAttention(32, True, "attention"), torch.randn(1, 1, 3, width).to(q)
    layer(q[:, :5], k[:, :5], v[:, :5], None)
    with pytest.raises(ValueError, match="a column for each of the 8 tokens, or for the 3 new"):
        layer(q[:, 5:], k[:, 5:], v[:, 5:], F.pad(mask, (0, 1)))

    found = layer(q[:, 5:], k[:, 5:], v[:, 5:], mask)

    heads = (x.transpose(1, 2).double() for x in (q[:, 5:], k, v))
    expected = F.scaled_dot_product_attention(*heads, F.pad(mask, (8 - width, 0)).double())
    assert_close(found, expected.transpose(1, 2).flatten(2).float())


@pytest.mark.parametrize("trained", range(3))
def test_backward_through_a_cache_raises(trained):
    layer, inputs = mnn.FusedAttention(8, True, "attention"), list(torch.randn(3, 1, 2, 1, 8))
    inputs[trained] = inputs[trained].clone().requires_grad_()
    for _ in range(2):
        with pytest.raises(NotImplementedError, match="no backward"):
            layer(*inputs, None).sum().backward()
    assert layer.cache.lengths.tolist() == [4] and not layer.cache.k.requires_grad


def test_bound_weights_follow_the_module_but_are_not_its_own(device):
    real, x = torch.nn.Linear(8, 4), torch.randn(2, 3, 8)
    layer = mnn.FakeLinear(8, 4, True, "projection").bind(real.weight, real.bias)
    assert not layer.state_dict() and not [*layer.parameters(), *layer.buffers()]
    assert_close(layer(x), real(x))
    found = layer.to(device, torch.float16)(x.to(device, torch.float16))
    assert_close(found.cpu(), real(x).half(), rtol=0, atol=5e-3)


def test_a_refused_call_leaves_the_states_as_they_were(device):
    layer = mnn.FusedLinearAttention("mixer", "gated_delta_rule", 1, 1, 8, 8, True)
    qkv, gate, weight = (torch.rand(s, device=device) for s in ((2, 24, 3), (2, 3, 1), (24, 1, 4)))
    layer(qkv, -gate, gate, weight)
    before = layer.conv_state.clone(), layer.rnn_state.clone()
    with pytest.raises(ValueError, match="gate must have shape"):
        layer(2 * qkv, -gate[:, :2], gate, weight)
    with pytest.raises(ValueError, match="state must have shape"):
        layer(qkv[:1], -gate[:1], gate[:1], weight)
    assert_close((layer.conv_state, layer.rnn_state), before, rtol=0, atol=0)


def test_a_full_cache_stays_as_it_was(device):
    layer, x = mnn.FusedAttention(16, True, "attention"), torch.randn(1, 3, 1, 16, device=device)
    layer.cache = ck.KVCache(capacity=4)
    layer(x, x, x, None)
    with pytest.raises(ck.OutOfBoundsError, match="room"):
        layer(x, x, x, None)
        ck.check_errors()
    assert layer.cache.lengths.tolist() == [3]


Z = torch.zeros
HEADS, IDS = Z(1, 2, 4, 8), torch.tensor([[0, 2]])
EXPERTS = Z(2, 3, 8), Z(2, 3, 8), Z(2, 8, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mnn.FakeLinear(8, 4, False, "")(HEADS), r"call bind\(...\)"),
        (lambda: mnn.MoE(2, 2, 0)(Z(1, 8), Z(1, 2), IDS), r"call bind\(...\)"),
        (lambda: mnn.FakeLinear(8, 4, False, "").bind(Z(8, 4)), r"weight must have shape \(4, 8\)"),
        (lambda: mnn.FakeLinear(8, 4, True, "").bind(Z(4, 8)), "bias must be a tensor"),
        (lambda: mnn.FakeLinear(8, 4, False, "").bind(Z(4, 8), Z(4)), "bias must be None"),
        (lambda: mnn.MoE(3, 2, 0).bind(*EXPERTS), r"w_gate must have shape \(3, 3, 8\)"),
        (lambda: mnn.MoE(2, 1, 0).bind(*EXPERTS)(Z(1, 8), Z(1, 2), IDS), r"shape \(..., 1\)"),
        (lambda: mnn.MoE(2, 2, 0).bind(*EXPERTS)(Z(1, 8), Z(1, 2), IDS), "expert_ids .* got 2"),
        (lambda: mnn.FusedAttention(31, 0, "")(HEADS, HEADS, HEADS, None), r"heads \* dim = 31"),
        (lambda: mnn.FusedAttention(32, 1, "")(HEADS, *Z(2, 1, 2, 3, 8), None), "must divide"),
        (lambda: sharing_pair(32)[1](HEADS, HEADS, HEADS, None), "call share_caches"),
        (lambda: mnn.share_caches(sharing_pair()[1]), "one layer with layer_index 0 .* got 0"),
        (lambda: mnn.share_caches(sharing_pair() + sharing_pair()), "layer_index 0 .* got 2"),
        (lambda: mnn.FusedRoPE(5, "")(HEADS, HEADS, *Z(2, 1, 2, 1, 8)), "cos must have .* 1, 4"),
        (lambda: mnn.FusedLinearAttention("", "lstm", 1, 1, 8, 8, 0), "attn_type must be"),
        (lambda: mnn.FusedLinearAttention("", "gla", 2, 3, 8, 8, 0), "num_k_heads must divide"),
        (lambda: mnn.FusedLinearAttention("", "short_conv", 1, 1, 8, 4, 0), "needs one head"),
        (
            lambda: mnn.FusedLinearAttention("", "gla", 1, 1, 8, 8, 0)(Z(1, 5, 24), *[None] * 3),
            r"qkv must have shape \(batch, 24, tokens\)",
        ),
        (lambda: mnn.FusedAttention(32, 0, "", head_dim=4)(*[HEADS] * 3, None), "heads, 4"),
        (lambda: mnn.FusedAttention(32, 0, "", softcap=-1)(*[HEADS] * 3, None), "softcap must"),
        (lambda: mnn.FusedRoPE(8, 4, 2, 8, "")(HEADS, HEADS, *Z(2, 1, 2, 1, 8)), "key must have"),
        (lambda: mnn.FusedRoPE(8, 4, 2, 8), "got no name"),
        (
            lambda: mnn.FusedLinearAttention("", "gla", 1, 1, 8, 8, 0, True, [1.0])(
                Z(1, 24, 5), Z(1, 5, 1), Z(1, 5, 1), None
            ),
            "gate_bias must have a number for each of the 1 heads, got 0",
        ),
        (lambda: mnn.FusedRoPEOp.apply(*[HEADS] * 13), r"without \(num_head, .* got 13 arguments"),
        (lambda: mnn.FakeLinearOp.apply(HEADS, 8, 4, False, ""), "call the module FakeLinear"),
        (lambda: mnn.FusedAttentionOp.apply(*[HEADS] * 3, None, 32, 1, "", 0, -1), "only exports"),
        (lambda: mnn.MoEOp.apply(HEADS), "takes hidden_states, .* got 1 arguments"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, ck.OutOfBoundsError), match=message):
        call()


@pytest.mark.parametrize(
    ("name", "constructor", "forward"),
    [
        ("FakeLinear", "in_features out_features has_bias name", "x"),
        (
            "FusedAttention",
            "hidden_size kv_cache name layer_index=-1 kv_shared_layer_index=-1 "
            "head_dim=0 softcap=0.0",
            "query key value attention_mask",
        ),
        (
            "FusedRoPE",
            "rope_cut_head_dim num_head=0 kv_num_head=0 head_dim=0 name=None",
            "query key cos sin q_norm=None k_norm=None",
        ),
        ("MoE", "num_experts top_k layer_id", "hidden_states routing_weights selected_experts"),
        (
            "FusedLinearAttention",
            "name attn_type " + " ".join(SIZES) + FOLD,
            "qkv gate beta conv_weight",
        ),
    ],
)
def test_signatures_are_mnns(name, constructor, forward):
    def spelled(function):
        _, *parameters = inspect.signature(function).parameters.values()
        return " ".join(str(p.replace(annotation=p.empty)) for p in parameters)

    module = getattr(mnn, name)
    assert (spelled(module.__init__), spelled(module.forward)) == (constructor, forward)
    assert getattr(mnn, name + "Op").kind == name


def test_the_modules_compile_without_a_graph_break():
    project = mnn.FakeLinear(8, 24, False, "projection").bind(torch.randn(24, 8))
    rope, attention = mnn.FusedRoPE(0, "rope"), mnn.FusedAttention(8, False, "attention")

    def block(x):
        q, k, v = project(x).view(1, 3, 3, 8).split(1, 2)
        return attention(*rope(q, k, v.cos(), v.sin()), v, None)

    x = torch.randn(1, 3, 8)
    assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


def test_a_compiled_recurrence_keeps_its_state():
    layer = mnn.FusedLinearAttention("mixer", "gated_delta_rule", 1, 1, 8, 8, True, True, [-1], [2])
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager")
    inputs = torch.randn(1, 24, 3), -torch.rand(1, 3, 1), torch.rand(1, 3, 1), torch.randn(24, 1, 3)
    for _ in range(3):
        assert_close(compiled(*inputs), layer(*inputs))


@pytest.mark.gpu
def test_a_decoding_step_replays_in_a_graph():
    layers = [
        mnn.FusedAttention(32, True, "attention"),
        mnn.FusedLinearAttention("mixer", "gated_delta_rule", 1, 1, 32, 32, True, True, [-1], [2]),
    ]
    layers[0].cache = ck.KVCache(capacity=16)
    twins, weight = copy.deepcopy(layers), torch.randn(96, 1, 4, device="cuda")
    x = torch.randn(2, 1, 3, 32, device="cuda")

    def step(attention, mixer):
        gate = x[:, :, 0, :1].sigmoid()
        return attention(*x.split(1, 2), None), mixer(x.flatten(2).mT, -gate, gate, weight)

    for _ in range(2):
        step(*layers), step(*twins)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(*layers)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_close(found, step(*twins))
