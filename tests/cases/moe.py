from dataclasses import replace

import torch
import torch.nn.functional as F

from tests.harness import BF16, F16, F32, FLOATS, Case, Input, integers, normal


def moe_route(r, logits, top_k, renormalize=True, scoring="softmax", bias=0, groups=1, **more):
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    keys = logits if scoring == "softmax" else scores + bias
    if groups > 1:
        sums = keys.unflatten(-1, (groups, -1)).topk(2).values.sum(-1)
        closed = sums < sums.topk(more["top_groups"]).values[..., -1:]
        keys = keys.masked_fill(closed.repeat_interleave(keys.shape[-1] // groups, -1), -torch.inf)
    ids = keys.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    weights = scores.gather(-1, ids)
    weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
    return weights * more.get("scale", 1), ids


def clamped_silu(gate, up):
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * (1.702 * gate).sigmoid()


ACTIVATIONS = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped_silu": clamped_silu,
}


def moe(r, x, routing_weights, expert_ids, activation="silu", interleaved=False, **p):
    if p.get("transposed"):
        p["w_gate"], p["w_down"] = p["w_gate"].mT, p["w_down"].mT
    for gate, up in (("w_gate", "w_up"), ("gate_bias", "up_bias")) * (p["w_up"] is None):
        if (both := p.get(gate)) is not None:
            p[gate], p[up] = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, 1)

    def layer(name, e, x):
        return p.get("times", F.linear)(x, p["w_" + name][e]) + (
            p[name + "_bias"][e] if name + "_bias" in p else 0
        )

    y = torch.zeros_like(x)
    for e in sorted({0, *expert_ids.flatten().tolist()} - {-1}):
        both = layer("gate", e, x), layer("up", e, x)
        h = r(
            ACTIVATIONS[activation](*map(r, both) if p.get("transposed") or "times" in p else both)
        )
        y = y + (routing_weights * (expert_ids == e)).sum(-1, keepdim=True) * r(layer("down", e, h))
    return y


def routed(name, *shape, dtypes=(BF16,), **options):
    return Case("moe_route", name, moe_route, {"logits": normal(*shape, std=2)}, options, dtypes)


def mixture(name, lead, top_k, experts, hidden, inner, ids="int32", biases=False, std=1, **more):
    inputs = {
        "x": normal(*lead, hidden, std=std),
        "routing_weights": normal(*lead, top_k, dtype=F32),
        "expert_ids": integers(*lead, top_k, below=experts, padding=-1, dtype=ids),
        "w_gate": normal(experts, inner, hidden, std=hidden**-0.5),
        "w_up": normal(experts, inner, hidden, std=hidden**-0.5),
        "w_down": normal(experts, hidden, inner, std=inner**-0.5),
    }
    if biases:
        widths = {"gate_bias": inner, "up_bias": inner, "down_bias": hidden}
        inputs |= {name: normal(experts, width) for name, width in widths.items()}
    return Case("moe", name, moe, inputs, slack=1, gradient_slack=2, uneven=True, **more)


def fused(case, **options):
    inputs = {name: given for name, given in case.inputs.items() if "up" not in name}
    order = -1 if options.get("transposed") else 1
    for name in {"w_gate", "gate_bias", "w_down"} & set(inputs):
        experts, rows, *rest = inputs[name].shape
        sizes = (rows * (1 + ("gate" in name)), *rest)[::order]
        inputs[name] = replace(inputs[name], shape=(experts, *sizes))
    return case.but(case.name, inputs=inputs, options=case.options | options | {"w_up": None})


GPT_OSS = {"biases": True, "std": 5, "options": {"activation": "clamped_silu"}}
ROUTE = routed("top-8", 2, 5, 128, top_k=8, dtypes=FLOATS)
DECODE = mixture("decode", (2, 3), 3, 5, 136, 40, dtypes=FLOATS)
GROUPED = routed(
    "", 9, 48, top_k=5, scoring="sigmoid", groups=8, top_groups=3, scale=2.5, dtypes=(F32,)
)
STORED = {"interleaved": True, "transposed": True}
ONE_EXPERT = mixture("one-expert", (70,), 2, 3, 16, 8)
CASES = [
    ROUTE,
    ROUTE.laid_out("transposed", "logits", dtypes=(BF16,)),
    routed("all-of-an-odd-number", 3, 37, top_k=37, renormalize=False),
    routed("unnormalized", 3, 37, top_k=2, renormalize=False),
    routed("no-rows", 0, 128, top_k=8),
    routed("sigmoid", 9, 37, top_k=3, scoring="sigmoid", renormalize=False, dtypes=(F32,)),
    GROUPED.but("grouped", inputs=GROUPED.inputs | {"bias": normal(48, std=0.2)}),
    DECODE,
    mixture("decode-several-tiles-an-expert", (16,), 5, 2, 136, 40),
    mixture("decode-more-experts-than-threads", (3,), 2, 1100, 136, 40, wrt=("x", "w_down")),
    mixture("decode-odd", (5,), 2, 3, 21, 13, ids="int64", **GPT_OSS),
    mixture("no-rows", (0,), 2, 3, 16, 8),
    DECODE.laid_out("flipped", "x", "w_up", "expert_ids", "routing_weights", dtypes=(BF16,)),
    # Two tiles an expert, two bands of columns, and more steps than buffers.
    mixture("prefill", (150,), 3, 2, 264, 136, dtypes=(F32, BF16)),
    mixture("prefill-portable", (150,), 3, 2, 264, 136, arch=80),
    mixture("prefill-several-grouping-blocks", (280,), 4, 7, 16, 8),
    mixture("prefill-odd", (40,), 2, 3, 21, 13, ids="int64", **GPT_OSS),
    mixture(
        "prefill-two-buffers",
        (40,),
        *(2, 3, 200, 24),
        options={"activation": "gelu_tanh"},
        dtypes=(F16,),
        arch=80,
    ),
    fused(mixture("fused", (150,), 3, 2, 264, 136)),
    fused(mixture("fused-odd", (9,), 2, 3, 21, 13, biases=True), interleaved=True),
    fused(mixture("transposed", (150,), 3, 2, 264, 136, biases=True), **STORED).but(
        "transposed", slack=2
    ),
    fused(
        mixture(
            "transposed-portable", (40,), 2, 3, 21, 13, biases=True, arch=80, dtypes=(F32, BF16)
        ),
        **STORED,
    ),
    ONE_EXPERT.but(
        "one-expert",
        inputs=ONE_EXPERT.inputs
        | {"expert_ids": Input((70, 2), lambda _, shape: torch.ones(shape).numpy(), "int32")},
    ),
    mixture("frozen", (40,), 2, 3, 16, 8, wrt=("x",)),
]
# Without gradients, few tokens take other kernels, and nothing is kept.
CASES += [
    c.but(c.name + "-inference", wrt=())
    for c in CASES
    if c.name.startswith(("decode", "fused", "trans"))
]
