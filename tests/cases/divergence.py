import numpy as np
import torch

from tests.harness import BF16, F16, F32, FLOATS, Case, Input, integers, normal


def reduced(terms, labels=None, reduction="batchmean", ignore_index=-100, divisor=None):
    live = torch.ones(terms.shape[:-1], dtype=bool) if labels is None else labels != ignore_index
    rows = live.sum().clamp(min=1)
    if divisor is None:
        divisor = {"batchmean": rows, "mean": rows * max(terms.shape[-1], 1)}.get(reduction, 1)
    terms = terms.where(live[..., None], 0) / divisor
    return terms if reduction == "none" else terms.sum()


def kl_div(r, x, target, log_target=False, eps=1e-10, **rest):
    if log_target:
        return reduced(target.exp() * (target - x), **rest)
    return reduced(target * (target.clamp(min=eps).log() - x), **rest)


def jsd_terms(x, target, beta):
    q, p = x.exp(), target.exp()
    if beta in (0, 1):
        return q * (x - target) if beta else p * (target - x)
    log_m = torch.logaddexp(target + np.log(beta), x + np.log(1 - beta))
    return beta * p * (target - log_m) + (1 - beta) * q * (x - log_m)


def jsd(r, x, target, beta=0.5, **rest):
    return reduced(jsd_terms(x, target, beta), **rest)


def tvd(r, x, target, **rest):
    return reduced((x - target).abs() / 2, **rest)


def fused_linear_jsd(
    r,
    x,
    weight,
    teacher_x,
    teacher_weight,
    beta=0.5,
    temperature=1.0,
    max_scratch_bytes=None,
    compute_dtype=None,
    **rest,
):
    heads = ((x, weight), (teacher_x, teacher_weight))
    logs = [(r(r(h) @ r(w).T) / temperature).log_softmax(-1) for h, w in heads]
    loss = reduced(jsd_terms(*logs, beta), **rest)
    return loss.sum(-1) if loss.ndim else loss


def distribution(*shape, log, dtype=None):
    def fill(rng, shape):
        logs = torch.tensor(rng.normal(0, 2, shape)).log_softmax(-1)
        return (logs if log else logs.exp()).numpy()

    return Input(shape, fill, dtype)


def labels(*rows, **more):
    return {"labels": integers(*rows, below=5, padding=-100, **more)}


def plain(formula, name, shape, extra=None, target_dtype=None, dtypes=(BF16,), **options):
    log_target = formula is jsd or options.get("log_target", False)
    inputs = {
        "x": distribution(*shape, log=formula is not tvd),
        "target": distribution(*shape, log=log_target, dtype=target_dtype),
    }
    return Case(formula.__name__, name, formula, inputs | (extra or {}), options, dtypes)


def fused(name, rows, classes, extra=None, dtypes=(BF16,), wrt=None, hidden=8, **options):
    inputs = {
        "x": normal(*rows, hidden),
        "weight": normal(classes, hidden, std=0.5),
        "teacher_x": normal(*rows, 16),
        "teacher_weight": normal(classes, 16, std=0.4),
    }
    inputs |= labels(*rows) | (extra or {})
    return Case("fused_linear_jsd", name, fused_linear_jsd, inputs, options, dtypes, 2, wrt=wrt)


SMALL, ROWS = (9, 96), labels(9)
IGNORED = {"labels": Input((9,), lambda rng, shape: np.full(shape, -100), "int64")}
DIVISOR = {"divisor": Input((), lambda *_: 17, "int64")}
ROW_BYTES = 96 * 2 * 2

CASES = [
    plain(kl_div, "batchmean", SMALL, dtypes=FLOATS),
    plain(kl_div, "mean", SMALL, reduction="mean", eps=1e-3),
    plain(kl_div, "device-divisor", SMALL, DIVISOR),
    plain(kl_div, "log-none", (2, 3, 13), target_dtype=F32, log_target=True, reduction="none"),
    plain(kl_div, "no-rows", (0, 96)),
    plain(kl_div, "no-classes", (3, 0), reduction="mean"),
    plain(jsd, "labels", SMALL, ROWS, dtypes=FLOATS),
    plain(jsd, "lopsided", SMALL, ROWS, beta=0.1, divisor=17),
    plain(jsd, "forward-kl", SMALL, ROWS, beta=0, reduction="sum"),
    plain(jsd, "reverse-kl", SMALL, ROWS, beta=1, reduction="none"),
    plain(jsd, "all-ignored", SMALL, IGNORED),
    plain(jsd, "gpt2", (3, 50_257), labels(3, dtype="int32"), dtypes=(F32,)),
    plain(tvd, "labels", SMALL, ROWS, dtypes=FLOATS),
    plain(tvd, "all-ignored", SMALL, IGNORED, reduction="mean"),
    plain(tvd, "split", (2, 4101), dtypes=(F32, BF16), reduction="none"),
    plain(tvd, "one-row", (13,), target_dtype=F32),
    plain(tvd, "batched", (3, 3, 2), labels(3, 3)).laid_out("transposed", "x", "labels"),
    fused("batchmean", (9,), 96, dtypes=FLOATS, hidden=24),
    fused("odd", (2, 9), 13, DIVISOR, dtypes=(F32,), beta=0.1, temperature=0.7),
    fused("forward-kl", (9,), 96, beta=0, reduction="sum", temperature=2),
    fused("reverse-kl", (9,), 96, dtypes=(F16,), beta=1, temperature=2),
    fused("three-chunks", (40,), 96, max_scratch_bytes=16 * ROW_BYTES),
    fused("tight", (40,), 96, max_scratch_bytes=3 * ROW_BYTES),
    fused("none-sliced", (3,), 3000, reduction="none", max_scratch_bytes=12_400),
    fused("frozen-input", (9,), 96, wrt=("weight",)),
    fused("all-ignored", (9,), 96, IGNORED),
    fused("no-rows", (0,), 96),
    fused("cluster", (3,), 20_001),
    fused("wide", (3,), 20_000).but("streamed", arch=80),
    fused("mixed", (9,), 96, {"weight": normal(96, 8, std=0.5, dtype=F32)}, compute_dtype=BF16),
]
