import torch.nn.functional as F

from tests.cases.attention import qk_norm_rope
from tests.harness import BF16, F16, F32, FLOATS, Case, normal


def linear(r, x, weight, bias=None):
    return x @ weight.T + (0 if bias is None else bias)


def layer(name, lead, outs, ins, bias=True, **more):
    inputs = {"x": normal(*lead, ins), "weight": normal(outs, ins)}
    return Case("linear", name, linear, inputs | ({"bias": normal(outs)} if bias else {}), **more)


GATES = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def gated_mlp(r, x, gate_weight, up_weight, down_weight, residual=0, activation="silu", **_):
    gate, up = (r(r(x) @ r(weight).T) for weight in (gate_weight, up_weight))
    return r(r(GATES[activation](gate)) * up) @ r(down_weight).T + residual


def mlp(name, lead, hidden, inner, residual=False, stored=None, **more):
    inputs = {"x": normal(*lead, hidden, dtype=stored)}
    for each in ("gate", "up"):
        inputs[each + "_weight"] = normal(inner, hidden, std=hidden**-0.5, dtype=stored)
    inputs["down_weight"] = normal(hidden, inner, std=max(inner, 1) ** -0.5, dtype=stored)
    inputs |= {"residual": normal(*lead, hidden, dtype=stored)} if residual else {}
    return Case("gated_mlp", name, gated_mlp, inputs, slack=ROUNDED_BETWEEN, **more)


def qkv_projection(r, x, cos, sin, head_dim, rotary_dim=None, eps=1e-6, compute_dtype=None, **t):
    def heads(name):
        y = r(x) @ r(t[name + "_weight"]).T + r(t.get(name + "_bias", x.new_zeros(())))
        return r(y).unflatten(-1, (-1, head_dim))

    q, k, v = map(heads, "qkv")
    return *qk_norm_rope(
        r, q, k, cos, sin, t.get("q_norm"), t.get("k_norm"), eps, eps, rotary_dim
    ), v


def qkv(name, tokens, dim, biases, norms, heads=(2, 1), table=None, table_dtype=None, **options):
    more = {key: options.pop(key) for key in ("dtypes", "arch") if key in options}
    stored, outs = options.pop("stored", None), dict(zip("qkv", (*heads, heads[1]), strict=True))
    inputs = {"x": normal(2, tokens, 40, dtype=stored)}
    inputs |= {n + "_weight": normal(h * dim, 40, std=0.2, dtype=stored) for n, h in outs.items()}
    inputs |= {n: normal(*table or (2, tokens, dim), dtype=table_dtype) for n in ("cos", "sin")}
    inputs |= {n + "_bias": normal(outs[n] * dim, dtype=stored) for n in biases}
    inputs |= {n + "_norm": normal(dim, mean=1, std=0.2) for n in norms}
    options["head_dim"] = dim
    return Case(
        "qkv_projection", name, qkv_projection, inputs, options, slack=ROUNDED_BETWEEN, **more
    )


# Backward rounds the gradients between its steps, as separate ops would. The formula does not.
ROUNDED_BETWEEN = 2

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
    layer("many-tiles", (300,), 264, 72, dtypes=(F16,)),
    MANY.but("portable", arch=80, dtypes=(BF16,)),
    mlp("portable", (2, 9), 24, 40, dtypes=FLOATS, arch=80),
    mlp("tiles", (2, 150), 72, 264, residual=True, dtypes=(F16, BF16)),
    mlp("gelu", (20,), 16, 8, options={"activation": "gelu"}),
    mlp("few-rows", (3,), 24, 40, options={"activation": "gelu_tanh"}),
    mlp("odd", (17,), 9, 13, residual=True),
    mlp("no-rows", (0,), 8, 8, residual=True),
    mlp("no-inner", (20,), 8, 0, residual=True),
    mlp("frozen", (20,), 16, 8, wrt=("x",)),
    mlp("autocast", (20,), 16, 8, True, F32, options={"compute_dtype": BF16}),
    mlp("strided", (2, 10), 16, 8, True).laid_out("transposed", "x", "up_weight", "residual"),
    qkv("portable", 9, 16, "qkv", "qk", dtypes=FLOATS, arch=80),
    qkv("tiles", 140, 64, "", "", heads=(5, 1)),
    qkv("tiles-normed", 20, 128, "qkv", "qk", table=(1, 20, 128), dtypes=(F16,)),
    qkv("partial", 20, 64, "", "qk", table=(20, 16), table_dtype=F32, rotary_dim=32),
    qkv("one-bias-one-norm", 20, 16, "k", "q"),
    qkv("odd", 3, 6, "qkv", "qk"),
    qkv("no-tokens", 0, 16, "qkv", "qk"),
    qkv("autocast", 20, 16, "qkv", "", stored=F32, table_dtype=F32, compute_dtype=BF16),
]
