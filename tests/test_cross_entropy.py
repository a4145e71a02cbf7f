"""What users of the two cross entropies rely on, beyond the sweep."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import corekernels as ck
from corekernels.runtime.phantom import Phantom
from corekernels.runtime.plan import Plan
from tests.cases.cross_entropy import fused
from tests.emulator import Emulator
from tests.harness import BF16, check_against_formula, normal, run
from tests.planning import Recorder


def head(device, tokens=4, hidden=8, classes=32, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = ((tokens, hidden), (classes, hidden), (classes,))
    x, weight, bias = (
        torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in shapes
    )
    return x, weight, torch.randint(classes, (tokens,), generator=generator).to(device), bias


def test_an_unreduced_loss_weighs_each_token_by_its_own_gradient(device):
    x, weight, target, bias = head(device, tokens=2)
    losses = ck.fused_linear_cross_entropy(x, weight, target, bias, reduction="none")
    found = torch.autograd.grad(losses, (x, weight, bias), torch.tensor([0.0, 2.0], device=device))
    second_twice = 2 * F.cross_entropy(F.linear(x[1], weight, bias), target[1])
    torch.testing.assert_close(found, torch.autograd.grad(second_twice, (x, weight, bias)))


@pytest.mark.parametrize("on_device", [False, True])
def test_micro_batches_with_one_divisor_sum_to_the_whole_batch(device, on_device):
    x, weight, target, _ = head(device, tokens=6)
    target[1:3] = -100
    divisor = torch.tensor(4, device=device) if on_device else 4
    for rows in (slice(3), slice(3, 6)):
        ck.fused_linear_cross_entropy(x[rows], weight, target[rows], divisor=divisor).backward()
    expected = torch.autograd.grad(F.cross_entropy(x @ weight.T, target), (x, weight))
    torch.testing.assert_close((x.grad, weight.grad), expected)


@pytest.mark.parametrize("with_bias", [False, True])
def test_float32_parameters_under_autocast_run_like_linear(device, with_bias):
    x, weight, target, bias = head(device, tokens=64)
    leaves, bias = ((x, weight, bias), bias) if with_bias else ((x, weight), None)
    with torch.autocast(device, torch.bfloat16):
        loss = ck.fused_linear_cross_entropy(x, weight, target, bias)
        logits = (x @ weight.T).float()
    expected = F.cross_entropy(logits + bias if with_bias else logits, target)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    found, wanted = (torch.autograd.grad(value, leaves) for value in (loss, expected))
    torch.testing.assert_close(found, wanted, rtol=2e-2, atol=1e-3)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_tiny_float16_gradients_survive_until_the_loss_scale_arrives(target, reduction):
    # Off the targets each logit's gradient is near 1 / (512 * 2**21), far under float16's 6e-8.
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, (8, 8)).astype("float16")
    weight, labels = rng.normal(0, 0.01, (512, 8)).astype("float16"), np.zeros(8, "int64")
    arrays = map(target.put, (x, weight, labels))
    loss, saved = ck.fused_linear_cross_entropy_forward(*arrays, reduction=reduction, divisor=2**21)
    scale = target.put(np.full(loss.shape, 65536, "float32"))
    dweight = target.get(ck.fused_linear_cross_entropy_backward(saved, scale)[1])

    p = torch.tensor(x.astype(float) @ weight.astype(float).T).softmax(-1).numpy()
    np.testing.assert_allclose(dweight[1:], (p.T @ x / 32)[1:], rtol=3e-3)


@pytest.mark.parametrize("rows_at_a_time", [64, 4])  # float32 sums in forward, then recomputing
def test_a_bfloat16_weight_gradient_over_many_chunks_is_as_good_as_one_product(
    target, rows_at_a_time
):
    rng, tokens = np.random.default_rng(0), 512 if target.name == "emulator" else 4096
    x, weight = (rng.normal(0, 0.5, (n, 8)).astype(ml_dtypes.bfloat16) for n in (tokens, 96))
    labels = rng.integers(0, 96, tokens)
    exact = torch.tensor(weight.astype(float), requires_grad=True)
    F.cross_entropy(torch.tensor(x.astype(float)) @ exact.T, torch.tensor(labels)).backward()

    def error(limit):
        arrays = map(target.put, (x, weight, labels))
        _, saved = ck.fused_linear_cross_entropy_forward(*arrays, max_scratch_bytes=limit)
        dweight = ck.fused_linear_cross_entropy_backward(saved, target.put(np.float32(1)))[1]
        return np.linalg.norm(target.get(dweight).astype(float) - exact.grad.numpy())

    assert error(rows_at_a_time * 96 * 2) <= 2 * error(None)


def test_the_logits_are_kept_unless_the_caller_gives_them_up(device):
    z, target = torch.randn(8, 8, device=device, requires_grad=True), torch.arange(8, device=device)
    (expected,) = torch.autograd.grad(F.cross_entropy(z.softmax(-1), target), z)
    p = z.softmax(-1)
    torch.testing.assert_close(torch.autograd.grad(ck.cross_entropy(p, target), z)[0], expected)
    assert torch.equal(p, z.softmax(-1))

    logits = 2 * z
    loss = ck.cross_entropy(logits, target, overwrite_logits=True)
    (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert gradient.data_ptr() == logits.data_ptr()
    torch.testing.assert_close(
        2 * gradient, torch.autograd.grad(F.cross_entropy(2 * z, target), z)[0]
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_overwritten_logits_allow_one_explicit_backward(target):
    logits, one = target.put(np.zeros((2, 4), "float32")), target.put(np.float32(1))
    _, saved = ck.cross_entropy_forward(logits, target.put(np.int64([0, 1])), overwrite_logits=True)
    assert ck.cross_entropy_backward(saved, one) is logits
    np.testing.assert_allclose(target.get(logits), (0.25 - np.eye(2, 4)) / 2, rtol=1e-6)
    with pytest.raises(ValueError, match="can't be used twice"):
        ck.cross_entropy_backward(saved, one)


@pytest.mark.parametrize("bad", [8, -1, 2**40])
@pytest.mark.parametrize("op", ["cross_entropy", "fused_linear_cross_entropy"])
def test_a_bad_target_is_reported_and_spoils_only_its_row(target, op, bad):
    inputs = [
        target.put(np.zeros((n, 8), "float32")) for n in ((3,) if op == "cross_entropy" else (3, 8))
    ]
    labels, function = target.put(np.int64([1, bad, -100])), getattr(ck, op)
    reported = pytest.raises(ck.OutOfBoundsError, match=f"{op}: target {bad} is out of bounds")
    if target.on_host:
        with reported:
            function(*inputs, labels)
        return
    losses = target.get(function(*inputs, labels, reduction="none"))
    np.testing.assert_allclose(losses, [np.log(8), np.nan, 0], rtol=1e-6)
    with reported:
        ck.check_errors()
    ck.check_errors()

    assert np.isnan(target.get(function(*inputs, labels)))
    with pytest.raises(ck.OutOfBoundsError):
        function(*inputs, target.put(np.int64([1, 2, 3])))


def test_ignored_rows_may_hold_anything(target):
    logits = target.put(np.float32([[0, 0], [np.nan, np.inf]]))
    loss, saved = ck.cross_entropy_forward(logits, target.put(np.int64([0, -100])))
    gradient = ck.cross_entropy_backward(saved, target.put(np.float32(1)))
    np.testing.assert_allclose(target.get(loss), np.log(2), rtol=1e-6)
    np.testing.assert_allclose(target.get(gradient), [[-0.5, 0.5], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    ("logits", "loss"),
    [
        ((20, 0), np.log1p(np.exp(-20))),
        ((0, 69), 69),
        ((0, 71), 71),
        ((-(2.0**100), 2.0**100), 2.0**101),
        ((2.0**100, 2.0**100), np.log(2)),
        ((-4992, -4992), np.log(2)),
        ((0, np.inf), np.nan),
        ((0, np.nan), np.nan),
    ],
)
def test_one_extreme_row_among_many_has_its_loss_and_disturbs_no_other(target, logits, loss):
    x, labels = np.zeros((512, 8), ml_dtypes.bfloat16), np.zeros(512, "int64")
    x[300, :2] = logits
    weight = np.zeros((2, 8), ml_dtypes.bfloat16)
    weight[0, 0] = weight[1, 1] = 1
    found = ck.fused_linear_cross_entropy(*map(target.put, (x, weight, labels)), reduction="none")
    expected = np.full(512, np.log(2))
    expected[300] = loss
    np.testing.assert_allclose(target.get(found), expected, rtol=1e-6, atol=1e-7)


def test_a_bad_target_among_many_rows_is_reported(target):
    x, weight = (target.put(np.zeros((n, 8), ml_dtypes.bfloat16)) for n in (512, 8))
    labels = target.put(np.where(np.arange(512) == 7, 8, 0))
    with pytest.raises(ck.OutOfBoundsError, match="target 8 is out of bounds"):
        losses = target.get(ck.fused_linear_cross_entropy(x, weight, labels, reduction="none"))
        assert np.flatnonzero(np.isnan(losses)).tolist() == [7]
        ck.check_errors()


def test_ties_predict_the_lowest_class(target):
    logits = np.zeros((2, 5000), "float32")
    logits[1, [4001, 700, 4000]] = 1
    found = ck.cross_entropy(
        target.put(logits), target.put(np.int64([0, 4000])), return_predicted_tokens=True
    )
    assert target.get(found.predicted_tokens).tolist() == [0, 700]


@pytest.mark.parametrize(
    ("hidden", "live"), [(328, 0.9), (904, 0.7), (264, 0.0), (520, 0.9), (3080, 1), (6408, 0.4)]
)
def test_dx_in_shares_of_tall_and_square_tiles(target, hidden, live, monkeypatch, forget_programs):
    """A full and a partly live chunk, whose last wave five clusters cut into shares."""
    monkeypatch.setattr(Emulator, "multiprocessors", 10)
    weight, options = normal(200, hidden, std=hidden**-0.5), {"max_scratch_bytes": 512 * 400}
    wrt = ("x", "weight")[: 1 + (hidden < 1000)]  # the wide ones are for dx's bands of squares
    case = fused("tall", (1020,), 200, {"weight": weight}, hidden=hidden, options=options, wrt=wrt)
    values = case.values(BF16)
    values["target"][np.random.default_rng(0).random(1020) >= live] = -100
    check_against_formula(case, BF16, values, *run(case, values, target))


@pytest.fixture
def planned(monkeypatch):
    """Plans the fused loss at full size: (its scratch in MiB, its products over all the logits)."""
    plans, begin = [], Plan.__init__
    monkeypatch.setattr(
        Plan, "__init__", lambda self, *args: plans.append(self) or begin(self, *args)
    )

    def plan(tokens=8192, classes=128_256, wrt=("x", "weight"), **options):
        gpu = Recorder(80)
        x, weight = (Phantom(gpu, (n, 4096), "bfloat16") for n in (tokens, classes))
        arrays = (x, weight, Phantom(gpu, (tokens,), "int64"))
        loss, saved = ck.fused_linear_cross_entropy_forward(*arrays, wrt=wrt, **options)
        ck.fused_linear_cross_entropy_backward(saved, loss[0] if isinstance(loss, tuple) else loss)
        logits = max(
            np.prod(s.shape) * 2 for p in plans for s in p.scratch if s.dtype == "bfloat16"
        )
        work = sum(s.out.size * s.a.shape[1] for p in plans for s in p.steps if hasattr(s, "out"))
        return logits / 2**20, work / (tokens * classes * 4096)

    return plan


@pytest.mark.parametrize(
    ("options", "mib", "products"),
    [
        ({}, 512, 3),
        ({"wrt": ("x",)}, 512, 2),
        ({"wrt": (), "classes": 152_064, "return_token_accuracy": True}, 512, 1),
        ({"max_scratch_bytes": 256 << 20}, 256, 4),
        ({"max_scratch_bytes": 64 << 20, "wrt": ("x",)}, 64, 2),
        ({"reduction": "none"}, 512, 4),
        ({"tokens": 81_920}, 512, 3),
    ],
)
def test_the_fused_loss_keeps_to_its_scratch_and_does_no_needless_product(
    planned, options, mib, products
):
    logits, work = planned(**options)
    assert logits <= mib
    assert work == products


def test_no_grad_computes_no_gradient(device, monkeypatch):
    from corekernels.ops.losses.fused_linear import FusedLinear

    needs, early_specs = [], FusedLinear.early_specs
    monkeypatch.setattr(
        FusedLinear, "early_specs", lambda op, t: needs.append(t.needs) or early_specs(op, t)
    )
    x, weight, target, _ = head(device, tokens=13)
    with torch.no_grad():
        ck.fused_linear_cross_entropy(x, weight, target)
    ck.fused_linear_cross_entropy(x, weight.detach(), target)
    assert needs == [(), ("x",)]
