"""The backward of a gated activation that also gives its result again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from corekernels.ops.shared.host import f32, put, rounded
from corekernels.ops.shared.rows import launch_elements
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array

from .gated import GATES

_kernel = kernels(__file__, "gated_replay.cu")


@dataclass(frozen=True)
class GatedReplay(Op):
    activation: str

    name = "_gated_replay"
    inputs = ("gate", "up", "dy")
    results = ("y", "dgate", "dup")

    def check(self, t: Arrays) -> Outputs:
        return {"y": t.dy, "dgate": t.gate, "dup": t.up}

    def forward(self, p: Plan, t: Arrays) -> None:
        arrays = {name: getattr(t, name) for name in self.inputs + self.results}
        launch_elements(p, _kernel("gated_replay"), t.gate, GATE=self.activation, **arrays)

    def forward_numpy(self, t: Arrays) -> None:
        f, slope = GATES[self.activation](f32(t.gate))
        f, up, dy = rounded(f, t.up.dtype), f32(t.up), f32(t.dy)
        put(t.y, f * up)
        put(t.dgate, dy * up * slope)
        put(t.dup, dy * f)


def _gated_replay(gate: Array, up: Array, dy: Array, *, activation: str) -> Sequence[Array]:
    """(y, dgate, dup), from arrays of one shape. `activation` is a key of GATES."""
    return tuple(call(GatedReplay, (gate, up, dy), (activation,)))
