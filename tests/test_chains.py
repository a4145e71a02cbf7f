"""The order in which a chain's launches run: those that wait for a norm, and those that join."""

import collections
import copy

import numpy as np
import pytest
import torch

from corekernels.adapters.transformers import _chains, patch
from corekernels.ops.linear import matrices
from corekernels.ops.norms.rms_norm import RmsNorm
from corekernels.ops.shared.chain import chain, step
from tests import models
from tests.emulator import Emulator
from tests.emulator.for_torch import emulating_torch
from tests.targets import NEEDS_X86

pytestmark = NEEDS_X86


@pytest.fixture
def launched(monkeypatch):
    """How often each kernel has run on the emulator."""
    counts, launcher = collections.Counter(), Emulator.launcher

    def counting(self, launch):
        run = launcher(self, launch)
        return lambda *given: (counts.update([launch.variant.kernel.name]), run(*given))

    monkeypatch.setattr(Emulator, "launcher", counting)
    return counts


def assert_as_on_the_host(model):
    """The emulator's scratch starts as NaN, so a launch that comes too early shows."""
    patch(model)
    expected = models.step(copy.deepcopy(model), models.batch())
    with emulating_torch():
        found = models.step(model, models.batch())
    assert found.keys() == expected.keys()
    for name, want in expected.items():
        assert (found[name] - want).float().norm() <= 0.05 * want.float().norm(), name


@pytest.mark.parametrize(("frozen", "replays"), [((), 0), (("embed", "input_layernorm"), 1)])
def test_a_norms_backward_writes_what_the_weight_gradients_read(frozen, replays, launched):
    """Where nothing needs that backward, the norm's forward runs again."""
    model = models.build("mistral").bfloat16()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    assert_as_on_the_host(model)
    assert launched["rms_norm_forward"] == 5 + replays


def test_a_layers_weight_gradients_share_a_launch(launched, monkeypatch):
    monkeypatch.setattr(matrices, "_LEAST_BUSY", 0)
    monkeypatch.setattr(matrices, "worth_fusing", lambda *args, **kwargs: False)
    assert_as_on_the_host(models.build("mistral").bfloat16())
    assert launched["dense_product"] == 2


def test_all_factors_of_a_layer_share_their_casts_and_gradients(launched):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(models.build("mistral").bfloat16(), config).train()
    assert_as_on_the_host(model)
    layers, groups = 2, 4
    assert launched["lay_out_factors"] == 2 * layers
    assert launched["thin_product"] == (2 * groups + 1) * layers


def test_a_recomputed_array_comes_first_if_the_inputs_gradient_reads_it():
    options = {"eps": 1e-6, "offset": 0.0, "round_before_weight": False}
    reading = RmsNorm.variant(accumulates=("weight",))
    steps = (
        step(RmsNorm(**options), "normed", x="x", weight="first", recomputed=True),
        step(reading(**options), "y", x="normed", weight="second"),
    )
    arrays = {"x": torch.randn(3, 16), "first": torch.randn(16), "second": torch.randn(16)}
    x, first, second = (t.requires_grad_() for t in arrays.values())
    y = torch.rms_norm(torch.rms_norm(x, [16], first, 1e-6), [16], second, 1e-6)
    with emulating_torch():
        ours = _chains.run_chain(chain(steps, ("y",)), arrays)[0]
        found = torch.autograd.grad(ours, (x, first, second), x)
    for got, want in zip(found, torch.autograd.grad(y, (x, first, second), x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
