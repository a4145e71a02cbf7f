"""Several ops as one, so that a whole block of a model is one call and one plan each way."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Launch, Plan, Product
from corekernels.runtime.views import Spec, View, ceil_div, itemsize, numpy_dtype

from .add import Add
from .copy import copy

_BLOCK = 512  # bytes


class Step(NamedTuple):
    """An op, with a name for each array. The names that no step gives are the chain's inputs."""

    op: Op
    inputs: tuple[tuple[str, str], ...]
    """Pairs of the op's name for an array and the chain's."""
    results: tuple[str, ...]
    recomputed: bool = False
    """Whether backward makes the result again, for the next step alone. The inputs must be among
    those that it keeps, and on a GPU the op's backward must write the result if given it."""
    heads: str | None = None
    """An input whose last two axes the op takes as one."""


def step(
    op: Op, *results: str, recomputed: bool = False, heads: str | None = None, **inputs: Any
) -> Step:
    return Step(op, tuple(pair for pair in inputs.items() if pair[1]), results, recomputed, heads)


def _wires(step: Step) -> dict[str, str]:
    """The chain's name for each of the op's arrays."""
    extras = {name: f"{step.results[0]}_{name}" for name in step.op.extras}
    return dict(step.inputs) | dict(zip(step.op.results, step.results)) | extras


def _as_taken(step: Step, name: str, array: Any) -> Any:
    if array is None or name != step.heads:
        return array
    shape = (*array.shape[:-2], array.shape[-2] * array.shape[-1])
    return Spec(shape, array.dtype) if isinstance(array, Spec) else array.reshape(*shape)


def _spec(array: Any) -> Spec | None:
    return None if array is None else Spec(tuple(array.shape), str(array.dtype))


def _blocks(spec: Spec | None) -> int:
    return ceil_div(spec.nbytes, _BLOCK) if spec else 0


def _part(whole: Any, block: int, spec: Spec) -> Any:
    """Of an array of bytes, from this block on."""
    if not isinstance(whole, View):
        return np.ndarray(spec.shape, numpy_dtype(spec.dtype), whole, block * _BLOCK)
    offset = block * (_BLOCK // itemsize(spec.dtype))
    return replace(whole, shape=spec.shape, dtype=spec.dtype, strides=spec.strides, offset=offset)


def _read_only(array: Any) -> Any:
    return array.read_only() if isinstance(array, View) else array


def _read(step: Step, names: Sequence[str], arrays: dict[str, Any]) -> dict[str, Any]:
    """By the op's names."""
    wires = _wires(step)
    return {n: _as_taken(step, n, _read_only(arrays.get(wires.get(n, "")))) for n in names}


class _Runner(NamedTuple):
    """Plans a step, or without a plan computes it on the host."""

    p: Plan | None

    def empty(self, spec: Spec | None) -> Any:
        if spec is None:
            return None
        if self.p:
            return self.p.empty(spec.shape, spec.dtype)
        return np.empty(spec.shape, numpy_dtype(spec.dtype))

    def forward(self, op: Op, **arrays: Any) -> None:
        op.forward(self.p, Arrays(**arrays)) if self.p else op.forward_numpy(Arrays(**arrays))

    def backward(self, op: Op, **arrays: Any) -> None:
        op.backward(self.p, Arrays(**arrays)) if self.p else op.backward_numpy(Arrays(**arrays))

    def zeros(self, spec: Spec | None) -> Any:
        zeros = self.empty(spec)
        copy(self.p, None, zeros) if self.p else zeros.fill(0)
        return zeros

    def step(self, each: Step, arrays: dict[str, Any], needs: tuple[str, ...] = ()) -> None:
        op, wires = each.op, _wires(each)
        made = {n: arrays.get(wires.get(n, "")) for n in op.results}
        made |= {n: arrays[wires[n]] if needs else None for n in op.extras}
        self.forward(op, **_read(each, op.inputs, arrays), **made, needs=needs)


class _Backward(NamedTuple):
    """One walk back through a chain. The dicts go by the chain's names."""

    run: _Runner
    steps: Sequence[Step]
    specs: dict[str, Spec | None]
    arrays: dict[str, Any]
    grads: dict[str, Any]
    """As far as they are summed."""
    wanted: dict[str, Any]
    """Where the gradients of the chain's inputs go."""
    last: dict[str, Step]
    """The step that adds to a gradient last."""

    def all_steps(self, needing: set[str]) -> None:
        p, waiting = self.run.p, None
        for before, each in reversed([*zip((None, *self.steps), self.steps)]):
            op = each.op
            targets = {n: w for n, w in each.inputs if w in needing and n in op.differentiable}
            if not targets:
                continue
            if before and before.recomputed:
                waiting = self._after_recomputed(before, each, targets)
            elif p and waiting is not None:
                self._step(each, targets, **{op.results[0]: self.arrays[each.results[0]]})
                p.steps, waiting = p.steps + waiting, None
            else:
                self._step(each, targets)

    def _after_recomputed(
        self, maker: Step, each: Step, targets: dict[str, str]
    ) -> list[Launch | Product] | None:
        """Only the weights' gradients read the maker's result, so its backward can write that on
        the way. If it must, this returns the launches that wait for it."""
        p, wire = self.run.p, maker.results[0]
        self.arrays[wire] = made = self.run.empty(self.specs[wire])
        others = [w for name, w in targets.items() if name not in each.op.accumulates]
        reads = len(others) < len(targets)  # else only its shape matters
        if not (p and reads and wire in others):
            if reads:
                self.run.step(maker, self.arrays)
            self._step(each, targets)
            return None
        first = len(p.steps)
        self._step(each, targets)
        waiting, passed_on = p.take_back(first, made), {self.grads[w].slot for w in others}
        if not any(v.writable and v.slot in passed_on for one in waiting for v in one.views()):
            return waiting
        self.run.step(maker, self.arrays)
        p.steps += waiting
        return None

    def _step(self, each: Step, targets: dict[str, str], **given: Any) -> None:
        run, grads, op, wires = self.run, self.grads, each.op, _wires(each)
        given |= _read(each, op.saves, self.arrays)
        given |= {"d" + n: _read_only(grads.get(wires.get(n, ""))) for n in op.results}
        given |= dict.fromkeys(
            ["d" + n for n in op.differentiable] + ["onto_" + n for n in op.accumulates]
        )
        if given[dy := "d" + op.results[0]] is None and len(op.results) == 1:
            given[dy] = run.zeros(self.specs[each.results[0]])
        sums = []
        for name, wire in targets.items():
            earlier = grads.get(wire)
            final = self.wanted.get(wire) if self.last[wire] is each else None
            if name == op.addend and earlier is None and final is None:
                grads[wire] = given[dy]
                continue
            grads[wire] = own = run.empty(self.specs[wire]) if final is None else final
            if name == op.addend:
                sums.append((earlier, given[dy], own))
                continue
            given["d" + name] = _as_taken(each, name, own)
            if earlier is not None and name == op.gathers:
                given["ds"] = _read_only(earlier)
            elif earlier is not None:
                sums.append((earlier, own, own))
        run.backward(op, **given)
        for earlier, own, total in sums:
            run.forward(Add(), x=earlier, branch=own, y=total)


class Chain(Op):
    """Made by `chain`. Its steps' options are part of it, so it has none of its own."""

    steps: ClassVar[Sequence[Step]]
    inner: ClassVar[Sequence[str]]
    """What backward needs beyond the inputs and results. It all lies in the one extra, since an
    allocation costs the host more than a launch does, and far more at a size not seen before."""
    extras = ("kept",)
    recurs = True  # in the next layer

    def _specs(self, known: dict[str, Spec | None]) -> dict[str, Spec | None]:
        """Add those of all other arrays to the inputs'."""
        for each in self.steps:
            op, wires = each.op, _wires(each)
            given = {n: _as_taken(each, n, known.get(wires.get(n, ""))) for n in op.inputs}
            found = op.check(Arrays(**given, needs=op.differentiable))
            known |= {wires[n]: found.get(n) for n in op.results + op.extras if n in wires}
        return known

    def check(self, t: Arrays) -> Outputs:
        specs = self._specs({name: getattr(t, name) for name in self.inputs})
        blocks = sum(_blocks(specs[name]) for name in self.inner)
        return specs | {"kept": Spec((blocks * _BLOCK,), "uint8")}

    def _inner(self, specs: dict[str, Spec | None], kept: Any) -> dict[str, Any]:
        found, first = dict.fromkeys(self.inner), 0
        for name in self.inner:
            if kept is not None and (spec := specs[name]):
                found[name], first = _part(kept, first, spec), first + _blocks(spec)
        return found

    def _needing(self, needs: Iterable[str]) -> set[str]:
        """The arrays whose gradients those of `needs` depend on."""
        found = set(needs)
        for each in self.steps:
            if any(wire in found for _, wire in each.inputs):
                found.update(each.results)
        return found

    def _forward(self, run: _Runner, t: Arrays) -> None:
        arrays, needing = dict(vars(t)), self._needing(t.needs)
        specs = self._specs({name: _spec(arrays[name]) for name in self.inputs})
        arrays |= self._inner(specs, t.kept)
        for each in self.steps:
            arrays |= {n: run.empty(specs[n]) for n in each.results if arrays.get(n) is None}
            needs = tuple(name for name, wire in each.inputs if wire in needing)
            run.step(each, arrays, needs)

    def _backward(self, run: _Runner, t: Arrays) -> None:
        arrays = {name: getattr(t, name) for name in self.saves}
        wanted = {n: g for n in self.differentiable if (g := getattr(t, "d" + n)) is not None}
        specs = self._specs({name: _spec(arrays[name]) for name in self.inputs})
        arrays |= self._inner(specs, t.kept)
        grads = {name: getattr(t, "d" + name) for name in self.results}
        last = {wire: each for each in reversed(self.steps) for _, wire in each.inputs}
        walk = _Backward(run, self.steps, specs, arrays, grads, wanted, last)
        walk.all_steps(self._needing(wanted))

    def forward(self, p: Plan, t: Arrays) -> None:
        self._forward(_Runner(p), t)

    def backward(self, p: Plan, t: Arrays) -> None:
        self._backward(_Runner(p), t)

    def forward_numpy(self, t: Arrays) -> None:
        self._forward(_Runner(None), t)

    def backward_numpy(self, t: Arrays) -> None:
        self._backward(_Runner(None), t)


def _kept(steps: Sequence[Step]) -> Iterator[str]:
    dropped = {wire for each in steps if each.recomputed for wire in each.results}
    for each in steps:
        wires = _wires(each)
        yield from (wires[n] for n in each.op.saves if n in wires and wires[n] not in dropped)


@functools.cache
def chain(steps: tuple[Step, ...], results: tuple[str, ...]) -> type[Chain]:
    """The op that runs these steps. No name may be another with a "d" before it."""
    made = {wire for each in steps for wire in each.results}
    given = [(each.op, *pair) for each in steps for pair in each.inputs if pair[1] not in made]
    inputs = tuple(dict.fromkeys(wire for _, _, wire in given))
    saves = tuple(dict.fromkeys((*inputs, *_kept(steps))))
    return Chain.variant(
        name="block",
        steps=steps,
        inputs=inputs,
        optional=tuple(wire for o, name, wire in given if name in o.optional),
        results=results,
        differentiable=tuple(dict.fromkeys(w for o, name, w in given if name in o.differentiable)),
        saves=(*(wire for wire in saves if wire in inputs + results), "kept"),
        inner=tuple(wire for wire in saves if wire not in inputs + results),
        reads_indices=any(each.op.reads_indices for each in steps),
    )
