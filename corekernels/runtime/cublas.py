"""Matrix products on raw addresses.

CuPy's own wrappers refuse to run while a graph is captured, and take no 16-bit types. torch's
follow its flags for TF32 and for sums in 16 bits.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_float, c_size_t, c_void_p
from typing import Any

from .plan import WORKSPACE_BYTES, Multiplier, Product
from .toolchain import SetupError
from .views import View

# Values from cublas_api.h and library_types.h.
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_FLOAT32, _COMPUTE_TF32, _DEFAULT_ALGORITHM, _FLOAT32_REDUCTIONS = 68, 77, -1, 16

_lock = threading.Lock()  # a handle holds the stream and workspace of one product at a time
_current: dict[Any, tuple[int, int]] = {}
_pointer = c_void_p.from_param  # quicker than a c_void_p, which a call converts to this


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


def new_handle() -> c_void_p:
    """For the current context."""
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


def multiplier(handle: c_void_p, product: Product) -> Multiplier:
    (m, k), n, views = product.a.shape, product.b.shape[1], (product.a, product.b, product.out)
    (flip_a, lda), (flip_b, ldb), (_, ldc) = map(_layout, views)
    kind, out_kind = _TYPES[product.a.dtype], _TYPES[product.out.dtype]
    alpha, beta = byref(c_float(product.alpha)), byref(c_float(product.beta))
    (a, to_a), (b, to_b), (out, to_out) = [(v.slot, v.offset * v.itemsize) for v in views]
    may_round = product.tf32 and product.a.dtype == "float32"
    # cuBLAS stores by columns, so ask for the transposed product.
    gemm = functools.partial(_library().cublasGemmEx, handle, flip_b, flip_a, n, m, k, alpha)
    key = handle.value

    def run(addresses: Sequence[int], workspace: int, stream: int, tf32: bool) -> None:
        with _lock:
            if _current.get(key) != (stream, workspace):
                _current.pop(key, None)
                room = c_void_p(workspace), c_size_t(WORKSPACE_BYTES)
                _cublas("cublasSetStream_v2", handle, c_void_p(stream))
                _cublas("cublasSetWorkspace_v2", handle, *room)
                _current[key] = stream, workspace
            status = gemm(
                _pointer(addresses[b] + to_b),
                kind,
                ldb,
                _pointer(addresses[a] + to_a),
                kind,
                lda,
                beta,
                _pointer(addresses[out] + to_out),
                out_kind,
                ldc,
                _COMPUTE_TF32 if may_round and tf32 else _COMPUTE_FLOAT32,
                _DEFAULT_ALGORITHM,
            )
        if status:
            raise RuntimeError(f"corekernels: cublasGemmEx failed with status {status}")

    return run
