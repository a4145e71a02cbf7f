"""Writes out a repeated call as straight code: its loops and calls would cost as much as a launch.

A shortcut takes a call's arrays, and returns its outputs, or None if their signature is not the
one that it was written for.
"""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .backend import Backend
from .views import VECTOR_BYTES, Array

MAX_BOUND = 8192

Run = Callable[[Sequence[Array], list[int]], Sequence[Array]]
"""Takes a call's arrays and their addresses, and returns its outputs."""
Shortcut = Callable[[Sequence[Array]], Sequence[Array] | None]

_LAUNCH = """
if current_device() == {index}:
    {allocate}
    if not bound(bind, stream({index}), {addresses})():
        {after}
        return ({outputs})
"""
_SHORTCUT = """
{names}, = arrays
if not ({conditions}):
    return None
{read}
try:{launch}
    if not ({nonzero}) or ({bits}) % {alignment}:
        return None
    outputs = program({arguments})
    {after}
except BaseException as error:
    if not isinstance(error, (TypeError, ValueError)):
        {after}
        pass
    raise
return outputs
"""


@functools.lru_cache(maxsize=MAX_BOUND)
def _bound(bind: Callable[..., Callable[[], int]], *stream_and_addresses: int) -> Callable[[], int]:
    return bind(*stream_and_addresses)


@functools.lru_cache(maxsize=1024)
def _compiled(parameters: str, body: str) -> Any:
    return compile(f"def written_out({parameters}):\n{textwrap.indent(body, '    ')}", "", "exec")


def _function(parameters: str, body: str, scope: Mapping[str, Any]) -> Any:
    names = dict(scope)
    exec(_compiled(parameters, body), names)
    return names.pop("written_out")


@dataclass(frozen=True)
class OneLaunch:
    """A program that is one launch. A model's addresses recur at each step, so the overlap check
    and the packing are done once for each set of them.
    """

    backend: Backend
    index: int
    passed: int
    """How many arrays the call is given."""
    outputs: range
    """Their slots."""
    allocators: Mapping[int, Callable[[], Array]]
    """By slot, for the current device."""
    bind: Callable[..., Callable[[], int]]
    """Takes the stream, then the addresses of the arrays passed and of those allocated."""
    general: Run
    """Takes over if another device is current, or the driver refuses."""

    def code(self, addresses: Sequence[str], after: str = "") -> tuple[str, dict[str, Any]]:
        """Statements that launch and return, given arrays t0, t1..., and the names they use."""
        backend, made = self.backend, self.allocators
        source = _LAUNCH.format(
            index=self.index,
            allocate="; ".join(f"t{at} = allocate{at}()" for at in made),
            addresses=", ".join([*addresses, *(f"address(t{at})" for at in made)]),
            after=after,
            outputs="".join(
                f"t{at}, " if at < self.passed or at in made else "None, " for at in self.outputs
            ),
        )
        scope = {name: getattr(backend, name) for name in ("current_device", "stream", "address")}
        scope |= {f"allocate{at}": allocate for at, allocate in made.items()}
        return source, scope | {"bound": _bound, "bind": self.bind, "program": self.general}

    def for_distinct(self, distinct: Sequence[int], firsts: Sequence[int | None]) -> OneLaunch:
        """The same, bound from the addresses of the `distinct` arrays alone. It gives a status
        unless those start on 16 bytes, so that this too is checked once for each set of them.
        """

        def bind(stream: int, *known: int) -> Callable[[], int]:
            given = dict(zip(distinct, known))
            if not all(a and not a % VECTOR_BYTES for a in given.values()):
                return lambda: 1
            passed = [0 if first is None else given[first] for first in firsts]
            return self.bind(stream, *passed, *known[len(distinct) :])

        return replace(self, bind=bind)

    def program(self) -> Run:
        names, addresses = ([f"{letter}{at}" for at in range(self.passed)] for letter in "ta")
        launch, scope = self.code(addresses)
        unpack = f"{', '.join(names)}, = arrays; {', '.join(addresses)}, = addresses"
        body = f"{unpack}{launch}return program(arrays, addresses)"
        return _function("arrays, addresses", body, scope)


def first_occurrences(arrays: Sequence[Array]) -> list[int]:
    """Where each distinct array first occurs."""
    firsts = {id(a): at for at, a in reversed(list(enumerate(arrays))) if a is not None}
    return sorted(firsts.values())


def shortcut(
    program: Callable[..., Sequence[Array]],
    arrays: Sequence[Array],
    conditions: Sequence[str],
    address: str,
    scope: Mapping[str, Any],
    *,
    one_launch: Callable[[], OneLaunch] | None = None,
    after: str = "",
    spread: bool = False,
) -> Shortcut:
    """Write the shortcut for arrays like these, all of which start on 16 bytes.

    Args:
        conditions: Expressions in `scope` that test the signatures of the `first_occurrences`,
            which are named t0, t1 and so on.
        address: The expression for the address of the array `{}`.
        one_launch: That of the program, which the shortcut then makes itself.
        after: A statement to run once the call has, or was cut short and may have written.
        spread: Whether `program` takes the addresses and then each array.
    """
    distinct = first_occurrences(arrays)
    firsts = [next((at for at in distinct if arrays[at] is a), None) for a in arrays]
    names = [f"t{at}" for at in range(len(arrays))]
    addresses = ["0" if first is None else f"a{first}" for first in firsts]
    repeats = [
        f"t{at} is {'None' if first is None else names[first]}"
        for at, first in enumerate(firsts)
        if first != at
    ]
    launch, used = "", {"program": program}
    if one_launch:
        keys = [addresses[at] for at in distinct]
        launch, used = one_launch().for_distinct(distinct, firsts).code(keys, after)
    listed = f"[{', '.join(addresses)}]"
    body = _SHORTCUT.format(
        names=", ".join(names),
        conditions=" and ".join([*repeats, *conditions]),
        read="; ".join(f"a{at} = {address.format(names[at])}" for at in distinct),
        nonzero=" and ".join(addresses[at] for at in distinct),
        bits=" | ".join(addresses[at] for at in distinct),
        alignment=VECTOR_BYTES,
        launch=textwrap.indent(launch, "    "),
        arguments=", ".join([listed, *names] if spread else ["arrays", listed]),
        after=after,
    )
    return _function("arrays", body, {**scope, **used})
