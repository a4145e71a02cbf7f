from itertools import pairwise

import numpy as np
import torch

from tests.harness import BF16, F16, F32, FLOATS, Case, Input, normal

CHUNKED_SLACK = 3  # the state, the scores and the delta rule's terms are rounded to 16 bits


def spans(x, cu_seqlens):
    """Each sequence's row of the batch, first token and end."""
    if cu_seqlens is None:
        return [(row, 0, x.shape[1]) for row in range(x.shape[0])]
    return [(0, start, end) for start, end in pairwise(cu_seqlens.tolist())]


def linear_attention(
    r, q, k, v, gate=None, beta=None, bonus=None, state=None, cu_seqlens=None, **options
):
    kind, heads, dk = options.get("attn_type", "gated_delta_rule"), v.shape[2], k.shape[3]
    if options.get("qk_l2norm"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    ones = torch.ones(v.shape[:3], dtype=v.dtype)
    if gate is None:
        gate = (ones - (kind == "retnet") * 2.0 ** (-5 - torch.arange(heads).double())).log()
    decay = (gate if gate.ndim == 4 else gate[..., None]).exp()
    beta = ones if beta is None else beta
    bonus = torch.ones(heads, dk) if bonus is None else bonus
    sequences = spans(v, cu_seqlens)
    y, final = torch.zeros_like(v), v.new_zeros(len(sequences), heads, dk, v.shape[3])
    for n, (b, start, end) in enumerate(sequences):
        s = torch.zeros_like(final[n]) if state is None else state[n]
        for t in range(start, end):
            key, weight = k[b, t, :, :, None], beta[b, t, :, None, None]
            old, decayed, outer = s, decay[b, t, :, :, None] * s, key * v[b, t, :, None]
            if kind == "gated_delta_rule":
                s = (torch.eye(dk) - weight * key * key.mT) @ decayed + weight * outer
            else:
                s = decayed + (weight * outer if kind == "mamba" else outer)
            seen = old + bonus[..., None] * outer if kind == "rwkv" else s
            y[b, t] = torch.einsum("hkv,hk->hv", seen, q[b, t])
        final[n] = s
    return y * options.get("scale", 1 if kind in ("mamba", "rwkv") else dk**-0.5), final


def causal_conv(r, x, weight, bias=None, state=None, cu_seqlens=None, activation="silu"):
    sequences, taps = spans(x, cu_seqlens), weight.shape[1]
    y, final = torch.zeros_like(x), x.new_zeros(len(sequences), x.shape[2], taps - 1)
    for n, (b, start, end) in enumerate(sequences):
        past = torch.zeros_like(final[n]) if state is None else state[n]
        for t in range(start, end):
            window = torch.cat([past, x[b, t, :, None]], 1)
            y[b, t], past = (window * weight).sum(1), window[:, 1:]
        final[n] = past
    y = y if bias is None else y + bias
    return y * y.sigmoid() if activation else y, final


def short_conv(r, b, c, x, **rest):
    y, final = causal_conv(r, b * x, activation=None, **rest)
    return c * y, final


def uniform(low, high, *shape, **more):
    return Input(shape, lambda rng, shape: rng.uniform(low, high, shape), **more)


def layout(lengths, batch):
    """(sequences, the first two axes, cu_seqlens if it is needed). A tuple of lengths is packed."""
    if isinstance(lengths, int):
        return batch, (batch, lengths), {}
    offsets = Input((len(lengths) + 1,), lambda *_: np.cumsum([0, *lengths]), "int32")
    return len(lengths), (1, sum(lengths)), {"cu_seqlens": offsets}


def attention(
    name, kind, lengths, dk, dv, *, batch=1, heads=(1, 2), gate="head", dtypes=(BF16,), **options
):
    count, tokens, inputs = layout(lengths, batch)
    inputs = {
        "q": normal(*tokens, heads[0], dk),
        "k": normal(*tokens, heads[0], dk, std=1 if options.get("qk_l2norm") else dk**-0.5),
        "v": normal(*tokens, heads[1], dv),
        "beta": uniform(0, 1, *tokens, heads[1]),
        "state": normal(count, heads[1], dk, dv, std=0.3, dtype=F32),
        **inputs,
    }
    if gate:
        inputs["gate"] = uniform(
            -0.05, 0, *tokens, heads[1], *[dk] * (gate == "channel"), dtype=F32
        )
    if kind == "rwkv":
        inputs["bonus"] = normal(heads[1], dk)
    options["attn_type"], slack = kind, CHUNKED_SLACK * (tokens[1] > 4)
    return Case(
        "linear_attention",
        name,
        linear_attention,
        inputs,
        options,
        dtypes,
        slack,
        gradient_slack=CHUNKED_SLACK,
        uneven=True,
    )


def convolution(op, name, lengths, channels, taps, *, batch=2, state=F32, **more):
    count, tokens, packed = layout(lengths, batch)
    inputs = {name: normal(*tokens, channels) for name in ("bcx" if op is short_conv else "x")}
    inputs |= {"weight": normal(channels, taps), "bias": normal(channels), **packed}
    inputs["state"] = normal(count, channels, taps - 1, dtype=state)
    return Case(op.__name__, name, op, inputs, **more)


def without(case, *names):
    return case.but(case.name, inputs={n: i for n, i in case.inputs.items() if n not in names})


DELTA = "gated_delta_rule"
SMALL = attention("delta", DELTA, 70, 32, 16, qk_l2norm=True, dtypes=FLOATS)
STRONG = attention("", DELTA, 70, 32, 16, qk_l2norm=True)
CONV = convolution(causal_conv, "plain", 70, 16, 4, dtypes=FLOATS)
CASES = [
    SMALL,
    SMALL.laid_out("transposed", "q", "gate", "state", dtypes=(BF16,)),
    SMALL.laid_out("flipped", "k", "v", "beta", "state", dtypes=(F32,)),
    attention("delta-128", DELTA, 200, 128, 128, heads=(1, 1), qk_l2norm=True),
    attention("delta-256", DELTA, 66, 256, 8, heads=(1, 1)).but("delta-256", arch=80),
    attention("delta-256-columns", DELTA, 66, 256, 136, heads=(1, 1)),
    STRONG.but(
        "strong-decay", inputs=STRONG.inputs | {"gate": uniform(-9, -6, 1, 70, 2, dtype=F32)}
    ),
    attention("delta-packed-odd", DELTA, (3, 0, 129, 64, 1), 21, 7, dtypes=(F32, BF16)),
    attention("delta-decode", DELTA, 1, 128, 128, batch=2, heads=(2, 4), qk_l2norm=True),
    attention("no-tokens", DELTA, 0, 32, 16, qk_l2norm=True, dtypes=(F32,)),
    attention("no-sequences", DELTA, 9, 32, 16, batch=0),
    attention("mamba", "mamba", 70, 64, 72, batch=2, dtypes=(F32, BF16)),
    without(attention("retnet", "retnet", 70, 16, 16, gate=None, dtypes=(F32, BF16)), "state"),
    attention("gla", "gla", (70, 9), 72, 16, gate="channel", qk_l2norm=True, dtypes=(F32, F16)),
    attention("rwkv", "rwkv", 70, 32, 16, gate="channel", scale=0.5, dtypes=(F32, BF16)),
    without(attention("rwkv-head-gate", "rwkv", 70, 32, 16), "bonus"),
    CONV,
    CONV.laid_out("transposed", "x", "weight", "state", dtypes=(BF16,)),
    convolution(causal_conv, "packed-odd", (2, 0, 390, 1), 13, 4, state=None),
    convolution(causal_conv, "decode", 1, 520, 4),
    convolution(causal_conv, "no-tokens", 0, 520, 4),
    convolution(causal_conv, "many-taps", 200, 5, 32, options={"activation": None}),
    without(convolution(causal_conv, "one-tap", 3, 8, 1), "bias", "state"),
    convolution(short_conv, "plain", 70, 16, 3, dtypes=FLOATS),
    without(convolution(short_conv, "packed-odd", (3, 4), 7, 3), "bias", "state"),
]
