import torch
import torch.nn.functional as F

from tests.harness import BF16, F32, FLOATS, Case, normal


def gated_replay(r, gate, up, dy, activation):
    gate.requires_grad_()
    f = F.silu(gate) if activation == "Silu" else F.gelu(gate, approximate="tanh")
    return r(f) * up, *torch.autograd.grad(f, gate, dy * up), dy * r(f)


def rms_norm_replay(r, s, weight, rstd, dy, ds=0, offset=0.0, round_before_weight=False):
    h, gain = s * rstd[..., None], weight + offset
    weighed = r(h) if round_before_weight else h
    dx = rstd[..., None] * (dy * gain - h * (dy * gain * h).mean(-1, keepdim=True)) + ds
    return weighed * gain, dx, (dy * weighed).sum(0)


def gated(activation, *shape, **more):
    inputs = {"gate": normal(*shape, std=3), "up": normal(*shape), "dy": normal(*shape)}
    options = {"activation": activation}
    return Case("_gated_replay", activation, gated_replay, inputs, options, slack=1, **more)


def norm(name, rows, cols, dy=None, ds=True, **more):
    inputs = {
        "s": normal(rows, cols),
        "weight": normal(cols),
        "rstd": normal(rows, mean=1, std=0.1, dtype=F32),
        "dy": normal(rows, cols, dtype=dy),
    }
    inputs |= {"ds": normal(rows, cols)} if ds else {}
    return Case("_rms_norm_replay", name, rms_norm_replay, inputs, **more)


CASES = [
    gated("Silu", 5, 1024, dtypes=FLOATS),
    gated("GeluTanh", 3, 1001).laid_out("padded", "gate", "up"),
    norm("llama", 9, 2048, options={"round_before_weight": True}, slack=1),
    norm("gemma-odd", 9, 127, ds=False, options={"offset": 1.0}),
    norm("autocast", 70, 64, dy=BF16, dtypes=(F32,)),
    norm("no-rows", 0, 2048, options={"round_before_weight": True}),
    norm("streamed", 3, 20_000, arch=80),
]
