import numpy as np
import torch

from tests.harness import BF16, F32, FLOATS, Case, Input, integers, normal


def embedding(r, ids, weight, padding_idx=None):
    return torch.nn.functional.embedding(ids, weight, padding_idx)


def looked_up(name, shape, rows, width, ids="int64", dtypes=(BF16,), **options):
    inputs = {"ids": integers(*shape, below=rows, dtype=ids), "weight": normal(rows, width)}
    return Case("embedding", name, embedding, inputs, options, dtypes)


def likeliest(r, logits, **_):
    return logits.argmax(-1)


def drawn(name, *shape, dtypes=(BF16,), inputs=None, **options):
    """The settings leave one token. test_sampling.py has those that leave a choice."""

    def fill(rng, shape):
        values = rng.standard_normal(shape)
        return np.where(values == values.max(-1, keepdims=True), 6, values)

    return Case(
        "sample", name, likeliest, {"logits": Input(shape, fill)} | (inputs or {}), options, dtypes
    )


def added(r, x, branch, scale):
    return x + r(scale * branch)


PLAIN = looked_up("plain", (2, 9), 30, 16, dtypes=FLOATS)
ROWS = {"top_p": Input((3,), lambda *_: [0.01, 0.02, 0.03], F32), "seed": integers(3, below=99)}
CASES = [
    PLAIN,
    PLAIN.laid_out("transposed", "ids", "weight", dtypes=(BF16,)),
    looked_up("repeated-wide", (600,), 3, 1100, "int32", padding_idx=1),
    looked_up("few-and-many", (2200,), 150, 16),
    looked_up("odd", (5,), 7, 13),
    looked_up("no-ids", (0,), 7, 8),
    drawn("greedy", 2, 3, 50, temperature=0.0, dtypes=FLOATS),
    drawn("cut", 2, 9001, top_k=40, min_p=0.5),
    drawn("by-row", 3, 77, inputs=ROWS).laid_out("transposed", "logits"),
    Case("_add", "scaled", added, {"x": normal(5, 24), "branch": normal(5, 24)}, {"scale": 0.5}),
]
