import numpy as np
import torch

from tests.harness import BF16, F32, Case, Input, integers, normal


def head_shard(
    r,
    x,
    weight,
    target,
    first_class,
    classes,
    bias=None,
    smoothing_weight=None,
    softcap=None,
    logit_scale=1.0,
    find_best=False,
    max_scratch_bytes=None,
):
    logits = r(x @ weight.T)
    z = (logits if bias is None else r(logits + bias)) * logit_scale
    z = z if softcap is None else softcap * (z / softcap).tanh()
    live, peak = target != -100, z.detach().amax(-1)
    is_target = target[..., None] == first_class + torch.arange(len(weight))
    return (
        (z.logsumexp(-1) - peak).where(live, 0),
        z.where(is_target, 0).sum(-1),
        0 * peak if smoothing_weight is None else (z @ smoothing_weight).where(live, 0),
        peak.where(live, 0),
        (first_class + z.argmax(-1)).where(live, -1) if find_best else None,
    )


def shard(name, rows, count, extra=None, dtypes=(BF16,), **options):
    """The middle one of three shards, so that targets fall on both sides of it."""
    inputs = {
        "x": normal(*rows, 8),
        "weight": normal(count, 8, std=0.4),
        "target": integers(*rows, below=3 * count, padding=-100),
    }
    options |= {"first_class": count, "classes": 3 * count}
    return Case("_head_shard", name, head_shard, inputs | (extra or {}), options, dtypes, slack=2)


SMOOTHED = {"bias": normal(5), "smoothing_weight": normal(5, mean=1, std=0.1, dtype=F32)}
EDGES = {"target": Input((4,), lambda *_: np.array([2999, 3000, 5999, 6000]), "int64")}

CASES = [
    shard("plain", (40,), 96, max_scratch_bytes=16 * 96 * 2),
    shard("everything", (4, 9), 5, SMOOTHED, (F32,), softcap=2.0, logit_scale=0.7, find_best=True),
    shard("sliced", (4,), 3000, EDGES, max_scratch_bytes=6200),
    shard("no-rows", (0,), 96),
]
