"""`AdamW(defer_gradients=True)`: whatever a program does, it gets the same bits as without."""

import contextlib
import copy
import gc
import io
import pickle

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import corekernels as ck
from corekernels.adapters.torch._deferred import held_by
from corekernels.adapters.torch.optim import AdamW
from corekernels.adapters.transformers import patch
from corekernels.ops.moe.backward import Operands
from tests import families, models
from tests.emulator.for_torch import emulating_torch
from tests.targets import NEEDS_X86

SIZES = {"hidden_size": 320, "num_hidden_layers": 1, "num_experts": 8, "moe_intermediate_size": 192}
GPT_OSS = {"hidden_size": 320, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
GPT_OSS |= {"num_local_experts": 6, "intermediate_size": 192}


@pytest.fixture(
    params=[pytest.param("cpu", marks=NEEDS_X86), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    if request.param == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper defers")
    with emulating_torch() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def is_deferred(weight):
    return isinstance(held_by(weight.grad), Operands)


class Run:
    """One layer's experts, of which some get most tokens and some get none."""

    def __init__(
        self, device, defer, kind="qwen3_moe", dtype=torch.bfloat16, sizes=None, **options
    ):
        model = families.tiny(
            kind, device, **(GPT_OSS if kind == "gpt_oss" else SIZES) | (sizes or {})
        )
        self.model = model.to(device, dtype)
        self.experts = model.model.layers[0].mlp.experts
        self.weights = [self.experts.gate_up_proj, self.experts.down_proj]
        self.optimizer = AdamW(model.parameters(), eps=1e-3, defer_gradients=defer, **options)
        self.generator = torch.Generator().manual_seed(2)

    def loss(self, tokens=70, experts=5, module=None):
        widths = self.model.config.hidden_size, 2
        x, weights = (torch.randn(tokens, n, generator=self.generator) for n in widths)
        ids = (experts * torch.rand(tokens, 2, generator=self.generator) ** 3).long()
        self.x, weights = (t.to(self.weights[0]).requires_grad_() for t in (x, weights))
        y = (module or self.experts)(self.x, ids.to(self.x.device), weights)
        return y.float().square().mean()

    def deferred(self):
        return list(map(is_deferred, self.weights))

    def state(self):
        trained = [p for p in self.experts.parameters() if p.grad is not None]
        moments = [t for p in trained for t in self.optimizer.state[p].values()]
        return [self.x.grad, *trained, *moments, *(p.grad + 0 for p in trained)]


def twins(device, **options):
    runs = [Run(device, defer, **options) for defer in (True, False)]
    for run in runs:
        patch(run.model)
    return runs


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"stochastic_rounding": True}, {"kind": "gpt_oss"}, {"dtype": torch.float16}],
    ids=str,
)
def test_steps_have_the_same_bits(device, options):
    ours, plain = twins(device, **options)
    before = [weight.detach().clone() for weight in ours.weights]
    for tokens in (100, 37):
        for run in (ours, plain):
            run.optimizer.zero_grad()
            run.loss(tokens).backward()
            run.optimizer.step()
        assert ours.deferred() == [True, True] and plain.deferred() == [False, False]
    assert_same(ours.state(), plain.state())
    assert not any(map(torch.equal, before, ours.weights))


def halve_through_data(run):
    for weight in run.weights:
        weight.grad.data.mul_(0.5)


def rebind_data(run):
    run.weights[0].grad.data = 3 * run.weights[0].grad


def clear_a_view(run):
    run.weights[1].grad[0].zero_()


def swap(run):
    run.weights[0].grad = run.weights[0].grad.flip(0)


def change_the_inputs(run):
    with torch.no_grad():
        for each in (run.x, *run.weights):
            each.mul_(2)


def widen_a_moment(run):
    run.optimizer.step()
    state = run.optimizer.state[run.weights[0]]
    state["exp_avg"] = state["exp_avg"].float()


def step_with_torch(run):
    torch.optim.AdamW(run.weights, foreach=True).step()


def read_in_inference_mode(run):
    with torch.inference_mode():
        run.weights[0].grad.sum()
    run.weights[0].grad.add_(1)


def skip_once(run):
    run.optimizer.found_inf = torch.ones((), device=run.x.device)
    run.optimizer.step()
    del run.optimizer.found_inf


def refuse_once(run):
    run.optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr must be at least 0"):
        run.optimizer.step()
    run.optimizer.param_groups[0]["lr"] = 0.1


@pytest.mark.parametrize(
    "between",
    [
        pytest.param(lambda run: run.loss().backward(), id="accumulate"),
        pytest.param(lambda run: torch.nn.utils.clip_grad_norm_(run.weights, 1e-2), id="clip"),
        pytest.param(lambda run: run.optimizer.zero_grad(set_to_none=False), id="zero"),
        pytest.param(lambda run: run.optimizer.param_groups[0].update(amsgrad=True), id="amsgrad"),
        pytest.param(
            lambda run: run.optimizer.param_groups[0].update(max_grad_norm=0.01), id="own"
        ),
        pytest.param(lambda run: run.optimizer.step(), id="two steps"),
        halve_through_data,
        rebind_data,
        clear_a_view,
        swap,
        change_the_inputs,
        widen_a_moment,
        step_with_torch,
        read_in_inference_mode,
        skip_once,
        refuse_once,
    ],
)
def test_whatever_comes_between_backward_and_the_step(device, between):
    ours, plain = twins(device)
    for run in (ours, plain):
        run.loss().backward()
        assert run.deferred() == [run is ours] * 2
        between(run)
        run.optimizer.step()
    assert_same(ours.state(), plain.state())


def saved_and_loaded(grad):
    torch.save(grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "read",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda grad: pickle.loads(pickle.dumps(grad)),
        torch.from_dlpack,
        lambda grad: torch.tensor(grad[0, 0].tolist()),
        lambda grad: torch.cat([grad, grad]),
        lambda grad: ck.softmax(grad),
        lambda grad: torch.tensor(grad.data_ptr() > 0 and grad.untyped_storage().nbytes()),
    ],
)
def test_ways_to_read_one(device, read):
    ours, plain = twins(device)
    for run in (ours, plain):
        run.loss().backward()
    assert_same(read(ours.weights[0].grad), read(plain.weights[0].grad))


def test_a_layer_that_runs_twice_and_hooks(device):
    ours, plain = twins(device)
    for run in (ours, plain):
        run.weights[0].register_hook(lambda grad: 2 * grad)
        (run.loss() + run.loss(30)).backward()
        run.optimizer.step()
    assert_same(ours.state(), plain.state())


def test_a_backward_that_is_watched_defers_nothing(device):
    ours, plain = twins(device)
    for run in (ours, plain):
        loss = run.loss()
        with FlopCounterMode(display=False):
            loss.backward()
    assert ours.deferred() == [False, False]
    assert_same(ours.state(), plain.state())


def test_a_graph_may_be_used_twice(device):
    ours, plain = twins(device)
    found = []
    for run in (ours, plain):
        loss = run.loss()
        first = torch.autograd.grad(loss, run.weights[1], retain_graph=True)[0]
        (2 * loss).backward()
        found.append([first + 0, *run.state()])
    assert_same(*found)


@pytest.mark.parametrize("checkpointed", [None, "reentrant", "not reentrant"])
def test_a_whole_model_with_two_groups(device, checkpointed):
    found = []
    for defer in (True, False):
        patch(model := families.tiny("qwen3_moe", **SIZES).to(device, torch.bfloat16))
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointed == "reentrant"})
        groups = [[p for p in model.parameters() if (p.ndim == 1) == flat] for flat in (0, 1)]
        groups = [{"params": groups[0]}, {"params": groups[1], "lr": 0.1, "amsgrad": True}]
        optimizer = AdamW(groups, stochastic_rounding=True, defer_gradients=defer)
        models.step(model, models.batch(device))
        optimizer.step()
        assert sum(map(is_deferred, model.parameters())) == 2 * defer
        found.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_same(*found)


@pytest.mark.parametrize("view", [False, True])
def test_ddp_gets_the_values(device, view):
    ours, plain = twins(device)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        for run in (ours, plain):
            wrapped = DistributedDataParallel(run.experts, gradient_as_bucket_view=view)
            wrapped.register_comm_hook(None, lambda _, bucket: doubled(bucket.buffer()))
            run.loss(module=wrapped).backward()
            run.optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    assert_same(ours.state(), plain.state())


def doubled(gradients):
    (future := torch.futures.Future()).set_result(gradients.mul_(2))
    return future


def test_only_what_saves_memory_is_deferred_and_only_while_asked(device):
    run, _ = twins(device)

    def deferred(tokens=20):
        run.model.zero_grad()
        run.loss(tokens).backward()
        return is_deferred(run.weights[0])

    assert deferred() and not deferred(600)
    state = run.optimizer.state_dict()
    run.optimizer.load_state_dict(torch.optim.AdamW(run.model.parameters()).state_dict())
    assert deferred()
    state["param_groups"][0]["defer_gradients"] = False
    run.optimizer.load_state_dict(state)
    assert not deferred()
    run.optimizer = AdamW(run.weights, defer_gradients=True, max_grad_norm=1.0)
    assert not deferred()
    run.optimizer = AdamW([torch.zeros(1)], defer_gradients=True)
    run.optimizer.add_param_group({"params": run.weights})
    assert deferred()
    del run.optimizer
    gc.collect()
    assert not deferred()


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="AdamW: defer_gradients must be"):
        AdamW([torch.zeros(1)], defer_gradients="yes")


def hopper_twins(**options):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper defers")
    return twins("cuda", **options)


@pytest.mark.gpu
def test_a_step_that_fills_the_card_has_the_same_bits():
    """Its stores hold up its loads from shared memory, which the next box copies must not pass."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 64}
    ours, plain = hopper_twins(sizes=sizes)
    for _ in range(8):
        for run in (ours, plain):
            run.optimizer.zero_grad()
            run.loss(12000, experts=64).backward()
            run.optimizer.step()
    assert ours.deferred() == [True, True]
    assert all(map(torch.equal, ours.state(), plain.state()))


@pytest.mark.gpu
def test_another_stream_may_read_one():
    ours, plain = hopper_twins()
    found = []
    for run in (ours, plain):
        run.loss().backward()
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(10**8)
        with torch.cuda.stream(side):
            found.append(run.weights[0].grad.cpu())
    assert_same(*found)


@pytest.mark.gpu
def test_a_captured_backward_defers_nothing():
    run, _ = hopper_twins()
    x, ids = torch.ones(40, 320).to(run.weights[0]), torch.zeros(40, 2, dtype=torch.int64).cuda()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.synchronize()
        run.experts(x, ids, x[:, :2]).sum().backward()
    assert run.deferred() == [True, True]
    with (
        pytest.raises(RuntimeError, match="before a capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side),
    ):
        x.neg(), run.weights[0].grad.neg()
    expected = run.weights[0].grad.clone()
    run.model.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        run.experts(x, ids, x[:, :2]).sum().backward()
    graph.replay()
    assert run.deferred() == [False, False] and torch.equal(run.weights[0].grad, expected)
