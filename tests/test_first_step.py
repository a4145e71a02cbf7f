"""What a patched model compiles ahead, beside its first layer."""

import threading

import pytest
import torch

from corekernels.adapters.transformers import _ahead, patch
from tests import models
from tests.emulator import Emulator
from tests.emulator.for_torch import emulating_torch
from tests.targets import NEEDS_X86

pytestmark = NEEDS_X86
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def loaded(model, monkeypatch, rows=2):
    """The kernels that other threads load, and those that the forward and the backward load."""
    ahead, stages, main = set(), [set()], threading.current_thread()
    launcher = Emulator.launcher

    def noting(self, launch):
        (stages[-1] if threading.current_thread() is main else ahead).add(launch.variant)
        return launcher(self, launch)

    monkeypatch.setattr(Emulator, "launcher", noting)
    monkeypatch.setattr(_ahead, "_begun", set())
    patch(model)
    with emulating_torch():
        loss = model(**models.batch(rows=rows)).loss
        stages.append(set())
        loss.backward()
    return ahead, *stages


def start_nothing_from(layer, monkeypatch):
    layer.register_forward_pre_hook(
        lambda *_: monkeypatch.setattr(_ahead, "is_new", lambda key: False)
    )


def of(variants, *families):
    return {each for each in variants if each.kernel.path.parent.name in families}


def names(variants):
    return {each.kernel.name for each in variants}


def test_a_blocks_backward(monkeypatch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    ahead, _, backward = loaded(peft.get_peft_model(models.build("qwen3"), config), monkeypatch)
    assert names(backward) >= {"attention_terms", "lay_out_factors"}
    assert of(backward, "attention", "linear") <= ahead


def test_the_backward_of_layers_after_the_first(monkeypatch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    model = peft.get_peft_model(models.build("mistral").to(torch.bfloat16), config)
    start_nothing_from(model.get_decoder().layers[1], monkeypatch)
    ahead, _, backward = loaded(model, monkeypatch, rows=30)
    assert "dense_product" in names(backward)
    assert names(of(backward, "attention", "linear", "shared") - ahead) <= {"copy"}


def test_the_products_of_experts_start_with_the_first_layer(monkeypatch):
    monkeypatch.setitem(models.FAMILIES, "mixtral", EXPERTS)
    model = models.build("mixtral").to(torch.bfloat16)
    start_nothing_from(model.model.layers[0], monkeypatch)
    ahead, *stages = loaded(model, monkeypatch)
    products = {each for each in set.union(*stages) if each.kernel.name.endswith("_hopper")}
    assert len(of(products, "moe")) == 5 and of(products, "moe") <= ahead


def test_the_backward_of_experts(monkeypatch):
    monkeypatch.setitem(models.FAMILIES, "mixtral", EXPERTS)
    ahead, _, backward = loaded(models.build("mixtral"), monkeypatch)
    assert "moe_slot_gradients" in names(backward)
    assert names(of(backward, "moe") - ahead) == {"moe_route_backward"}


@pytest.mark.parametrize("trained", [False, True])
def test_the_loss(trained, monkeypatch):
    model = models.build("mistral").to(torch.bfloat16)
    model.lm_head.requires_grad_(trained)
    ahead, forward, _ = loaded(model, monkeypatch, rows=60)
    assert "dx_of_live_rows" in names(forward)
    assert of(forward, "losses") == of(ahead, "losses")


@pytest.mark.parametrize("tied", [False, True])
def test_the_embeddings_backward(tied, monkeypatch):
    model = models.build("mistral", tie_word_embeddings=tied)
    ahead, _, backward = loaded(model, monkeypatch)
    assert "embedding_backward" in names(backward)
    assert of(backward, "tokens") <= ahead
