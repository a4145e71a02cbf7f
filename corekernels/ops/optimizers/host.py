"""AdamW in NumPy. It follows adamw.cuh operation for operation, so that random roundings agree."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from corekernels.ops.shared.host import GOLDEN, Floats, scrambled

_PIECE = 2**16  # elements at a time, so that the float32 copies stay in the cache
_DRAWS = np.array([pow(0x915F77F5, j + 1, 2**32) for j in range(8)], np.uint32)


class Factors(NamedTuple):
    """All that the elements of a weight share in a step."""

    gradient: np.float32
    beta1: np.float32
    rate1: np.float32
    beta2: np.float32
    rate2: np.float32
    correction: np.float32
    eps: np.float32
    decay: np.float32
    step_size: np.float32


def value_or(array: Floats | None, otherwise: float) -> float:
    return otherwise if array is None else float(array.flat[0])


def _power(base: float, exponent: int) -> float:
    result = 1.0
    while exponent:
        if exponent % 2:
            result *= base
        exponent, base = exponent // 2, base * base
    return result


def factors(settings: Floats, t: int, scale: float, clip: float) -> Factors:
    """For step `t` of a group with this row of settings."""
    lr, rate1, rate2, eps, weight_decay, sign = settings.astype(np.float64)
    beta1, beta2 = 1 - rate1, 1 - rate2
    correction = 1 / np.sqrt(1 - _power(beta2, t))
    step_size = lr / (1 - _power(beta1, t))
    moments = (sign / scale * clip, beta1, rate1, beta2, rate2)
    return Factors(*map(np.float32, (*moments, correction, eps, 1 - lr * weight_decay, step_size)))


def noise_key(seed: int, place: int, t: int) -> np.uint64:
    key = scrambled(np.uint64(seed % 2**64) + GOLDEN)
    return scrambled(scrambled(key + np.uint64(place)) + np.uint64(t))


def _pieces(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _PIECE, size)) for start in range(0, size, _PIECE))


def _row_major(array: Floats) -> Any:
    """Something whose slices read and write the array's elements in row-major order."""
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def _rounded(values: Floats, dtype: np.dtype[Any], noise: Floats | None) -> Floats:
    """`noise` has a word for each eight values."""
    if noise is None or dtype.name != "bfloat16":
        return values.astype(dtype)
    bits = values.view(np.uint32)
    draws = (noise.astype(np.uint32)[:, None] * _DRAWS).ravel()[: values.size]
    sums = np.where(np.isnan(values), bits, bits + (draws >> np.uint32(16)))
    return (sums >> np.uint32(16)).astype(np.uint16).view(dtype)


def update(arrays: Sequence[Floats], f: Factors, key: np.uint64 | None) -> None:
    """Step one weight. `arrays` are it, its gradient, its moments and any maximum of the second.

    With a `key`, rounding is stochastic.
    """
    flats = [_row_major(array) for array in arrays]
    for piece in _pieces(arrays[0].size):
        w, g, m, v, *largest = (flat[piece].astype(np.float32) for flat in flats)
        g = g * f.gradient
        m = f.beta1 * m + f.rate1 * g
        v = f.beta2 * v + f.rate2 * g * g
        low = high = None
        if key is not None:
            packs = np.arange(piece.start // 8, math.ceil(piece.stop / 8), dtype=np.uint64)
            low = scrambled(key + packs * GOLDEN)
            high = low >> np.uint64(32)
        flats[2][piece] = m.astype(arrays[2].dtype)
        flats[3][piece] = _rounded(v, arrays[3].dtype, high)
        if largest:
            v = np.where(largest[0] > v, largest[0], v)
            flats[4][piece] = v.astype(arrays[4].dtype)
        w = w * f.decay - f.step_size * (m / (np.sqrt(v) * f.correction + f.eps))
        flats[0][piece] = _rounded(w, arrays[0].dtype, low)


def sum_squares(grads: Sequence[Floats], scale: Floats | None) -> np.float32:
    total, factor = 0.0, np.float32(1) / np.float32(value_or(scale, 1))
    for grad in grads:
        flat = _row_major(grad)
        for piece in _pieces(grad.size):
            total += float(np.square(flat[piece].astype(np.float32) * factor).sum())
    return np.float32(total)
