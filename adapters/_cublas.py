"""Matrix products on raw addresses.

CuPy's own cuBLAS wrappers refuse to run while a graph is captured, and take no 16-bit types.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_void_p
from typing import Any

from corekernels.runtime.plan import Product
from corekernels.runtime.toolchain import SetupError
from corekernels.runtime.views import View

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper

# Values from cublas_api.h and library_types.h.
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_FLOAT32, _DEFAULT_ALGORITHM, _FLOAT32_REDUCTIONS = 68, -1, 16

_lock = threading.Lock()  # a handle holds the stream and workspace of one product at a time


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise SetupError(
            "corekernels: cuBLAS was not found. To fix it: pip install 'cuda-toolkit[cublas]', "
            "in the major version of your CuPy"
        ) from error


def _cublas(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"corekernels: {function} failed with status {status}")


@functools.cache
def _handle(index: int) -> c_void_p:
    handle = c_void_p()
    _cublas("cublasCreate_v2", byref(handle))
    _cublas("cublasSetMathMode", handle, _FLOAT32_REDUCTIONS)
    return handle


def _layout(view: View) -> tuple[int, int]:
    """Whether a matrix is stored by columns, and its leading dimension."""
    by_columns = not view.dense_rows
    (count, length), (step, _) = (
        (view.T.shape, view.T.strides) if by_columns else (view.shape, view.strides)
    )
    return int(by_columns), max(step if count > 1 else length, 1)


def prepare(product: Product, index: int) -> Callable[[int, int, int, int, int], None]:
    """Return a function of the addresses of a, b, out and a workspace, and a stream."""
    _library()
    (m, k), n = product.a.shape, product.b.shape[1]
    (flip_a, lda), (flip_b, ldb), (_, ldc) = map(_layout, (product.a, product.b, product.out))
    kind, out_kind = _TYPES[product.a.dtype], _TYPES[product.out.dtype]
    alpha, beta = byref(c_float(product.alpha)), byref(c_float(product.beta))

    def run(a: int, b: int, out: int, workspace: int, stream: int) -> None:
        with _lock:
            handle = _handle(index)
            _cublas("cublasSetStream_v2", handle, c_void_p(stream))
            _cublas("cublasSetWorkspace_v2", handle, c_void_p(workspace), c_size_t(WORKSPACE_BYTES))
            # cuBLAS stores by columns, so ask for the transposed product.
            first, second = (c_void_p(b), kind, ldb), (c_void_p(a), kind, lda)
            result = (c_void_p(out), out_kind, ldc, _COMPUTE_FLOAT32, _DEFAULT_ALGORITHM)
            sizes = (flip_b, flip_a, n, m, k)
            _cublas("cublasGemmEx", handle, *sizes, alpha, *first, *second, beta, *result)

    return run
