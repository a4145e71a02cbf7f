"""The first half of a gated MLP whose two weights are one array, for decoding."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from corekernels.ops.activations.packed import SiluAndMul
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import Array, Spec

from .linear import Linear, LinearFp8, project_few_rows
from .skinny import MAX_ROWS

_ACTIVATION = SiluAndMul(enable_pdl=True)


@dataclass(frozen=True)
class GatedLinear(Op):
    width: int

    name = "_gated_linear"
    inputs = ("x", "weight", "weight_scales", "bias")
    optional = inputs[2:]
    results = ("y",)

    def _layer(self, t: Arrays) -> Op:
        return Linear() if t.weight_scales is None else LinearFp8((1, self.width))

    def _both(self, t: Arrays) -> tuple[int, ...]:
        return (*t.x.shape[:-1], t.weight.shape[0])

    def check(self, t: Arrays) -> Outputs:
        self._layer(t).check(t)
        return _ACTIVATION.check(Arrays(x=Spec(self._both(t), t.x.dtype)))

    def forward(self, p: Plan, t: Arrays) -> None:
        coded = t.weight_scales and LinearFp8((1, self.width)).read_directly(t)
        if math.prod(t.x.shape[:-1]) <= MAX_ROWS and t.y.size and t.x.size and coded != {}:
            project_few_rows(p, t.x, t.weight, t.bias, t.y, gated=True, **coded or {})
            return
        both = p.empty(self._both(t), t.x.dtype)
        self._layer(t).forward(p, self.inputs_with(t, y=both))
        _ACTIVATION.forward(p, Arrays(x=both.read_only(), y=t.y))

    def forward_numpy(self, t: Arrays) -> None:
        both = np.empty(self._both(t), t.x.dtype)
        self._layer(t).forward_numpy(self.inputs_with(t, y=both))
        _ACTIVATION.forward_numpy(Arrays(x=both, y=t.y))


def _gated_linear(
    x: Array,
    weight: Array,
    weight_scales: Array | None = None,
    bias: Array | None = None,
    *,
    block: tuple[int, int] = (1, 128),
    out: Array | None = None,
) -> Array:
    """`silu_and_mul` of `linear`, or of `linear_fp8` with blocks that are one row high."""
    return call(GatedLinear, (x, weight, weight_scales, bias), (block[1],), out)[0]
