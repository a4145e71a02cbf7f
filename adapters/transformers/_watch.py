"""Finding out whether the functions that we stand in for are still their library's own."""

from __future__ import annotations

import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

Forward = Callable[..., Any]

Watch = tuple[tuple[Any, str, Any], ...]
"""Owners (classes and Python modules), each with an attribute's name and its expected value."""

Settings = tuple[tuple[tuple[str, ...], Any], ...]
"""The paths to attributes of a module, each with its expected value."""

MISSING = object()
_LIBRARIES = ("transformers", "torch", "kernels")
_NEVER = object()


class Unrecognised(Exception):
    """Why a part of a model stays as it is."""


def layers_of(function: Any) -> Iterator[Any]:
    """A function's decorators from the outside in, and then the function."""
    seen = set()
    while function is not None and id(function) not in seen:
        seen.add(id(function))
        yield (function := getattr(function, "__func__", function))
        function = getattr(function, "__wrapped__", None)


def cells_holding(wrapper: Any, function: Any) -> list[types.CellType]:
    """Where a decorator's closure keeps the function that it wraps."""
    return [c for c in getattr(wrapper, "__closure__", None) or () if c.cell_contents is function]


def function_of(given: Any) -> Any:
    """The `kernels` package turns some functions into modules whose forward calls them."""
    cells = () if inspect.isfunction(given) else getattr(type(given).forward, "__closure__", ())
    return next(
        (c.cell_contents for c in cells or () if inspect.isfunction(c.cell_contents)), given
    )


def package_of(function: Any) -> str:
    """Where a callable's code is from. `functools.wraps` would disguise its `__module__`."""
    if isinstance(function, types.FunctionType):
        name = function.__globals__.get("__name__")
    elif isinstance(function, types.BuiltinFunctionType):
        name = function.__module__
    else:
        name = type(function).__module__
    return str(name).partition(".")[0]


def original(function: Any, home: str | None = None) -> bool:
    """Whether a function and all its decorators come with torch or transformers, or from `home`."""

    def belongs(f: Any) -> bool:
        return (
            package_of(f) in _LIBRARIES
            or getattr(f, "__globals__", {}).get("__name__", type(f).__module__) == home
        )

    return callable(function) and all(map(belongs, layers_of(function)))


def originals(owner: Any, *names: str) -> Watch:
    """Expect these functions as they are. One that is already replaced counts as changed."""
    found = {name: getattr(owner, name, None) for name in names}
    home = owner.__module__ if isinstance(owner, type) else owner.__name__
    return tuple((owner, name, f if original(f, home) else _NEVER) for name, f in found.items())


def unmet(module: Any, settings: Settings) -> str | None:
    """The name of the first attribute that has another value."""
    for path, expected in settings:
        value = module
        for name in path:
            value = getattr(value, name, MISSING)
        if value is not expected and (type(value) is not type(expected) or value != expected):
            return path[-1]
    return None


def changed(watch: Watch) -> str | None:
    """The name of the first attribute that is not as expected."""
    for owner, name, expected in watch:
        if getattr(owner, name, None) is not expected:
            return name
    return None


def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def names_in(function: Any) -> tuple[str, ...]:
    """The globals and attributes that a function mentions, in its lambdas too."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return _names(code) if code else ()


def home_of(function: Any) -> Any:
    """The Python module whose globals a function reads."""
    return sys.modules[inspect.unwrap(function).__globals__["__name__"]]


def globals_of(function: Any) -> Watch:
    """Expect the globals that a function reads as they are, whoever put them there."""
    home = home_of(function)
    return tuple((home, n, vars(home)[n]) for n in names_in(function) if n in vars(home))


def with_globals(function: Any, values: dict[str, Any]) -> Forward:
    """A copy of a function, inside its decorators, in which some globals have other values.

    The copy does not see later changes to the other globals: watch `globals_of(function)`.
    """
    inner, scope, cells = getattr(function, "__wrapped__", None), function.__globals__, None
    if inner is None and values.keys() <= set(_names(function.__code__)):
        # torch.compile would look globals up in the module that __name__ gives.
        scope = {key: item for key, item in scope.items() if key != "__name__"} | values
    elif inner and cells_holding(function, inner):
        replaced = types.CellType(with_globals(inner, values))
        cells = tuple(replaced if c.cell_contents is inner else c for c in function.__closure__)
    else:
        raise Unrecognised(f"its forward does not call {', '.join(values)} directly")
    code, cells = function.__code__.replace(), cells or function.__closure__
    copy = types.FunctionType(code, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
