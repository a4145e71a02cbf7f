"""Tells whether a stored result still describes the code.

A result keeps the calls that it made. Planned again for a stand-in card, they give machine code
and launch geometry, whose hash ignores comments and file names and needs no GPU.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np

from corekernels.adapters.torch import _dispatch
from corekernels.runtime import execute
from corekernels.runtime.backend import HOST
from corekernels.runtime.index_errors import FLAG_WORDS, ErrorFlags
from corekernels.runtime.op import OPS, Stage
from corekernels.runtime.plan import Device, Launch, Plan, Product
from corekernels.runtime.source import Variant
from corekernels.runtime.toolchain import compile_options
from corekernels.runtime.views import Spec, View

_HOPPER = 90


def _describe(
    stage: Stage, arch: int, views: Sequence[View | None], options: Any, wants: Any
) -> str:
    """One line of JSON. Arrays and options go by name, so that an op may gain more."""
    names = stage.inputs + stage.outputs
    given = zip(names, views, strict=False)
    arrays = {name: [v.dtype, v.shape, v.strides, v.phase] for name, v in given if v}
    named = vars(stage.op.with_options(options))
    return json.dumps([stage.op.name, stage.backward, arch, arrays, named, wants])


@contextmanager
def recording() -> Iterator[list[str]]:
    """Collect the distinct calls that are made inside. Those on the host count as on Hopper."""
    calls: list[str] = []
    prepare = execute.prepare

    def noting(backend: Any, stage: Stage, views: Any, index: int, *call: Any) -> Any:
        program = prepare(backend, stage, views, index, *call)
        arch = _HOPPER if index == HOST else backend.device(index).arch
        if (line := _describe(stage, arch, views, *call)) not in calls:
            calls.append(line)
        return program

    execute._programs.clear()
    _dispatch._latest.clear()
    with mock.patch.object(execute, "prepare", noting):
        yield calls


class _StandIn(Device):
    multiprocessors = 132

    def __init__(self, arch: int) -> None:
        self.arch, self.max_shared = arch, (227 if arch in (90, 100) else 99) * 1024
        self.errors = ErrorFlags(np.zeros(FLAG_WORDS, np.int64), 0, wait=lambda: None)

    def resident_blocks(self, launch: Launch) -> int:
        return self.multiprocessors * launch.variant.bounds[1]

    def map_encoder(self, tensor_map: Any) -> Callable[[int], bytes]:
        return lambda address: b""

    def launcher(self, launch: Launch) -> Callable[[Sequence[int], int], None]:
        return lambda addresses, stream: None


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _plan(line: str) -> Plan:
    name, backward, arch, arrays, options, wants = json.loads(line)
    op = OPS[name](**{option: _tuples(value) for option, value in options.items()})
    stage = op.backward_stage if backward else op.forward_stage
    wants = tuple(w and Spec(*w) for w in _tuples(wants)) if backward else tuple(wants)
    names = stage.inputs + stage.outputs
    views: list[View | None] = [None] * len(names)
    for array, described in arrays.items():
        dtype, shape, strides, phase = _tuples(described)
        view = View(shape, dtype, strides, names.index(array), phase=phase)
        views[view.slot] = replace(view, writable=array in stage.mutates + stage.outputs)
    specs = stage.check(op, [v and Spec(v.shape, v.dtype) for v in views], wants)
    for slot, spec in enumerate(specs, len(stage.inputs)):
        views[slot] = views[slot] or (spec and View(spec.shape, spec.dtype, spec.strides, slot))
    plan = Plan(_StandIn(arch), name, len(names))
    (op.backward if backward else op.forward)(plan, stage.names(views, wants))
    return plan


@functools.cache
def _machine_code(variant: Variant, arch: int) -> str:
    nvrtc = importlib.import_module("cupy_backends.cuda.libs.nvrtc")
    options = compile_options(arch)
    program = nvrtc.createProgram(variant.source().replace(variant.symbol, "entry"), "", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return hashlib.sha256(nvrtc.getCUBIN(program)).hexdigest()
    finally:
        nvrtc.destroyProgram(program)


def _step(step: Launch | Product, arch: int) -> Any:
    if isinstance(step, Product):
        return [(v.dtype, v.shape, v.strides) for v in (step.a, step.b, step.out)]
    code = _machine_code(step.variant, arch)
    return code, step.blocks, step.threads, step.shared, step.cluster, step.overlap


def of(calls: Sequence[str]) -> str:
    """The hash of all that these calls would launch today."""
    steps = [(step, plan.device.arch) for plan in map(_plan, calls) for step in plan.steps]
    variants = {(step.variant, arch) for step, arch in steps if isinstance(step, Launch)}
    with ThreadPoolExecutor() as pool:  # NVRTC runs without the interpreter's lock
        list(pool.map(lambda each: _machine_code(*each), variants))
    return hashlib.sha256(repr([_step(*each) for each in steps]).encode()).hexdigest()[:16]
