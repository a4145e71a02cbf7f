"""A patched model follows what is done to it later."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from corekernels.adapters.torch import _eager
from corekernels.adapters.transformers import patch
from tests.models import assert_same, batch, build, compare, step, twins


def _first(model):
    return model.model.layers[0]


LATER_CHANGES = {
    "a hook on the tables": lambda model, _: model.model.rotary_emb.register_forward_hook(
        lambda module, args, tables: tuple(t * torch.linspace(1, 2, 8) for t in tables)
    ),
    "no RoPE": lambda _, put: put(qwen3, "apply_rotary_pos_emb", lambda q, k, *tables: (q, k)),
    "another rotate_half": lambda _, put: put(qwen3, "rotate_half", torch.neg),
    "a hook on a head norm": lambda model, _: _first(model).self_attn.k_norm.register_forward_hook(
        lambda module, args, y: y.flip(-1)
    ),
    "an epsilon": lambda model, put: put(_first(model).self_attn.q_norm, "variance_epsilon", 0.5),
    "no head norm": lambda model, put: put(_first(model).self_attn, "q_norm", nn.Identity()),
    "another activation": lambda model, put: put(_first(model).mlp, "act_fn", nn.Tanh()),
    "a bias": lambda model, put: put(
        _first(model).mlp.up_proj, "bias", nn.Parameter(torch.ones(48))
    ),
}


@pytest.mark.parametrize("change", LATER_CHANGES)
def test_a_later_change_is_followed(change, monkeypatch):
    models = twins("qwen3")
    before = step(models[0], batch())["loss"]
    for model in models:
        LATER_CHANGES[change](model, monkeypatch.setattr)
    compare(*models, batch())
    assert step(models[0], batch())["loss"] != before


def test_a_repeated_step_does_not_look_its_blocks_up(device):
    (patched, _), inputs = twins("qwen3", device), batch(device)
    first = step(patched, inputs)
    with mock.patch.object(_eager, "execute", wraps=_eager.execute) as execute:
        assert_same(step(patched, inputs), first)
    assert not any(call.args[1].op.name == "block" for call in execute.call_args_list)


WEIGHT_CHANGES = {
    "frozen": lambda w: w.requires_grad_(False),
    "stored by columns": lambda w: setattr(w, "data", w.data.T.contiguous().T),
    "off 16 bytes": lambda w: setattr(
        w, "data", w.new_empty(w.numel() + 1)[1:].view_as(w).copy_(w.data)
    ),
}


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_a_repeated_block_notices_a_change_to_a_weight(change, device):
    models = twins("qwen3", device)
    for _ in range(2):
        step(models[0], batch(device))
    for model in models:
        WEIGHT_CHANGES[change](_first(model).mlp.up_proj.weight)
    assert compare(*models, batch(device)).count("block_backward") == 2


def test_asking_for_hidden_states_once_leaves_the_fusions_on():
    (patched, stock), inputs = twins("qwen3"), batch()
    before = compare(patched, stock, inputs)
    patched(**inputs, output_hidden_states=True)
    assert set(compare(patched, stock, inputs)) == set(before) >= {"qkv_projection", "gated_mlp"}


def test_a_deleted_model_is_freed_at_once():
    gc.disable()
    try:
        model = build()
        patch(model)
        step(model, batch())
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
