"""A linear layer for decoding, where the time goes to reading one weight after another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.activations.packed import SiluAndMul
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import Array, Spec

from .linear import Linear, LinearFp8, project_few_rows
from .skinny import MAX_ROWS

_ACTIVATION = SiluAndMul(enable_pdl=True)


@dataclass(frozen=True)
class StreamedLinear(Op):
    width: int
    gated: bool

    name = "_streamed_linear"
    inputs = ("x", "weight", "weight_scales", "bias", "next", "after_next")
    optional = inputs[2:]
    results = ("y",)

    def _layer(self, t: Arrays) -> Op:
        return Linear() if t.weight_scales is None else LinearFp8((1, self.width))

    def _projected(self, t: Arrays) -> tuple[int, ...]:
        return (*t.x.shape[:-1], t.weight.shape[0])

    def check(self, t: Arrays) -> Outputs:
        found = self._layer(t).check(t)
        for name in self.inputs[-2:]:
            checks.array(name, getattr(t, name), dtypes=("uint8",), axes="bytes")
        both = Arrays(x=Spec(self._projected(t), t.x.dtype))
        return _ACTIVATION.check(both) if self.gated else found

    def forward(self, p: Plan, t: Arrays) -> None:
        coded = t.weight_scales and LinearFp8((1, self.width)).read_directly(t)
        if math.prod(t.x.shape[:-1]) <= MAX_ROWS and t.y.size and t.x.size and coded != {}:
            later = [v for v in (t.next, t.after_next) if v and v.aligned]
            arguments: Any = {"gated": self.gated, "later": later, **(coded or {})}
            project_few_rows(p, t.x, t.weight, t.bias, t.y, **arguments)
            return
        both = p.empty(self._projected(t), t.x.dtype) if self.gated else t.y
        self._layer(t).forward(p, self.inputs_with(t, y=both))
        if self.gated:
            _ACTIVATION.forward(p, Arrays(x=both.read_only(), y=t.y))

    def forward_numpy(self, t: Arrays) -> None:
        both = np.empty(self._projected(t), t.x.dtype) if self.gated else t.y
        self._layer(t).forward_numpy(self.inputs_with(t, y=both))
        if self.gated:
            _ACTIVATION.forward_numpy(Arrays(x=both, y=t.y))


def _streamed_linear(
    x: Array,
    weight: Array,
    weight_scales: Array | None = None,
    bias: Array | None = None,
    next: Array | None = None,
    after_next: Array | None = None,
    *,
    width: int = 128,
    gated: bool = False,
    out: Array | None = None,
) -> Array:
    """`linear`, or `linear_fp8` in blocks of 1 x `width`, and if `gated` then `silu_and_mul`.

    As it ends it asks L2 for the bytes `next` and `after_next`, so that the memory has work during
    the small kernels that come before the next weight's.
    """
    arrays = (x, weight, weight_scales, bias, next, after_next)
    return call(StreamedLinear, arrays, (width, gated), out)[0]
