"""The drop-in forms of SGLang's and FlashInfer's functions."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from corekernels.adapters import flashinfer, sglang
from tests.cases.serving import ACTIVATIONS
from tests.test_torch import Recorder

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
CAST = "cast_x_before_out_mul=False"


@pytest.fixture
def randn(device):
    return lambda *shape: torch.randn(shape, dtype=torch.bfloat16, device=device)


def norm(x, weight, eps=1e-6):
    return F.rms_norm(x.detach().double(), x.shape[-1:], weight.detach().double(), eps)


def assert_close(found, expected):
    torch.testing.assert_close(found.detach().double(), expected, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "signature"),
    [
        (sglang.rmsnorm, "input, weight, output=None, eps=1e-06, out=None, " + CAST),
        (sglang.fused_add_rmsnorm, "input, residual, weight, eps=1e-06, " + CAST),
        (sglang.fused_inplace_qknorm, "q, k, q_weight, k_weight, eps=1e-06, head_dim=0"),
        (sglang.fused_inplace_qknorm_across_heads, "q, k, q_weight, k_weight, eps=1e-06"),
        (sglang.can_use_fused_inplace_qknorm, "head_dim, dtype"),
        *((getattr(flashinfer, n), "input, out=None, enable_pdl=None") for n in ACTIVATIONS),
        (
            flashinfer.silu_and_mul_scaled_nvfp4_experts_quantize,
            "a, mask, a_global_sf, nvfp4_4over6=None",
        ),
    ],
)
def test_signatures_are_upstreams(function, signature):
    parameters = inspect.signature(function).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == signature


@pytest.mark.parametrize("mode", MODES)
def test_the_norms_write_in_place_with_parameter_weights(randn, mode):
    weight, other = (torch.nn.Parameter(randn(64)) for _ in range(2))
    with mode():
        for _ in range(2):  # a repeated call takes another route
            x, y = randn(5, 64), randn(5, 64)
            before = x.clone()
            assert sglang.rmsnorm(x, weight, y, 0.5) is None
            assert torch.equal(x, before)
            assert_close(y, norm(x, weight, 0.5))
            sglang.rmsnorm(x, weight, eps=0.5)
            assert torch.equal(x, y)

            x, exact = before.clone(), before.double() + y.double()
            assert sglang.fused_add_rmsnorm(x, y, weight) is None
            assert torch.equal(y, exact.bfloat16())
            scale = (exact.square().mean(-1, True) + 1e-6).rsqrt()
            assert_close(x, y.double() * scale * weight.detach())

            q, k = randn(5, 2, 64), randn(5, 1, 64)
            expected = norm(q, weight), norm(k, other)
            assert sglang.fused_inplace_qknorm(q, k, weight, other, head_dim=64) is None
            assert_close(torch.cat([q, k], 1), torch.cat(expected, 1))

            q, k = randn(5, 128)[:, :80].split([64, 16], 1)
            expected = norm(q, weight), norm(k, other[:16])
            assert sglang.fused_inplace_qknorm_across_heads(q, k, weight, other[:16]) is None
            assert_close(torch.cat([q, k], 1), torch.cat(expected, 1))


def test_cast_x_before_out_mul_rounds_as_llama_does(randn):
    x, residual, weight, out = randn(64, 64), randn(64, 64), randn(64), randn(64, 64)
    total = x + residual
    expected = norm(total, torch.ones_like(weight)).bfloat16() * weight
    sglang.rmsnorm(total, weight, out=out, cast_x_before_out_mul=True)
    sglang.fused_add_rmsnorm(x, residual, weight, cast_x_before_out_mul=True)
    assert torch.equal(residual, total)
    for found in (out, x):  # rounding at another point changes a quarter of them
        assert (found != expected).float().mean() < 0.002


def test_activations_that_require_grad_are_overwritten_and_their_backward_raises(randn):
    projection, weight = torch.nn.Parameter(randn(16, 256)), torch.nn.Parameter(randn(64))
    qkv = randn(5, 16) @ projection
    q, k, _ = (part.view(5, -1, 64) for part in qkv.split([128, 64, 64], -1))
    expected = norm(q, weight)
    sglang.fused_inplace_qknorm(q, k, weight, weight)
    assert_close(q * 1, expected)
    with pytest.raises(NotImplementedError, match="overwritten by an inference kernel"):
        q.sum().backward()
    with pytest.raises(ValueError, match=r"call it under torch.no_grad"):
        sglang.rmsnorm(projection[:, :64], weight)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_fills_and_returns_out(randn, name, mode):
    x, function = randn(2, 3, 40).requires_grad_(), getattr(flashinfer, name)
    gate, up = x.detach().double().chunk(2, -1)
    with mode():
        out = randn(2, 3, 20)
        assert function(x, out, False) is out
        assert torch.equal(function(x), out)
        assert function(x[0, :0]).shape == (0, 20)
    assert_close(out, ACTIVATIONS[name](gate) * up)


def layer(qkv, x, residual, weight, head_weight):
    sglang.fused_add_rmsnorm(x, residual, weight)
    q, k, _ = (part.view(len(qkv), -1, 64) for part in qkv.split([128, 64, 64], -1))
    if sglang.can_use_fused_inplace_qknorm(64, qkv.dtype):
        sglang.fused_inplace_qknorm(q, k, head_weight, head_weight, head_dim=64)
    flashinfer.silu_and_mul(qkv, x)
    sglang.rmsnorm(x, weight)
    sglang.fused_inplace_qknorm_across_heads(x, residual, weight, weight)
    return flashinfer.gelu_and_mul(x + residual)


def layer_arguments(randn):
    weights = [torch.nn.Parameter(randn(width)) for width in (128, 64)]
    return [randn(5, 256), randn(5, 128), randn(5, 128)], weights


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_layer_compiles_without_a_graph_break_and_changes_what_it_does_eagerly(
    randn, device, mode
):
    torch.compiler.reset()
    changed, weights = layer_arguments(randn)
    eager = [t.clone() for t in changed]
    backend = "inductor" if device == "cuda" else "aot_eager"
    with mode():
        found = torch.compile(layer, fullgraph=True, backend=backend)(*changed, *weights)
        expected = layer(*eager, *weights)
    torch.testing.assert_close([found, *changed], [expected, *eager], rtol=0, atol=0)


def test_the_operators_that_write_pass_opcheck(randn, device):
    changed, weights = layer_arguments(randn)
    scale = torch.ones(1, device=device)
    with torch.no_grad(), Recorder() as recorder:
        layer(*changed, *weights)
        made = flashinfer.ck.silu_and_mul_nvfp4(changed[0][None], scale)
        flashinfer.ck.silu_and_mul_nvfp4(changed[0][None], scale, out=made)
    calls = {op.__name__: (op, args) for op, args in recorder.calls if "_out" in op.__name__}
    assert len(calls) == 5
    for operator, args in calls.values():
        copies = tuple(a.detach().clone() if torch.is_tensor(a) else a for a in args)
        torch.library.opcheck(operator, copies)


def test_writing_in_place_makes_autograd_notice(randn):
    for _ in range(2):
        x, weight = randn(5, 64), torch.nn.Parameter(randn(64))
        product = x * weight
        sglang.rmsnorm(x, weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def test_bad_input_is_refused_before_anything_changes(randn):
    x, weight = randn(4, 2, 64), randn(64)
    before, (q, k) = x.clone(), x.split(1, 1)
    for call, error, message in [
        (lambda: sglang.rmsnorm(x, weight, 1e-6), TypeError, "out must be a torch.Tensor"),
        (lambda: sglang.rmsnorm(x, weight, x, out=x), TypeError, "got both"),
        (
            lambda: flashinfer.silu_and_mul_scaled_nvfp4_experts_quantize(x, None, None, object()),
            ValueError,
            "nvfp4_4over6 must be None",
        ),
        (lambda: sglang.rmsnorm(x, weight[:32]), ValueError, "weight must have shape"),
        (lambda: sglang.fused_add_rmsnorm(x, x, weight), ValueError, "overlaps"),
        (lambda: sglang.fused_add_rmsnorm(q, k.float(), weight), TypeError, "must be bfloat16"),
        (lambda: sglang.fused_inplace_qknorm(q[0], k, weight, weight), ValueError, "tokens, heads"),
        (lambda: sglang.fused_inplace_qknorm(q, None, weight, weight), ValueError, "NoneType"),
        (lambda: sglang.fused_inplace_qknorm(q, k.half(), weight, weight), TypeError, "k must be"),
        (
            lambda: sglang.fused_inplace_qknorm(q, k, weight, weight, head_dim=32),
            ValueError,
            "head_dim must be 0 or the last axis",
        ),
        (lambda: flashinfer.silu_and_mul(q, k[..., :32].half()), TypeError, "must be bfloat16"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert torch.equal(x, before)


def test_can_use_answers_without_raising_and_warns_once(caplog):
    sglang._can_use.cache_clear()
    assert sglang.can_use_fused_inplace_qknorm(64, torch.bfloat16)
    assert sglang.can_use_fused_inplace_qknorm(80, torch.float32)
    for _ in range(2):
        assert not sglang.can_use_fused_inplace_qknorm(128, torch.float64)
        assert not sglang.can_use_fused_inplace_qknorm(0, torch.float16)
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
