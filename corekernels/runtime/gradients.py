"""Backward, as every adapter runs it, and the API for training without autograd."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from . import checks
from .backend import CALLERS, find_caller
from .dlpack import Capsule
from .op import Op, Run
from .views import Array, Spec, dtype_name


def backward(
    run: Run,
    op: type[Op],
    options: tuple[Any, ...],
    wants: Sequence[Spec | None],
    grads: Sequence[Array],
    saved: Sequence[Array],
    early: Sequence[Array] = (),
    in_place: bool = False,
) -> Sequence[Array]:
    """Return a gradient for each of `op.differentiable`, None where `wants` has None.

    With `in_place`, the `early` arrays and the inputs that the caller gave up are used up.
    """
    if all(g is None for g in grads) or not any(wants):
        return [None] * len(wants)
    if any(array is not None for array in early):
        return op.finish(run, early, grads, wants, in_place)
    wants, twins = list(wants), []
    for name, other in op.same_gradient.items():
        at, source = op.differentiable.index(name), op.differentiable.index(other)
        if wants[at] and wants[source] and wants[at].dtype == wants[source].dtype:  # type: ignore[union-attr]
            wants[at] = None
            twins.append((at, source))
    outs: list[Array] = []
    if in_place and (spent := op(*options).overwrites()):
        outs = [saved[op.saves.index(n)] if n in spent else None for n in op.differentiable]
    found = list(run(op.backward_stage, (*grads, *saved, *outs), options, tuple(wants)))
    for at, source in twins:
        found[at] = found[source]
    return found


def spec_of(array: Array, order: tuple[int, ...] | None = None) -> Spec:
    return Spec(tuple(array.shape), dtype_name(array.dtype), order)


RUNNERS: dict[type, Run] = {}
"""How to run a single stage, by array type."""


def run_stage(
    stage: Any, arrays: Sequence[Array], options: Any, wants: Any = ()
) -> Sequence[Array]:
    kind = type(next(array for array in arrays if array is not None))
    find_caller(kind)
    run = next(RUNNERS[base] for base in kind.__mro__ if base in RUNNERS)
    return run(stage, arrays, options, wants)


class Saved:
    """What an op's forward keeps for its backward. Opaque: its contents may change.

    It refers to the inputs and results without copying them, so leave those unchanged until
    backward has run.
    """

    def __init__(self, first: Array, wrt: Collection[str] | None) -> None:
        self._first, self._wrt, self._spent = first, wrt, False

    def _forward(
        self, op: type[Op], arrays: tuple[Array, ...], options: tuple[Any, ...]
    ) -> Sequence[Array]:
        arrays, self._first = (self._first, *arrays[1:]), None
        wrt = op.differentiable if self._wrt is None else self._wrt
        wrt = (wrt,) if isinstance(wrt, str) else tuple(wrt)
        named = dict(zip(op.inputs, arrays))
        with op.forward_stage.named_errors():
            for name in wrt:
                checks.one_of("wrt", name, op.differentiable)
        if arrays[0] is None:
            raise TypeError(f"{op.name}: {op.inputs[0]} must be an array, got None")
        needs = tuple(n for n in op.differentiable if n in wrt and named[n] is not None)
        outputs = run_stage(op.forward_stage, arrays, options, needs)
        named.update(zip(op.forward_stage.outputs, outputs, strict=True))
        self._op, self._options = op, options
        self._wants = [
            spec_of(_described(named[n]), op.gradient_order) if n in needs else None
            for n in op.differentiable
        ]
        self._results = {
            n: None if named[n] is None else spec_of(_described(named[n]))
            for n in op.forward_stage.carriers
        }
        self._saved = [named[name] for name in op.saves]
        self._early = [named[name] for name in op.early]
        return outputs

    def _backward(
        self, grads: Sequence[Array], onto: Mapping[str, Array] | None
    ) -> Sequence[Array]:
        op = self._op
        with op.backward_stage.named_errors():
            if self._spent:
                raise ValueError(
                    "saved can't be used twice: backward overwrites its inputs; run forward again"
                )
            if not any(list(self._results.values())[len(grads) :]):  # results that weren't made
                grads = (*grads, *[None] * (len(self._results) - len(grads)))
            if len(grads) != len(self._results) or all(g is None for g in grads):
                names = ", ".join("d" + name for name in self._results)
                raise TypeError(f"takes saved, then {names}; got {len(grads)} gradients or None")
            for (name, spec), g in zip(self._results.items(), grads, strict=True):
                if not (g is None or hasattr(g, "shape") or hasattr(g, "__dlpack__")):
                    raise TypeError(f"d{name} must be an array, got {type(g).__name__}")
                given = None if g is None else spec_of(_described(g))
                if spec:
                    checks.array("d" + name, given, shape=spec.shape, why=f"to match {name}")
                elif given:
                    raise ValueError(f"d{name} was given, but forward did not return {name}")
        if onto:
            return self._add_onto(grads, onto)
        # Whatever backward changes is given up first, in case it is cut short.
        early, self._early = self._early, []
        self._spent = bool(op(*self._options).overwrites())
        try:
            return backward(
                run_stage, op, self._options, self._wants, grads, self._saved, early, True
            )
        except (TypeError, ValueError):  # refused, so no input was overwritten
            self._spent = False
            raise

    def _add_onto(self, grads: Sequence[Array], onto: Mapping[str, Array]) -> Sequence[Array]:
        op = self._op
        wants = dict(zip(op.differentiable, self._wants, strict=True))
        with op.backward_stage.named_errors():
            if not isinstance(onto, Mapping):
                raise TypeError(f"onto must map input names to arrays, got {type(onto).__name__}")
            for name, array in onto.items():
                checks.one_of("each key of onto", name, op.accumulates)
                if (want := wants[name]) is None:
                    raise ValueError(f"onto has {name}, which forward was not to differentiate")
                if not (hasattr(array, "shape") or hasattr(array, "__dlpack__")):
                    raise TypeError(f"onto[{name!r}] must be an array, got {type(array).__name__}")
                given, dtypes = spec_of(_described(array)), dict.fromkeys((want.dtype, "float32"))
                why = f"to match {name}"
                checks.array(f"onto[{name!r}]", given, dtypes=dtypes, shape=want.shape, why=why)
        arrays = (*grads, *self._saved, *map(onto.get, op.accumulates))
        rest = tuple(None if name in onto else want for name, want in wants.items())
        found = run_stage(op.onto_stage, arrays, self._options, rest)
        return [onto.get(name, new) for name, new in zip(wants, found, strict=True)]


def _described(array: Array) -> Array:
    """Something with the array's shape and dtype: a bare DLPack producer has neither."""
    if hasattr(array, "shape") and hasattr(array, "dtype"):
        return array
    return Capsule(array, stream=-1)


# A Saved stands in for the first argument, which routes an op's ordinary function to `_forward`.
CALLERS[Saved] = lambda op, arrays, options: arrays[0]._forward(op, arrays, options)


def explicit(
    op: type[Op], function: Callable[..., Any]
) -> tuple[Callable[..., tuple[Any, Saved]], Callable[..., Any]]:
    """Derive `<name>_forward` and `<name>_backward` from an op's public function.

    The function must hand its first argument to `call` without looking at it.
    """
    name, signature = function.__name__, inspect.signature(function)
    first = next(iter(signature.parameters))
    incoming = op.backward_stage.inputs[: len(op.forward_stage.carriers)]
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    needed = [n for n in ("saved", *incoming) if n[1:] not in op.optional]
    takes = inspect.Signature(
        [inspect.Parameter(n, either) for n in needed]
        + [inspect.Parameter(n, either, default=None) for n in incoming if n not in needed]
    )

    def forward(*args: Any, wrt: Collection[str] | None = None, **kwargs: Any) -> tuple[Any, Saved]:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}_forward: {error}") from None
        bound.arguments[first] = saved = Saved(bound.arguments[first], wrt)
        return function(*bound.args, **bound.kwargs), saved

    def backward(saved: Saved, *grads: Array, **named: Any) -> Any:
        onto = named.pop("onto", None) if op.accumulates else None
        if not isinstance(saved, Saved) or not issubclass(saved._op, op):
            raise TypeError(f"{name}_backward: saved must come from {name}_forward")
        if named:
            try:
                grads = takes.bind(saved, *grads, **named).args[1:]
            except TypeError as error:
                raise TypeError(f"{name}_backward: takes {takes}; {error}") from None
        found = saved._backward(grads, onto)
        return found[0] if len(found) == 1 else tuple(found)

    if op.accumulates:
        extra = inspect.Parameter("onto", inspect.Parameter.KEYWORD_ONLY, default=None)
        takes = takes.replace(parameters=[*takes.parameters.values(), extra])
    forward.__doc__ = (
        f"Run `{name}`, and return its result with what `{name}_backward` needs.\n\n"
        f"Takes the same arguments, and `wrt`: which of {op.differentiable} need a gradient.\n"
        "By default all do."
    )
    backward.__doc__ = (
        f"`{name}_backward{takes}` returns {', '.join(op.backward_stage.outputs)}.\n\n"
        "The gradient of an input that was None, or left out of `wrt`, is None."
    )
    if op.accumulates:
        backward.__doc__ += (
            f"\n\n`onto` maps any of {op.accumulates} to an array in that input's dtype or"
            " float32.\nThe gradient is then added to that array in place, and it is returned."
        )
    wrt = inspect.Parameter("wrt", inspect.Parameter.KEYWORD_ONLY, default=None)
    forward.__signature__ = inspect.Signature([*signature.parameters.values(), wrt])  # type: ignore[attr-defined]
    backward.__signature__ = takes  # type: ignore[attr-defined]
    for derived, suffix in ((forward, "_forward"), (backward, "_backward")):
        derived.__name__ = derived.__qualname__ = name + suffix
        derived.__module__ = function.__module__
    return forward, backward
