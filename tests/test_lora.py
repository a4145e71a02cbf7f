"""Patched models under PEFT's LoRA."""

import contextlib
import copy

import pytest
import torch

from corekernels.adapters.transformers import patch
from tests.emulator.for_torch import emulating_torch
from tests.models import assert_same, batch, build, compare, recorded_ops, step
from tests.targets import NEEDS_X86

peft = pytest.importorskip("peft")

JOINED = {"lora_qkv_projection", "lora_linear", "lora_gated_mlp", "block"}


def adapted(model, name="default", **settings):
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    config = peft.LoraConfig(init_lora_weights=False, **settings)
    torch.manual_seed(2)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        return model
    return peft.get_peft_model(model, config).train()


def lora_twins(family="qwen3", device="cpu", dtype=torch.float32, patch_first=False, **settings):
    patched, stock = (build(family, device).to(dtype) for _ in range(2))
    if patch_first:
        patch(patched)
    patched, stock = adapted(patched, **settings), adapted(stock, **settings)
    if not patch_first:
        patch(patched)
    return patched, stock


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma2", "granite"])
def test_a_layer_is_one_block(family, patch_first, device):
    patched, stock = lora_twins(family, device, patch_first=patch_first)
    ran = compare(patched, stock, batch(device))
    assert set(ran) >= JOINED and ran.count("block_backward") == 2
    assert patched.state_dict().keys() == stock.state_dict().keys()
    assert not patch(patched).left


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["down_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"k_proj": 19, "1.mlp.up_proj": 1}, "alpha_pattern": {"o_proj": 3}},
        {"use_rslora": True, "r": 9},
        {"lora_dropout": 0.3},
        {"bias": "all"},
        {"lora_bias": True, "target_modules": ["q_proj", "k_proj"]},
        {"modules_to_save": ["input_layernorm", "lm_head"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_pefts_settings(settings, device):
    ran = compare(*lora_twins("qwen2", device, **settings), batch(device))
    assert any(name.startswith("lora_") for name in ran)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_biased_and_joined_projections(family):
    assert "lora_linear" in compare(*lora_twins(family), batch())


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_float32_adapters_on_a_bfloat16_model(autocast, device):
    (patched, stock), inputs = lora_twins("qwen3", device, torch.bfloat16), batch(device)
    exact = step(copy.deepcopy(stock).float(), inputs)
    with recorded_ops() as ran:
        found = step(patched, inputs, autocast)
    expected = step(stock, inputs, autocast)
    assert set(ran) >= JOINED
    for name, want in exact.items():
        assert found[name].dtype == torch.float32
        ours, theirs = ((t[name] - want).norm() for t in (found, expected))
        assert ours <= 2.5 * theirs + 2**-8 * want.norm(), name


@NEEDS_X86
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_blocks_kernels_on_the_emulator(family):
    patched, stock = lora_twins(family)
    with emulating_torch():
        assert compare(patched, stock, batch()).count("block_backward") == 2


def test_switching_merging_and_unmerging():
    models = [adapted(model, "other", r=2) for model in lora_twins()]

    def same_losses():
        with torch.no_grad():
            found, expected = ({"loss": model(**batch()).loss} for model in models)
        assert_same(found, expected)
        return round(float(found["loss"]), 4)

    first = same_losses()
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(model.disable_adapter())
        assert same_losses() != first
    for change in ("merge_adapter", "unmerge_adapter"):
        for model in models:
            getattr(model, change)()
        assert same_losses() == pytest.approx(first, abs=2e-4)
    for model in models:
        model.set_adapter("other")
    assert same_losses() != first
    assert set(compare(*models, batch())) >= JOINED
    for model in models:
        model.base_model.set_adapter(["default", "other"])
    assert "lora_linear" not in compare(*models, batch())
    assert set(patch(models[0]).left["LoRA"].values()) == {"several adapters are active"}


def test_a_scale_a_module_or_a_hook_that_comes_after_a_step():
    models = lora_twins()
    for change in (
        lambda layer: layer.scaling.update(default=0.1),
        lambda layer: layer.lora_dropout.update({"default": torch.nn.Dropout(1)}),
        lambda layer: layer.lora_dropout.update({"default": torch.nn.Identity()}),
        lambda layer: layer.lora_A["default"].register_forward_hook(lambda _, __, y: y.flip(-1)),
    ):
        before = step(models[0], batch())["loss"]
        for model in models:
            change(model.base_model.model.model.layers[0].mlp.up_proj)
        compare(*models, batch())
        assert step(models[0], batch())["loss"] != before


def test_a_norm_in_modules_to_save_leaves_the_layer_fused():
    patched, stock = lora_twins(modules_to_save=["input_layernorm"])
    assert {"attention", "block"} <= set(compare(patched, stock, batch()))


def test_the_report_names_what_float16_leaves_to_peft():
    assert "only in autocast" in str(patch(lora_twins(dtype=torch.float16)[0]))


def test_dora_runs_pefts_code():
    patched, stock = lora_twins(use_dora=True)
    assert not any(name.startswith("lora_") for name in compare(patched, stock, batch()))
    assert "Dora" in next(iter(patch(patched).left["LoRA"].values()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    models = lora_twins("qwen3", device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    assert compare(*models, batch(device)).count("block") == 4


def test_generate(device):
    ids = batch(device)["input_ids"]
    options = {"input_ids": ids, "max_new_tokens": 5, "do_sample": False}
    assert torch.equal(*(model.eval().generate(**options) for model in lora_twins("qwen3", device)))
