"""The differentiable ops for JAX: the same names and arguments, under `jax.jit` and `jax.grad`.

Each direction of an op is one `buffer_callback`, which runs it on XLA's own buffers and stream.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

import corekernels
from corekernels.runtime import gradients
from corekernels.runtime.backend import CALLERS, HOST
from corekernels.runtime.dlpack import Capsule, device_index
from corekernels.runtime.execute import execute
from corekernels.runtime.op import OPS, Op, Stage
from corekernels.runtime.views import Array, Spec, itemsize, numpy_dtype

from . import _numpy


def _view(buffer: Any, spec: Spec, cupy: Any) -> Array:
    """An XLA buffer as a NumPy or CuPy array."""
    capsule, dtype, size = Capsule(buffer, stream=-1), numpy_dtype(spec.dtype), itemsize(spec.dtype)
    strides = tuple(step * size for step in spec.strides)
    if cupy:
        memory = cupy.cuda.UnownedMemory(capsule.address, 0, capsule, capsule.index)
        return cupy.ndarray(spec.shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
    if not capsule.address:
        return np.empty(spec.shape, dtype)
    layout = {"shape": spec.shape, "strides": strides, "typestr": f"V{size}", "version": 3}
    layout["data"] = (capsule.address, False)
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=capsule)).view(dtype)


def _stored(spec: Spec) -> jax.ShapeDtypeStruct:
    """XLA's buffers are row-major, and by default it has no int64: that becomes two int32."""
    shape = tuple(spec.shape[axis] for axis in spec.order or range(spec.ndim))
    if spec.dtype == "int64" and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        return jax.ShapeDtypeStruct((*shape, 2), np.int32)
    return jax.ShapeDtypeStruct(shape, numpy_dtype(spec.dtype))


def _restored(stored: jax.Array, spec: Spec) -> jax.Array:
    array = stored[..., 0] if stored.ndim > spec.ndim else stored
    return array.transpose(np.argsort(spec.order)) if spec.order else array


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _run(stage: Stage, arrays: Sequence[Array], options: Any, wants: Any) -> list[Array]:
    given = [a if a is None else gradients.spec_of(a) for a in arrays]
    with stage.named_errors():
        made = stage.check(stage.op.with_options(options), given, wants)

    def callback(context: Any, outputs: Any, inputs: Any) -> None:
        index = device_index(next(buffer for buffer in inputs if buffer is not None))
        gpu: Any = index != HOST and importlib.import_module("corekernels.adapters._cupy")
        pairs = zip((*inputs, *outputs), (*given, *made), strict=True)
        views = [spec and _view(buffer, spec, gpu and gpu.cupy) for buffer, spec in pairs]
        if not gpu:
            execute(_numpy.BACKEND, stage, views, options, wants)
            return
        stream = SimpleNamespace(__cuda_stream__=lambda: (0, context.stream))
        with gpu.cupy.cuda.Device(index), gpu.cupy.cuda.Stream.from_external(stream):
            execute(gpu.BACKEND, stage, views, options, wants)

    shapes = [spec and _stored(spec) for spec in made]
    found = buffer_callback(callback, shapes, vmap_method="sequential")(arrays)
    return [spec and _restored(a, spec) for a, spec in zip(found, made, strict=True)]


@jax.tree_util.register_static
class _Wants(tuple[Spec | None, ...]):
    """Passes from forward to backward as a constant."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply(op: type[Op], options: Any, *arrays: Array) -> list[Array]:
    return _run(op.forward_stage, arrays, options, ())[: len(op.results)]


def _forward(op: type[Op], options: Any, *primals: Any) -> tuple[list[Array], Any]:
    given = dict(zip(op.inputs, primals, strict=True))
    needs = tuple(n for n in op.differentiable if given[n] is not None and given[n].perturbed)
    named = {name: None if primal is None else primal.value for name, primal in given.items()}
    outputs = _run(op.forward_stage, tuple(named.values()), options, needs)
    wants = _Wants(
        gradients.spec_of(named[name], op.gradient_order) if name in needs else None
        for name in op.differentiable
    )
    named.update(zip(op.forward_stage.outputs, outputs, strict=True))
    kept = [[named[name] for name in names] for names in (op.saves, op.early)]
    return outputs[: len(op.results)], (wants, *kept)


def _backward(op: type[Op], options: Any, kept: Any, incoming: Any) -> tuple[Array, ...]:
    carried = (incoming[op.results.index(name)] for name in op.forward_stage.carriers)
    grads = [None if isinstance(g, SymbolicZero) else g for g in carried]
    found = gradients.backward(_run, op, options, kept[0], grads, *kept[1:])
    named = dict(zip(op.differentiable, found, strict=True))
    return tuple(named.get(name) for name in op.inputs)


_apply.defvjp(_forward, _backward, symbolic_zeros=True)


class _First(SimpleNamespace):
    """Stands in for a function's first argument, which routes the call to `_call`."""


def _call(op: type[Op], arrays: Sequence[Array], options: Any) -> Sequence[Array]:
    with op.forward_stage.named_errors():
        if len(arrays) > len(op.inputs):
            raise ValueError("out must be None, since JAX arrays are immutable")
        options = tuple(vars(op.with_options(options)).values())
    arrays = [a if a is None else jnp.asarray(a) for a in (arrays[0].array, *arrays[1:])]
    return _apply(op, options, *arrays)


CALLERS[_First] = _call


def _adapted(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)
    first = next(iter(signature.parameters))

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def adapted(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.arguments[first] = _First(array=bound.arguments[first])
        return function(*bound.args, **bound.kwargs)

    return adapted


__all__ = [name for name, op in OPS.items() if op.differentiable and hasattr(corekernels, name)]
globals().update({name: _adapted(getattr(corekernels, name)) for name in __all__})
