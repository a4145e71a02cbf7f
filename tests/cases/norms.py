import torch

from tests.harness import BF16, F16, F32, FLOATS, Case, normal


def standardized(x, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()


def gated_rms_norm(r, x, gate, weight=1, eps=1e-6, activation="silu"):
    h = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return h * weight * gate.sigmoid() * (gate if activation == "silu" else 1)


def gated(name, *shape, weight=True, dtypes=(BF16,), **options):
    inputs = {"x": normal(*shape), "gate": normal(*shape, std=2)}
    inputs |= {"weight": normal(shape[-1])} if weight else {}
    return Case("gated_rms_norm", name, gated_rms_norm, inputs, options, dtypes)


def layer_norm(r, x, weight=1, bias=0, eps=1e-5):
    return standardized(x, eps) * weight + bias


def group_norm(r, x, weight=None, bias=None, *, groups, eps=1e-5):
    y = standardized(x.unflatten(1, (groups, -1)).flatten(2), eps).view(x.shape).movedim(1, -1)
    return (y * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(-1, 1)


def poly_norm(r, x, weight, bias=None, eps=1e-6):
    terms = (u / (u.square().mean(-1, keepdim=True) + eps).sqrt() for u in (x**3, x**2, x))
    y = sum(w * term for w, term in zip(weight, terms, strict=True))
    return y if bias is None else y + bias.sum()


def dyt(r, x, alpha, gamma, beta=0):
    return gamma * torch.tanh(alpha.sum() * x) + beta


def case(formula, name, inputs, changed, **more):
    """`changed` replaces some of the inputs, or removes them with None."""
    inputs = {key: value for key, value in (inputs | (changed or {})).items() if value}
    return Case(formula.__name__, name, formula, inputs, **more)


def layer(name, *shape, inputs=None, **more):
    usual = {"x": normal(*shape, mean=1), "weight": normal(shape[-1]), "bias": normal(shape[-1])}
    return case(layer_norm, name, usual, inputs, **more)


def group(name, groups, *shape, inputs=None, **more):
    usual = {"x": normal(*shape, mean=1), "weight": normal(shape[1]), "bias": normal(shape[1])}
    return case(group_norm, name, usual, inputs, options={"groups": groups}, **more)


def poly(name, *shape, inputs=None, **more):
    usual = {"x": normal(*shape), "weight": normal(3), "bias": normal()}
    return case(poly_norm, name, usual, inputs, **more)


def tanh(name, *shape, inputs=None, **more):
    usual = {"x": normal(*shape, std=2), "alpha": normal(1, mean=0.5, std=0.1)}
    usual |= {"gamma": normal(shape[-1]), "beta": normal(shape[-1])}
    return case(dyt, name, usual, inputs, **more)


WIDE = 70_001  # odd, and over the 65,536 columns at which Liger stops
CASES = [
    layer("short", 2, 21, 64, options={"eps": 0.1}, dtypes=FLOATS),
    layer("no-rows", 0, 64),
    layer("no-bias", 5, 127, inputs={"bias": None, "weight": normal(127, dtype=F32)}),
    layer("bare", 9, 64, inputs={"weight": None, "bias": None}).laid_out("transposed", "x"),
    layer("frozen-input", 5, 1000, wrt=("weight", "bias")),
    layer("wide", 3, WIDE),
    group("images", 3, 5, 6, 16, 16, dtypes=FLOATS),
    group("images", 3, 5, 6, 16, 16).laid_out("transposed", "x"),
    group("no-rows", 2, 0, 4, 8),
    group("no-positions", 2, 3, 4, 0),
    group("odd-runs", 2, 3, 6, 7, 7),
    group("flat", 4, 9, 12, inputs={"weight": None}, wrt=("bias",), dtypes=(F32,)),
    group("cluster", 2, 1, 6, 16_384, inputs={"bias": None}),
    group("streamed", 1, 2, 5, 8200, arch=80),
    group("split", 2, 2, 6, 44_000, dtypes=(F32,)),
    poly("short", 2, 21, 64, options={"eps": 0.1}, dtypes=FLOATS),
    poly("no-rows", 0, 64),
    poly("sixth-power-overflows", 5, 64, inputs={"x": normal(5, 64, std=300)}, dtypes=(F16,)),
    poly("bias-with-an-axis", 5, 64, inputs={"bias": normal(1)}),
    poly("three-columns", 4, 3, inputs={"bias": None}, dtypes=(F32,)).laid_out("flipped", "x"),
    poly("wide", 2, WIDE, wrt=("x",)),
    gated("heads", 2, 21, 128, dtypes=FLOATS),
    gated("no-rows", 0, 128),
    gated("odd", 5, 77, weight=False, activation="sigmoid").laid_out("transposed", "gate"),
    gated("wide", 2, WIDE),
    tanh("short", 2, 21, 64, dtypes=FLOATS),
    tanh("no-rows", 0, 64),
    tanh("scalar-alpha", 5, 64, inputs={"alpha": normal(mean=0.5, std=0.1)}),
    tanh("odd-split", 5, 9001, inputs={"beta": None}, dtypes=(BF16,)).laid_out("padded", "x"),
]
