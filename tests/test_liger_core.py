"""Liger's interface to the ops of a Llama's training step: its conventions, without its faults."""

import math

import pytest
import torch
import torch.nn.functional as F

import corekernels.adapters.torch as ck
from corekernels.adapters import liger


@pytest.fixture
def randn(device):
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(device, dtype).requires_grad_()


def labels(*values, like):
    return torch.tensor(values, dtype=torch.int64, device=like.device)


def calls(randn):
    x, y, w, table = randn(4, 8), randn(4, 8), randn(8), randn(1, 4, 8).detach()
    q, target = randn(2, 4, 3, 8).transpose(1, 2), labels(0, 3, -100, 2, like=x)
    return {
        "rms_norm": (x, w, 1e-6),
        "fused_add_rms_norm": (x, y, w, 1e-6),
        "swiglu": (x, y),
        "geglu": (x, y),
        "rope": (q, q + 1, table, table),
        "qwen2vl_mrope": (q, q + 1, *[table.expand(3, 1, 4, 8)] * 2, [1, 2, 1]),
        "cross_entropy": (x, target),
        "fused_linear_cross_entropy": (x, y, target),
    }


CLASSES = {
    "rms_norm": "RMSNorm",
    "fused_add_rms_norm": "FusedAddRMSNorm",
    "swiglu": "SiLUMul",
    "geglu": "GELUMul",
    "rope": "Rope",
    "qwen2vl_mrope": "Qwen2VLMRope",
    "cross_entropy": "CrossEntropy",
    "fused_linear_cross_entropy": "FusedLinearCrossEntropy",
}


def first(found):
    return found[0] if isinstance(found, tuple) else found


@pytest.mark.parametrize("name", CLASSES)
def test_nothing_of_the_callers_is_overwritten_and_backward_repeats(name, randn):
    arguments = calls(randn)[name]
    tensors = [a for a in arguments if torch.is_tensor(a)]
    before = [t.detach().clone() for t in tensors]
    y = first(getattr(liger, "liger_" + name)(*arguments))
    g = torch.full_like(y, 0.5)
    once, again = (
        torch.autograd.grad(y, tensors[0], g, retain_graph=True)[0].clone() for _ in range(2)
    )
    torch.testing.assert_close(again, once)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)
    assert (g == 0.5).all()


@pytest.mark.parametrize("name", CLASSES)
def test_the_class_and_a_compiled_call_equal_the_function(name, randn):
    arguments, function = calls(randn)[name], getattr(liger, "liger_" + name)
    expected = first(function(*arguments))
    apply = getattr(liger, f"Liger{CLASSES[name]}Function").apply
    assert torch.equal(first(apply(*arguments)), expected)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert torch.equal(first(compiled(*arguments)), expected)


@pytest.mark.parametrize(
    ("mode", "rounds"), [("llama", True), (0, True), ("gemma", False), ("none", False)]
)
def test_casting_modes_round_where_their_models_do(randn, mode, rounds):
    x, w = (randn(*shape, dtype=torch.bfloat16) for shape in ((64, 64), (64,)))
    h = F.rms_norm(x.float(), (64,), eps=1e-6)
    expected = h.bfloat16() * w if rounds else (h * w.float()).bfloat16()
    assert (liger.liger_rms_norm(x, w, 1e-6, 0.0, mode) != expected).float().mean() < 0.005


def test_cross_entropy_returns_ligers_types(randn):
    x, weight = randn(3, 8, dtype=torch.bfloat16), randn(8, 8, dtype=torch.bfloat16)
    target = labels(1, -100, 7, like=x)
    found = liger.liger_cross_entropy(x, target, lse_square_scale=0.1, return_z_loss=True)
    assert isinstance(found, liger.CrossEntropyOutput)
    assert (found.loss.dtype, found.z_loss.dtype, found.token_accuracy) == (x.dtype, x.dtype, None)
    assert (found.loss.requires_grad, found.z_loss.requires_grad) == (True, False)
    assert liger.liger_cross_entropy(x, target, loss_dtype=torch.float32).dtype == torch.float32

    fused = liger.liger_fused_linear_cross_entropy(x, weight, target, return_z_loss=True)
    assert (fused.loss.dtype, fused.z_loss.dtype) == (torch.float32, x.dtype)

    # The class orders its options differently from the function.
    fields = liger.LigerCrossEntropyFunction.apply(
        x, target, None, -100, 0.0, 0.2, "sum", None, False, False, True
    )
    expected = F.cross_entropy(x.float(), target, label_smoothing=0.2, reduction="sum")
    torch.testing.assert_close(fields[0], expected.bfloat16())
    assert fields[1:3] == (None, None)
    assert fields[3].tolist() == [x[0].argmax(), -1, x[2].argmax()]


def test_softcap_counts_only_the_real_classes(randn):
    x = randn(1, 13).detach() * 0
    assert liger.liger_cross_entropy(x, labels(0, like=x), softcap=2.0).item() == pytest.approx(
        math.log(13)
    )


def test_a_small_float16_mean_does_not_vanish(device):
    x = torch.tensor([[9.0, 0.0]], dtype=torch.float16, device=device).expand(8192, 2)
    loss = liger.liger_cross_entropy(x, torch.zeros(8192, dtype=torch.int64, device=device))
    assert loss.item() == pytest.approx(math.log1p(math.exp(-9)), rel=2e-3)


@pytest.mark.parametrize("rows", [0, 2])
def test_with_no_live_row_the_loss_is_zero_and_the_accuracy_nan(randn, rows):
    x = randn(rows, 8)
    found = liger.liger_cross_entropy(x, labels(*[-100] * rows, like=x), return_token_accuracy=True)
    assert found.loss == 0
    assert found.token_accuracy.isnan()
    assert not torch.autograd.grad(found.loss, x)[0].any()


def test_a_bad_target_raises_at_once(randn):
    x = randn(2, 8)
    with pytest.raises(AssertionError, match="out of bounds"):
        liger.liger_cross_entropy(x, labels(0, 8, like=x))


def test_arguments_that_liger_misreads_are_refused(randn):
    x, q = randn(2, 8), randn(1, 1, 2, 8)
    with pytest.raises(ValueError, match="unsqueeze_dim must be 1"):
        liger.liger_rope(q, q, x, x, None, 2)
    with pytest.raises(ValueError, match="casting_mode"):
        liger.liger_rms_norm(x, None, 1e-6, casting_mode="olmo")
    with pytest.raises(ValueError, match="two axes"):
        liger.liger_cross_entropy(q, labels(0, like=x))


def test_the_choice_among_ligers_kernels_changes_nothing(randn):
    x, w = randn(4, 8).log_softmax(1), randn(4, 8).log_softmax(1)
    cross_entropy = (None, None, -100, 0.0, 0.0, "mean", None, False, None, False, False, False)
    for name, arguments, prefix, rest in [
        ("JSD", (x, w, None, 0.5, -100), "jsd", ()),
        ("FusedLinearJSD", (x, w, w, x, None, 0.5, -100, 1.0, None), "jsd", ()),
        ("FusedLinearCrossEntropy", (x, w, labels(0, 1, 2, 3, like=x), *cross_entropy), "ce", (2,)),
    ]:
        apply = getattr(liger, f"Liger{name}Function").apply
        expected = first(apply(*arguments))
        assert first(apply(*arguments, "nvidia-triton", "default", *rest)) == expected
        assert (
            first(apply(*arguments, **{f"{prefix}_impl": None, f"{prefix}_mode": None})) == expected
        )


def test_geglus_gate_gradient_is_rounded_once(randn):
    """Liger and torch also round dy * up, which moves a quarter of these by a step."""
    gate, up, dy = (randn(64, 64, dtype=torch.bfloat16) for _ in range(3))
    found, exact = (
        torch.autograd.grad(y, gate, dy.to(y))[0]
        for y in (liger.liger_geglu(gate, up), F.gelu(gate.double(), approximate="tanh") * up)
    )
    assert (found != exact).float().mean() < 0.005


def test_swiglu_without_autograd(randn):
    a, b, dc = randn(2, 3, 8), randn(2, 3, 8), randn(2, 3, 8)
    rows_a, rows_b, c = liger.swiglu_forward(a, b, 2.0)
    assert (rows_a.shape, rows_b.shape, c.requires_grad) == ((6, 8), (6, 8), False)
    torch.testing.assert_close(c, F.silu(2 * a) * b)
    expected = torch.autograd.grad(F.silu(2 * a) * b, (a, b), dc)
    torch.testing.assert_close(liger.swiglu_backward(rows_a, rows_b, dc, 2.0), expected)
    torch.testing.assert_close(
        liger.LigerSiLUMulFunction.apply(a, b, 2.0, 3.0), F.silu(2 * a) * b * 3
    )


@pytest.mark.parametrize(
    ("name", "module", "options"),
    [
        ("rms_norm", lambda: ck.nn.RMSNorm(8, offset=1.0), None),
        ("fused_add_rms_norm", lambda: ck.nn.FusedAddRMSNorm(8), None),
        ("swiglu", lambda: ck.nn.SwiGLU(gate_scale=2.0), {"gate_scale": 2.0}),
        ("geglu", ck.nn.GeGLU, {}),
        ("rope", lambda: ck.nn.RoPE(rotary_dim=4), {"rotary_dim": 4}),
        ("cross_entropy", lambda: ck.nn.CrossEntropyLoss(softcap=2.0), {"softcap": 2.0}),
        ("fused_linear_cross_entropy", ck.nn.FusedLinearCrossEntropyLoss, {}),
    ],
)
def test_a_native_module_equals_its_function(randn, device, name, module, options):
    arguments = calls(randn)[name][: -2 if options is None else None]  # a new norm has unit gain
    expected = getattr(ck, name)(*arguments, **options or {})
    torch.testing.assert_close(module().to(device)(*arguments), expected, rtol=0, atol=0)
