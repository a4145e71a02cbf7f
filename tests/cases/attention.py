from itertools import pairwise

import numpy as np
import torch

from tests.harness import BF16, F16, F32, FLOATS, Case, Input, normal


def one_sequence(q, k, v, mask, sinks, causal=True, window=None, scale=None, softcap=None):
    (tokens, heads, dim), length = q.shape, len(k)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    s = torch.einsum("ihd,jhd->hij", q, k) * (scale or dim**-0.5)
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    s = s + mask
    back = torch.arange(length - tokens, length, device=q.device)[:, None]
    back = back - torch.arange(length, device=q.device)
    behind, ahead = window if isinstance(window, tuple) else (window, window)
    hidden = (back >= (behind or np.inf)) | (-back >= (1 if causal else ahead or np.inf))
    s = s.masked_fill(hidden | (s < -3e38), -np.inf)
    s = torch.cat([s, sinks[:, None, None].expand(-1, tokens, 1)], -1)
    blind = s.isneginf().all(-1, keepdim=True)
    s = s.masked_fill(blind, 0)
    out = torch.einsum("hij,jhd->ihd", (s.softmax(-1) * ~blind)[..., :-1], v)
    return out, s.logsumexp(-1).masked_fill(blind[..., 0], -np.inf).T


def attention(r, q, k, v, mask=None, lengths=None, sinks=None, return_lse=False, **options):
    if (table := options.pop("page_table", None)) is not None:
        k, v = (pool[table.clamp(min=0)].flatten(1, 2) for pool in (k, v))
    (batch, tokens, heads, _), keys = q.shape, k.shape[1]
    out, lse = q.new_zeros(batch, tokens, heads, v.shape[3]), q.new_zeros(batch, tokens, heads)
    sinks = q.new_full((heads,), -np.inf) if sinks is None else sinks
    options.pop("splits", None)
    if (offsets := options.pop("cu_seqlens", None)) is None:
        lengths = [keys] * batch if lengths is None else lengths.tolist()
        spans = [(b, (0, tokens), (0, length)) for b, length in enumerate(lengths)]
    else:
        pairs = (pairwise(x.tolist()) for x in (offsets, options.pop("cu_seqlens_k", offsets)))
        spans = [(0, *each) for each in zip(*pairs, strict=True)]
    if mask is not None and not mask.is_floating_point():
        mask = mask.to(q.dtype).log()
    for b, rows, (start, end) in spans:
        rows, added = slice(*rows), 0
        if mask is not None:
            added = mask.expand(batch, heads, tokens, -1)[b, :, rows]
            if added.shape[-1] != keys:
                added = torch.nn.functional.pad(added, (end - added.shape[-1], 0))
            added = added[..., start:end]
        arrays = q[b, rows], k[b, start:end], v[b, start:end]
        out[b, rows], lse[b, rows] = one_sequence(*arrays, added, sinks, **options)
    return (out, lse) if return_lse else out


def kv_cache_append(r, k, v, k_cache, v_cache, lengths, **_):
    return lengths + k.shape[1]


def qk_norm_rope(
    r, q, k, cos, sin, q_weight=None, k_weight=None, q_eps=1e-6, k_eps=1e-6, rotary_dim=None
):
    if rotary_dim == 2 * cos.shape[-1]:
        cos, sin = cos.tile(2), sin.tile(2)

    def one(x, weight, eps):
        if weight is not None:
            x = torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
        turning, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
        low, high = turning.chunk(2, -1)
        turned = turning * cos.unsqueeze(-2) + torch.cat([-high, low], -1) * sin.unsqueeze(-2)
        return torch.cat([turned, rest], -1)

    return one(q, q_weight, q_eps), one(k, k_weight, k_eps)


def given(*values, dtype="int32"):
    return Input((len(values),), lambda rng, shape: values, dtype)


def bias(*shape, **more):
    """Random, with a third of the keys hidden, and all of them from the first query."""

    def fill(rng, shape):
        values = np.where(rng.random(shape) < 1 / 3, -np.inf, rng.standard_normal(shape))
        values[..., : shape[-2] > 1, :] = -3.38e38
        return values

    return Input(shape, fill, **more)


def visible(*shape):
    return Input(shape, lambda rng, shape: rng.random(shape) < 0.6, "bool")


def attend(name, tokens, keys, dim=64, heads=(4, 2), batch=1, dtypes=(BF16,), arch=80, **more):
    inputs = {"q": normal(batch, tokens, heads[0], dim), "k": normal(batch, keys, heads[1], dim)}
    inputs["v"] = normal(batch, keys, heads[1], more.pop("v_dim", dim))
    inputs |= {n: more.pop(n) for n in list(more) if isinstance(more[n], Input)}
    wrt = more.pop("wrt", None)
    # The weights are rounded to the dtype for their product with the values.
    return Case(
        "attention", name, attention, inputs, more, dtypes, slack=2, arch=arch, wrt=wrt, uneven=True
    )


def page_table(lengths, size, count):
    """Shuffled pages, with -1 for those not in use."""

    def fill(rng, shape):
        used = np.arange(shape[1]) * size < np.array(lengths)[:, None]
        return np.where(used, rng.permutation(count)[: used.size].reshape(shape), -1)

    return Input((len(lengths), count // len(lengths)), fill, "int32")


def paged(name, tokens, size, lengths, **more):
    count = len(lengths) * (max(lengths) // size + 2)
    inputs = {name: normal(count, size, 2, 64) for name in "kv"}
    inputs |= {"lengths": given(*lengths), "page_table": page_table(lengths, size, count)}
    return attend("paged-" + name, tokens, 1, batch=len(lengths), wrt=(), **inputs, **more)


def append(name, tokens, dim, lengths=(0, 4), dtype="int32", **more):
    inputs = {n: normal(2, tokens, 2, dim) for n in ("k", "v")}
    inputs |= {n: normal(2, 16, 2, dim) for n in ("k_cache", "v_cache")}
    inputs["lengths"] = given(*lengths, dtype=dtype)
    return Case("kv_cache_append", name, kv_cache_append, inputs, **more)


def next_token(name, heads, dim, ends, norms=False, window=None, **more):
    def formula(r, qkv, rotary, k_cache, v_cache, ends, eps, window, norms=(None, None)):
        q, k, v = qkv[:, None].split([heads[0], heads[1], heads[1]], 2)
        q, k = map(r, qk_norm_rope(r, q, k, rotary[:, :1], rotary[:, 1:], *norms, eps, eps))
        new = (torch.arange(k_cache.shape[1]) == ends[:, None] - 1)[..., None, None]
        return attention(
            r, q, k.where(new, k_cache), v.where(new, v_cache), None, ends, window=window
        )

    def halves(rng, shape):
        return np.tile(rng.uniform(-1, 1, (*shape[:2], dim // 2)), 2)

    inputs = {n: normal(len(ends), max(ends), heads[1], dim) for n in ("k_cache", "v_cache")}
    inputs |= {"qkv": normal(len(ends), heads[0] + 2 * heads[1], dim), "ends": given(*ends)}
    inputs |= {"rotary": Input((len(ends), 2, dim), halves, F32)}
    inputs |= {"norms": normal(2, dim, mean=1, std=0.2)} if norms else {}
    options = {"eps": 1e-3, "window": window}
    return Case("_attend_next_token", name, formula, inputs, options, slack=2, **more)


def rotate(name, dim, table, weights="qk", tokens=3, table_dtype=None, **more):
    inputs = {"q": normal(2, tokens, 5, dim), "k": normal(2, tokens, 2, dim)}
    inputs |= {n: normal(*table, dtype=table_dtype) for n in ("cos", "sin")}
    inputs |= {n + "_weight": normal(dim, dtype=table_dtype if n == "k" else None) for n in weights}
    return Case("qk_norm_rope", name, qk_norm_rope, inputs, **more)


LSE = {"return_lse": True}
PACKED = {"cu_seqlens": given(0, 3, 3, 140, 205)}
CROSSED = {"cu_seqlens": given(0, 1, 9, 9, 80), "cu_seqlens_k": given(0, 70, 70, 75, 210)}
UNEVEN = {"cu_seqlens": given(0, 150, 150, 330, 340), "cu_seqlens_k": given(0, 20, 30, 330, 330)}

ONE_PASS = [
    attend("one-pass", 300, 290, 128, (2, 1), 2, arch=90, lengths=given(270, 100)),
    attend("one-pass-packed", 340, 330, 56, (6, 2), arch=90, **UNEVEN, **LSE),
    attend("one-pass-window", 400, 400, 72, (1, 1), arch=90, window=(150, 40), causal=False),
]
"""On a card with two multiprocessors, the pass by keys finds their dq too."""

CASES = [
    next_token("batch", (4, 2), 64, (1, 37, 5)),
    next_token("split", (14, 1), 24, (530, 2), norms=True, window=520, dtypes=(F16,)),
    next_token("alone", (2, 1), 64, (3,)),
    next_token("little-room", (6, 3), 96, (150, 2), arch=80),
    next_token("long", (6, 3), 128, (200, 193), norms=True),
    attend("decode", 2, 70, batch=2, dtypes=FLOATS),
    attend("decode-two-tiles", 5, 40, heads=(7, 1), window=9),
    attend("decode-no-keys", 2, 0),
    attend("no-tokens", 0, 5),
    attend("split", 1, 150, 128, batch=3, lengths=given(150, 0, 37), splits=3, arch=90, **LSE),
    attend("split-many", 1, 600, 20, (1, 1), splits=35, softcap=2.0, dtypes=(F32,)),
    attend("decode-mask", 3, 50, 256, (2, 1), mask=bias(3, 3), causal=False, **LSE),
    attend("prefill", 70, 135, heads=(2, 1), dtypes=FLOATS),
    attend("prefill-window", 150, 150, heads=(1, 1), window=20, causal=False, scale=0.3),
    attend("prefill-more-queries", 140, 5, heads=(1, 1)),
    attend("prefill-wide", 33, 40, 256, (2, 1), softcap=1.5),
    attend(
        "prefill-mask",
        24,
        140,
        77,
        (3, 1),
        batch=2,
        mask=bias(2, 3, 24, 140, dtype=F32),
        lengths=given(135, 30, dtype="int64"),
        causal=False,
        **LSE,
    ),
    attend("hopper", 260, 300, 128, (2, 1), arch=90, lengths=given(290)),
    attend("hopper-window", 200, 200, 40, (3, 3), dtypes=(F16,), arch=90, window=30, **LSE),
    attend("hopper-mask", 35, 70, 256, (2, 1), 2, arch=90, mask=bias(2, 2, 35, 70), causal=False),
    attend("hopper-mask-tiles", 140, 136, 128, (2, 1), 2, arch=90, mask=bias(2, 1, 140, 136)),
    attend("hopper-packed", 205, 205, 64, (2, 1), arch=90, sinks=normal(2, dtype=F32), **PACKED),
    *ONE_PASS,
    attend("hopper-crossed", 80, 210, 192, (2, 2), arch=90, v_dim=128, window=50, **CROSSED, **LSE),
    attend("hopper-capped", 130, 70, 32, (2, 1), arch=90, v_dim=136, softcap=2.0, wrt=("q", "v")),
    attend("packed", 205, 205, 16, (3, 1), mask=visible(205, 205), dtypes=(F32, BF16), **PACKED),
    attend("hopper-narrow-values", 40, 70, 256, (2, 1), arch=90, v_dim=64),  # fills shared memory
    attend("crossed", 80, 210, 64, (2, 1), v_dim=24, causal=False, window=(None, 9), **CROSSED),
    attend("wide-values", 40, 50, 192, (2, 1), v_dim=256, sinks=normal(2), dtypes=(F32,), **LSE),
    attend("sinks", 2, 0, sinks=normal(4, std=3), wrt=("sinks",), **LSE),
    attend(
        "split-sinks", 1, 99, 192, v_dim=128, sinks=normal(4, mean=4), splits=2, mask=visible(1, 99)
    ),
    attend("decode", 2, 70).laid_out("transposed", "q", "v"),
    attend("decode", 2, 70, batch=2).laid_out("broadcast", "k", "v"),
    append("plain", 1, 16, dtypes=FLOATS),
    append("to-the-brim", 5, 7, (11, 0), "int64"),
    append("no-tokens", 0, 16, (16, 3)),
    append("plain", 3, 16).laid_out("transposed", "k", "v_cache"),
    rotate("full", 64, (2, 3, 64), options={"k_eps": 0.5}, dtypes=FLOATS),
    rotate("partial", 80, (1, 3, 32), "k", table_dtype=F32),
    rotate("half-table", 64, (3, 32), options={"rotary_dim": 64}),
    rotate("mixed-weights", 16, (3, 16), table_dtype=F32),
    rotate("odd", 101, (3, 20), dtypes=(F16,)),
    rotate("no-norm", 16, (3, 12), ""),
    rotate("no-tokens", 64, (2, 0, 64), tokens=0),
    rotate("full", 16, (2, 3, 16)).laid_out("transposed", "q", "sin"),
]
_POOLS = {name: normal(8, 4, 2, 16) for name in ("k_cache", "v_cache")}
_NEW = {"k": normal(2, 5, 2, 16), "v": normal(2, 5, 2, 16), "lengths": given(0, 7)}
CASES += [
    paged("decode", 1, 16, (300, 0, 33)),
    paged("odd-pages", 2, 5, (70, 9), window=20, dtypes=(F32,)),
    paged("prefill", 90, 32, (150, 90), arch=90),
    Case(
        "kv_cache_append",
        "paged",
        kv_cache_append,
        _NEW | _POOLS | {"page_table": page_table((5, 12), 4, 8)},
    ),
]
