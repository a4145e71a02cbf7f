"""The distillation losses at their edges, on bad input, and under Liger's names."""

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.adapters import liger
from corekernels.adapters.torch import nn
from corekernels.runtime.views import numpy_dtype
from tests.cases import FIRST
from tests.cases import divergence as formulas
from tests.harness import BF16, F16, F32, assert_close, exact

OPS = ("kl_div", "jsd", "tvd", "fused_linear_jsd")
INF, LN_2 = np.inf, np.log(2)


def loss_and_gradient(target, op, values, incoming=1.0, **options):
    arrays = {name: target.put(value) for name, value in values.items()}
    loss, saved = getattr(ck, op + "_forward")(**arrays, **options)
    found = getattr(ck, op + "_backward")(saved, target.put(np.full(loss.shape, incoming, F32)))
    return target.get(loss), target.get(found[0] if isinstance(found, tuple) else found)


def rows(x, t, **more):
    """One row each, as wide as the sweep's, so that its kernels serve; the rest repeats."""
    pair = {"x": np.resize(np.float32(x), (1, 96)), "target": np.resize(np.float32(t), (1, 96))}
    return pair | more


LIVE = {"labels": np.int64([0])}


def test_tvd_has_no_gradient_at_a_tie_and_passes_nan_on(target):
    values = rows([0.5, 0.2, 0.3, np.nan], [0.5, 0.3, 0.2, 0], **LIVE)
    loss, dx = loss_and_gradient(target, "tvd", values)
    assert np.isnan(loss)
    np.testing.assert_array_equal(dx[0, :4], [0, -0.5, 0.5, np.nan])


def test_tvd_keeps_two_bits_of_each_element(device):
    x, kept = torch.rand(4, 1024, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes), lambda t: t):
        ck.tvd(x, torch.rand_like(x))
    assert sum(kept) <= x.numel() / 4 + 8


def test_jsd_takes_zero_probabilities_and_ones_that_underflow(target):
    values = rows([0, -INF, -INF, -200], [-INF, 0, -INF, -300], **LIVE)
    loss, dx = loss_and_gradient(target, "jsd", values)
    assert_close(loss, np.array(24 * LN_2))
    assert_close(dx[0, :4], np.array([LN_2 / 2, 0, 0, 0]))


@pytest.mark.parametrize(("beta", "slope"), [(0, -1), (1, 1)])
def test_the_endpoints_of_jsd_take_classes_that_both_sides_exclude(target, beta, slope):
    values = rows([0, -INF], [0, -INF], **LIVE)
    loss, dx = loss_and_gradient(target, "jsd", values, beta=beta)
    assert loss == 0
    np.testing.assert_array_equal(dx[0, :2], [slope, 0])


def test_jsd_passes_nan_on(target):
    for values in (rows([np.nan, -1], [-INF, -1], **LIVE), rows([-INF, -1], [np.nan, -1], **LIVE)):
        assert np.isnan(loss_and_gradient(target, "jsd", values)[0])


def test_kl_div_skips_classes_that_the_target_excludes(target):
    loss, dx = loss_and_gradient(target, "kl_div", rows([-INF, -2], [0, 1]), eps=0)
    assert loss == 96
    np.testing.assert_array_equal(dx[0, :2], [0, -1])


@pytest.mark.parametrize("op", ["jsd", "tvd"])
def test_an_ignored_row_may_hold_anything(target, op):
    values = FIRST[op].values(BF16)
    expected = loss_and_gradient(target, op, values)
    values["x"][1], values["target"][4] = np.nan, INF
    for got, want in zip(loss_and_gradient(target, op, values), expected, strict=True):
        np.testing.assert_array_equal(got, want)


def test_fused_linear_jsd_takes_probabilities_that_underflow_on_both_sides(target):
    values = FIRST["fused_linear_jsd"].values(F32)
    values = {n: v * 64 if n.endswith("x") else v for n, v in values.items()}
    loss, dx = loss_and_gradient(target, "fused_linear_jsd", values)
    tensors = {name: exact(value) for name, value in values.items()}
    assert_close(loss, formulas.fused_linear_jsd(lambda x: x, **tensors))
    assert np.isfinite(dx).all()


def test_fused_linear_jsd_keeps_float16_gradients_that_a_loss_scale_lifts(target):
    values = FIRST["fused_linear_jsd"].values(F16)
    _, expected = loss_and_gradient(target, "fused_linear_jsd", values, divisor=1)
    _, dx = loss_and_gradient(target, "fused_linear_jsd", values, 2.0**24, divisor=2**24)
    assert_close(dx, expected.astype(np.float64))


@pytest.mark.parametrize("op", OPS)
def test_micro_batches_with_one_divisor_add_up_to_the_batch(op):
    values = FIRST[op].values(F32) | {"labels": np.int64([0, -100, -100, 1, 2, 3, -100, 4, 5])}

    def part(piece):
        cut = {n: v if n.endswith("weight") else v[piece] for n, v in values.items()}
        return getattr(ck, op)(**cut, divisor=6)

    assert_close(getattr(ck, op)(**values), part(slice(3)) + part(slice(3, 9)))


def zeros(*shape, dtype=F32):
    return np.zeros(shape, numpy_dtype(dtype))


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        ("kl_div", {"target": zeros(9, 95)}, ValueError, r"target must have shape \(9, 96\)"),
        ("kl_div", {"target": zeros(9, 96, dtype="int64")}, TypeError, "target must be float32"),
        ("kl_div", {"x": zeros(), "target": zeros()}, ValueError, r"x must have shape \(\.\.\., "),
        ("kl_div", {"eps": -1}, ValueError, "eps must be at least 0"),
        ("kl_div", {"reduction": "max"}, ValueError, "reduction must be 'batchmean'"),
        ("jsd", {"beta": 1.5}, ValueError, "beta must be at most 1"),
        ("jsd", {"labels": zeros(9)}, TypeError, "labels must be int64 or int32"),
        ("tvd", {"labels": zeros(8, dtype="int64")}, ValueError, r"labels must have shape \(9,\)"),
        ("tvd", {"divisor": zeros(2)}, ValueError, "divisor must have one element"),
        ("tvd", {"divisor": -1}, ValueError, "divisor must be at least 0"),
        ("fused_linear_jsd", {"temperature": 0}, ValueError, "temperature must be at least"),
        ("fused_linear_jsd", {"beta": -1}, ValueError, "beta must be at least 0"),
        ("fused_linear_jsd", {"reduction": "mean"}, ValueError, "reduction must be 'batchmean'"),
        ("fused_linear_jsd", {"teacher_weight": zeros(95, 16)}, ValueError, "teacher_weight must"),
        ("fused_linear_jsd", {"teacher_x": zeros(8, 16)}, ValueError, "teacher_x must have shape"),
        ("fused_linear_jsd", {"weight": zeros(96, 24, dtype=F16)}, TypeError, "weight must be"),
        ("fused_linear_jsd", {"max_scratch_bytes": 400}, ValueError, "max_scratch_bytes must"),
    ],
)
def test_bad_input_is_refused_by_name(op, changes, error, message):
    with pytest.raises(error, match=f"^{op}: {message}"):
        getattr(ck, op)(**FIRST[op].values(F32) | changes)


def tensors(op, dtype=torch.float32, device="cpu"):
    values = FIRST[op].values(F32).values()
    return [torch.tensor(v, dtype=dtype if v.dtype == F32 else None, device=device) for v in values]


def expected(op, arrays, **options):
    wide = [t.cpu().double() if t.is_floating_point() else t.cpu() for t in arrays]
    named = dict(zip(FIRST[op].inputs, wide, strict=True))
    return FIRST[op].formula(lambda x: x, **named, **options)


LIGER = [
    ("kl_div", liger.liger_kl_div, {"reduction": "mean"}),
    ("kl_div", lambda *t: liger.liger_kl_div(*t, False, False, "sum"), {"reduction": "sum"}),
    ("kl_div", liger.LigerKLDivLossFunction.apply, {}),
    ("kl_div", liger.LigerKLDIVLoss(0.01, reduction="none"), {"reduction": "none", "eps": 0.01}),
    ("kl_div", liger.LigerKLDIVLoss(log_target=True), {"reduction": "mean", "log_target": True}),
    ("tvd", liger.liger_tvd, {"reduction": "mean"}),
    ("tvd", liger.LigerTVDLossFunction.apply, {}),
    ("tvd", liger.LigerTVDLoss(), {}),
    ("tvd", liger.LigerTVDLoss("sum", 1), {"reduction": "sum", "ignore_index": 1}),
    ("jsd", liger.liger_jsd, {}),
    ("jsd", lambda *t: liger.LigerJSDFunction.apply(*t, 0.2), {"beta": 0.2}),
    ("jsd", liger.LigerJSD(0.9, 1), {"beta": 0.9, "ignore_index": 1}),
    ("fused_linear_jsd", liger.liger_fused_linear_jsd, {}),
    ("fused_linear_jsd", lambda *t: liger.LigerFusedLinearJSDFunction.apply(*t, 0.0), {"beta": 0}),
    (
        "fused_linear_jsd",
        liger.LigerFusedLinearJSD(0.2, 1, 2.0, torch.float32),
        {"beta": 0.2, "ignore_index": 1, "temperature": 2},
    ),
]
NATIVE = [
    ("kl_div", nn.KLDivLoss(eps=0.01), {"eps": 0.01}),
    ("tvd", lambda *t: nn.TVDLoss(divisor=2)(*t, divisor=3), {"divisor": 3}),
    ("jsd", nn.JSDLoss(beta=0.2), {"beta": 0.2}),
    ("fused_linear_jsd", nn.FusedLinearJSDLoss(temperature=2), {"temperature": 2}),
]


@pytest.mark.parametrize(("op", "function", "options"), LIGER + NATIVE)
def test_wrappers_pass_their_options_and_defaults_on(op, function, options):
    arrays = tensors(op)
    assert_close(function(*arrays).numpy(), expected(op, arrays, **options))


@pytest.mark.parametrize("op", OPS)
def test_ligers_jsd_alone_returns_the_dtype_of_its_input(op):
    loss = getattr(liger, "liger_" + op)(*tensors(op, torch.bfloat16))
    assert loss.dtype == (torch.bfloat16 if op == "jsd" else torch.float32)


def test_ligers_kl_div_takes_a_log_target_of_16_bits(device):
    x, target, _ = tensors("jsd", torch.float16, device)
    loss = liger.liger_kl_div(x, target, log_target=True).cpu()
    assert_close(loss.numpy(), expected("kl_div", (x, target), log_target=True, reduction="mean"))


@pytest.mark.parametrize("op", OPS)
def test_the_teacher_gets_no_gradient(op):
    arrays = [t.requires_grad_(t.is_floating_point()) for t in tensors(op)]
    getattr(liger, "liger_" + op)(*arrays).backward()
    trained = [name for name, t in zip(FIRST[op].inputs, arrays, strict=True) if t.grad is not None]
    assert trained == list(FIRST[op].gradients)


def test_ligers_cross_entropy_modules_match_its_functions():
    x, weight, target = tensors("fused_linear_cross_entropy")
    classes, bias = torch.linspace(1, 2, 96), torch.linspace(-1, 1, 96)
    options = {"lse_square_scale": 0.01, "label_smoothing": 0.1, "reduction": "sum", "softcap": 2.0}
    plain = liger.LigerCrossEntropyLoss(classes, -100, *options.values(), True)
    fused = liger.LigerFusedLinearCrossEntropyLoss(classes, -100, *options.values(), True)
    logits = x @ weight.T + bias
    want = ck.cross_entropy(logits, target, class_weight=classes, return_z_loss=True, **options)
    for found in (plain(logits, target), fused(weight, x, target, bias)):
        torch.testing.assert_close((found.loss, found.z_loss), want[:2])
    assert not plain.state_dict() and not fused.state_dict()
    plain.reduction, plain.return_z_loss = "none", False
    assert plain(logits, target).shape == target.shape


@pytest.mark.gpu
def test_tvd_reaches_past_two_billion_elements():
    x = torch.zeros(2**14 + 1, 2**17, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 3
    loss, saved = ck.tvd_forward(x, x[:1].expand_as(x), reduction="sum")
    del x
    dx = ck.tvd_backward(saved, torch.ones_like(loss))
    assert (loss.item(), dx[-1, -2:].tolist()) == (1.5, [0, 0.5])
