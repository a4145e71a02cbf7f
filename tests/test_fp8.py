"""FP8 beyond the sweep: every rounding, special values, whole layers and their training."""

import contextlib
import copy
from unittest import mock

import numpy as np
import pytest
import torch

import corekernels as ck
from corekernels.adapters.transformers import _chains, patch, unpatch
from corekernels.ops.linear import matrices
from corekernels.ops.linear.lora import LoraLinear
from corekernels.ops.moe import host_fp8
from corekernels.ops.shared.fp8 import keeping_casts, kept_bytes
from corekernels.runtime.backend import call
from corekernels.runtime.views import numpy_dtype
from tests import fp8
from tests.cases import NAMED
from tests.cases.fp8 import SQUARE, STRIP
from tests.cases.linear import adapted, mlp
from tests.emulator import emulating
from tests.emulator.for_torch import emulating_torch
from tests.families import TYPES, tiny
from tests.harness import BF16, F16, F32, assert_same_bits, run
from tests.models import assert_same, batch, build, step
from tests.targets import NEEDS_X86, TARGETS
from tests.test_finetune import base as base
from tests.test_finetune import finetune, resume_state
from tests.test_lora import adapted as with_lora


def quantized(target, x, block=None):
    codes, scales = map(target.get, ck.quantize_fp8(target.put(x), block=block))
    return codes.view(np.uint8), scales


def gap(found, expected):
    found, expected = np.float64(found), np.float64(expected)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(params=[80, 90])
def with_and_without_instructions(request):
    with emulating(request.param):
        yield


@pytest.mark.usefixtures("with_and_without_instructions")
def test_every_tie_and_its_neighbours_round_as_in_ml_dtypes(target):
    values = np.arange(127, dtype=np.uint8).view(fp8.E4M3).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 500)])
    x = np.stack([x, -x])
    codes, scales = quantized(target, x)
    assert scales.tolist() == [[1], [1]]
    np.testing.assert_array_equal(codes, x.astype(fp8.E4M3).view(np.uint8))


def test_quotients_beside_a_tie_round_as_a_division_does(target):
    values = np.arange(127, dtype=np.uint8).view(fp8.E4M3).astype(np.float32)
    scales = np.exp2(np.random.default_rng(0).uniform(-79, 118, (300, 1))).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2 * scales
    x = np.hstack([448 * scales, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    assert_same_bits(quantized(target, x), fp8.quantize(x))


@pytest.mark.usefixtures("with_and_without_instructions")
def test_every_code_has_its_value(target):
    codes = np.arange(256, dtype=np.uint8)
    y = ck.dequantize_fp8(target.put(codes), target.put(np.float32([1])))
    np.testing.assert_array_equal(target.get(y), codes.view(fp8.E4M3).astype(np.float32))


@pytest.mark.parametrize("block", [None, STRIP, SQUARE])
@pytest.mark.usefixtures("with_and_without_instructions")
def test_special_values_spoil_only_themselves(block, target):
    x = np.zeros((6, 16), np.float32)
    x[1, :5] = np.inf, -np.inf, np.nan, 3, -0.0
    x[2, :2], x[3, :2], x[4], x[5, :2] = (3.4e38, 1), (1e-40, -1e-25), np.nan, (1e-23, 3e-27)
    for part in (x, x[:2], x[:1]):
        codes, scales = quantized(target, part, block)
        assert_same_bits((codes, scales), fp8.quantize(part, block))
        assert np.isfinite(scales).all() and (scales > 0).all()
        back = ck.dequantize_fp8(target.put(codes), target.put(scales), block=block)
        np.testing.assert_array_equal(np.isnan(target.get(back)), ~np.isfinite(part))
        assert not target.get(back)[0].any()


@pytest.mark.parametrize(("width", "dtype"), [(77, F16), (4096, BF16), (9001, F32), (70000, BF16)])
def test_a_row_op_writes_the_codes_of_its_plain_result(width, dtype, target):
    values = np.random.default_rng(0).standard_normal((3, 2 * width)).astype(numpy_dtype(dtype))
    x, half = target.put(values), target.put(values[:, :width])
    pairs = (ck.silu_and_mul_fp8(x), ck.silu_and_mul(x)), (ck.rms_norm_fp8(half), ck.rms_norm(half))
    for found, plain in pairs:
        assert_same_bits(map(target.get, found), fp8.quantize(target.get(plain), STRIP))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ck.quantize_fp8(x, block=(0, 4)), "block must be None or two positive sizes"),
        (lambda x: ck.quantize_fp8(x, block=(4,)), "block must be None or two positive sizes"),
        (lambda x: ck.quantize_fp8(x[0], block=(2, 2)), r"x must have shape \(..., rows, columns"),
        (
            lambda x: ck.dequantize_fp8(*ck.quantize_fp8(x, block=(1, 4))),
            r"scales must have shape \(3, 1\) to match codes with block=None, got \(3, 2\)",
        ),
        (lambda x: ck.linear_fp8(x[:, :4], *ck.quantize_fp8(x)), "weight must have shape"),
    ],
)
def test_bad_blocks_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((3, 8), np.float32))


def multiplied(target, x, weight):
    arrays = (target.put(each.astype(numpy_dtype(BF16))) for each in (x, weight))
    residual = target.put(np.zeros((len(x), len(weight)), np.float32))  # for a float32 result
    return target.get(ck.lora_linear(*arrays, None, None, None, residual, fp8=True))


def test_a_long_sum_loses_nothing(target):
    """With 14 bits, the total would soon be too large for a term to change it."""
    x = np.random.default_rng(0).choice([1, 1.25, 1.75], (8, 1 << 16))
    np.testing.assert_allclose(multiplied(target, x, x), x @ x.T, rtol=5e-4)


@pytest.mark.parametrize("peak", [447.99997, 448, 448.00003, 896, 2.0**-100, 3e38])
def test_an_operands_scale_is_the_least_power_of_two_that_holds_its_peak(peak, target):
    """The small values are lost, or not, with each further power."""
    x = np.float32([[peak, *(peak / 448 * 1.3 * 0.5 ** np.arange(5, 12))]])
    weight = np.eye(8, dtype=F32)
    y = ck.lora_linear(target.put(x), target.put(weight), None, None, fp8=True)
    expected = fp8.product(torch.from_numpy(x), torch.from_numpy(weight))
    np.testing.assert_array_equal(target.get(y), expected)


def test_a_rows_product_depends_on_no_other_row(target):
    x, weight = np.random.default_rng(0).standard_normal((2, 140, 200))
    x[0], x[1, 5], x[2] = 0, np.inf, 1e6 * x[2]
    y = multiplied(target, x, weight)
    assert not y[0].any() and np.isnan(y[1]).all()
    assert max(gap(y[at], x[at] @ weight.T) for at in (2, 3, 139)) < 0.05
    if not target.on_host:
        assert_same_bits([y[137:]], [multiplied(target, x[137:], weight)])


@NEEDS_X86
def test_a_new_row_count_is_bound_to_an_earlier_plan_rightly():
    rng, targets = np.random.default_rng(0), (TARGETS["emulator"], TARGETS["numpy"])
    weight = rng.standard_normal((24, 40), "float32")

    def found(target, x):
        y, saved = ck.lora_linear_forward(target.put(x), target.put(weight), None, None, fp8=True)
        dx, dweight, *_ = ck.lora_linear_backward(saved, target.put(x[:, :24]))
        stored = ck.linear_fp8(target.put(x), *ck.quantize_fp8(target.put(weight)))
        return map(target.get, (y, dx, dweight, stored))

    for rows in (20, 24, 31, 130, 7, 257):
        x = rng.standard_normal((rows, 40), "float32")
        assert max(map(gap, *(found(target, x) for target in targets))) < 1e-5


LAYERS = [
    adapted(mlp("direct", (2, 70), 72, 144, True), None, False, up=8),
    adapted(mlp("adapted", (20,), 24, 40, dtypes=(F16,)), gate=4, down=4),
    adapted(mlp("autocast", (20,), 16, 32, True, F32, options={"compute_dtype": BF16}), up=2),
    NAMED["lora_qkv_projection-portable"].but("biased", dtypes=(BF16,)),
    mlp("trained", (2, 70), 72, 144, True).but("trained", op="lora_gated_mlp"),
    adapted(mlp("frozen", (140,), 72, 272), gate=4, up=8, down=4).but("frozen", wrt=("x", "up_a")),
    NAMED["moe-fused"],
    NAMED["moe-fused-odd"].but("odd", dtypes=(F32,)),
    NAMED["moe-transposed"],
]


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_a_layer_rounds_as_on_the_host(case, target):
    """An inner value a step off can change its code, so whole arrays are compared."""

    def found(target, fp8):
        own = case.but(case.name, options=case.options | {"fp8": fp8})
        results, _, gradients = run(own, case.values(case.dtypes[0]), target)
        return dict(enumerate(results)) | gradients

    ours, host, plain = found(target, True), *(found(TARGETS["numpy"], on) for on in (True, False))
    assert max(gap(ours[name], host[name]) for name in host) < 0.015
    assert min(gap(ours[name], plain[name]) for name in (0, "x")) > 0.02
    assert max(gap(ours[name], plain[name]) for name in host) < 0.12


@NEEDS_X86
def test_another_card_is_refused():
    x = TARGETS["emulator"].put(np.ones((4, 8), np.float32))
    with emulating(80), pytest.raises(ValueError, match=r"fp8 needs a Hopper GPU, .* got 8\.0"):
        ck.lora_linear(x, x, None, None, fp8=True)


@pytest.mark.parametrize(("dim", "paged"), [(256, False), (7, True)])
def test_a_cache_gets_the_codes_of_its_new_tokens_and_no_more(dim, paged, target):
    new = np.random.default_rng(0).standard_normal((2, 2, 3, 2, dim)).astype(numpy_dtype(BF16))
    codes, scales = np.ones((2, 2, 8, 2, dim), np.uint8), np.ones((2, 2, 8, 2, 1), np.float32)
    arrays = [target.put(x) for x in (*new, *codes, np.int32([1, 5]), *scales)]
    table = {"page_table": target.put(np.int32([[1], [0]]))} if paged else {}
    ck.kv_cache_append(*arrays[:5], k_scales=arrays[5], v_scales=arrays[6], **table)
    for row, start in enumerate((1, 5)):
        at = slice(None), row ^ paged, slice(start, start + 3)
        codes[at], scales[at] = fp8.quantize(new[:, row])
    assert_same_bits(map(target.get, arrays[2:4] + arrays[5:]), (*codes, *scales))


def test_keys_in_fp8_need_both_scales_and_have_no_backward():
    q = np.ones((1, 2, 1, 8), np.float32)
    codes, scales = ck.quantize_fp8(q)
    with pytest.raises(TypeError, match="k_scales and v_scales must be given together"):
        ck.attention(q, codes, codes, k_scales=scales)
    with pytest.raises(TypeError, match="k must be float32, got float8_e4m3fn"):
        ck.attention(q, codes, codes)
    saved = ck.attention_forward(q, codes, codes, k_scales=scales, v_scales=scales, wrt=["q"])[1]
    with pytest.raises(NotImplementedError, match="keys in FP8 are for inference"):
        ck.attention_backward(saved, q)


def by_definition(model):
    """Give each projection's own forward the products of tests/fp8.py."""

    def forward(layer, x):
        y = fp8.Linear.apply(x.flatten(0, -2).double(), layer.weight.double()).float()
        return y.unflatten(0, x.shape[:-1]) + (0 if layer.bias is None else layer.bias)

    for name, layer in model.named_modules():
        if type(layer) is torch.nn.Linear and name.endswith(("_proj", "base_layer")):
            layer.forward = forward.__get__(layer)
    return model


def widest_gap(found, expected):
    assert found.keys() == expected.keys()
    return max(gap(found[n].cpu(), expected[n]) for n in expected if "k_proj.bias" not in n)


def assert_as_defined(found, plain, share=0.5):
    """A last bit can change a code, and so the codes after it. That is a share of FP8's error."""
    expected, wide = (step(m, unpadded()) for m in (by_definition(copy.deepcopy(plain)), plain))
    assert widest_gap(found, expected) < share * widest_gap(found, wide)


def unpadded(device="cpu"):
    ids = batch(device)["input_ids"]
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("family", "skip"),
    [("qwen3", ()), ("llama", ()), ("phi3", ()), ("qwen2", "recomputed inputs")],
)
def test_a_patched_model_has_every_projection_in_fp8(family, skip, lora, device):
    plain = with_lora(build(family)) if lora else build(family)
    ours = copy.deepcopy(plain).to(device)
    report = patch(ours, fp8=True, skip=skip)
    assert len(report.fused["FP8"]) == (8 if family == "phi3" else 14)
    assert [name.rpartition(".")[2] for name in report.left["FP8"]] == ["lm_head"]

    with mock.patch.object(matrices, "product_numpy", wraps=matrices.product_numpy) as products:
        found = step(ours, unpadded(device))
    assert_as_defined(found, plain, 0.5 if device == "cpu" else 1)
    if device == "cpu":  # with LoRA the first layer's input needs no gradient
        count, first = len(report.fused["FP8"]), 1 if family == "phi3" else 3
        assert products.call_count == (2 * count - first if lora else 3 * count)
    for name, weight in plain.state_dict().items():
        assert torch.equal(ours.state_dict()[name].cpu(), weight)
    patch(ours)
    assert widest_gap(step(ours, unpadded(device)), step(plain, unpadded())) < 1e-3


def test_checkpointing_changes_no_bit_under_autocast_and_padding(device):
    ours = with_lora(build("qwen3", device).bfloat16())
    patch(ours, fp8=True)
    expected = step(ours, batch(device), torch.bfloat16)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(step(ours, batch(device), torch.bfloat16), expected, 0)


# Without an image, mllama skips its layers of cross attention.
@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "mllama"])
def test_the_layers_that_the_report_names_are_those_in_fp8(kind):
    model = tiny(kind)
    report = patch(model, fp8=True)
    products = mock.Mock(wraps=matrices.product_numpy)
    with (
        mock.patch.object(matrices, "product_numpy", products),
        mock.patch.object(host_fp8, "product_numpy", products),
    ):
        model(**unpadded())
    rights = [call.args[1] for call in products.call_args_list]
    used = {
        name.rpartition(".")[0]
        for name, weight in model.named_parameters()
        if weight.ndim > 1
        and any(np.shares_memory(weight.detach().numpy(), each) for each in rights)
    }
    assert used == set(report.fused.get("FP8", ()))
    experts = [name for name, _ in model.named_modules() if name.endswith(".experts")]
    assert set(experts) <= {*report.left["FP8"], *report.fused.get("FP8", ())}


@pytest.fixture(
    params=[pytest.param("cpu", marks=NEEDS_X86), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def on_kernels(request):
    with emulating_torch() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


@pytest.mark.parametrize(("kind", "dropout"), [("qwen3", 0), ("qwen3", 1e-9), ("qwen3_moe", None)])
def test_kept_casts_follow_any_change_of_a_weight(kind, dropout, on_kernels):
    ours = (
        tiny(kind)
        if dropout is None
        else with_lora(build(kind, num_hidden_layers=1), lora_dropout=dropout)
    )
    fresh, given = copy.deepcopy(ours.to(on_kernels)), unpadded(on_kernels)
    patch(ours, fp8=True)
    patch(fresh, fp8=True, skip="FP8 casts")
    assert_same(before := step(ours, given), step(fresh, given), 0)
    for model in (ours, fresh):
        for weight in model.parameters():
            weight.data.view(-1)[-3] += 0.5
    assert_same(after := step(ours, given), step(fresh, given), 0)
    assert widest_gap(after, {name: t.cpu() for name, t in before.items()}) > 0.01


@pytest.mark.parametrize("place", [(3, 5), (130, 200), (299, 263)])
def test_a_new_peak_renews_the_kept_codes_of_its_whole_block(place, target):
    x, weight = (np.random.default_rng(0).standard_normal((n, 264), F32) for n in (4, 300))
    op = keeping_casts(LoraLinear)
    options = op.options(scale=1.0, compute_dtype=None, fp8=True)

    def found(casts):
        return target.get(
            call(op, (target.put(x), target.put(weight), *[None] * 5, casts), options)[0]
        )

    found(casts := target.put(np.zeros(kept_bytes(weight.shape), np.uint8)))
    weight[place] = 77
    assert_same_bits([found(casts)], [found(None)])


def test_a_weight_is_cast_once_and_the_casts_go_with_the_patch(on_kernels):
    ours = build("qwen3", on_kernels, num_hidden_layers=1)
    patch(ours, fp8=True)
    layer, given = ours.model.layers[0].mlp.down_proj, unpadded(on_kernels)
    loss = ours(**given).loss.item()
    _chains.casts_of(layer)[: layer.weight.numel()] = 0  # the codes, but not their hash
    assert ours(**given).loss.item() != loss
    unpatch(ours)
    assert not _chains.casts_of(layer).any()


def test_a_mixture_in_fp8_needs_fused_weights():
    w = np.ones((1, 8, 8), np.float32)
    with pytest.raises(ValueError, match="fp8 needs both projections in w_gate"):
        ck.moe(w[0], w[0], np.zeros((8, 8), np.int32), w, w, w, fp8=True)


def test_a_compiled_model_stays_in_fp8():
    ours = build("qwen3")
    patch(ours, fp8=True)
    compiled = torch.compile(ours, backend="aot_eager")
    found = {n.removeprefix("_orig_mod."): t for n, t in step(compiled, unpadded()).items()}
    assert_as_defined(found, build("qwen3"))


@NEEDS_X86
def test_a_block_in_fp8_runs_on_the_kernels():
    ours, plain = (with_lora(build("qwen3", num_hidden_layers=1)) for _ in range(2))
    patch(ours, fp8=True)
    with emulating_torch():
        found = step(ours, unpadded())
    assert_as_defined(found, plain)


def test_the_report_says_what_stays_out_of_fp8():
    model = build("qwen3")
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    left = patch(model, fp8=True).left["FP8"]
    assert left["model.layers.0.mlp.up_proj"] == "it is not a plain Linear"
    assert "FP8" not in str(patch(model))
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        patch(model, fp8="yes")


def test_finetune_in_fp8_resumes_to_the_bit(base, tmp_path, device, capsys):
    options = ("--lr", 0.003, "--batch-tokens", 64)
    whole, broken, plain = (tmp_path / name for name in ("whole", "broken", "plain"))
    assert finetune(base, whole, "--steps", 4, "--fp8", *options, device=device) == 0
    assert finetune(base, broken, "--steps", 2, "--fp8", *options, device=device) == 0
    assert finetune(base, broken, "--steps", 4, "--resume", device=device) == 0
    assert finetune(base, plain, "--steps", 4, *options, device=device) == 0
    assert resume_state(broken) == resume_state(whole)
    assert resume_state(plain)[0] != resume_state(whole)[0]
    assert finetune(base, plain, "--steps", 5, "--resume", "--fp8", device=device) != 0
    assert "--fp8 was False in the run to resume" in capsys.readouterr().err
