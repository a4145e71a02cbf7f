import torch.nn.functional as F

from tests.harness import BF16, F32, FLOATS, Case, normal


def swiglu(r, gate, up, gate_scale=1.0, out_scale=1.0):
    return r(F.silu(gate * gate_scale)) * up * out_scale


def geglu(r, gate, up):
    return r(F.gelu(gate, approximate="tanh")) * up


def gated(formula, name, *shape, **more):
    inputs = {"gate": normal(*shape, std=3), "up": normal(*shape)}
    return Case(formula.__name__, name, formula, inputs, slack=1, **more)


CASES = [
    gated(swiglu, "several-blocks", 2, 5, 1024, dtypes=FLOATS),
    gated(swiglu, "ragged", 3, 2001),
    gated(swiglu, "scaled", 3, 40, options={"gate_scale": 0.5, "out_scale": 3.0}, dtypes=(F32,)),
    gated(swiglu, "no-rows", 0, 256),
    gated(swiglu, "scalar", dtypes=(F32,)),
    gated(swiglu, "slice", 3, 5000).laid_out("padded", "gate"),
    gated(swiglu, "frozen-up", 2, 5, 1024, wrt=("gate",)),
    gated(geglu, "several-blocks", 2, 5, 1024, dtypes=FLOATS),
    gated(geglu, "ragged", 7, 33).laid_out("transposed", "up", dtypes=(BF16,)),
]
