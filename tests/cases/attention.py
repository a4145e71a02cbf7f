import numpy as np
import torch

from tests.harness import BF16, F16, F32, FLOATS, Case, Input, normal


def attention(r, q, k, v, mask=None, lengths=None, return_lse=False, splits=None, **options):
    (batch, tokens, heads, dim), keys = q.shape, k.shape[1]
    out, lse = torch.zeros_like(q), torch.zeros_like(q[..., 0])
    for b, length in enumerate([keys] * batch if lengths is None else lengths.tolist()):
        kb, vb = (x[b, :length].repeat_interleave(heads // k.shape[2], 1) for x in (k, v))
        s = torch.einsum("ihd,jhd->hij", q[b], kb) * (options.get("scale") or dim**-0.5)
        if cap := options.get("softcap"):
            s = cap * torch.tanh(s / cap)
        if mask is not None:
            m = mask.expand(batch, heads, tokens, -1)[b]
            pad = length - m.shape[-1]
            s = s + torch.nn.functional.pad(m, (0, pad) if m.shape[-1] == keys else (pad, 0))
        back = torch.arange(length - tokens, length)[:, None] - torch.arange(length)
        hidden = (back.abs() >= (options.get("window") or np.inf)) | (s < -3e38)
        s = s.masked_fill(hidden | (back < 0) & options.get("causal", True), -np.inf)
        out[b] = torch.einsum("hij,jhd->ihd", s.softmax(-1).nan_to_num(), vb)
        lse[b] = s.logsumexp(-1).T
    return (out, lse) if return_lse else out


def kv_cache_append(r, k, v, k_cache, v_cache, lengths):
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


def attend(name, tokens, keys, dim=64, heads=(4, 2), batch=1, dtypes=(BF16,), arch=80, **more):
    inputs = {"q": normal(batch, tokens, heads[0], dim)}
    inputs |= {n: normal(batch, keys, heads[1], dim) for n in "kv"}
    inputs |= {n: more.pop(n) for n in ("mask", "lengths") if n in more}
    # The weights are rounded to the dtype for their product with the values.
    return Case("attention", name, attention, inputs, more, dtypes, slack=2, arch=arch)


def append(name, tokens, dim, lengths=(0, 4), dtype="int32", **more):
    inputs = {n: normal(2, tokens, 2, dim) for n in ("k", "v")}
    inputs |= {n: normal(2, 16, 2, dim) for n in ("k_cache", "v_cache")}
    inputs["lengths"] = given(*lengths, dtype=dtype)
    return Case("kv_cache_append", name, kv_cache_append, inputs, **more)


def rotate(name, dim, table, weights="qk", tokens=3, table_dtype=None, **more):
    inputs = {"q": normal(2, tokens, 5, dim), "k": normal(2, tokens, 2, dim)}
    inputs |= {n: normal(*table, dtype=table_dtype) for n in ("cos", "sin")}
    inputs |= {n + "_weight": normal(dim, dtype=table_dtype if n == "k" else None) for n in weights}
    return Case("qk_norm_rope", name, qk_norm_rope, inputs, **more)


LSE = {"return_lse": True}

CASES = [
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
