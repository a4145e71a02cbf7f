"""Exact logits for the likely tokens, among rough ones from a head in FP8."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from corekernels.ops.shared.host import f32
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array

from .linear import Linear

_kernel = kernels(__file__, "favourites.cu")

GROUPS = 1021
"""A prime, so that no regular spacing of the likely tokens puts them into one group."""


@dataclass(frozen=True)
class RescoreFavourites(Op):
    name = "_rescore_favourites"
    inputs = ("x", "weight", "logits")
    mutates = ("logits",)
    results = ()

    def check(self, t: Arrays) -> Outputs:
        checks.array("x", t.x, axes="rows, in_features")
        y = Linear().check(self.inputs_with(t, bias=None))["y"]
        assert y
        checks.array("logits", t.logits, dtypes=(y.dtype,), shape=y.shape, why="to match weight")
        checks.number("the number of classes", y.shape[1], most=2**30)
        return {}

    def forward(self, p: Plan, t: Arrays) -> None:
        arrays = {name: getattr(t, name) for name in self.inputs}
        blocks = t.x.shape[0] * GROUPS
        p.launch(_kernel("rescore_favourites"), blocks, 128, shared=256, **arrays, GROUPS=GROUPS)

    def forward_numpy(self, t: Arrays) -> None:
        classes = len(t.weight)
        for x, logits in zip(t.x, t.logits, strict=True):
            rough = np.pad(f32(logits), (0, -classes % GROUPS), constant_values=-np.inf)
            best = (rough.reshape(-1, GROUPS).argmax(0) * GROUPS + np.arange(GROUPS))[:classes]
            logits[best] = f32(t.weight[best]) @ f32(x)


def _rescore_favourites(x: Array, weight: Array, logits: Array) -> None:
    """In each row of `logits`, set the highest of each group to its value in x @ weight.T.

    The classes of a group are GROUPS apart.
    """
    call(RescoreFavourites, (x, weight, logits), (), None)
