"""Finds the kernels that the cases and benchmarks launch, without running any.

`python -m tests.planning FOLDER ARCH...` writes each kernel's source into FOLDER/ARCH, for
`tests.nvrtc`. With `--all` it writes every variant in the sweep.
`python -m tests.planning --registers NAME...` prints what those benchmarks' kernels use.
"""

import contextlib
import functools
import re
import sys
from pathlib import Path

import torch

from bench.op_benchmark import OpBenchmark
from bench.suites import BENCHMARKS
from corekernels.runtime.op import OPS
from corekernels.runtime.phantom import Phantom
from corekernels.runtime.source import PACKAGE
from corekernels.runtime.views import dtype_name
from tests.cases import CASES
from tests.cases.attention import ONE_PASS
from tests.cases.optimizers import HOPPER_LIST_CALLS, LIST_CALLS
from tests.emulator import Emulator
from tests.harness import as_tuple, function, strided
from tests.nvrtc import compile_source

KERNELS = sorted(
    name
    for file in PACKAGE.rglob("*.cu")
    for name in re.findall(r"^KERNEL\((\w+)\)", file.read_text(), re.M)
)


class Recorder(Emulator):
    multiprocessors = 132

    def __init__(self, arch):
        super().__init__(arch)
        self.launches = []

    def launcher(self, launch):
        self.launches.append(launch)


def plan(name, arrays, options, backward, wrt=None):
    op = OPS[name]
    if not (backward and op.differentiable):
        function(name)(**arrays, **options)
        return
    found, saved = function(name, "_forward")(**arrays, **options, wrt=wrt)
    function(name, "_backward")(saved, *as_tuple(found)[: len(op.forward_stage.carriers)])


def plan_case(case, dtype, device):
    arrays = {
        name: Phantom(device, i.shape, i.dtype or dtype, strided(i.shape, i.layout)[2])
        for name, i in case.inputs.items()
    }
    plan(case.op, arrays, case.options, backward=True, wrt=case.wrt)


def emulated_variants(runs):
    """The (variant, arch) that the emulator needs for each (case, dtype)."""
    found = []
    for case, dtype in runs:
        device = Recorder(case.arch)
        device.multiprocessors = Emulator.multiprocessors
        with contextlib.suppress(Exception):  # the case's own test reports it
            plan_case(case, dtype, device)
        found += [(launch.variant, case.arch) for launch in device.launches]
    return list(dict.fromkeys(found))


@functools.cache
def case_variants(arch=None):
    """For each kernel, its variants in the sweep: on `arch`, or as each case is emulated."""
    variants, devices = {}, []
    for case in CASES:
        if case.options.get("fp8") and arch not in (None, 90):
            continue
        for dtype in case.dtypes[::-1]:
            devices.append(device := Recorder(arch or case.arch))
            plan_case(case, dtype, device)
    for op, calls in LIST_CALLS.items():
        if op in HOPPER_LIST_CALLS and arch not in (None, 90):
            continue
        devices.append(device := Recorder(arch or 90))
        calls(functools.partial(Phantom, device))
    for launch in (launch for device in devices for launch in device.launches):
        variants.setdefault(launch.variant.kernel.name, {})[launch.variant] = None
    return {name: list(found) for name, found in variants.items()}


def benchmark_launches(benchmark, arch=90):
    """One launch of each variant that a benchmark uses."""
    device = Recorder(arch)
    with torch.device("meta"):
        tensors = benchmark.inputs()
    arrays = {
        n: Phantom(device, tuple(t.shape), dtype_name(t.dtype), t.stride())
        for n, t in tensors.items()
    }
    for backward in sorted({False, benchmark.backward}):
        plan(benchmark.op, arrays, benchmark.options, backward)
    return list({launch.variant: launch for launch in device.launches}.values())


OP_BENCHMARKS = {name: b for name, b in BENCHMARKS.items() if isinstance(b, OpBenchmark)}


@functools.cache
def launches_of(name):
    return benchmark_launches(OP_BENCHMARKS[name])


if __name__ == "__main__":
    if sys.argv[1] == "--registers":
        for name in sys.argv[2:]:
            for launch in benchmark_launches(OP_BENCHMARKS[name]):
                _, warnings, spilled, registers = compile_source(launch.variant.source(), 90)
                print(
                    f"{name}: {launch.variant.kernel.name} <<<{launch.blocks}, {launch.threads}>>> "
                    f"{registers} registers, {spilled} bytes spilled, {launch.shared} shared",
                    *warnings,
                )
    else:
        folder, *archs = (word for word in sys.argv[1:] if word != "--all")
        for arch in archs:
            Path(folder, arch).mkdir(parents=True, exist_ok=True)
            for name, variants in case_variants(int(arch)).items():
                for at, variant in enumerate(variants if "--all" in sys.argv else variants[:1]):
                    Path(folder, arch, f"{name}-{at}.cu").write_text(variant.source())
            for case in ONE_PASS if arch == "90" else ():  # which only a small card takes so
                *_, (backward, _) = emulated_variants([(case, "bfloat16")])
                Path(folder, arch, f"{case}.cu").write_text(backward.source())
