"""Launches projection.cu: the tall, narrow product of mHC and its gradients."""

from __future__ import annotations

import math
from dataclasses import replace

from corekernels.ops.shared.copy import copy
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import View, ceil_div, round_up

_kernel = kernels(__file__, "projection.cu")

_PIECES = {"bfloat16": 1, "float16": 2, "float32": 3}
_WARPS = 4
_SLICE = 2048  # fixed, so that a token's sums have the same order in any batch
_STEPS = 2  # of 32 elements, that a warp loads at once
_TILES = 12  # of 16 x 8 sums, that a warp holds
_AHEAD = 2  # tiles of tokens that backward prefetches
_RESIDENT = 3  # blocks of backward that a multiprocessor holds


def _flat(p: Plan, x: View) -> View:
    """x[..., streams, hidden] with each token's streams end to end: itself, or a copy."""
    token = replace(x, shape=x.shape[-2:], strides=x.strides[-2:]).merged()
    if token.ndim == 1:
        flat = replace(x, shape=x.shape[:-2] + token.shape, strides=x.strides[:-2] + token.strides)
        return flat.merged(keep=1)
    dense = p.empty(x.shape, x.dtype)
    copy(p, x, dense)
    return _flat(p, dense.read_only())


def project(p: Plan, x: View, phi: View) -> View:
    """Return partials[slice, token, chunk, :]: a chunk of u @ phi, then the sum of u**2."""
    x, (cols, outputs) = _flat(p, x), phi.shape
    tokens, pieces = math.prod(x.shape[:-1]), _PIECES[phi.dtype]
    chunks = ceil_div(outputs, 8 * _TILES)
    tiles = ceil_div(outputs, 8 * chunks)
    rows = 16 * max(1, min(_TILES // tiles, 2))
    steps = round_up(ceil_div(cols, 32), _STEPS)
    packed = p.empty((pieces, steps, 8 * tiles * chunks, 32), "bfloat16")
    partials = p.empty((ceil_div(cols, _SLICE), tokens, chunks, 8 * tiles + 1), "float32")
    p.launch(_kernel("mhc_pack_phi"), ceil_div(packed[0].size, 512), 256, phi=phi, packed=packed)
    p.launch(
        _kernel("mhc_project"),
        ceil_div(tokens, rows) * partials.shape[0] * chunks,
        32 * _WARPS,
        shared=4 * _WARPS * rows * partials.shape[-1],
        ROW_TILES=rows // 16,
        TILES=tiles,
        PHI_PIECES=pieces,
        SLICE=_SLICE,
        STEPS=_STEPS,
        WHOLE=cols % 8 == 0,
        x=x,
        packed=packed.read_only(),
        partials=partials,
        cols=cols,
    )
    return partials.read_only()


def project_backward(
    p: Plan, x: View, phi: View, g: View, decay: View, dx: View | None, dphi: View | None
) -> None:
    """dx = g @ phi.T + decay * u and dphi = u.T @ g. `g` is dense, in whole tiles of 16 x 8."""
    x, (cols, outputs), tiles = _flat(p, x), phi.shape, g.shape[1] // 8
    words = 4 if tiles <= 3 else 2 if tiles <= 10 else 1
    strips = ceil_div(cols, 16 * words * _WARPS)
    resident = p.device.multiprocessors * _RESIDENT
    shares = max(1, min(resident // strips, g.shape[0] // 32))
    partials = dphi and p.empty((shares, cols, 8 * tiles), "float32")
    p.launch(
        _kernel("mhc_project_backward"),
        strips * shares,
        32 * _WARPS,
        occupancy=_RESIDENT if tiles <= 3 and _PIECES[x.dtype] + _PIECES[phi.dtype] < 4 else 1,
        WORDS=words,
        TILES=tiles,
        AHEAD=_AHEAD,
        WHOLE=cols % (2 * words) == 0,
        x=x,
        phi=phi,
        g=g.read_only(),
        decay=decay.read_only(),
        dx=dx and _flat(p, dx),
        dphi=partials,
        tokens=math.prod(x.shape[:-1]),
        cols=cols,
        shares=shares,
    )
    if dphi and partials:
        kernel, blocks = _kernel("mhc_add_shares"), ceil_div(dphi.size, 256)
        p.launch(kernel, blocks, 256, partials=partials.read_only(), dphi=dphi, COLUMNS=outputs)
