"""Records what Python does with some numbers, so that it can be done again for others at once.

A `Traced` stands in for an int or a float. Arithmetic on it becomes a line of code. Any answer that
leaves the trace, such as a comparison's or `int(n)`, becomes a test that the answer is the same
again. It is no subclass of int, so nothing can read its value unseen.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

Later = Callable[..., Any]
"""`later(function, *arguments)`: `Trace.later`, or `now` where nothing is traced."""

_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))


def now(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def example(value: Any) -> Any:
    """What a value is in the call being traced, for a look at its type."""
    return value.value if type(value) is Traced else value


class Traced:
    __slots__ = ("fixed", "name", "trace", "value")
    __array_ufunc__ = None  # NumPy's scalars then leave their arithmetic with us

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value
        self.fixed = False
        """Whether the trace holds only for this value, so that it is a constant from now on."""

    def _fix(self) -> Any:
        self.trace.require(f"{self.name} == {self.trace.constant(self.value)}")
        self.fixed = True
        return self.value

    def __index__(self) -> int:
        return operator.index(self._fix())

    def __int__(self) -> int:
        return int(self._fix())

    def __float__(self) -> float:
        return float(self._fix())

    def __hash__(self) -> int:
        return hash(self._fix())

    def __repr__(self) -> str:
        return repr(self._fix())

    def __format__(self, spec: str) -> str:
        return format(self._fix(), spec)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self.trace.apply("-{}", operator.neg, self)

    def __abs__(self) -> Any:
        return self.trace.apply("abs({})", abs, self)

    def bit_length(self) -> Any:
        return self.trace.apply("{}.bit_length()", int.bit_length, self)


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__")


def _arithmetic(name: str, symbol: str, neutral: int | None) -> None:
    function, form = getattr(operator, f"__{name}__"), f"{{}} {symbol} {{}}"

    def apply(self: Traced, other: Any, swap: bool) -> Any:
        if not _is_number(other):
            return NotImplemented
        if type(other) is int and other == neutral and (not swap or symbol in "+*|"):
            return self
        return self.trace.apply(form, function, *((other, self) if swap else (self, other)))

    setattr(Traced, f"__{name}__", lambda self, other: apply(self, other, False))
    setattr(Traced, f"__r{name}__", lambda self, other: apply(self, other, True))


def _comparison(name: str, symbol: str) -> None:
    function = getattr(operator, name)

    def compare(self: Traced, other: Any) -> Any:
        if not _is_number(other):
            return NotImplemented
        answer, trace = bool(function(self.value, example(other))), self.trace
        if trace.varies(self) or trace.varies(other):
            test = f"{trace.source(self)} {symbol} {trace.source(other)}"
            trace.require(test if answer else f"not {test}")
        return answer

    setattr(Traced, f"__{name}__", compare)


for _operation in (
    ("add", "+", 0),
    ("sub", "-", 0),
    ("mul", "*", 1),
    ("or", "|", 0),
    ("and", "&", None),
    ("floordiv", "//", None),
    ("truediv", "/", None),
    ("mod", "%", None),
    ("pow", "**", None),
    ("lshift", "<<", None),
    ("rshift", ">>", None),
):
    _arithmetic(*_operation)
for _name, _symbol in {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}.items():
    _comparison(_name, _symbol)


@functools.lru_cache(maxsize=256)
def _fields(kind: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def _parts(value: Any) -> Sequence[Any]:
    """What a tuple, a list or a dataclass is made from."""
    if isinstance(value, (tuple, list)):
        return value
    names = _fields(type(value))  # type: ignore[arg-type]
    return names and [getattr(value, name) for name in names]


def _is_record(value: Any) -> bool:
    """Whether its class takes the parts one by one."""
    return hasattr(value, "_fields") or not isinstance(value, (tuple, list))


class Trace:
    """The body of a function of `key`, written as the traced code runs."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._scope: dict[str, Any] = {}
        self._results: dict[str, Traced] = {}

    def result(self, expression: str, value: Any) -> Traced:
        """Compute `expression`, which in this call is `value`."""
        if expression not in self._results:
            traced = self._results[expression] = Traced(self, f"v{len(self._results)}", value)
            self._lines[f"{traced.name} = {expression}"] = None
        return self._results[expression]

    def require(self, test: str) -> None:
        self._lines[f"if not ({test}): return None"] = None

    def constant(self, value: Any) -> str:
        if type(value) is int:
            return f"({value})"
        self._scope[name := f"c{id(value)}"] = value
        return name

    def varies(self, value: Any) -> bool:
        if type(value) is Traced:
            return not value.fixed
        return type(value) not in _ATOMS and any(map(self.varies, _parts(value)))

    def source(self, value: Any) -> str:
        if type(value) is Traced and not value.fixed:
            return value.name
        if not self.varies(value):
            return self.constant(self._plain(value))
        maker = self.constant(type(value)) if _is_record(value) else ""
        return f"{maker}({''.join(f'{self.source(part)}, ' for part in _parts(value))})"

    def _plain(self, value: Any) -> Any:
        if type(value) is Traced:
            return value.value
        if type(value) in _ATOMS or not (parts := _parts(value)):
            return value
        plain = tuple(map(self._plain, parts))
        if all(map(operator.is_, parts, plain)):
            return value
        return type(value)(*plain) if _is_record(value) else plain

    def apply(self, form: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, which is written as `form` with a {} for each."""
        value = function(*map(self._plain, arguments))
        if not any(map(self.varies, arguments)):
            return value
        return self.result(form.format(*map(self.source, arguments)), value)

    def later(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function on plain values: now, and again whenever the trace is run.

        The arguments may hold traced values in tuples, lists and dataclasses.
        """
        return self.apply(
            f"{self.constant(function)}({'{}, ' * len(arguments)})", function, *arguments
        )

    def function(self, result: Any) -> Callable[[Any], Any]:
        """Finish. The function returns None for a key on which the code would go another way."""
        body = "".join(
            f"        {line}\n" for line in (*self._lines, f"return {self.source(result)}")
        )
        # The traced code would raise the same, or the key has another form.
        errors = "(ArithmeticError, LookupError, TypeError, ValueError)"
        exec(f"def again(key):\n    try:\n{body}    except {errors}: return None", self._scope)
        return self._scope.pop("again")
