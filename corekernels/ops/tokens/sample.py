"""Drawing the next token."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import GOLDEN, Floats, f32, scrambled
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import FLOATS, INDICES, Array, Spec

_kernel = kernels(__file__, "sample.cu")

_BAD_LOGITS = "the logits of row {} hold NaN or +inf, or allow no token"
_BAD_SETTING = "temperature, top_k, top_p or min_p is out of range in row {}"
_SETTINGS = {"temperature": FLOATS, "top_k": INDICES, "top_p": FLOATS, "min_p": FLOATS}
_SETTINGS |= {"seed": INDICES, "step": INDICES}


def _following(state: Any, count: Any) -> Any:
    """As in sample.cu."""
    return scrambled(
        np.uint64(state) + (np.asarray(count).astype(np.uint64) + np.uint64(1)) * GOLDEN
    )


def _draw(
    z: Floats, stream: Any, temperature: float, top_k: int, top_p: float, min_p: float
) -> Any:
    if temperature == 0 or top_k == 1:
        return z.argmax()
    gaps = (z.max() - z) * np.float32(min(1 / temperature, 3e38))
    kept = np.flatnonzero(gaps < 63.99)
    if 0 < top_k < len(kept):
        kept = kept[gaps[kept] <= np.partition(gaps[kept], top_k - 1)[top_k - 1]]
    gaps, masses = gaps[kept], np.exp(-gaps[kept])
    uniform = (f32(_following(stream, kept) >> np.uint64(24)) + np.float32(0.5)) * np.float32(
        2**-40
    )
    scores = -gaps - np.log(-np.log1p(-np.minimum(uniform, np.float32(0.99999994))))
    scores[gaps > -np.log(np.float32(min_p))] = -np.inf
    while True:
        above = gaps < gaps[winner := scores.argmax()]
        if top_p == 1 or not above.any() or masses[above].sum() < top_p * masses.sum():
            return kept[winner]
        scores[~above] = -np.inf


@dataclass(frozen=True)
class Sample(Op):
    fixed_temperature: float
    fixed_top_k: int
    fixed_top_p: float
    fixed_min_p: float
    fixed_seed: int
    fixed_step: int

    name = "sample"
    inputs = ("logits", *_SETTINGS)
    optional = tuple(_SETTINGS)
    results = metrics = ("tokens",)
    reads_indices = True

    def check(self, t: Arrays) -> Outputs:
        checks.array("logits", t.logits, axes="..., classes")
        rows = t.logits.shape[:-1]
        checks.number("the number of classes", t.logits.shape[-1], least=1, most=2**30)
        for name, dtypes in _SETTINGS.items():
            shape = () if getattr(getattr(t, name), "shape", None) == () else rows
            checks.array(name, getattr(t, name), dtypes=dtypes, shape=shape, why="to match logits")
        checks.number("temperature", self.fixed_temperature, least=0, most=1e30)
        checks.number("top_k", self.fixed_top_k, least=0)
        checks.number("top_p", self.fixed_top_p, least=1e-30, most=1)
        checks.number("min_p", self.fixed_min_p, least=0, most=1)
        return {"tokens": Spec(rows, "int64")}

    def forward(self, p: Plan, t: Arrays) -> None:
        rows = t.tokens.shape
        arrays = {
            name: (given := getattr(t, name)) and given.broadcast_to(rows).merged()
            for name in _SETTINGS
        }
        p.launch(
            _kernel("sample"),
            math.prod(rows),
            1024,
            shared=12 << 10,
            logits=t.logits.merged(keep=1),
            tokens=t.tokens.merged(),
            classes=t.logits.shape[-1],
            own_seeds=int(bool(t.seed and t.seed.ndim)),
            bad_logits=p.error_flag(_BAD_LOGITS),
            bad_setting=p.error_flag(_BAD_SETTING),
            **arrays,
            **vars(self),
        )

    def forward_numpy(self, t: Arrays) -> None:
        given = (
            getattr(self, "fixed_" + n) if getattr(t, n) is None else getattr(t, n)
            for n in _SETTINGS
        )
        settings = zip(
            *(np.broadcast_to(each, t.tokens.shape).ravel().tolist() for each in given), strict=True
        )
        tokens = np.empty(t.tokens.shape, np.int64)
        for row, (temperature, top_k, top_p, min_p, seed, step) in enumerate(settings):
            z = f32(t.logits[np.unravel_index(row, tokens.shape)])
            if not np.isfinite(z.max()):
                raise OutOfBoundsError(_BAD_LOGITS.format(row))
            if not (
                0 <= temperature < np.inf and top_k >= 0 and 0 < top_p <= 1 and 0 <= min_p <= 1
            ):
                raise OutOfBoundsError(_BAD_SETTING.format(row))
            stream = _following(
                _following(_following(0, seed), 0 if np.ndim(t.seed) else row), step
            )
            tokens.flat[row] = _draw(z, stream, temperature, top_k, top_p, min_p)
        t.tokens[...] = tokens


def sample(
    logits: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    seed: int | Array = 0,
    step: int | Array = 0,
    out: Array | None = None,
) -> Array:
    """Draw a token from each row of softmax(logits / temperature), cut as transformers cuts it.

    Each setting is a number, or an array with a value for each row or with no axes. Tokens that tie
    at a cut are all kept.

    Args:
        logits: Shape (..., classes). A token with -inf is never drawn.
        temperature: 0 takes the first of the likeliest tokens.
        top_k: Keep so many of the likeliest, or with 0 all.
        top_p: Of those, keep the fewest that hold this share of their probability.
        min_p: Keep only those at least this share as likely as the first.
        seed, step: They decide the draw, so give each token of a sequence another `step`. Rows that
            share one seed draw independently. With its own, a row's token is the same in any batch.
        out: Where to write the result.

    Returns:
        An int64 array of shape (...).

    Raises:
        OutOfBoundsError: For a row with NaN or +inf, with no token allowed, or with a setting out
            of range. On a GPU its token is -1, and the error comes from `check_errors` or the next
            call.

    Example:
        >>> sample(np.float32([[0, 9, 1], [9, 0, 1]]), top_p=0.9, seed=7)
        array([1, 0])
    """
    given = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "step": step,
    }
    by_row = {n: v for n, v in given.items() if not (v is None or isinstance(v, numbers.Number))}
    options = Sample.options(**{f"fixed_{n}": 1 if n in by_row else v for n, v in given.items()})
    return call(Sample, (logits, *map(by_row.get, given)), options, out)[0]
