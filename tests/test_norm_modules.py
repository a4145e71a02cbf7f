"""Our norm and activation modules, and Liger's, beside the layers that they replace."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from corekernels.adapters import liger
from corekernels.adapters.torch import nn
from tests.cases import norms
from tests.cases.softmax import sparsemax


def assert_same_training(ours, theirs, x, forward=None):
    """With one random state, both give the same result and gradients."""
    torch.manual_seed(0)
    ours.load_state_dict({name: torch.randn_like(t) / 2 for name, t in theirs.state_dict().items()})
    theirs.load_state_dict(ours.state_dict())
    found = []
    for module, function in ((ours, ours), (theirs, forward or theirs)):
        leaves = {"x": x.clone().requires_grad_(), **dict(module.to(x.device).named_parameters())}
        y = function(leaves["x"])
        gradients = torch.autograd.grad(y.sin().sum(), list(leaves.values()))
        found.append({"y": y, **dict(zip(leaves, gradients, strict=True))})
    assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.LayerNorm(8), torch.nn.LayerNorm(8)),
        (nn.LayerNorm(8, bias=False), torch.nn.LayerNorm(8, bias=False)),
        (nn.GroupNorm(2, 6), torch.nn.GroupNorm(2, 6)),
        (nn.GroupNorm(2, 6, affine=False), torch.nn.GroupNorm(2, 6, affine=False)),
        (nn.Softmax(1), torch.nn.Softmax(1)),
        (liger.LigerLayerNorm(8, 0.1), torch.nn.LayerNorm(8, 0.1)),
        (liger.LigerGroupNorm(6, 2, 0.1), torch.nn.GroupNorm(2, 6, 0.1)),
        (liger.LigerRMSNorm(8, 0.1), torch.nn.RMSNorm(8, 0.1)),
        (liger.LigerSoftmax(), torch.nn.Softmax(-1)),
    ],
    ids=lambda module: type(module).__name__,
)
def test_a_module_starts_and_trains_like_torchs(ours, theirs, device):
    if device == "cpu":
        assert_close(ours.state_dict(), theirs.state_dict())
    assert_same_training(ours, theirs, torch.randn(3, 6, 2, 8, device=device))


@pytest.mark.parametrize(
    ("make", "formula", "start"),
    [
        (nn.PolyNorm, norms.poly_norm, {"weight": [1 / 3] * 3, "bias": [0.0]}),
        (liger.LigerPolyNorm, norms.poly_norm, {"weight": [1 / 3] * 3, "bias": 1.0}),
        (lambda: nn.DyT(2, beta=False), norms.dyt, {"alpha": [0.5], "gamma": [1.0, 1]}),
        (
            lambda: liger.LigerDyT(2, True, 0.25),
            norms.dyt,
            {"alpha": [0.25], "gamma": [1.0, 1], "beta": [0.0, 0]},
        ),
        (lambda: nn.Sparsemax(0), lambda r, x: sparsemax(r, x, 0), {}),
        (lambda: liger.LigerSparsemax(0), lambda r, x: sparsemax(r, x, 0), {}),
    ],
)
def test_a_module_starts_as_documented_and_follows_its_formula(make, formula, start):
    ours, twin = make(), make()
    assert_close(dict(ours.state_dict()), {name: torch.tensor(v) for name, v in start.items()})
    plain = lambda x: formula(None, x, **dict(twin.named_parameters()))  # noqa: E731
    assert_same_training(ours, twin, torch.randn(5, 2), plain)


@pytest.mark.parametrize("module", [nn.RMSNorm(4), nn.LayerNorm(4), nn.PolyNorm(), nn.DyT(4)])
def test_reset_parameters_restores_the_start(module):
    start = {name: t.clone() for name, t in module.state_dict().items()}
    module.load_state_dict({name: t + 7 for name, t in start.items()})
    module.reset_parameters()
    assert_close(dict(module.state_dict()), start)


def hugging_face(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


@pytest.mark.parametrize(
    ("preset", "model"),
    [
        ("Gemma", "gemma"),
        ("Gemma2", "gemma2"),
        ("Gemma3", "gemma3"),
        ("Gemma4", "gemma4"),
        ("Glm4", "glm4"),
        ("Olmo2", "olmo2"),
        ("Qwen3Next", "qwen3_next"),
    ],
)
def test_an_rms_norm_preset_replaces_its_models_norm(preset, model):
    ours = getattr(liger, "LigerRMSNormFor" + preset)(8, eps=0.1)
    theirs = hugging_face(model, preset + "RMSNorm")(8, eps=0.1)
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_same_training(ours, theirs, torch.randn(3, 8))


def test_gemma4s_norm_without_a_scale_has_no_state():
    module, x = liger.LigerRMSNormForGemma4(with_scale=False), torch.randn(3, 8)
    assert not module.state_dict()
    assert_close(module(x), F.rms_norm(x, (8,), eps=1e-6))


def test_the_fused_add_module_returns_the_norm_and_the_sum():
    x, residual = torch.randn(2, 3, 8)
    found = liger.LigerFusedAddRMSNorm(8, 0.1, offset=2.0)(x, residual)
    assert_close(found, (3 * F.rms_norm(x + residual, (8,), eps=0.1), x + residual))


class Config:
    hidden_size, intermediate_size, hidden_act, mlp_bias = 4, 6, "silu", False

    def __init__(self, **fields):
        vars(self).update(fields)


GELU = dict.fromkeys(("hidden_act", "hidden_activation"), "gelu_pytorch_tanh")
SHARING = Config(**GELU, use_double_wide_mlp=True, num_hidden_layers=4, num_kv_shared_layers=2)
SHARING.kv_sharing_modes = [None, "store", "reuse", "reuse"]  # what the real config derives
FALCON = Config(mlp_bias=True, mlp_multipliers=(0.5, 3))


@pytest.mark.parametrize(
    ("ours", "model", "theirs", "arguments"),
    [
        ("SwiGLUMLP", "llama", "LlamaMLP", (Config(),)),
        ("SwiGLUMLP", "llama", "LlamaMLP", (Config(mlp_bias=True),)),
        ("TiledSwiGLUMLP", "llama", "LlamaMLP", (Config(),)),
        ("Qwen3MoeSwiGLUMLP", "qwen3_moe", "Qwen3MoeMLP", (Config(), 10)),
        ("HunyuanV1SwiGLUMLP", "llama", "LlamaMLP", (Config(),)),
        ("Phi3SwiGLUMLP", "phi3", "Phi3MLP", (Config(),)),
        ("FalconH1SwiGLUMLP", "falcon_h1", "FalconH1MLP", (FALCON,)),
        ("GEGLUMLP", "gemma2", "Gemma2MLP", (Config(**GELU),)),
        ("TiledGEGLUMLP", "gemma2", "Gemma2MLP", (Config(**GELU),)),
        ("GEGLUMLPForGemma4", "gemma4", "Gemma4TextMLP", (SHARING, 1)),
        ("GEGLUMLPForGemma4", "gemma4", "Gemma4TextMLP", (SHARING, 2)),
    ],
)
def test_an_mlp_replaces_its_models(ours, model, theirs, arguments):
    modules = getattr(liger, "Liger" + ours)(*arguments), hugging_face(model, theirs)(*arguments)
    assert_same_training(*modules, torch.randn(2, 9, 4))


def test_mixtrals_expert_gates_with_w1():
    ours, twin = (liger.LigerBlockSparseTop2MLP(Config()) for _ in range(2))
    plain = lambda x: twin.w2(F.silu(twin.w1(x)) * twin.w3(x))  # noqa: E731
    assert_same_training(ours, twin, torch.randn(5, 4), plain)


def test_a_tiled_mlp_keeps_only_its_input_for_backward():
    mlp, kept = liger.LigerTiledSwiGLUMLP(Config(), num_shards=3), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        mlp(torch.randn(2, 9, 4, requires_grad=True))
    assert [t.shape for t in kept if t.numel()] == [(2, 3, 4)] * 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: liger.LigerSwiGLUMLP(Config(hidden_act="relu")), "activation must be one of"),
        (lambda: liger.LigerTiledGEGLUMLP(Config()), "activation must be one of"),
        (lambda: liger.LigerRMSNorm(4, init_fn="random"), "init_fn must be 'ones' or 'zeros'"),
        (lambda: liger.LigerGroupNorm(6, 4), "num_groups must divide the 6 channels, got 4"),
        (lambda: nn.GroupNorm(4, 6), "num_groups must divide the 6 channels, got 4"),
        (lambda: liger.LigerGroupNorm(6, 2)(torch.zeros(1, 4)), r"shape \(batch, 6, \.\.\.\)"),
    ],
)
def test_a_bad_module_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def ones(x, size=None):
    return x.new_ones(size or x.shape[-1])


# Each of Liger's classes on x, with `in_place` at its default, beside plain torch.
FUNCTIONS = {
    "RMSNorm": (lambda f, x: f(x, ones(x), 1e-6), rms),
    "FusedAddRMSNorm": (lambda f, x: f(x, x, None, 1e-6)[0], lambda x: rms(2 * x)),
    "LayerNorm": (lambda f, x: f(x, ones(x), None, 1e-5), lambda x: F.layer_norm(x, x.shape[-1:])),
    "GroupNorm": (lambda f, x: f(x, ones(x, 4), None, 4, 2, 1e-5), lambda x: F.group_norm(x, 2)),
    "PolyNorm": (
        lambda f, x: f(x, ones(x, 3), ones(x, 1)),
        lambda x: rms(x**3) + rms(x**2) + rms(x) + 1,
    ),
    "DyT": (lambda f, x: f(x, ones(x, 1), ones(x), None), torch.tanh),
    "Softmax": (lambda f, x: f(x), lambda x: x.softmax(-1)),
    "Sparsemax": (lambda f, x: f(x, -1), lambda x: sparsemax(None, x)),
    "SiLUMul": (lambda f, x: f(x, x), lambda x: F.silu(x) * x),
    "GELUMul": (lambda f, x: f(x, x), lambda x: F.gelu(x, approximate="tanh") * x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_long_rows_work_and_a_gradient_shared_by_two_branches_is_left_alone(name, device):
    x, g = torch.randn(2, 1, 4, 65_544, device=device)
    (ours, plain), given = FUNCTIONS[name], g.clone()
    wide = x.double().requires_grad_()
    expected = wide.sin() + plain(wide)

    y = x.requires_grad_().sin() + ours(getattr(liger, f"Liger{name}Function").apply, x)

    found = (y, *torch.autograd.grad(y, x, given))
    wanted = (expected, *torch.autograd.grad(expected, wide, g.double()))
    assert_close(found, wanted, rtol=1e-4, atol=1e-4, check_dtype=False)
    assert torch.equal(given, g)
