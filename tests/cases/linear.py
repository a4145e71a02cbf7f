from tests.harness import BF16, F16, F32, FLOATS, Case, normal


def linear(r, x, weight, bias=None):
    return x @ weight.T + (0 if bias is None else bias)


def layer(name, lead, outs, ins, bias=True, **more):
    inputs = {"x": normal(*lead, ins), "weight": normal(outs, ins)}
    return Case("linear", name, linear, inputs | ({"bias": normal(outs)} if bias else {}), **more)


FEW = layer("few-rows", (2, 3), 40, 296, dtypes=FLOATS)
MANY = layer("many-rows", (2, 9), 24, 40, dtypes=(F32, BF16))
CASES = [
    FEW,
    layer("vector", (), 40, 296),
    layer("sixteen-rows", (16,), 17, 1208, bias=False, dtypes=(F32, BF16)),
    layer("odd", (11,), 5, 77, dtypes=(F16,)),
    layer("no-rows", (0,), 8, 8),
    layer("no-columns", (3,), 8, 0),
    FEW.laid_out("transposed", "x", "weight", dtypes=(BF16,)),
    MANY,
    layer("many-rows-one-output", (17,), 1, 9, bias=False),
    MANY.laid_out("transposed", "x", "weight", dtypes=(BF16,)),
]
