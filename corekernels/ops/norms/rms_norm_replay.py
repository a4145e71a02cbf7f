"""The backward of RMSNorm that also gives its result again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import Array

from .rms_norm import RmsNorm


@dataclass(frozen=True)
class RmsNormReplay(Op):
    offset: float
    round_before_weight: bool

    name = "_rms_norm_replay"
    inputs = ("s", "weight", "rstd", "dy", "ds")
    optional = ("ds",)
    results = ("y", "dx", "dweight")

    def check(self, t: Arrays) -> Outputs:
        return {"y": t.dy, "dx": t.s, "dweight": t.weight}

    @property
    def _norm(self) -> RmsNorm:
        return RmsNorm(0.0, self.offset, self.round_before_weight)  # eps is in rstd already

    def forward(self, p: Plan, t: Arrays) -> None:
        self._norm.backward(p, Arrays(x=t.s, **vars(t)))

    def forward_numpy(self, t: Arrays) -> None:
        self._norm.backward_numpy(Arrays(x=t.s, **vars(t)))


def _rms_norm_replay(
    s: Array,
    weight: Array,
    rstd: Array,
    dy: Array,
    ds: Array | None = None,
    *,
    offset: float = 0.0,
    round_before_weight: bool = False,
) -> Sequence[Array]:
    """(y, dx, dweight), from what `fused_add_rms_norm` saves. y has the dtype of `dy`."""
    options = RmsNormReplay.options(offset=offset, round_before_weight=round_before_weight)
    return tuple(call(RmsNormReplay, (s, weight, rstd, dy, ds), options))
