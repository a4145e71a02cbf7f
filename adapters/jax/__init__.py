"""The differentiable ops for JAX: the same names and arguments, under `jax.jit` and `jax.grad`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

import corekernels
from corekernels.runtime import gradients
from corekernels.runtime.backend import CALLERS
from corekernels.runtime.dlpack import OUTSIDE_JIT
from corekernels.runtime.op import OPS, Op, Stage
from corekernels.runtime.views import Array, Spec

from . import _mapped
from ._buffers import Call


def _checked(stage: Stage, arrays: Sequence[Array], options: Any, wants: Any) -> Call:
    given = tuple(a if a is None else gradients.spec_of(a) for a in arrays)
    with stage.named_errors():
        made = stage.check(stage.op.with_options(options), given, wants)
    return Call(stage, options, wants, given, tuple(made))


@functools.partial(jax.jit, static_argnums=(0, 1, 3, 4))
def _run(
    rows: tuple[int, ...] | None, stage: Stage, arrays: Sequence[Array], options: Any, wants: Any
) -> list[Array]:
    """`rows` is the shape of the first row-wise input, if the compiler may cut the call."""
    run = call = _checked(stage, arrays, options, wants)
    if rows is not None:
        from ._partitioned import partitioned

        run = functools.partial(partitioned, call, rows)  # type: ignore[assignment]
    found = _mapped.on_whole_arrays(run)(*(array for array in arrays if array is not None))
    left = iter(_mapped.vary(found, _mapped.varying_axes(arrays)))
    return [spec and next(left) for spec in call.made]


@jax.tree_util.register_static
class _Wants(tuple[Spec | None, ...]):
    """Passes from forward to backward as a constant."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _apply(op: type[Op], options: Any, rows: Any, *arrays: Array) -> list[Array]:
    return _run(rows, op.forward_stage, arrays, options, ())[: len(op.results)]


def _forward(op: type[Op], options: Any, rows: Any, *primals: Any) -> tuple[list[Array], Any]:
    op.refuse_constants([primal is not None and primal.perturbed for primal in primals])
    given = dict(zip(op.inputs, primals, strict=True))
    needs = tuple(n for n in op.differentiable if given[n] is not None and given[n].perturbed)
    named = {name: None if primal is None else primal.value for name, primal in given.items()}
    outputs = _run(rows, op.forward_stage, tuple(named.values()), options, needs)
    wants = _Wants(
        gradients.spec_of(named[name], op.gradient_order) if name in needs else None
        for name in op.differentiable
    )
    named.update(zip(op.forward_stage.outputs, outputs, strict=True))
    kept = [[named[name] for name in names] for names in (op.saves, op.early)]
    return outputs[: len(op.results)], (wants, *kept)


def _backward(op: type[Op], options: Any, rows: Any, kept: Any, incoming: Any) -> tuple[Array, ...]:
    carried = (incoming[op.results.index(name)] for name in op.forward_stage.carriers)
    grads = [None if isinstance(g, SymbolicZero) else g for g in carried]
    run = functools.partial(_run, rows)
    found = gradients.backward(run, op, options, kept[0], grads, *kept[1:])
    named = dict(zip(op.differentiable, found, strict=True))
    return tuple(named.get(name) for name in op.inputs)


_apply.defvjp(_forward, _backward, symbolic_zeros=True)


def _apply_here(op: type[Op], arrays: Sequence[Array], options: Any) -> Sequence[Array]:
    """Run the op on the arrays as they are: whole, or one device's part inside a `shard_map`."""
    arrays = _mapped.vary(arrays, _mapped.varying_axes(arrays))
    spread = jax.device_count() > 1 and not jax.sharding.get_abstract_mesh().manual_axes
    by_rows = spread and op.row_wise and not _mapped.exchanges(op(*options))
    rows = arrays[op.inputs.index(op.row_wise[0])].shape if by_rows else None
    return _apply(op, options, rows, *arrays)


class _First(SimpleNamespace):
    """Stands in for a function's first argument, which routes the call to `_call`."""


def _call(op: type[Op], arrays: Sequence[Array], options: Any) -> Sequence[Array]:
    with op.forward_stage.named_errors():
        if len(arrays) > len(op.inputs):
            raise ValueError("out must be None, since JAX arrays are immutable")
        declared = op.with_options(options)
    arrays = [a if a is None else jnp.asarray(a) for a in (arrays[0].array, *arrays[1:])]
    results = _checked(op.forward_stage, arrays, options, ()).made[: len(op.results)]
    named, mesh = dict(zip(op.inputs, arrays, strict=True)), _mapped.mesh_to_map(declared, arrays)
    if mesh is None:
        return _apply_here(op, arrays, tuple(vars(declared).values()))
    return _mapped.mapped(_apply_here, declared, named, results, mesh)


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


def __getattr__(name: str) -> Any:
    why = f": {OUTSIDE_JIT}" if name in OPS and name in corekernels.__all__ else ""
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{why}")
