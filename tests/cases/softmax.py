import numpy as np
import torch

from tests.harness import F16, F32, FLOATS, Case, Input, normal


def softmax(r, x, dim=-1):
    return torch.softmax(x, dim)


def sparsemax(r, x, dim=-1):
    x = x.movedim(dim, -1)
    ordered = x.sort(descending=True).values
    taus = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
    tau = taus.gather(-1, (ordered > taus).sum(-1, keepdim=True) - 1)
    return torch.where(x > tau, x - tau, 0).movedim(-1, dim)


def masked(rng, shape):
    x = rng.standard_normal(shape)
    x[..., 1::3] = -np.inf
    return x


def ever_flatter(rng, shape):
    """Rows that share a block, and need from one to many passes of sparsemax."""
    return rng.standard_normal(shape) * np.geomspace(30, 1e-3, shape[0])[:, None]


def cases(formula, slack):
    def case(name, x, **more):
        return Case(formula.__name__, name, formula, {"x": x}, slack=slack, **more)

    return [
        case("short", normal(2, 21, 64), dtypes=FLOATS),
        case("no-rows", normal(0, 64)),
        case("masked", Input((21, 64), masked), dtypes=(F16,)),
        case("large-scores", normal(21, 64, mean=1e4), dtypes=(F32,)),
        case("middle-axis", normal(3, 37, 5), options={"dim": 1}),
        case("wide", normal(2, 70_001)),  # over the 65,536 columns at which Liger stops
    ]


# Softmax's backward reads the rounded result.
CASES = [
    *cases(softmax, slack=1),
    *cases(sparsemax, slack=0),
    Case("sparsemax", "two-warps", sparsemax, {"x": Input((11, 500), ever_flatter)}, dtypes=(F32,)),
    Case("sparsemax", "streamed", sparsemax, {"x": normal(2, 40_000)}, arch=80),
]
