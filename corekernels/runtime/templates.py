"""Plans that serve many signatures, which differ only in sizes, strides and numeric options.

Nothing is declared. A number that differs between two calls becomes a variable, and the call is
planned once more under a trace (tracing.py). Running that trace then binds a new signature in
microseconds, or declines it if the op would have checked or planned it another way.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from . import checks
from .backend import ITEMS, Backend
from .op import Op, Stage
from .programs import Program, prepare
from .tracing import Trace, example
from .views import Spec, View

Key = tuple[Any, ...]
"""(backend, stage, options, wants), then what `Backend.fingerprint` adds."""
Path = tuple[int, ...]
"""The indices that lead to a number in a key."""

_OPTIONS, _WANTS, _ARRAYS = 2, 3, 4


class Template(NamedTuple):
    key: Key
    variables: frozenset[Path] = frozenset()
    bind: Callable[[Key], Program | None] = lambda key: None


def _differences(a: Any, b: Any, path: Path = ()) -> Iterator[Path | None]:
    """The paths of the numbers that differ, and None for any other difference."""
    if a == b:
        return
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        for at, pair in enumerate(zip(a, b, strict=True)):
            yield from _differences(*pair, (*path, at))
    else:  # a key's own numbers are devices and alignments, and an option's tuple is one value
        may_vary = len(path) == 2 if path[:1] == (_OPTIONS,) else len(path) > 1
        yield path if may_vary and {type(a), type(b)} <= {int, float} else None


def variables_for(key: Key, earlier: Sequence[Template]) -> frozenset[Path]:
    """What has varied between `key` and the calls most like it."""
    found: list[tuple[int, frozenset[Path]]] = []
    for template in earlier:
        paths = set()
        for path in _differences(key, template.key):
            if path is None:
                break
            paths.add(path)
        else:
            found.append((len(paths - template.variables), template.variables | paths))
    return min(found, key=lambda each: each[0])[1] if found else frozenset()


def _with_variables(trace: Trace, item: Any, paths: Sequence[Path], source: str) -> tuple[Any, str]:
    """A part of the key with traced numbers at `paths`, and an expression that must equal it."""
    if paths[0] == ():
        traced = trace.result(source, item)
        return traced, traced.name
    parts, written, done = list(item), "", 0
    for at, own in itertools.groupby(paths, lambda path: path[0]):
        rest = [path[1:] for path in own]
        parts[at], expression = _with_variables(trace, item[at], rest, f"{source}[{at}]")
        written, done = f"{written}{_constants(trace, item[done:at])}{expression}, ", at + 1
    made = type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
    return made, f"({written}{_constants(trace, item[done:])})"


def _constants(trace: Trace, items: Sequence[Any]) -> str:
    if len(items) > 16:
        return f"*{trace.constant(items)}, "
    return "".join(f"{trace.constant(item)}, " for item in items)


def _traced_op(trace: Trace, stage: Stage, given: Key, traced: Key) -> Op:
    op, changes = stage.op.with_options(given), {}
    for (name, kind), plain, value in zip(op.option_types().items(), given, traced, strict=True):
        if value is not plain:
            number = kind.removesuffix(" | None")
            changes[name] = trace.later(checks.option, name, value, number)
    return replace(op, **changes) if changes else op  # type: ignore[type-var]


def _traced_views(backend: Backend, views: Sequence[View | None], items: Key) -> list[View | None]:
    found: list[View | None] = []
    at = 0
    for view in views:
        if view is not None:
            shape, strides = items[at : at + 2]
            if strides is True:
                strides = Spec(shape, view.dtype).strides
            elif backend.strides_in_bytes:
                if any(step % view.itemsize for step in strides):
                    raise ValueError("strides are not whole elements")
                strides = [step // view.itemsize for step in strides]
            view = replace(view, shape=tuple(shape), strides=tuple(strides))
        found.append(view)
        at += 1 if view is None else ITEMS
    return found


def traced(
    key: Key, variables: frozenset[Path], views: Sequence[View | None], index: int
) -> tuple[Program, Template]:
    """Plan the call that has this key and these views, for any value of the variables."""
    trace, (backend, stage) = Trace(), key[:2]
    general, expected = _with_variables(trace, key, sorted(variables), "key")
    trace.require(f"key == {expected}")
    op = _traced_op(trace, stage, key[_OPTIONS], general[_OPTIONS])
    views = _traced_views(backend, views, general[_ARRAYS:])
    program = prepare(backend, stage, op, views, index, general[_WANTS], trace.later)
    return example(program), Template(key, variables, trace.function(program))
