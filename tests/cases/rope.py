import torch

from tests.harness import F16, F32, FLOATS, Case, integers, normal


def rope(r, q, k, cos, sin, rotary_dim=None, positions=None, interleaved=False):
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    half = (q.shape[-1] if rotary_dim is None else rotary_dim) // 2
    turn = torch.complex(cos[..., :half], sin[..., :half]).unsqueeze(-3)

    def rotate(x):
        if interleaved:
            turned = torch.complex(x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]) * turn
            return torch.cat([torch.view_as_real(turned).flatten(-2), x[..., 2 * half :]], -1)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * turn
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    return rotate(q), rotate(k)


def qwen2vl_mrope(r, q, k, cos, sin, sections):
    planes = [plane for plane, size in enumerate(sections) for _ in range(size)]
    cos, sin = (torch.stack([t[p, ..., i] for i, p in enumerate(planes)], -1) for t in (cos, sin))
    return rope(r, q, k, cos, sin)


def rotary(formula, name, dim, table, tokens=5, table_dtype=None, positions=None, **more):
    inputs = {"q": normal(2, 5, tokens, dim), "k": normal(2, 2, tokens, dim)}
    inputs |= {name: normal(*table, dtype=table_dtype) for name in ("cos", "sin")}
    inputs |= {"positions": positions} if positions else {}
    return Case(formula.__name__, name, formula, inputs, **more)


CASES = [
    rotary(rope, "full", 64, (2, 5, 64), dtypes=FLOATS),
    rotary(rope, "shared-table", 64, (1, 5, 64), table_dtype=F32),
    rotary(rope, "half-table", 64, (5, 32), options={"rotary_dim": 64}),
    rotary(rope, "odd", 7, (2, 5, 7), dtypes=(F16,)),
    rotary(rope, "partial", 80, (2, 5, 20), options={"rotary_dim": 20}),
    rotary(rope, "partial-vectors", 80, (2, 5, 32), options={"rotary_dim": 32}),
    rotary(rope, "full", 64, (2, 5, 64)).laid_out("transposed", "q", "cos"),
    rotary(rope, "full", 64, (2, 5, 64)).laid_out("offset", "k"),
    rotary(rope, "positions", 64, (9, 64), positions=integers(2, 5, below=9)),
    rotary(rope, "interleaved", 80, (2, 5, 16), options={"interleaved": True, "rotary_dim": 32}),
    rotary(
        rope,
        "interleaved-positions",
        7,
        (4, 3),
        positions=integers(5, below=4, dtype="int32"),
        options={"interleaved": True},
    ),
    rotary(rope, "no-tokens", 64, (2, 0, 64), tokens=0),
    rotary(rope, "frozen-k", 64, (2, 5, 64), wrt=("q",)),
    rotary(
        qwen2vl_mrope, "full", 64, (3, 2, 5, 64), options={"sections": (8, 16, 8)}, dtypes=FLOATS
    ),
    rotary(qwen2vl_mrope, "shared-table", 64, (3, 1, 5, 32), options={"sections": (0, 29, 3)}),
]
