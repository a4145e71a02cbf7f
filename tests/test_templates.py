"""A signature that a template binds launches exactly what planning it afresh would."""

import contextlib
import dataclasses
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import corekernels as ck
from corekernels.adapters._arrays import register_runner
from corekernels.runtime import execute, templates
from corekernels.runtime.backend import Backend
from corekernels.runtime.phantom import Phantom
from corekernels.runtime.tracing import Trace, example
from corekernels.runtime.views import Spec, View, ceil_div, dtype_name, next_power_of_two
from tests.cases import CASES
from tests.emulator import Emulator
from tests.harness import strided
from tests.planning import OP_BENCHMARKS, Recorder, plan


@dataclasses.dataclass
class Blank:
    """An array with no memory."""

    shape: tuple
    dtype: str
    strides: tuple


class Diary(Emulator, Backend):
    """A device and its array library, which only note what they are asked to do."""

    multiprocessors = 132

    def __init__(self):
        super().__init__(90)
        self.notes = []

    def fingerprint(self, arrays, key):
        for a in arrays:
            key += [None] if a is None else (a.shape, a.strides, a.dtype, self.arch, 0)
        return [at + 1 << 40 for at in range(len(arrays))]

    def view(self, array):
        return View(array.shape, array.dtype, array.strides), 0

    def allocator(self, dtype, order, index):
        def allocate(shape, strides):
            self.notes.append(array := Blank(shape, dtype, strides))
            return array

        return allocate

    def address(self, array):
        return len(self.notes) << 50

    def device(self, index):
        return self

    def stream(self, index):
        return 0

    def resident_blocks(self, launch):
        return self.multiprocessors * launch.variant.bounds[1]

    def launcher(self, launch):
        fixed = launch.variant, launch.threads, launch.shared, launch.cluster
        return lambda *rest: self.notes.append((fixed, rest))

    def multiplier(self, product):
        return lambda *call: self.notes.append(product)


DIARY = Diary()
register_runner(Blank, lambda *call: execute.execute(DIARY, *call))


def noted(op, arrays, options, wrt=None):
    DIARY.notes = []
    try:
        plan(op, arrays, options, backward=True, wrt=wrt)
    except (TypeError, ValueError) as error:
        DIARY.notes.append(str(error))
    return DIARY.notes


def variations(case):
    """The case with one size changed wherever it occurs, or with other numbers for its options."""

    def arrays(old=None, new=None):
        shapes = {n: tuple(new if s == old else s for s in i.shape) for n, i in case.inputs.items()}
        return {
            n: Blank(shapes[n], i.dtype or case.dtypes[0], strided(shapes[n], i.layout)[2])
            for n, i in case.inputs.items()
        }

    yield arrays(), case.options
    for size in dict.fromkeys(next(iter(case.inputs.values())).shape):
        for new in (size + 8, size + 16, size + 1, 1):
            yield arrays(size, new), case.options
    for factor in (0.5, 0.25, 0, -1):
        yield arrays(), {n: v * factor if type(v) is float else v for n, v in case.options.items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_a_bound_signature_runs_or_is_refused_as_a_planned_one(op, forget_programs, monkeypatch):
    for case in (case for case in CASES if case.op == op):
        monkeypatch.setattr(DIARY, "arch", case.arch)
        found = []
        for off in (contextlib.nullcontext(), mock.patch.object(templates, "variables_for")):
            forget_programs()
            with off as variables_for:
                if variables_for:
                    variables_for.return_value = frozenset()
                found.append([noted(op, *each, case.wrt) for each in variations(case)])
        assert found[0] == found[1], case


class Batches(NamedTuple):
    benchmark: str
    axis: int
    """Of the first input: the size that changes, in every input that has it."""
    options: dict = {}


REAL = [
    Batches("rms_norm", 0, {"eps": 1e-5}),
    Batches("fused_add_rms_norm", 0),
    Batches("layer_norm", 0),
    Batches("swiglu", 0),
    Batches("rope", 2),
    Batches("cross_entropy", 0, {"divisor": 1000}),
    Batches("fused_linear_cross_entropy_2048", 0, {"divisor": 1000}),
    Batches("attention_prefill", 1),
    Batches("moe_prefill", 0),
]


@pytest.mark.parametrize("batches", REAL, ids=lambda batches: batches.benchmark)
def test_a_batch_of_a_new_size_is_not_planned(batches, forget_programs, monkeypatch):
    benchmark = OP_BENCHMARKS[batches.benchmark]
    with torch.device("meta"):
        tensors = benchmark.inputs()
    size = next(iter(tensors.values())).shape[batches.axis]

    def call(fewer):
        arrays = {}
        for name, t in tensors.items():
            rows = range(0 if name.endswith("weight") else max(t.ndim - 1, 1))
            shape = [n - fewer * (n == size and at in rows) for at, n in enumerate(t.shape)]
            order = tuple(sorted(range(t.ndim), key=lambda axis: -t.stride(axis)))
            spec = Spec(tuple(shape), dtype_name(t.dtype), order)
            arrays[name] = Blank(spec.shape, spec.dtype, spec.strides)
        options = {name: value + type(value)(fewer) for name, value in batches.options.items()}
        plan(benchmark.op, arrays, benchmark.options | options, backward=True)

    for fewer in (1, 2):
        call(fewer)
    monkeypatch.setattr(execute, "_plan", None)
    for fewer in (3, 13, 29):
        call(fewer)


def _blank(*shape, dtype="bfloat16"):
    return Blank(shape, dtype, Spec(shape, dtype).strides)


def _loss(tokens):
    arrays = {"x": _blank(tokens, 1024), "weight": _blank(151936, 1024)}
    return "fused_linear_cross_entropy", arrays | {"target": _blank(tokens, dtype="int64")}


def _packed_attention(tokens):
    arrays = {name: _blank(1, tokens, 16 if name == "q" else 8, 128) for name in "qkv"}
    return "attention", arrays | {"cu_seqlens": _blank(11, dtype="int64")}


@pytest.mark.parametrize(
    ("call", "sizes"),
    [(_loss, range(6200, 8192, 171)), (_packed_attention, range(3300, 6200, 217))],
)
def test_one_template_serves_a_padded_models_batches(call, sizes, forget_programs, monkeypatch):
    """The first two are far apart, so that the height of the loss's chunks differs too."""
    for at, tokens in enumerate([sizes[-1], *sizes[:-1]]):
        if at == 2:
            monkeypatch.setattr(execute, "_plan", None)
        plan(*call(tokens), {}, backward=True)


def _arithmetic(n, m):
    rounded = ceil_div(n, 8) * 8 - (m % 3 << 1) + math.prod((n, m, 2))
    return max(rounded, 50), next_power_of_two(n), n / m, (0,) * (m % 2), -abs(n - m) | 0


@given(*[st.tuples(st.integers(0, 12), st.integers(1, 4))] * 2)
def test_a_trace_repeats_the_arithmetic_or_declines(first, second):
    trace = Trace()
    result = _arithmetic(*(trace.result(f"key[{at}]", n) for at, n in enumerate(first)))
    again = trace.function(result)
    assert tuple(map(example, result)) == again(first) == _arithmetic(*first)
    assert again(second) in (None, _arithmetic(*second))
    assert again((1, 0)) is None


def test_a_plans_kernels_compile_together_and_its_grids_follow_what_they_need():
    class Slow(Recorder):
        compiled = frozenset()

        def has_compiled(self, variant):
            return variant in self.compiled

        def compile_together(self, launches):
            self.compiled |= {launch.variant for launch in launches}

        def resident_blocks(self, launch):
            assert self.has_compiled(launch.variant)
            return 6

    device = Slow(90)
    x, weight = Phantom(device, (8192, 2048), "bfloat16"), Phantom(device, (8192, 2048), "bfloat16")
    ck.gated_mlp(x, weight, weight, Phantom(device, (2048, 8192), "bfloat16"))
    assert [launch.blocks for launch in device.launches] == [6]
