"""A chunk of the fused cross entropy whose share of the weight's gradient waits for backward.

Its product then also scales that gradient, which would otherwise take a pass of its own whenever
the loss's gradient is not 1. The chunk is the first in live order, and so the last to be empty.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import Spec, View, round_up

from .live_rows import LiveChunk


class Held(NamedTuple):
    """The parts of the one array that holds it."""

    padded: View
    """The logits' gradient, in rows of whole 16 bytes."""
    x: View
    live: View
    """The batch's number of live rows."""
    unscale: View

    @staticmethod
    def spec(height: int, classes: int, hidden: int) -> Spec:
        return Spec((height + 1, round_up(classes, 8) + hidden), "bfloat16")

    @classmethod
    def of(cls, whole: View, hidden: int) -> Held:
        height, width = whole.shape[0] - 1, whole.shape[1] - hidden
        flat, last = whole[:height].merged(), whole[height]
        return cls(
            flat[: height * width].reshape(height, width),
            flat[height * width :].reshape(height, hidden),
            last.viewed_as("int32")[2:3],
            last.viewed_as("float32")[0],
        )


@dataclass(frozen=True)
class HeldProduct(Op):
    """dweight = (the chunk's share + the other chunks' `sums`, if there are any) * factor."""

    classes: int
    hidden: int

    name = "_held_product"
    inputs = ("held", "factor", "sums")
    optional = ("sums",)
    results = ("dweight",)
    in_place = {"dweight": ("sums",)}

    def check(self, t: Arrays) -> Outputs:
        return {"dweight": Spec((self.classes, self.hidden), "bfloat16")}

    def forward(self, p: Plan, t: Arrays) -> None:
        held = Held.of(t.held, self.hidden)
        rows, gradient = slice(0, held.x.shape[0]), held.padded[:, : self.classes]
        LiveChunk(p, held.x, held.live).dweight(rows, gradient, t.dweight, t.sums, t.factor)
