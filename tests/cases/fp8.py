import functools

import numpy as np
import torch
import torch.nn.functional as F

from tests import fp8
from tests.cases import attention, moe
from tests.cases.linear import adapted, layer, mlp, with_inputs
from tests.cases.rms_norm import rms_norm
from tests.fp8 import Linear
from tests.harness import BF16, F16, F32, FLOATS, Case, Input, normal

STRIP, SQUARE = (1, 128), (128, 128)


def quantized(name, *shape, block=None, **more):
    def formula(r, x, block):
        return fp8.quantize(x.numpy(), block)

    spread = Input(shape, lambda rng, s: rng.standard_normal(s) * 2.0 ** rng.integers(-12, 4, s))
    return Case("quantize_fp8", name, formula, {"x": spread}, {"block": block}, **more)


def coded(shape, block):
    """Codes of every number, and their scales."""
    numbers = [code for code in range(256) if code % 128 != 127]
    return (
        Input(shape, lambda rng, s: rng.choice(numbers, s), "uint8"),
        Input(fp8.blocks(shape, block)[0], lambda rng, s: rng.uniform(0.002, 0.02, s), F32),
    )


def dequantize_fp8(r, codes, scales, block, dtype=F32):
    return torch.from_numpy(fp8.dequantize(codes.numpy(), scales.numpy(), block)).double()


def dequantized(name, *shape, block=None, dtype=F32):
    inputs = dict(zip(("codes", "scales"), coded(shape, block), strict=True))
    return Case("dequantize_fp8", name, dequantize_fp8, inputs, {"block": block, "dtype": dtype})


def rms_norm_fp8(r, x, weight):
    return fp8.quantize(r(rms_norm(r, x, weight)).numpy(), STRIP)


def silu_and_mul_fp8(r, x):
    gate, up = x.chunk(2, -1)
    return fp8.quantize(r(F.silu(gate) * up).numpy(), STRIP)


def stored(name, lead, outs, ins, block=None, bias=True, **more):
    def formula(r, x, weight, weight_scales, block, bias=0):
        return x @ r(dequantize_fp8(r, weight, weight_scales, block)).T + bias

    weight, scales = coded((outs, ins), block)
    inputs = {"x": normal(*lead, ins), "weight": weight, "weight_scales": scales}
    inputs |= {"bias": normal(outs)} if bias else {}
    return Case("linear_fp8", name, formula, inputs, {"block": block}, **more)


def served(name, rows, outs, ins, *more, gated=False, width=None, size=1.0, **changes):
    """`more` names the optional arrays. With a `width` the weight is in FP8."""

    def formula(r, x, weight, weight_scales=None, bias=0, norm=None, residual=0, **_):
        weight = r(dequantize_fp8(r, weight, weight_scales, (1, width))) if width else weight
        if norm is not None:
            x = r(r(x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt()) * norm)
        y = r(x @ weight.T + bias)
        return (r(F.silu(y[..., : outs // 2]) * y[..., outs // 2 :]) if gated else y) + residual

    optional = {"bias": (outs,), "norm": (ins,), "residual": (rows, 1, outs // (1 + gated))}
    inputs = {"x": normal(rows, 1, ins, std=size), "weight": normal(outs, ins, std=ins**-0.5)}
    inputs |= {name: normal(*optional[name]) for name in more}
    options = {"gated": gated, "eps": 1e-3}
    if width:
        inputs["weight"], inputs["weight_scales"] = coded((outs, ins), (1, width))
        options["width"] = width
    return Case("_serving_linear", name, formula, inputs, options, slack=2, **changes)


def lora_linear(r, x, weight, bias=0, residual=0, lora_a=None, lora_b=None, scale=1, **_):
    rows = x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])
    y = fp8.Linear.apply(rows, weight).reshape(*x.shape[:-1], len(weight)) + bias + residual
    return y if lora_a is None else y + r(x @ r(lora_a * scale).T) @ r(lora_b).T


def trained(case, rank=4, **more):
    case = adapted(case, None, False, lora=rank)
    options = case.options | {"fp8": True}
    # The tensor cores keep about 14 bits of a step's sums.
    slack = 60 if case.dtypes == (F32,) else case.slack
    return case.but("fp8-" + case.name, formula=lora_linear, options=options, slack=slack, **more)


def layered(case):
    """An inner value a step off can change its code, which the gradients do many times over."""

    def formula(r, fp8, **arguments):
        def times(x, weight, strip=256):
            return Linear.apply(r(x), weight, strip, 128 if case.op == "moe" else 256)

        return case.formula(
            r, **arguments, times=times, down_times=functools.partial(times, strip=128)
        )

    options, slacks = case.options | {"fp8": True}, {"slack": 6, "gradient_slack": 24}
    return case.but("fp8-" + case.name, formula=formula, options=options, uneven=True, **slacks)


def summed_exactly(case, **units):
    """These inputs round to whole units up to 7, whose sums fit the tensor cores' 14 bits.

    Other sums are a little off on a GPU. Then a few inner values get the next code, an eighth
    away, or their strip another scale, and the formula describes another computation.
    """

    def fill(unit, rng, shape):
        values = rng.integers(-7, 8, shape) * rng.uniform(0.975, 1, shape)
        values[..., ::128] = rng.choice([-7, 7], values[..., ::128].shape)
        return unit * values

    made = {n: Input(case.inputs[n].shape, functools.partial(fill, u)) for n, u in units.items()}
    return case.but(case.name, inputs=case.inputs | made)


def with_codes(case, k, v):
    """The case with these two arrays in FP8."""
    inputs = dict(case.inputs)
    for name, scales in ((k, "k_scales"), (v, "v_scales")):
        inputs[name], inputs[scales] = coded(inputs[name].shape, None)

    def formula(r, k_scales, v_scales, **t):
        for name, scales in ((k, k_scales), (v, v_scales)):
            t[name] = r(dequantize_fp8(r, t[name], scales, None))
        return case.formula(r, **t)

    return case.but("fp8-" + case.name, inputs=inputs, formula=formula, wrt=())


ATTENDING = [
    attention.attend(
        "decode", 1, 150, 128, batch=3, lengths=attention.given(150, 0, 37), splits=3, arch=90
    ),
    attention.attend("narrow", 2, 70, 48, dtypes=(F16, F32)),
    attention.attend("odd", 2, 20, 21),
    attention.attend("hopper", 70, 90, 64, (2, 1), arch=90),
    attention.paged("decode", 1, 16, (300, 0, 33)),
    attention.paged("prefill", 90, 5, (150, 90), arch=90),
]
TILES = quantized("strips", 2, 70, 264, block=STRIP)
SQUARES = quantized("squares", 137, 140, block=SQUARE, dtypes=(F16, F32))
CASES = [
    quantized("rows", 2, 5, 296, dtypes=FLOATS),
    quantized("long-rows", 2, 4100),
    quantized("vector", 13),
    quantized("no-rows", 0, 8),
    quantized("no-columns", 3, 0),
    quantized("no-blocks", 3, 0, block=STRIP),
    quantized("stacked", 2, 130, 136, block=SQUARE),
    quantized("odd-blocks", 2, 7, 23, block=(3, 5)),
    TILES,
    TILES.laid_out("transposed", "x"),
    SQUARES,
    SQUARES.laid_out("transposed", "x", dtypes=(BF16,)),
    quantized("odd-strips", 133, 131, block=STRIP).laid_out("transposed", "x"),
    dequantized("rows", 2, 5, 296),
    dequantized("squares", 2, 137, 144, block=SQUARE, dtype=BF16),
    dequantized("odd-blocks", 7, 23, block=(3, 5), dtype=F16),
    dequantized("no-columns", 3, 0),
    Case("rms_norm_fp8", "plain", rms_norm_fp8, {"x": normal(2, 3, 200), "weight": normal(200)}),
    Case("silu_and_mul_fp8", "plain", silu_and_mul_fp8, {"x": normal(2, 3, 400)}),
    stored("few-rows", (2, 3), 40, 304, dtypes=FLOATS),
    stored("squares", (16,), 137, 1208, SQUARE, bias=False),
    stored("odd", (3,), 5, 77, (2, 16), dtypes=(F16,)),
    stored("odd-blocks", (3,), 5, 77, (1, 24)),
    stored("many-rows", (2, 9), 24, 136, STRIP, dtypes=(F32, BF16)),
    stored("no-rows", (0,), 8, 8),
    stored("no-columns", (3,), 8, 0),
    served("streamed", 1, 160, 1088, "norm", gated=True),
    served("streamed-batch", 5, 40, 8256, "bias", "residual", dtypes=(F16,)),
    served(
        "streamed-codes", 3, 48, 2176, "norm", "bias", gated=True, width=128, dtypes=(BF16, F16)
    ),
    served("streamed-codes-batch", 7, 24, 2304, "norm", "residual", width=128),
    served("streamed-pair", 2, 8, 64, "bias"),
    served("streamed-large", 1, 40, 2048, "residual", width=256, size=1e20),
    served("streamed-small", 1, 8, 2048, width=256, size=1e-20),
    served("few-rows", 3, 80, 304, "bias", "norm", gated=True, dtypes=(F32, BF16)),
    served("codes", 11, 42, 304, "bias", "residual", gated=True, width=128),
    served("many-rows", 17, 48, 136, "norm", "bias", "residual", gated=True, width=128),
    Case(
        "_rescore_favourites",
        "only-writes-logits",
        lambda r, **_: (),
        {"x": normal(2, 24), "weight": normal(9, 24), "logits": normal(2, 9)},
    ),
    *(with_codes(case, "k", "v") for case in ATTENDING),
    with_codes(attention.append("plain", 3, 136), "k_cache", "v_cache"),
    trained(with_inputs(layer("tiles", (2, 150), 264, 392, False), residual=normal(2, 150, 264))),
    trained(layer("biased", (20,), 24, 40, dtypes=(F16,)), rank=70),
    trained(layer("float32", (20,), 24, 136, dtypes=(F32,))),
    trained(layer("odd", (3,), 5, 77)).laid_out("transposed", "x", "weight"),
    summed_exactly(
        layered(adapted(mlp("adapted", (140,), 72, 272), gate=4, up=8, down=4)),
        x=1 / 4,
        gate_weight=1 / 32,
        up_weight=1 / 32,
    ),
    # The formula casts the halves of w_gate apart, so they are whole blocks.
    summed_exactly(
        layered(moe.fused(moe.mixture("tiles", (150,), 3, 2, 264, 256))), x=1 / 4, w_gate=1 / 64
    ),
    layered(moe.fused(moe.mixture("idle-experts", (3,), 2, 9, 40, 256), transposed=True)),
    trained(layer("no-rows", (0,), 8, 8)),
    trained(layer("no-columns", (3,), 8, 0)),
]
