"""Checks and plans a signature, and makes the function that runs calls which have it.

Sizes and options may be traced (tracing.py). Whatever needs their values goes through `later`, and
is all that a new signature of the same template costs.
"""

from __future__ import annotations

import functools
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import overlap
from .backend import HOST, Allocator, Backend
from .op import TRACED, Op, Stage
from .plan import Device, Launch, Plan, Product
from .shortcuts import OneLaunch, Run
from .tracing import Later, example, now
from .views import Array, Spec, View, itemsize, round_up

_log = logging.getLogger("corekernels")
_LOGGING = os.environ.get("COREKERNELS_LOG", "0") not in ("", "0")
if _LOGGING:
    _log.setLevel(logging.INFO)
    if not _log.hasHandlers():
        _log.addHandler(logging.StreamHandler())

_FEW_BUFFERS, _SMALL_BYTES = 8, 32 << 20

_Guard = Callable[[Sequence[int]], None] | None
_Allocations = Sequence[tuple[int, Allocator, tuple[int, ...], tuple[int, ...]]]
"""Each buffer's slot, allocator, shape and strides."""


class Program(NamedTuple):
    run: Run
    one_launch: Callable[[], OneLaunch] | None = None
    """If that is all it does."""

    def written_out(self) -> Program:
        """The same, quicker to run and slower to make."""
        return self._replace(run=self.one_launch().program()) if self.one_launch else self


def place(index: int) -> str:
    return "the CPU" if index == HOST else f"cuda:{index}"


def described(
    stage: Stage, op: Op, given: Sequence[View | None], wants: Any, device: Device | None
) -> tuple[list[View | None], dict[int, Spec]]:
    """Check a call. Returns a view of each input and output, and by slot those to allocate."""
    specs = stage.check(op, [Spec(v.shape, v.dtype) if v else None for v in given], wants)
    count, written = len(stage.inputs), set(stage.mutates)
    views = [v and v.read_only() if n not in written else v for n, v in zip(stage.inputs, given)]
    views += [*given[count:], *[None] * (count + len(specs) - len(given))]
    made = {at: spec for at, spec in enumerate(specs, count) if spec and views[at] is None}
    for slot, spec in made.items():
        views[slot] = View(spec.shape, spec.dtype, spec.strides, slot)
    # Whoever gives the outputs has traced the call too.
    if device and op.early and not (stage.backward or TRACED in wants or any(given[count:])):
        for name, other in op.eager_extras(device, stage.names(views, wants)).items():
            slot = count + stage.outputs.index(name)
            if other:
                made[slot], views[slot] = other, View(other.shape, other.dtype, other.strides, slot)
            else:
                views[slot] = None
                del made[slot]
    return views, made


def prepare(
    backend: Backend,
    stage: Stage,
    op: Op,
    given: Sequence[View | None],
    index: int,
    wants: tuple[Any, ...],
    later: Later = now,
) -> Program:
    """Check a signature, plan it and compile its kernels."""
    started = time.perf_counter()
    device = None if index == HOST else backend.device(index)
    views, made = described(stage, op, given, wants, device)
    names = stage.inputs + stage.outputs
    named = [(name, view) for name, view in zip(names, given) if view]
    written = {*stage.mutates, *stage.outputs}.intersection(name for name, _ in named)
    guard = None
    if written:
        guard = later(overlap.guard, stage.name, named, written, stage.aliases(op, wants))

    if device is None:
        allocations = _allocations(backend, made, HOST)
        program, route = later(_on_host, backend, stage, op, wants, guard, allocations), ["NumPy"]
    else:
        for name, view in named:
            if view.phase % view.itemsize and view.size:
                raise ValueError(f"{name} must start at a multiple of {view.itemsize} bytes")
        for may_guess in (True, False):  # so that all of a plan's kernels compile side by side
            plan = Plan(device, op.name, len(names), may_guess)
            plan.record(op.backward if stage.backward else op.forward, stage.names(views, wants))
            plan.device.compile_together([s for s in plan.steps if isinstance(s, Launch)])
            if not plan.guessed:
                break
        program = _on_device(backend, stage, plan, index, len(given), made, guard, later)
        route = [s.variant.kernel.name if isinstance(s, Launch) else "cuBLAS" for s in plan.steps]
    if not _LOGGING:
        return program
    where = f"on {place(index)}: {', '.join(dict.fromkeys(route))}"
    line = later(_log_line, stage.name, named, where)
    milliseconds = 1e3 * (time.perf_counter() - started)
    _log.info("%s; planned and compiled in %.1f ms", example(line), milliseconds)
    return later(_logged, program, line)


def _log_line(name: str, named: Sequence[tuple[str, View]], where: str) -> str:
    return f"{name}({', '.join(f'{n}={v.dtype}{list(v.shape)}' for n, v in named)}) {where}"


def _logged(program: Program, line: str) -> Program:
    def run(arrays: Sequence[Array], addresses: list[int]) -> Sequence[Array]:
        _log.info("%s", line)
        return program.run(arrays, addresses)

    return Program(run)


def _allocations(backend: Backend, specs: dict[int, Spec], index: int) -> _Allocations:
    return [
        (slot, backend.allocator(s.dtype, s.order, index), _ints(s.shape), _ints(s.strides))
        for slot, s in specs.items()
    ]


def _pooled(
    allocations: _Allocations, itemsizes: dict[int, int], allocate: Allocator
) -> tuple[_Allocations, Sequence[tuple[int, int]]]:
    """Join the small scratch buffers into one, under the first's slot. Also gives their offsets."""
    others, offsets, total = [], [], 0
    for each in allocations:
        size = math.prod(each[2]) * itemsizes.get(each[0], 0)
        if 0 < size <= _SMALL_BYTES:
            offsets.append((each[0], total))
            total += round_up(size, 512)
        else:
            others.append(each)
    return others + [(slot, allocate, (total,), (1,)) for slot, _ in offsets[:1]], offsets


def _ints(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(n if type(example(n)) is int else int(n) for n in sizes)


def _on_host(
    backend: Backend, stage: Stage, op: Op, wants: Any, guard: _Guard, allocations: _Allocations
) -> Program:
    compute = op.backward_numpy if stage.backward else op.forward_numpy
    count, slots = len(stage.inputs), len(stage.inputs) + len(stage.outputs)

    def run(arrays: Sequence[Array], addresses: list[int]) -> list[Array]:
        if guard:
            guard(addresses)
        buffers = [*arrays, *[None] * (slots - len(arrays))]
        for slot, allocate, shape, strides in allocations:
            buffers[slot] = allocate(shape, strides)
        views = [a if a is None else backend.to_numpy(a) for a in buffers]
        # NumPy can run out of memory between two writes, so inputs that are outputs are kept.
        outs = () if stage.backward else zip(views[count:], addresses[count:])
        kept = [(v, v.copy()) for v, at in outs if v is not None and at in addresses[:count]]
        try:
            with np.errstate(all="ignore"), stage.named_errors():
                compute(stage.names(views, wants))
        except BaseException:
            for view, values in kept:
                view[...] = values
            raise
        return buffers[count:]

    return Program(run)


def _on_device(
    backend: Backend,
    stage: Stage,
    plan: Plan,
    index: int,
    passed: int,
    made: dict[int, Spec],
    guard: _Guard,
    later: Later,
) -> Program:
    device, name = plan.device, stage.op.name
    count, slots = len(stage.inputs), len(stage.inputs) + len(stage.outputs)
    scratch = dict(enumerate(plan.scratch, slots + 1))
    # The `early` extras, which come last, are dropped by backward and not by the caller.
    passing = slots + 1 if stage.backward else slots - len(stage.op.early)
    no_buffers: list[Array] = [None] * (slots - passed + 1 + len(scratch))
    no_addresses = [0] * (slots - passed) + [device.errors.address] + [0] * len(scratch)
    steps = [
        (device.launcher(step), step.blocks, step.arguments.packer(device.map_encoder, later))
        if isinstance(step, Launch)
        else (later(device.multiplier, step), 0, None)
        for step in plan.steps
    ]
    products = [step for step in plan.steps if isinstance(step, Product)]
    rounds = any(product.tf32 and product.a.dtype == "float32" for product in products)
    reports = stage.op.reads_indices and not stage.backward
    has_reported = device.errors.watcher(name)
    address, current_stream, enter = backend.address, backend.stream, device.enter
    only = plan.steps[0] if len(plan.steps) == 1 and not scratch else None
    binder = isinstance(only, Launch) and not only.arguments.maps and device.binder(only)
    dtypes = {slot: (spec.dtype, spec.order) for slot, spec in made.items()}

    def one_launch(guard: _Guard, allocations: _Allocations, step: Any, run: Run) -> OneLaunch:
        (_, blocks, pack), places = step, [*range(passed), *dtypes]

        def bind(stream: int, *known: int) -> Callable[[], int]:
            addresses = [0] * slots + [device.errors.address]
            for slot, value in zip(places, known):
                addresses[slot] = value
            if guard:
                guard(addresses)
            launch = binder(blocks, pack(addresses), stream)  # type: ignore[operator, misc]
            return (lambda: has_reported() or launch()) if reports else launch  # `run` raises it

        allocators = {
            slot: backend.allocator_if_current(*dtypes[slot], index, shape, strides)
            for slot, _, shape, strides in allocations
        }
        return OneLaunch(backend, index, passed, range(count, slots), allocators, bind, run)

    itemsizes = {slot: itemsize(spec.dtype) for slot, spec in scratch.items()}
    allocate_bytes = backend.allocator("uint8", None, index)

    def assemble(guard: _Guard, allocations: _Allocations, steps: Sequence[Any]) -> Program:
        offsets: Sequence[tuple[int, int]] = ()
        if backend.pools_scratch and len(scratch) > (1 if stage.op.recurs else _FEW_BUFFERS):
            allocations, offsets = _pooled(allocations, itemsizes, allocate_bytes)

        def run(arrays: Sequence[Array], addresses: list[int]) -> list[Array]:
            if guard:
                guard(addresses)
            buffers = [*arrays, *no_buffers]
            addresses += no_addresses
            switched = enter()
            try:
                stream = current_stream(index)
                if reports and has_reported() and not device.capturing(stream):
                    device.errors.check(name)
                for slot, allocate, shape, strides in allocations:
                    buffers[slot] = buffer = allocate(shape, strides)
                    addresses[slot] = address(buffer)
                for slot, offset in offsets:
                    addresses[slot] = addresses[offsets[0][0]] + offset
                if products:
                    workspace = backend.workspace(index, stream)
                    more = address(workspace), stream, rounds and backend.allows_tf32()
                for start, blocks, pack in steps:
                    if pack:
                        start(blocks, pack(addresses), stream)
                    else:
                        start(addresses, *more)
                if scratch:
                    backend.release(buffers[passing:], stream)
            finally:
                if switched:
                    device.leave()
            return buffers[count:slots]

        if not binder:
            return Program(run)
        return Program(run, functools.partial(one_launch, guard, allocations, steps[0], run))

    return later(assemble, guard, _allocations(backend, made | scratch, index), steps)
