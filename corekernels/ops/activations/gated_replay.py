"""The backward of a gated activation that also gives its result again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from corekernels.ops.shared.host import Floats, f32, put, rounded
from corekernels.ops.shared.rows import launch_elements
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, View

from .gated import GATES

_kernel = kernels(__file__, "gated_replay.cu")


def launch_replay(p: Plan, activation: str, *views: View) -> None:
    """The views are the op's inputs and results. y may be dy."""
    arrays: Any = dict(zip(GatedReplay.inputs + GatedReplay.results, views, strict=True))
    launch_elements(p, _kernel("gated_replay"), views[0], GATE=activation, **arrays)


def replay_numpy(
    activation: str, gate: Floats, up: Floats, dy: Floats, dtype: Any
) -> tuple[Floats, Floats, Floats]:
    f, slope = GATES[activation](gate)
    f = rounded(f, dtype)
    return f * up, dy * up * slope, dy * f


@dataclass(frozen=True)
class GatedReplay(Op):
    activation: str

    name = "_gated_replay"
    inputs = ("gate", "up", "dy")
    results = ("y", "dgate", "dup")

    def check(self, t: Arrays) -> Outputs:
        return {"y": t.dy, "dgate": t.gate, "dup": t.up}

    def forward(self, p: Plan, t: Arrays) -> None:
        launch_replay(p, self.activation, t.gate, t.up, t.dy, t.y, t.dgate, t.dup)

    def forward_numpy(self, t: Arrays) -> None:
        found = replay_numpy(self.activation, f32(t.gate), f32(t.up), f32(t.dy), t.up.dtype)
        for out, values in zip((t.y, t.dgate, t.dup), found, strict=True):
            put(out, values)


def _gated_replay(gate: Array, up: Array, dy: Array, *, activation: str) -> Sequence[Array]:
    """(y, dgate, dup), from arrays of one shape. `activation` is a key of GATES."""
    return tuple(call(GatedReplay, (gate, up, dy), GatedReplay.options(activation=activation)))
