import torch
import torch.nn.functional as F

from tests.harness import BF16, F16, F32, FLOATS, Case, integers, normal


def moe_route(r, logits, top_k, renormalize=True):
    ids = logits.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    weights = logits.softmax(-1).gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids


def clamped_silu(gate, up):
    gate = gate.clamp(max=7)
    return (up.clamp(-7, 7) + 1) * gate * (1.702 * gate).sigmoid()


ACTIVATIONS = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped_silu": clamped_silu,
}


def moe(r, x, routing_weights, expert_ids, activation="silu", **p):
    def layer(name, e, x):
        return x @ p["w_" + name][e].T + (p[name + "_bias"][e] if name + "_bias" in p else 0)

    y = torch.zeros_like(x)
    for e in range(len(p["w_gate"])):
        h = r(ACTIVATIONS[activation](layer("gate", e, x), layer("up", e, x)))
        y += (routing_weights * (expert_ids == e)).sum(-1, keepdim=True) * r(layer("down", e, h))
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
    return Case("moe", name, moe, inputs, slack=1, **more)


GPT_OSS = {"biases": True, "std": 5, "options": {"activation": "clamped_silu"}}
ROUTE = routed("top-8", 2, 5, 128, top_k=8, dtypes=FLOATS)
DECODE = mixture("decode", (2, 3), 3, 5, 136, 40, dtypes=FLOATS)
CASES = [
    ROUTE,
    ROUTE.laid_out("transposed", "logits", dtypes=(BF16,)),
    routed("all-of-an-odd-number", 3, 37, top_k=37, renormalize=False),
    routed("unnormalized", 3, 37, top_k=2, renormalize=False),
    routed("no-rows", 0, 128, top_k=8),
    DECODE,
    mixture("decode-several-tiles-an-expert", (16,), 5, 2, 136, 40),
    mixture("decode-more-experts-than-threads", (3,), 2, 1100, 136, 40),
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
]
