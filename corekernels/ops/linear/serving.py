"""A linear layer of a model that generates, with the norm before it and what follows it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.activations.packed import SiluAndMul
from corekernels.ops.norms.rms_norm import RmsNorm
from corekernels.ops.shared.add import Add
from corekernels.ops.shared.turns import half_of, in_turns
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, ceil_div, next_power_of_two

from .linear import Linear, LinearFp8, project_few_rows
from .skinny import MAX_ROWS

_kernel = kernels(__file__, "serving.cu")

_ACTIVATION = SiluAndMul(enable_pdl=True)
_TILE, _WARPS, _RUN, _PIECE = 8, 8, 128, 2048  # as in serving.cu
_STAGE_BYTES, _SIGNAL_BYTES = _TILE * (_PIECE + 64), 1024
_FEWEST_STAGES = 3
_WORKERS = 32 * _WARPS


@dataclass(frozen=True)
class ServingLinear(Op):
    width: int
    gated: bool
    eps: float

    name = "_serving_linear"
    inputs = ("x", "weight", "weight_scales", "bias", "norm", "residual")
    optional = inputs[2:]
    results = ("y",)

    def _layer(self, t: Arrays) -> Op:
        return Linear() if t.weight_scales is None else LinearFp8((1, self.width))

    @property
    def _norm(self) -> Op:
        return RmsNorm(self.eps, offset=0.0, round_before_weight=True)

    def check(self, t: Arrays) -> Outputs:
        y = self._layer(t).check(t)["y"]
        y = _ACTIVATION.check(Arrays(x=y))["y"] if self.gated else y
        assert y
        checks.array("norm", t.norm, dtypes=(y.dtype,), shape=t.x.shape[-1:], why="to match x")
        checks.array("residual", t.residual, dtypes=(y.dtype,), shape=y.shape, why="like y")
        return {"y": y}

    def forward(self, p: Plan, t: Arrays) -> None:
        coded = LinearFp8((1, self.width)).read_directly(t) if t.weight_scales else None
        few = math.prod(t.x.shape[:-1]) <= MAX_ROWS and t.y.size and t.x.size and coded != {}
        if few and _stream(p, t, self, coded):
            return
        x, y = t.x, t.y
        if t.norm:
            x = p.empty(x.shape, x.dtype)
            self._norm.forward(p, Arrays(x=t.x, weight=t.norm, y=x, rstd=None))
        if few:
            more: Any = {"gated": self.gated, "residual": t.residual, **(coded or {})}
            project_few_rows(p, x.read_only(), t.weight, t.bias, y, **more)
            return
        both = p.empty((*x.shape[:-1], t.weight.shape[0]), x.dtype) if self.gated else y
        self._layer(t).forward(p, self.inputs_with(t, x=x.read_only(), y=both))
        if self.gated:
            _ACTIVATION.forward(p, Arrays(x=both.read_only(), y=y))
        if t.residual:
            Add().forward(p, Arrays(x=t.residual, branch=y, y=y))

    def forward_numpy(self, t: Arrays) -> None:
        x = t.x
        if t.norm is not None:
            x = np.empty_like(x)
            self._norm.forward_numpy(Arrays(x=t.x, weight=t.norm, y=x, rstd=None))
        both = np.empty((*x.shape[:-1], len(t.weight)), x.dtype) if self.gated else t.y
        self._layer(t).forward_numpy(self.inputs_with(t, x=x, y=both))
        if self.gated:
            _ACTIVATION.forward_numpy(Arrays(x=both, y=t.y))
        if t.residual is not None:
            Add().forward_numpy(Arrays(x=t.residual, branch=t.y, y=t.y))


def _stream(p: Plan, t: Arrays, op: ServingLinear, coded: dict[str, Any] | None) -> bool:
    """Launch serving.cu, if it suits."""
    arrays = {n: (v := getattr(t, n)) and v.merged(keep=1) for n in ("x", "residual", "y")}
    rows, ins, outs = math.prod(t.x.shape[:-1]), t.x.shape[-1], t.y.shape[-1]
    row_bytes = ins * t.weight.itemsize
    laid_out = all(view.ndim == 2 for view in arrays.values() if view)
    aligned = all(view.aligned for view in (t.x, t.weight, t.norm) if view)
    whole = not (row_bytes % _RUN or outs % _TILE) and outs < 2**30
    sized = rows <= _TILE and t.x.itemsize == 2 and (not coded or op.width >= _RUN)
    if not (p.device.arch == 90 and laid_out and aligned and whole and sized):
        return False
    height, sides = next_power_of_two(rows), 1 + op.gated
    # A worker has at most one result. Many sums would leave the ring too little room.
    most = max(_WORKERS // (_TILE * height * sides), _WORKERS // (_TILE * _TILE))
    each = min(ceil_div(outs // _TILE, p.device.multiprocessors), most)
    fixed = 2 * (ins + 32) * (height + bool(t.norm)) + _SIGNAL_BYTES
    tile_bytes = 4 * _TILE * (_WARPS * height + bool(coded) * (ins // _RUN) + 1)
    rest = fixed + each * sides * tile_bytes
    for shared in (half_of(p.device), p.device.max_shared):
        if (stages := (shared - rest) // _STAGE_BYTES) >= _FEWEST_STAGES:
            break
    else:
        return False
    blocks, shared = in_turns(p.device, ceil_div(outs // _TILE, each), shared)
    p.launch(
        _kernel("serving_linear"),
        blocks,
        _WORKERS + 32,
        shared=shared,
        occupancy=2,
        **arrays,
        weight=t.weight,
        scales=t.weight_scales,
        bias=t.bias,
        norm=t.norm,
        each=each,
        width_bits=coded["width_bits"] if coded else 0,
        eps=op.eps,
        INS=ins,
        HEIGHT=height,
        STAGES=stages,
        FIXED_BYTES=stages * _STAGE_BYTES + fixed,
        TILE_BYTES=tile_bytes,
        GATED=op.gated,
    )
    return True


def _serving_linear(
    x: Array,
    weight: Array,
    weight_scales: Array | None = None,
    bias: Array | None = None,
    norm: Array | None = None,
    residual: Array | None = None,
    *,
    width: int = 128,
    gated: bool = False,
    eps: float = 0.0,
    out: Array | None = None,
) -> Array:
    """`rms_norm`, `linear` or `linear_fp8`, `silu_and_mul` if `gated`, and a residual add.

    The parameters may be read while earlier kernels run, so none of those may write them.

    Args:
        width: That of the blocks in FP8, which are one row high.
    """
    arrays = (x, weight, weight_scales, bias, norm, residual)
    options = ServingLinear.options(width=width, gated=gated, eps=eps)
    return call(ServingLinear, arrays, options, out)[0]
