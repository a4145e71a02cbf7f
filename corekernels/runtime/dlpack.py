"""Reads the capsule that `__dlpack__` returns, versioned or not."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from typing import Any

from .backend import HOST
from .views import Spec, numpy_dtype

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_NAMED = {6: "bool", 10: "float8_e4m3fn"}
_READ_ONLY, _COPIED = 1, 2

_ADAPTER = "under jax.jit or jax.grad use corekernels.adapters.jax"
OUTSIDE_JIT = (
    "this op is for inference and can't be traced; call it from corekernels on concrete arrays, "
    "outside jax.jit, jax.grad and jax.vmap"
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_uint64 * 2),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_index(array: Any, differentiable: bool = True) -> int:
    """`differentiable` tells of the op that was given the array, for the advice about a tracer."""
    if "Tracer" in type(array).__name__:
        raise TypeError(f"is a JAX tracer; {_ADAPTER if differentiable else OUTSIDE_JIT}")
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"must be an array with __dlpack__, got {type(array).__name__}")
    kind, index = array.__dlpack_device__()
    if kind not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise ValueError(f"must be on the CPU or a CUDA device, got DLPack device type {kind}")
    return HOST if kind in (_CPU, _CUDA_HOST) else index


class Capsule:
    """Borrows a producer's memory for as long as this object lives.

    The capsule is never marked as used, so its own destructor releases it, exactly once.
    """

    def __init__(self, array: Any, stream: int) -> None:
        """On a GPU, the producer makes its work visible to `stream`; -1 asks for no wait."""
        self.index = device_index(array)
        where = {} if self.index == HOST else {"stream": stream or 1}  # 1: the default stream
        try:
            self._capsule = array.__dlpack__(**where, max_version=(1, 0))
        except TypeError:  # a producer older than DLPack 1.0
            self._capsule = array.__dlpack__(**where)
        name = _name(self._capsule)
        # JAX arrays are immutable, though their capsules don't say so.
        self.writable = not type(array).__module__.startswith("jax")
        if name == b"dltensor_versioned":
            managed = _Versioned.from_address(_pointer(self._capsule, name))
            if managed.major != 1:
                raise TypeError(f"must use DLPack 1, got version {managed.major}")
            self.writable &= not managed.flags & (_READ_ONLY | _COPIED)
            tensor = managed.tensor
        else:
            tensor = _Tensor.from_address(_pointer(self._capsule, b"dltensor"))

        self.dtype = _NAMED.get(tensor.code) or f"{_KINDS.get(tensor.code, '?')}{tensor.bits}"
        if tensor.lanes != 1 or self.dtype.startswith("?"):
            raise TypeError(
                f"has an unsupported dtype: DLPack code {tensor.code}, {tensor.bits} bits"
            )
        self.address = tensor.data + tensor.byte_offset
        self.shape = tuple(tensor.shape[: tensor.ndim])
        steps = tensor.strides[: tensor.ndim] if tensor.strides else Spec(self.shape, "").strides
        # Some CuPy versions divide a negative byte stride as unsigned. Multiplying back modulo
        # 2**64 recovers it, and changes no other stride.
        size = numpy_dtype(self.dtype).itemsize
        self.byte_strides = tuple(c_int64(step * size).value for step in steps)
