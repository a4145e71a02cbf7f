from dataclasses import replace

import numpy as np
import torch

from tests.harness import BF16, F16, F32, FLOATS, Case, Input, integers, normal


def cross_entropy(
    r,
    logits,
    target,
    class_weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    lse_square_scale=0.0,
    softcap=None,
    logit_scale=1.0,
    divisor=None,
    token_scaling=False,
    return_z_loss=False,
    return_token_accuracy=False,
    return_predicted_tokens=False,
):
    z, live = logits * logit_scale, target != ignore_index
    z = z if softcap is None else softcap * (z / softcap).tanh()
    flat, y = z.reshape(-1, z.shape[-1]), target.where(live, 0)
    plain = torch.nn.functional.cross_entropy(
        flat, y.flatten(), class_weight, reduction="none", label_smoothing=label_smoothing
    ).view(y.shape)
    d = n = 1 if divisor is None else divisor
    if divisor is None and reduction == "mean" and live.any():
        n = live.sum()
        d = n if class_weight is None else class_weight[y[live]].sum()
    scale = z.softmax(-1).gather(-1, y[..., None])[..., 0].detach() if token_scaling else 1
    z_loss = (lse_square_scale * z.logsumexp(-1).square() / n * scale).where(live, 0)
    loss = (plain / d * scale).where(live, 0) + z_loss
    predicted = z.argmax(-1).where(live, -1)
    accuracy = ((predicted == target) & live).double()
    if reduction != "none":
        loss, z_loss, accuracy = loss.sum(), z_loss.sum(), accuracy.sum() / live.sum()
    return (
        loss,
        z_loss if return_z_loss else None,
        accuracy if return_token_accuracy else None,
        predicted if return_predicted_tokens else None,
    )


def fused_linear_cross_entropy(
    r,
    x,
    weight,
    bias=None,
    max_scratch_bytes=None,
    accumulate_in_float32=False,
    compute_dtype=None,
    **rest,
):
    logits = r(r(x) @ r(weight).T)
    return cross_entropy(r, logits if bias is None else r(logits + bias), **rest)


def weights(classes):
    return Input((classes,), lambda rng, shape: rng.uniform(0.5, 2, shape), F32)


def plain(name, rows, classes, extra=None, **more):
    inputs = {
        "logits": normal(*rows, classes, std=2),
        "target": integers(*rows, below=classes, padding=-100),
    }
    return Case("cross_entropy", name, cross_entropy, inputs | (extra or {}), **more)


def fused(name, rows, classes, extra=None, hidden=24, slack=2, **more):
    inputs = {
        "x": normal(*rows, hidden),
        "weight": normal(classes, hidden, std=0.2),
        "target": integers(*rows, below=classes, padding=-100),
    }
    formula = fused_linear_cross_entropy
    return Case(formula.__name__, name, formula, inputs | (extra or {}), slack=slack, **more)


def masked(rng, shape):
    return np.where(np.arange(shape[-1]) < 40, rng.standard_normal(shape), -np.inf)


def sparse_labels(rng, shape):
    return np.where(rng.random(shape) < 0.4, rng.integers(0, 70, shape), -100)


def whole_numbers(rng, shape):
    """Their products are exact in any order, so every target rounds the same logits."""
    return rng.integers(-8, 9, shape)


METRICS = {"return_z_loss": True, "return_token_accuracy": True, "return_predicted_tokens": True}
ALL = METRICS | {
    "label_smoothing": 0.1,
    "lse_square_scale": 0.01,
    "softcap": 2.0,
    "logit_scale": 0.7,
}
IGNORED = {"target": Input((9,), lambda rng, shape: np.full(shape, -100), "int64")}
BIAS = {"bias": normal(96)}


def scratch(rows, **options):
    return {"max_scratch_bytes": rows * 96 * 2, **options}


CASES = [
    plain("mean", (9,), 96, dtypes=FLOATS),
    plain("everything", (2, 9), 13, {"class_weight": weights(13)}, options=ALL, dtypes=(F32, BF16)),
    plain("none", (9,), 96, options={"reduction": "none", **METRICS}),
    plain("sum", (9,), 96, options={"reduction": "sum", "label_smoothing": 0.2}),
    plain("divisor", (9,), 96, options={"divisor": 17}),
    plain("device-divisor", (9,), 96, {"divisor": Input((), lambda *_: 17, "int64")}),
    plain(
        "ignored-class",
        (40,),
        96,
        {"target": integers(40, below=3, dtype="int32")},
        options={"ignore_index": 1},
    ),
    plain("all-ignored", (9,), 96, IGNORED),
    plain("no-rows", (0,), 96),
    plain("many-rows", (33000,), 8, {"class_weight": weights(8)}, options=METRICS),
    plain("one-row", (), 96),
    plain("masked", (9,), 96, {"logits": Input((9, 96), masked), "target": integers(9, below=40)}),
    plain("large-logits", (9,), 96, {"logits": normal(9, 96, mean=1e5)}, dtypes=(F32,)),
    plain("gpt2", (4,), 50_257, options=METRICS),
    plain("mean", (9,), 96).laid_out("transposed", "logits"),
    fused("mean", (9,), 96, dtypes=FLOATS),
    fused(
        "everything",
        (2, 9),
        13,
        {"class_weight": weights(13), "bias": normal(13)},
        options={**ALL, "token_scaling": True},
        dtypes=(F32, F16),
    ),
    fused("three-chunks", (40,), 96, BIAS, hidden=8, options=scratch(16)),
    fused("many-chunks", (200,), 96, BIAS, hidden=8, options=scratch(16), dtypes=(BF16, F16)),
    fused("float32-sums", (40,), 96, hidden=8, options=scratch(16, accumulate_in_float32=True)),
    fused("tight", (40,), 96, BIAS, options=scratch(3)),
    fused("none", (9,), 96, BIAS, options={"reduction": "none"}, dtypes=(BF16, F32)),
    fused("none-sliced", (3,), 3000, options={"reduction": "none", "max_scratch_bytes": 6200}),
    fused("frozen-head", (9,), 96, BIAS, wrt=("x",)),
    fused("frozen-input", (9,), 96, BIAS, wrt=("weight", "bias")),
    fused("all-ignored", (9,), 96, IGNORED),
    fused("no-rows", (0,), 96, BIAS),
    fused("cluster", (3,), 40_001, hidden=8),
    fused("streamed", (3,), 40_000, hidden=8, arch=80),
    fused(
        "mixed",
        (9,),
        96,
        {"x": normal(9, 24, dtype=F32), "weight": normal(96, 24, std=0.2, dtype=F32)},
        options={"compute_dtype": BF16},
    ),
    fused("batched", (3, 3), 96).laid_out("transposed", "x", "weight", "target"),
    fused("mean", (9,), 96).laid_out("flipped", "x", "weight"),
    # Hopper's own products: a full, a partly live and an ignored chunk; then float32 sums.
    fused(
        "live-rows",
        (1530,),
        70,
        {"target": Input((1530,), sparse_labels, "int64")},
        hidden=72,
        options={"max_scratch_bytes": 512 * 72 * 2},
    ),
    fused(
        "live-rows-bias",
        (2, 512),
        260,
        {"bias": normal(260)},
        hidden=8,
        dtypes=(F16,),
        options={"max_scratch_bytes": 512 * 264 * 2, **METRICS},
    ),
    fused("live-rows-wide", (520,), 24, hidden=392),  # dx reaches both blocks of two squares
    fused("live-rows-tall-dweight", (3080,), 204, hidden=328),
    fused("live-rows-smoothed", (512,), 24, hidden=8, options={"label_smoothing": 0.1}),
    fused("live-rows-none", (520,), 24, hidden=8, options={"reduction": "none"}),
    fused(
        "live-rows-weighed",
        (520,),
        300,
        {"class_weight": weights(300)},
        hidden=8,
        options={
            "lse_square_scale": 0.01,
            "logit_scale": 0.7,
            "token_scaling": True,
            "return_z_loss": True,
        },
    ),
    # Losses from 0 to several hundred, on both sides of what the first reference can reach.
    fused(
        "live-rows-hopeless",
        (512,),
        24,
        {"x": Input((512, 8), whole_numbers), "weight": Input((24, 8), whole_numbers)},
        hidden=8,
    ),
    fused(
        "no-live-rows", (512,), 8, {"target": replace(IGNORED["target"], shape=(512,))}, hidden=8
    ),
]
