"""Our AdamW in the place of torch's."""

import copy
import functools

import pytest
import torch
from torch import nn

from corekernels.adapters.torch.optim import AdamW

KINDS = (AdamW, torch.optim.AdamW)


def model_on(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 3)).to(device)


def loss_of(model, step):
    x = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
    return model(x.to(model[0].weight)).square().sum()


def train(model, optimizer, steps, before_step=lambda: None, after_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        before_step()
        optimizer.step()
        after_step()


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-6)


def test_groups_follow_a_scheduler_and_a_group_may_join_later(device):
    models = [model_on(device) for _ in KINDS]
    for kind, model in zip(KINDS, models, strict=True):
        groups = [
            {"params": [model[0].weight], "amsgrad": True, "weight_decay": 0.3},
            {"params": [model[0].bias], "maximize": True, "eps": 0.1},
        ]
        optimizer = kind(groups, lr=0.01)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)  # and beta1
        train(model, optimizer, range(4), after_step=cycle.step)
        optimizer.add_param_group({"params": model[2].parameters(), "lr": torch.tensor(0.02)})
        model.zero_grad()
        train(model, optimizer, range(4, 7))
    assert_alike(*models)


def test_a_parameter_counts_only_the_steps_at_which_it_had_a_gradient(device):
    models = [model_on(device) for _ in KINDS]
    for kind, model in zip(KINDS, models, strict=True):
        optimizer = kind(model.parameters(), lr=0.05)
        for step in range(5):
            model[0].bias.requires_grad_(step in (1, 4))
            train(model, optimizer, [step])
        assert optimizer.state[model[0].bias]["step"] == 2
    assert_alike(*models)


@pytest.mark.parametrize("kinds", [KINDS, KINDS[::-1]], ids=["to torch", "from torch"])
def test_a_state_dict_crosses_over_through_a_file(device, kinds, tmp_path):
    model, whole = model_on(device), model_on(device)
    train(whole, torch.optim.AdamW(whole.parameters(), lr=0.05), range(6))
    first, second = kinds[0](model.parameters(), lr=0.05), kinds[1](model.parameters())
    train(model, first, range(3))
    torch.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(torch.load(tmp_path / "state", map_location="cpu"))
    train(model, second, range(3, 6))
    assert_alike(model, whole)


def test_stochastic_rounding_resumes_to_the_bit(device):
    model, whole = (model_on(device).bfloat16() for _ in range(2))
    make = functools.partial(AdamW, lr=1e-3, stochastic_rounding=True, seed=7)
    train(whole, make(whole.parameters()), range(6))
    first, second = make(model.parameters()), AdamW(model.parameters())
    train(model, first, range(3))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(model, second, range(3, 6))
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_grad_scaler_skips_an_overflow_and_clipping_sees_unscaled_gradients(device):
    models, norms = [model_on(device) for _ in KINDS], []
    for kind, model in zip(KINDS, models, strict=True):
        own = {"max_grad_norm": 0.5} if kind is AdamW else {}
        optimizer = kind(model.parameters(), lr=0.05, eps=0.01, **own)
        scaler = torch.amp.GradScaler(device, init_scale=1024)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (torch.inf if step == 1 else 1)).backward()
            if not own:
                scaler.unscale_(optimizer)
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        norms.append(optimizer.grad_norm if own else norm)
    assert_alike(*models)
    torch.testing.assert_close(*norms, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": -1.0}, "group 1, lr"),
        ({"betas": (0.9, 1.0)}, "group 1, beta"),
        ({"eps": float("nan")}, "group 1, eps"),
        ({"max_grad_norm": 2.0}, "the same in all groups"),
    ],
)
def test_a_step_refused_for_its_last_group_changes_no_weight(device, change, message):
    model = model_on(device)
    optimizer = AdamW([{"params": model[at].parameters()} for at in (0, 2)])
    train(model, optimizer, range(2))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    optimizer.param_groups[1].update(change)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    after = (model.state_dict(), optimizer.state_dict()["state"])
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_sparse_gradient_is_refused(device):
    table = nn.Embedding(4, 3, sparse=True).to(device)
    table(torch.tensor([1], device=device)).sum().backward()
    before = table.weight.detach().clone()
    with pytest.raises(TypeError, match="must be a dense tensor"):
        AdamW(table.parameters()).step()
    assert torch.equal(table.weight, before)


def test_autograd_notices_a_step_between_forward_and_backward(device):
    model = model_on(device)
    optimizer = AdamW(model.parameters())
    for _ in range(3):
        train(model, optimizer, range(1))
        loss = loss_of(model, 0)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.gpu
def test_a_step_never_waits_and_can_be_captured():
    model, plain = model_on("cuda"), model_on("cuda")
    rate = torch.tensor(0.05, device="cuda")
    optimizers = [AdamW(m.parameters(), lr=rate, max_grad_norm=0.5) for m in (model, plain)]
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        train(each, optimizer, range(1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizers[0].step()
    for _ in range(3):
        rate /= 2
        graph.replay()
        optimizers[1].step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "relaid",
    [
        lambda g: g.T.contiguous().T,
        lambda g: torch.cat([g.new_zeros(1), g.flatten()])[1:].view_as(g),
        lambda g: torch._neg_view(-g),
    ],
    ids=["transposed", "unaligned", "negated"],
)
def test_a_gradient_may_change_its_layout_after_steps_have_repeated(relaid, device):
    models = [model_on(device) for _ in KINDS]
    for kind, model in zip(KINDS, models, strict=True):
        optimizer, weight = kind(model.parameters(), lr=0.01), model[0].weight

        def lay_out(weight=weight):
            weight.grad = relaid(weight.grad)

        train(model, optimizer, range(4))
        train(model, optimizer, range(4, 8), before_step=lay_out)
        train(model, optimizer, range(8, 10))
    assert_alike(*models)


def test_a_schedule_may_end_a_rounding_error_under_zero():
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = AdamW([weight], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.3, 0.0, 8)
    for _ in range(10):
        weight.grad, before = torch.ones(2), weight.detach().clone()
        optimizer.step(), schedule.step()
    assert optimizer.param_groups[0]["lr"] < 0 and torch.equal(weight, before)
