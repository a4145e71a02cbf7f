"""Runs a stage of an op: finds the program for the call's signature, or has one made."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from . import templates
from .backend import Backend
from .op import Stage
from .programs import Program, place, prepare
from .templates import Key, Template
from .views import VECTOR_BYTES, Array, View

MAX_PROGRAMS = 4096
MAX_TEMPLATES = 24  # for each stage
MAX_SHORTCUTS = 8  # for each key

_programs: OrderedDict[Any, Any] = OrderedDict()
_templates: dict[tuple[Backend, Stage], tuple[Template, ...]] = {}
"""The one used last comes first."""
_seen: set[int] = set()
"""The hashes of recent keys that were not worth keeping."""

recall = _programs.get


def execute(
    backend: Backend,
    stage: Stage,
    arrays: Sequence[Array],
    options: tuple[Any, ...],
    wants: tuple[Any, ...] = (),
) -> Sequence[Array]:
    """Return the stage's outputs. `arrays` are its inputs, then any `out` arrays."""
    items: list[Hashable] = [backend, stage, stage.as_key(options), wants]
    addresses = backend.fingerprint(arrays, items)
    key = tuple(items)
    return (recall(key) or _new_program(key, arrays, addresses)).run(arrays, addresses)


def program_for(
    backend: Backend,
    stage: Stage,
    arrays: Sequence[Array],
    options: tuple[Any, ...],
    wants: tuple[Any, ...] = (),
) -> Program:
    """The program that `execute` would run."""
    items: list[Hashable] = [backend, stage, stage.as_key(options), wants]
    addresses = backend.fingerprint(arrays, items)
    return recall(tuple(items)) or _new_program(tuple(items), arrays, addresses)


def remember(key: Any, value: Any) -> None:
    """Add to the cache of programs, where adapters keep their shortcuts too."""
    _programs[key] = value
    while len(_programs) > MAX_PROGRAMS:
        _programs.popitem(last=False)  # one step, so threads need no lock


def _recurs(key: Any) -> bool:
    """Whether this was asked of the key before. With shapes that change, most never return."""
    if (number := hash(key)) in _seen:
        return True
    if len(_seen) >= 4 * MAX_PROGRAMS:
        _seen.clear()
    _seen.add(number)
    return False


def is_due(key: Any, backend: Backend, arrays: Sequence[Array]) -> bool:
    """Whether to add a shortcut for these arrays to those under `key`.

    Writing one costs several calls, so a key's first call is only noted.
    """
    if not (shortcuts := recall(key, ())) and not _recurs(key):
        return False
    addresses = (backend.address(a) for a in arrays if a is not None)
    return len(shortcuts) < MAX_SHORTCUTS and all(a and not a % VECTOR_BYTES for a in addresses)


def forget() -> None:
    """Have every call planned anew."""
    _programs.clear()
    _templates.clear()
    _seen.clear()


def _new_program(key: Key, arrays: Sequence[Array], addresses: Sequence[int]) -> Program:
    owner, stage = key[:2], key[1]
    earlier = _templates.get(owner, ())
    for at, template in enumerate(earlier):
        if (program := template.bind(key)) is not None:
            if at:
                _templates[owner] = (template, *earlier[:at], *earlier[at + 1 :])
            if stage.op.recurs or (not stage.op.lists and _recurs(key)):  # a list's key is large
                remember(key, program)
            return program
    with stage.named_errors():
        program, template = _plan(key, *views_of(key[0], stage, arrays, addresses), earlier)
    _templates[owner] = (template, *earlier[: MAX_TEMPLATES - 1])
    remember(key, program := program.written_out())
    return program


def _plan(
    key: Key, views: Sequence[View | None], index: int, earlier: Sequence[Template]
) -> tuple[Program, Template]:
    if variables := templates.variables_for(key, earlier):
        with suppress(TypeError, ValueError):  # bad input gets its message from plain numbers
            return templates.traced(key, variables, views, index)
    backend, stage, options, wants = key[:4]
    op = stage.op.with_options(options)
    return prepare(backend, stage, op, views, index, wants), Template(key)


def views_of(
    backend: Backend, stage: Stage, arrays: Sequence[Array], addresses: Sequence[int]
) -> tuple[list[View | None], int]:
    """Describe a call's arrays, and give the index of their device."""
    views: list[View | None] = [None] * len(arrays)
    places: dict[int, str] = {}
    for slot, (name, array) in enumerate(zip(stage.inputs + stage.outputs, arrays)):
        if array is None:
            continue
        name = name if slot < len(stage.inputs) else "out"
        try:
            view, index = backend.view(array)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} {error}") from None
        views[slot] = replace(view, slot=slot, phase=addresses[slot] % VECTOR_BYTES)
        places.setdefault(index, name)
    if len(places) > 1:
        (here, first), (there, second), *_ = places.items()
        raise ValueError(
            f"{first} is on {place(here)} but {second} is on {place(there)}; move it there first"
        )
    return views, next(iter(places))
