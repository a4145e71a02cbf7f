"""How a decoder layer connects its parts, found by following the arrays through its forward."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, NamedTuple

from torch import Tensor

from corekernels.adapters.torch._internals import children_of

from ._probes import Operators, Probe, first_form, numbers
from ._watch import Forward

_SCALE, _EXTRA = 0.3125, "some_other_argument"


class Half(NamedTuple):
    """x + scale * after(main(before(x))). Strings name the layer's attributes."""

    before: str | None
    main: str
    after: str | None
    scale: str | None


class Wiring(NamedTuple):
    mixing: Half
    """With attention, or whatever else mixes tokens."""
    feeding: Half
    defaults: dict[str, Any]
    """Those of the layer's arguments."""
    names: dict[str, str]
    """For each that it passes on to its mixer, that one's name for it."""
    passes_others: bool
    input_name: str | None
    """The mixer's name for its input, if that goes by name."""

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """The mixer's, from the layer's."""
        others = {n: v for n, v in given.items() if n not in self.defaults and self.passes_others}
        return {to: given.get(n, self.defaults[n]) for n, to in self.names.items()} | others


def _is_main(child: Any) -> bool:
    """Only the mixer and the MLP have parts. PEFT's `modules_to_save` may have wrapped any."""
    return bool(children_of(getattr(child, "original_module", child)))


def _half(probe: Probe, calls: list[Any], x: Tensor) -> tuple[Half, Tensor]:
    """Takes a half's calls off the list. Returns its result too."""
    names: list[str] = []
    y, scale = x, None
    while calls[0][0].startswith("."):
        name, given, made = calls.pop(0)
        assert given[0] is y
        names, y = [*names, name[1:]], made
    if calls[0][0] == "mul":
        _, (given, factor), made = calls.pop(0)
        assert given is y and factor == _SCALE
        (scale,), y = probe.floats(), made
    name, given, total = calls.pop(0)
    assert name == "add" and sorted(map(id, given)) == sorted((id(x), id(y)))
    (at,) = (at for at, each in enumerate(names) if _is_main(getattr(probe.module, each)))
    before, after = names[:at], names[at + 1 :]
    assert len(before) < 2 and len(after) < 2
    return Half(next(iter(before), None), names[at], next(iter(after), None), scale), total


def _follow(
    probe: Probe, tupled: Any, given: dict[str, Any], training: bool
) -> tuple[Half, Half, Any]:
    """`tupled` says whether the mixer and the MLP return tuples."""
    operators, returns = Operators(), iter(tupled)
    mixers: list[dict[str, Any]] = []

    def stand_in(name: str, child: Any) -> Forward:
        def run(*args: Any, **kwargs: Any) -> Any:
            (x,) = args or (kwargs["hidden_states"],)
            is_main = _is_main(child)
            if is_main and not mixers:
                mixers.append(kwargs)
            else:
                assert not kwargs
            operators.calls.append(("." + name, (x,), y := numbers(*x.shape)))
            return (y, None) if is_main and next(returns) else y

        return operators.unseen(run)

    replaced: dict[str, Any] = {n: stand_in(n, c) for n, c in children_of(probe.module).items()}
    replaced |= dict.fromkeys(probe.floats(), _SCALE)
    x = numbers(1, 3, 8)
    with operators:
        result = probe.bare(probe.spy(**replaced, training=training), x, **given)
    mixing, middle = _half(probe, operators.calls, x)
    feeding, last = _half(probe, operators.calls, middle)
    assert result is last and not operators.calls
    return mixing, feeding, mixers[0]


def wiring_of(probe: Probe) -> Wiring:
    declared = list(inspect.signature(probe.bare).parameters.values())[2:]
    named = [p for p in declared if p.kind is not p.VAR_KEYWORD]
    defaults = {p.name: None if p.default is p.empty else p.default for p in named}
    marks = {name: object() for name in (*defaults, *[_EXTRA][: len(declared) - len(named)])}
    # The first round also finds the float that scales the branches, if there is one.
    kinds = [*itertools.product((True, False), (False, True))] * 2
    tupled = first_form(kinds, lambda each: _follow(probe, each, marks, True))
    mixing, feeding, passed = _follow(probe, tupled, marks, True)
    *halves, without = _follow(probe, tupled, defaults, False)
    assert halves == [mixing, feeding] and without.keys() == passed.keys() - {_EXTRA}
    names = {name: to for name, mark in marks.items() for to, got in passed.items() if got is mark}
    by_name = "hidden_states" in passed
    assert len(names) + by_name == len(passed)
    passes_others = names.pop(_EXTRA, None) is not None
    return Wiring(
        mixing, feeding, defaults, names, passes_others, "hidden_states" if by_name else None
    )
