"""Moving arrays. They travel as integers, since not every CuPy knows bfloat16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from corekernels.runtime.views import Array, numpy_dtype


def array_library(device: str) -> Any:
    """CuPy or NumPy. "auto" takes CuPy if it finds a GPU."""
    if device == "cpu":
        return np
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        if device == "cuda":
            raise ValueError(f"no GPU ({error}); `python -m corekernels` says more") from None
        return np
    return cupy


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def place(xp: Any, dtype: str, *arrays: Array) -> Array:
    """The arrays joined along their first axis, on the device and in `dtype`."""
    parts = [xp.asarray(_bits(a.astype(numpy_dtype(dtype), copy=False))) for a in arrays]
    return (xp.concatenate(parts) if len(parts) > 1 else parts[0]).view(numpy_dtype(dtype))


def zeros(xp: Any, shape: Sequence[int], dtype: Any) -> Array:
    kind = numpy_dtype(str(dtype))
    return xp.zeros(shape, f"u{kind.itemsize}").view(kind)


def on_host(x: Array) -> Array:
    return x if isinstance(x, np.ndarray) else _bits(x).get().view(x.dtype)
