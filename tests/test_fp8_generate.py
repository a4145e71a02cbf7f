"""Generation in FP8: published checkpoints, rounded weights, the head and the cache."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from corekernels import models
from corekernels.models._arrays import array_library, on_host
from corekernels.models._checkpoint import CheckpointError
from corekernels.ops.linear.favourites import GROUPS, _rescore_favourites
from corekernels.runtime.views import numpy_dtype
from tests import fp8
from tests.cases.fp8 import STRIP
from tests.harness import BF16, F32
from tests.test_finetune import base as base
from tests.test_finetune import main
from tests.test_fp8 import gap
from tests.test_generate import seeded
from tests.test_lora import adapted as with_lora


def published(folder, block=(48, 32), unconverted="layers.1.self_attn.k_proj"):
    """Writes a checkpoint as Qwen's in FP8 are, and returns the model that it stands for."""
    model = seeded("biased", folder / "wide")
    tensors = {name: t.clone() for name, t in model.state_dict().items()}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight") and unconverted not in name:
            codes, scales = fp8.quantize(weight, block)
            scales = torch.from_numpy(scales).bfloat16()
            tensors[name] = torch.from_numpy(codes).view(torch.float8_e4m3fn)
            tensors[name + "_scale_inv"] = scales
            weight.copy_(torch.from_numpy(fp8.dequantize(codes, scales.float().numpy(), block)))
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    config = model.config.to_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return model


def rescored(rough, exact):
    found = rough.copy()
    for group in range(min(GROUPS, len(rough))):
        best = group + GROUPS * rough[group::GROUPS].argmax()
        found[best] = exact[best]
    return found


def assert_logits_of(model, decoder, rough_head=None):
    prompt = list(range(5, 1100, 50))
    tokens = list(decoder.generate(prompt, 4))
    x = model.get_decoder()(torch.tensor([prompt + tokens[:-1]]))[0][0, -1].detach().numpy()
    expected = model.lm_head.weight.detach().numpy() @ x
    if rough_head is not None:
        expected = rescored(rough_head @ x, expected)
    np.testing.assert_allclose(on_host(decoder.logits), expected, rtol=0, atol=1e-4)


def test_a_published_checkpoint_generates(tmp_path, device):
    model, xp = published(tmp_path), array_library(device)
    assert_logits_of(model, models.Decoder(*models.load(tmp_path), xp, F32, 32))
    with pytest.raises(ValueError, match="FP8 weights can generate, but not be trained"):
        models.Model(*models.load(tmp_path), xp, F32)


def test_an_adapter_merges_into_a_published_checkpoint(tmp_path):
    model = published(tmp_path)
    model.name_or_path = str(tmp_path)
    model = with_lora(model, target_modules=["q_proj", "down_proj"]).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert_logits_of(model, models.Decoder(*models.load(tmp_path / "adapter"), np, F32, 32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, n: t.pop(n + "_scale_inv"), "must be F8_E4M3 if and only if there is"),
        (lambda t, n: t.update({n: t[n].float()}), "must be F8_E4M3 if and only if there is"),
        (lambda t, n: t.update({n + "_scale_inv": torch.ones(1)}), r"must have shape \(2, 2\)"),
        (lambda t, n: t.update({n: t[n].view(torch.float8_e5m2)}), "got F8_E5M2"),
    ],
)
def test_a_damaged_checkpoint_is_refused(change, message, tmp_path):
    published(tmp_path)
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    change(tensors, "model.layers.0.mlp.up_proj.weight")
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        models.load(tmp_path)


def test_the_decoder_rounds_its_weights_on_request(tmp_path, device):
    def rounded(weight):
        return fp8.dequantize(*fp8.quantize(weight.detach(), STRIP), STRIP)

    model = seeded("qwen3", tmp_path)
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            weight.copy_(torch.from_numpy(rounded(weight)))
    decoder = models.Decoder(*models.load(tmp_path), array_library(device), F32, 32, fp8=True)
    assert_logits_of(model, decoder, rounded(model.lm_head.weight))


@pytest.mark.parametrize(("classes", "width"), [(5, 1100), (130 * GROUPS + 7, 9)])
def test_the_favourite_of_each_group_gets_its_exact_logit(target, classes, width):
    rng, kind = np.random.default_rng(0), numpy_dtype(BF16)
    x, weight = (rng.integers(-2, 3, (n, width)).astype(kind) for n in (1, classes))
    rough = rng.standard_normal((1, classes)).round(1).astype(kind)  # with ties
    rough[0, 3::GROUPS], rough[0, -1] = -np.inf, 9
    logits = target.put(rough.copy())
    _rescore_favourites(target.put(x), target.put(weight), logits)
    exact = (weight.astype(F32) @ x[0].astype(F32)).astype(kind)
    np.testing.assert_array_equal(target.get(logits)[0], rescored(rough[0], exact))


def test_a_cache_in_fp8_changes_the_logits_a_little(tmp_path, device):
    seeded("qwen3", tmp_path)
    given, prompt = (*models.load(tmp_path), array_library(device), F32, 32), list(range(5, 99, 4))
    coded, plain = models.Decoder(*given, fp8_cache=True), models.Decoder(*given)
    tokens = list(coded.generate(prompt, 4))
    list(plain.generate(prompt + tokens[:-1], 1))
    assert 0.005 < gap(on_host(coded.logits), on_host(plain.logits)) < 0.15


def test_the_command_generates_with_fp8_weights(base, capsys):
    assert (
        main(["generate", str(base), "a b", "--fp8", "--fp8-cache", "--max-new-tokens", "3"]) == 0
    )
    assert "with FP8 weights" in capsys.readouterr().err
