import torch.nn.functional as F

from tests.cases.attention import qk_norm_rope
from tests.harness import BF16, F16, F32, FLOATS, Case, normal


def linear(r, x, weight, bias=None):
    return x @ weight.T + (0 if bias is None else bias)


def layer(name, lead, outs, ins, bias=True, **more):
    inputs = {"x": normal(*lead, ins), "weight": normal(outs, ins)}
    return Case("linear", name, linear, inputs | ({"bias": normal(outs)} if bias else {}), **more)


GATES = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def projected(r, x, t, prefix):
    times = t.get(prefix + "times", t.get("times", F.linear))
    y = times(r(x), r(t[prefix + "weight"])) + r(t.get(prefix + "bias", x.new_zeros(())))
    if (a := t.get((prefix or "lora_") + "a")) is None:
        return y
    u = r(r(t.get("lora_input", x)) @ r(a * t.get(prefix + "scale", 1)).T)
    return y + u @ r(t[(prefix or "lora_") + "b"]).T


def lora_linear(r, x, residual=0, **t):
    return projected(r, x, t, "") + residual


def gated_mlp(r, x, residual=0, activation="silu", **t):
    gate, up = (r(projected(r, x, t, prefix)) for prefix in ("gate_", "up_"))
    return projected(r, r(GATES[activation](gate)) * up, t, "down_") + residual


def adapted(case, stored=F32, frozen=True, **ranks):
    """The case with factors of these ranks for the layers so named."""
    inputs, options = dict(case.inputs), dict(case.options)
    for at, (name, rank) in enumerate(ranks.items()):
        own = "" if name == "lora" else name + "_"
        outs, ins = inputs[own + "weight"].shape
        inputs[name + "_a"] = normal(rank, ins, std=max(ins, 1) ** -0.5, dtype=stored)
        inputs[name + "_b"] = normal(outs, rank, std=0.5 * rank**-0.5, dtype=stored)
        options[own + "scale"] = 2 / (at + 1)
    wrt = tuple(name for name in inputs if not name.endswith(("weight", "cos", "sin")))
    changes = {"inputs": inputs, "options": options, "wrt": wrt if frozen else None}
    formula = lora_linear if case.op == "linear" else case.formula
    return case.but(case.name, op="lora_" + case.op, formula=formula, slack=3, **changes)


def with_inputs(case, **inputs):
    return case.but(case.name, inputs=case.inputs | inputs)


def mlp(name, lead, hidden, inner, residual=False, stored=None, **more):
    inputs = {"x": normal(*lead, hidden, dtype=stored)}
    for each in ("gate", "up"):
        inputs[each + "_weight"] = normal(inner, hidden, std=hidden**-0.5, dtype=stored)
    inputs["down_weight"] = normal(hidden, inner, std=max(inner, 1) ** -0.5, dtype=stored)
    inputs |= {"residual": normal(*lead, hidden, dtype=stored)} if residual else {}
    return Case("gated_mlp", name, gated_mlp, inputs, slack=ROUNDED_BETWEEN, **more)


def qkv_projection(r, x, cos, sin, head_dim, rotary_dim=None, eps=1e-6, compute_dtype=None, **t):
    def heads(name):
        return r(projected(r, x, t, name + "_")).unflatten(-1, (-1, head_dim))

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
    mlp("one-launch", (70,), 248, 504),  # for the weights' gradients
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
    adapted(MANY.but("portable", arch=80, dtypes=FLOATS), None, False, lora=4),
    adapted(
        with_inputs(layer("tiles", (2, 150), 264, 600, False), residual=normal(2, 150, 264)),
        lora=24,
    ),
    adapted(
        with_inputs(MANY.but("dropout"), lora_input=normal(2, 9, 40), residual=normal(2, 9, 24)),
        lora=8,
    ),
    adapted(layer("high-rank", (20,), 24, 40), lora=70),
    adapted(layer("odd", (3,), 5, 77), lora=1),
    adapted(layer("no-rows", (0,), 8, 8), lora=2),
    adapted(layer("no-columns", (3,), 8, 0), lora=2),
    adapted(MANY.but("strided"), BF16, lora=4).laid_out("transposed", "x", "lora_a", "lora_b"),
    adapted(mlp("portable", (2, 9), 24, 40, arch=80, dtypes=(F32, BF16)), None, False, up=3),
    adapted(mlp("tiles", (2, 150), 72, 264, True, dtypes=(F16, BF16)), gate=16, up=8, down=20),
    adapted(mlp("some", (20,), 16, 8), up=4),
    adapted(mlp("no-rows", (0,), 8, 8), gate=2, down=2),
    adapted(
        qkv("portable", 9, 16, "qkv", "qk", dtypes=(F32, BF16), arch=80), None, False, q=2, v=3
    ),
    adapted(qkv("tiles", 140, 64, "", "", heads=(5, 1)), q=16, k=16, v=16),
    adapted(qkv("two-steps", 20, 128, "qkv", "qk"), q=40, v=32),
]
