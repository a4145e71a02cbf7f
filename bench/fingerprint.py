"""Tells whether a stored result still describes the code.

A result keeps the calls that it made. Planned again for a stand-in card, they give machine code
and launch geometry, whose hash ignores comments and file names and needs no GPU.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import importlib
import json
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from corekernels.adapters.torch import _dispatch
from corekernels.ops.moe.deferred import DeferredAdamW, DeferringBackward, DeferringMoe, Gradient
from corekernels.ops.shared.chain import Chain, Step, chain
from corekernels.ops.shared.fp8 import KEPT, keeping_casts
from corekernels.runtime import execute
from corekernels.runtime.backend import HOST
from corekernels.runtime.index_errors import FLAG_WORDS, ErrorFlags
from corekernels.runtime.lists import stage_for
from corekernels.runtime.op import OPS, Op, Stage
from corekernels.runtime.plan import Device, Launch, Launcher, Multiplier, Plan, Product
from corekernels.runtime.programs import described
from corekernels.runtime.source import Variant
from corekernels.runtime.toolchain import compile_options, nvrtc_version
from corekernels.runtime.views import Spec, View

_HOPPER = 90
_EXECUTES = 4  # ELF's SHF_EXECINSTR
_PRIVATE = {op.__name__: op for op in (DeferringMoe, DeferringBackward, Gradient, DeferredAdamW)}


def _describe(
    stage: Stage, arch: int, views: Sequence[View | None], options: Any, wants: Any
) -> str:
    """One line of JSON. Arrays and options go by name, so that an op may gain more."""
    names = stage.inputs + stage.outputs
    given = zip(names, views, strict=False)
    arrays = {name: [v.dtype, v.shape, v.strides, v.phase] for name, v in given if v}
    named = vars(stage.op.with_options(options))
    op: Any = stage.op.__name__ if stage.op in _PRIVATE.values() else stage.op.name
    if issubclass(stage.op, Chain):
        op = [[[s.op.name, vars(s.op), *s[1:]] for s in stage.op.steps], stage.op.results]
    return json.dumps([op, stage.backward, arch, arrays, named, wants])


@contextmanager
def recording() -> Iterator[list[str]]:
    """Collect the distinct calls that are made inside. Those on the host count as on Hopper."""
    calls: list[str] = []
    new_program = execute._new_program

    def noting(key: Any, arrays: Any, addresses: Any) -> Any:
        program, (backend, stage, *call) = new_program(key, arrays, addresses), key[:4]
        views, index = execute.views_of(backend, stage, arrays, addresses)
        arch = _HOPPER if index == HOST else backend.device(index).arch
        if (line := _describe(stage, arch, views, *call)) not in calls:
            calls.append(line)
        return program

    execute.forget()
    _dispatch._latest.clear()
    with mock.patch.object(execute, "_new_program", noting):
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

    def multiplier(self, product: Product) -> Multiplier:
        return lambda addresses, workspace, stream, tf32: None

    def launcher(self, launch: Launch) -> Launcher:
        return lambda blocks, arguments, stream: None


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _op(name: Any, options: dict[str, Any], wires: Sequence[Sequence[str]] = ()) -> Op:
    """A chain has its steps and results in place of a name."""
    if isinstance(name, str):
        kind: Any = (OPS | _PRIVATE)[name]
        kind = keeping_casts(kind) if any(own.endswith(KEPT) for own, _ in wires) else kind
        op: Op = kind(**{option: _tuples(value) for option, value in options.items()})
        return op
    steps = (Step(_op(*each[:3]), *_tuples(each[2:])) for each in name[0])
    return chain(tuple(steps), tuple(name[1]))()


def _plan(line: str) -> Plan:
    name, backward, arch, arrays, options, wants = json.loads(line)
    op = _op(name, options)
    stage = op.backward_stage if backward else op.forward_stage
    if arrays.keys() & op.onto_stage.mutates:
        stage = op.onto_stage
    if op.lists:
        counts = collections.Counter(name.partition("[")[0] for name in arrays)
        lengths = tuple(counts.get(name) for name in op.lists)
        stage = stage_for(type(op), lengths)  # type: ignore[arg-type]
    wants = tuple(w and Spec(*w) for w in _tuples(wants)) if backward else tuple(wants)
    names = stage.inputs + stage.outputs
    views: list[View | None] = [None] * len(names)
    for array, layout in arrays.items():
        (dtype, shape, strides, phase), slot = _tuples(layout), names.index(array)
        views[slot] = View(shape, dtype, strides, slot, phase=phase)
    plan = Plan(_StandIn(arch), op.name, len(names))
    views, _ = described(stage, op, views, wants, plan.device)
    plan.record(op.backward if backward else op.forward, stage.names(views, wants))
    return plan


def _instructions(cubin: bytes) -> bytes:
    """The executable sections. The others list every named constant, whether it is used or not."""
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 40)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + at * size) for at in range(count))
    return b"".join(cubin[at : at + length] for flags, at, length in sections if flags & _EXECUTES)


@functools.cache
def _machine_code(variant: Variant, arch: int) -> str:
    nvrtc = importlib.import_module("cupy_backends.cuda.libs.nvrtc")
    options = compile_options(arch)
    program = nvrtc.createProgram(variant.source().replace(variant.symbol, "entry"), "", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return hashlib.sha256(_instructions(nvrtc.getCUBIN(program))).hexdigest()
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
    nvrtc_version()  # loads it; if threads do, one may compile before the builtins are there
    with ThreadPoolExecutor() as pool:  # NVRTC runs without the interpreter's lock
        list(pool.map(lambda each: _machine_code(*each), variants))
    return hashlib.sha256(repr([_step(*each) for each in steps]).encode()).hexdigest()[:16]


def apart(calls: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """`of` for each benchmark's calls up to a failure, in a process where no peer has run.

    NVRTC keeps some options that cuDNN gives it, and from then on makes other instructions.
    """
    command, root = [sys.executable, "-m", __name__], Path(__file__).parent.parent
    done = subprocess.run(
        command, input=json.dumps(calls), stdout=subprocess.PIPE, text=True, cwd=root
    )
    return dict(map(str.split, done.stdout.splitlines()))


if __name__ == "__main__":
    importlib.import_module("bench.suites")  # which declares an op of its own
    for benchmark, own in json.load(sys.stdin).items():
        print(benchmark, of(own))
