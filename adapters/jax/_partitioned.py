"""A row op where the compiler chooses the sharding: each device runs it on the rows that it has.

`custom_partitioning` lowers a device's part while XLA compiles, too late to add a callback to the
program. So a primitive of ours adds the callback first, and the part calls it by its number. That
takes three names that JAX keeps private, all in this file, which one device never needs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from corekernels.runtime.op import Cuts
from corekernels.runtime.views import Spec, numpy_dtype

from . import _rows
from ._buffers import Call, restored, stored

_TARGETS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}

_primitive = Primitive("corekernels_rows")
_primitive.multiple_results = True
prim_requires_devices_during_lowering.add(_primitive)


def partitioned(call: Call, rows: tuple[int, ...], *arrays: jax.Array) -> Sequence[jax.Array]:
    """`call(*arrays)`, where `rows` is the shape of the op's first row-wise input."""
    return list(_primitive.bind(*arrays, call=call, rows=rows, depth=0))


def _looped(function: Callable[..., Any], depth: int) -> Callable[..., Any]:
    """Call `function` for each item along the `depth` leading axes that `vmap` added."""
    if not depth:
        return function
    inner = _looped(function, depth - 1)
    return lambda *arrays: jax.lax.map(lambda items: inner(*items), arrays)


def _whole(*arrays: jax.Array, call: Call, rows: tuple[int, ...], depth: int) -> Any:
    return _looped(call, depth)(*arrays)


def _abstract(*arrays: Any, call: Call, rows: tuple[int, ...], depth: int) -> list[Any]:
    lead = arrays[0].shape[:depth]
    return [jax.core.ShapedArray(lead + s.shape, numpy_dtype(s.dtype)) for s in call.outputs]


def _batched(arrays: Sequence[Any], axes: Sequence[Any], *, depth: int, **rest: Any) -> Any:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    arrays = [
        jnp.broadcast_to(array, (size, *array.shape)) if at is None else jnp.moveaxis(array, at, 0)
        for array, at in pairs
    ]
    found = _primitive.bind(*arrays, depth=depth + 1, **rest)
    return found, [0] * len(found)


def _no_jvp(*_: Any, call: Call, **__: Any) -> Any:
    raise ValueError(f"{call.stage.name}: there is no JVP, and so no second derivative")


def _labelled(call: Call, rows: tuple[int, ...], lead: tuple[int, ...]) -> list[Any]:
    """(shape, labels) of each input and output. The axes of `vmap` have negative labels."""
    stage, op = call.stage, call.stage.op(*call.options)
    names = stage.inputs + stage.outputs
    if stage.backward:  # a gradient is cut like its array
        names = (*stage.carriers, *op.saves, *op.differentiable)
    return [
        (lead + spec.shape, (*range(-len(lead), 0), *op.cut_with(name, spec.shape, rows)))
        for name, spec in zip(names, call.given + call.made, strict=True)
        if spec
    ]


def _sharding_rule(labelled: Sequence[Any], inputs: int) -> dict[str, Any]:
    """Tell Shardy which axes go together, and that the others must be whole."""
    whole: list[str] = []

    def factor(size: int, label: int | None) -> str:
        if label is not None:
            return f"rows_{label}_{size}".replace("-", "vmap")
        whole.append(f"whole_{len(whole)}")
        return whole[-1]

    terms = [" ".join(map(factor, shape, labels)) for shape, labels in labelled]
    rule = f"{', '.join(terms[:inputs])} -> {', '.join(terms[inputs:])}"
    return {"sharding_rule": rule, "need_replication_factors": tuple(whole)}


def _lower(ctx: Any, *values: Any, call: Call, rows: tuple[int, ...], depth: int) -> Any:
    module, inputs = ctx.module_context, len(values)
    mesh = getattr(module.axis_context, "abstract_mesh", None)
    if mesh is None or mesh.size == 1 or not all(aval.size for aval in ctx.avals_in):
        return mlir.lower_fun(_whole)(ctx, *values, call=call, rows=rows, depth=depth)

    def callback(*arguments: Any) -> tuple[()]:
        call.on_buffers(*arguments)
        return ()

    module.add_host_callback(callback)
    index, target = np.uint64(len(module.host_callbacks) - 1), _TARGETS[module.platforms[0]]
    labelled = _labelled(call, rows, ctx.avals_in[0].shape[:depth])

    def run(specs: Sequence[Spec], *arrays: jax.Array) -> list[jax.Array]:
        found = jax.ffi.ffi_call(target, list(map(stored, specs)))(*arrays, index=index)
        return list(map(restored, found, specs))

    def partition(mesh: Any, arguments: Any, results: Any) -> Any:
        cut = _rows.follow(mesh, [a.sharding.spec for a in (*arguments, *results)], labelled)
        shardings = [NamedSharding(mesh, _rows.partition_spec(cut, at)) for _, at in labelled]
        outputs = list(zip(call.outputs, shardings[inputs:], labelled[inputs:], strict=True))
        specs = [s._replace(shape=on.shard_shape(shape)[depth:]) for s, on, (shape, _) in outputs]

        def summed(part: jax.Array, labels: Cuts) -> jax.Array:
            """An output that lacks a cut axis is part of a parameter's gradient."""
            over = _rows.used({label: cut[label] for label in cut if label not in labels})
            return jax.lax.psum(part.astype("float32"), over).astype(part.dtype) if over else part

        def on_each_device(*arrays: jax.Array) -> list[jax.Array]:
            parts = _looped(functools.partial(run, specs), depth)(*arrays)
            return list(map(summed, parts, (labels for _, labels in labelled[inputs:])))

        return mesh, on_each_device, shardings[inputs:], tuple(shardings[:inputs])

    function = custom_partitioning(_looped(functools.partial(run, call.outputs), depth))
    function.def_partition(partition, **_sharding_rule(labelled, inputs))
    return mlir.lower_fun(function)(ctx, *values)


_primitive.def_impl(_whole)
_primitive.def_abstract_eval(_abstract)
batching.primitive_batchers[_primitive] = _batched
ad.primitive_jvps[_primitive] = _no_jvp
mlir.register_lowering(_primitive, _lower)
