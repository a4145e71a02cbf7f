"""Runs a stage of an op: checked and planned once per signature, then replayed."""

from __future__ import annotations

import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from . import overlap
from .backend import HOST, Backend
from .op import Op, Stage
from .plan import Launch, Plan
from .shortcuts import OneLaunch, Program
from .views import VECTOR_BYTES, Array, Spec, View

MAX_PROGRAMS = 4096

_programs: OrderedDict[Any, Any] = OrderedDict()
recall = _programs.get
_log = logging.getLogger("corekernels")
_LOGGING = os.environ.get("COREKERNELS_LOG", "0") not in ("", "0")
if _LOGGING:
    _log.setLevel(logging.INFO)
    if not _log.hasHandlers():
        _log.addHandler(logging.StreamHandler())


def execute(
    backend: Backend,
    stage: Stage,
    arrays: Sequence[Array],
    options: tuple[Any, ...],
    wants: tuple[Any, ...] = (),
) -> Sequence[Array]:
    """Return the stage's outputs. `arrays` are its inputs, then any `out` arrays."""
    options = stage.as_key(options)
    key: list[Hashable] = [backend, stage, options, wants]
    addresses = backend.fingerprint(arrays, key)
    program = recall(tuple(key)) or program_for(backend, stage, arrays, options, wants)
    return program(arrays, addresses)


def program_for(
    backend: Backend,
    stage: Stage,
    arrays: Sequence[Array],
    options: tuple[Any, ...],
    wants: tuple[Any, ...] = (),
) -> Program:
    """Find or make the program for a call's signature."""
    key: list[Hashable] = [backend, stage, stage.as_key(options), wants]
    addresses = backend.fingerprint(arrays, key)
    program = recall(tuple(key))
    if program is None:
        with stage.named_errors():
            views, index = _view_all(backend, stage, arrays, addresses)
            program = prepare(backend, stage, views, index, options, wants)
        remember(tuple(key), program)
    return program


def remember(key: Any, value: Any) -> None:
    """Add to the cache of programs, where adapters may keep their own faster ways to them."""
    _programs[key] = value
    while len(_programs) > MAX_PROGRAMS:
        _programs.popitem(last=False)  # one step, so threads need no lock


def _view_all(
    backend: Backend, stage: Stage, arrays: Sequence[Array], addresses: Sequence[int]
) -> tuple[list[View | None], int]:
    views: list[View | None] = [None] * len(arrays)
    places: dict[int, str] = {}
    for slot, (name, array) in enumerate(zip(stage.inputs + stage.outputs, arrays, strict=False)):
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
            f"{first} is on {_place(here)} but {second} is on {_place(there)}; move it there first"
        )
    return views, next(iter(places))


def _place(index: int) -> str:
    return "the CPU" if index == HOST else f"cuda:{index}"


def prepare(
    backend: Backend,
    stage: Stage,
    views: Sequence[View | None],
    index: int,
    options: tuple[Any, ...],
    wants: tuple[Any, ...],
) -> Program:
    """Check a signature, plan it and compile its kernels."""
    started = time.perf_counter()
    op, count = stage.op.with_options(options), len(stage.inputs)
    specs = stage.check(op, [Spec(v.shape, v.dtype) if v else None for v in views], wants)
    names = stage.inputs + stage.outputs
    given = {name: view for name, view in zip(names, views, strict=False) if view is not None}
    written = [name for name in stage.mutates + stage.outputs if name in given]
    guard = overlap.guard(stage.name, given, written, stage.aliases(op, wants))

    passed = len(views)
    views = [
        v if v is None or n in written else v.read_only()
        for n, v in zip(names, views, strict=False)
    ]
    views += [None] * (len(names) - len(views))
    made = {}
    for slot, spec in enumerate(specs, count):
        if spec is not None and views[slot] is None:
            views[slot] = View(spec.shape, spec.dtype, spec.strides, slot)
            made[slot] = spec

    if index == HOST:
        program, route = _on_host(backend, stage, op, wants, made, guard), ["NumPy"]
    else:
        for name, view in given.items():
            if view.size and view.phase % view.itemsize:
                raise ValueError(f"{name} must start at a multiple of {view.itemsize} bytes")
        plan = Plan(backend.device(index), op.name, len(names))
        (op.backward if stage.backward else op.forward)(plan, stage.names(views, wants))
        program = _on_device(backend, stage, plan, index, passed, made, guard)
        route = [s.variant.kernel.name if isinstance(s, Launch) else "cuBLAS" for s in plan.steps]
    if not _LOGGING:
        return program
    shapes = ", ".join(f"{name}={v.dtype}{list(v.shape)}" for name, v in given.items())
    line = f"{stage.name}({shapes}) on {_place(index)}: {', '.join(dict.fromkeys(route))}"
    _log.info("%s; planned and compiled in %.1f ms", line, 1e3 * (time.perf_counter() - started))
    return _logged(program, line)


def _logged(program: Program, line: str) -> Program:
    def run(arrays: Sequence[Array], addresses: list[int]) -> Sequence[Array]:
        _log.info("%s", line)
        return program(arrays, addresses)

    return run


_Made = dict[int, Spec]
"""The outputs to allocate, by slot."""
_Guard = Callable[[Sequence[int]], None] | None


def _on_host(
    backend: Backend, stage: Stage, op: Op, wants: Any, made: _Made, guard: _Guard
) -> Program:
    compute = op.backward_numpy if stage.backward else op.forward_numpy
    count, slots = len(stage.inputs), len(stage.inputs + stage.outputs)
    allocations = [(slot, backend.allocator(spec, HOST)) for slot, spec in made.items()]

    def run(arrays: Sequence[Array], addresses: list[int]) -> list[Array]:
        if guard:
            guard(addresses)
        buffers = [*arrays, *[None] * (slots - len(arrays))]
        for slot, allocate in allocations:
            buffers[slot] = allocate()
        views = [a if a is None else backend.to_numpy(a) for a in buffers]
        # NumPy can run out of memory between two writes, so inputs that are outputs are kept.
        outs = () if stage.backward else zip(views[count:], addresses[count:], strict=False)
        kept = [(v, v.copy()) for v, at in outs if v is not None and at in addresses[:count]]
        try:
            with np.errstate(all="ignore"), stage.named_errors():
                compute(stage.names(views, wants))
        except BaseException:
            for view, values in kept:
                view[...] = values
            raise
        return buffers[count:]

    return run


def _on_device(
    backend: Backend,
    stage: Stage,
    plan: Plan,
    index: int,
    passed: int,
    made: _Made,
    guard: _Guard,
) -> Program:
    device, name = plan.device, stage.op.name
    count, slots = len(stage.inputs), len(stage.inputs + stage.outputs)
    scratch = dict(enumerate(plan.scratch, slots + 1))
    allocations = [(at, backend.allocator(spec, index)) for at, spec in (made | scratch).items()]
    no_buffers: list[Array] = [None] * (slots - passed + 1 + len(scratch))
    no_addresses = [0] * (slots - passed) + [device.errors.address] + [0] * len(scratch)
    device.compile_together([step for step in plan.steps if isinstance(step, Launch)])
    steps: list[tuple[bool, Callable[[Any, int], None]]] = [
        (True, device.launcher(s)) if isinstance(s, Launch) else (False, backend.product(s, index))
        for s in plan.steps
    ]
    reports = stage.op.reads_indices and not stage.backward
    has_reported = device.errors.watcher(name)
    address, current_stream, enter = backend.address, backend.stream, device.enter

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
            for slot, allocate in allocations:
                buffers[slot] = buffer = allocate()
                addresses[slot] = address(buffer)
            for is_launch, step in steps:
                step(addresses if is_launch else buffers, stream)
            if scratch:
                backend.release(buffers[slots + 1 :], stream)
        finally:
            if switched:
                device.leave()
        return buffers[count:slots]

    only = plan.steps[0] if len(plan.steps) == 1 and not scratch else None
    if not (isinstance(only, Launch) and (binder := device.binder(only))):
        return run
    places = [*range(passed), *made]

    def bind(stream: int, *known: int) -> Callable[[], int]:
        addresses = [0] * slots + [device.errors.address]
        for slot, value in zip(places, known):  # noqa: B905 (the keyword costs time)
            addresses[slot] = value
        if guard:
            guard(addresses)
        launch = binder(addresses, stream)
        return (lambda: has_reported() or launch()) if reports else launch  # `run` then raises it

    allocators = {slot: backend.allocator_if_current(spec, index) for slot, spec in made.items()}
    return OneLaunch(backend, index, range(count, slots), allocators, bind, run).program(passed)
