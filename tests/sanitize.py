"""Runs the sweep under each tool of compute-sanitizer: `python -m tests.sanitize [OP...]`.

CuPy's memory pool is off, so that an overrun leaves its allocation and shows.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np

from corekernels.runtime.driver import CudaDevice
from corekernels.runtime.views import numpy_dtype
from tests.cases import CASES
from tests.cases.attention import ONE_PASS
from tests.cases.optimizers import LIST_CALLS
from tests.harness import run, small_card
from tests.targets import TARGETS

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
FINISHED = "all cases have run"


def plain_product(device, product):
    """Stands in for cuBLAS, whose Hopper kernels upset the tools.

    racecheck reports hazards inside them, or crashes if told to skip them, and initcheck takes
    their results for unwritten memory.
    """

    import cupy

    def window(address, view):
        memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, 0, None), 0)
        flat = cupy.ndarray((1,), numpy_dtype(view.dtype), memory)
        return TARGETS["cupy"].window(flat, view.shape, view.offset, view.strides)

    def multiply(addresses, workspace, stream, tf32):
        a, b, out = (window(addresses[v.slot], v) for v in (product.a, product.b, product.out))
        result = product.alpha * (a.astype("float32")[:, :, None] * b.astype("float32")).sum(1)
        if product.beta:
            result += product.beta * out.astype("float32")
        out[...] = result.astype(out.dtype)

    return multiply


def run_cases(ops, part, parts):
    import cupy

    CudaDevice.multiplier = plain_product
    cupy.cuda.set_allocator(None)
    sweep = [(case, dtype) for case in CASES if case.op in ops for dtype in case.dtypes]
    for case, dtype in sweep[part::parts]:
        print(f"case {case}-{dtype}", flush=True)
        with small_card() if any(case is each for each in ONE_PASS) else nullcontext():
            run(case, case.values(dtype), TARGETS["cupy"])
    for op in [op for op in LIST_CALLS if op in ops][part::parts]:
        print(f"case {op}", flush=True)
        LIST_CALLS[op](
            lambda shape, dtype: TARGETS["cupy"].put(np.zeros(shape, numpy_dtype(dtype)))
        )
    cupy.cuda.Device().synchronize()
    print(FINISHED, flush=True)


def first_reports(lines):
    """Each case's first lines of output, so that a loud case can't hide the others."""
    sections = [[]]
    for line in lines:
        if line.startswith("case "):
            sections.append([])
        sections[-1].append(line)
    return [line for section in sections if len(section) > 1 for line in section[:40]]


def only_lookups_failed(lines):
    """cuda.bindings asks the driver for all functions that it knows, and may know newer ones."""
    lookups = sum("Program hit" in line and "to cuGetProcAddress" in line for line in lines)
    return lookups > 0 and f"========= ERROR SUMMARY: {lookups} error{'s' * (lookups > 1)}" in lines


def sanitize(tool, ops, part, parts):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--print-limit", "100000", "--show-backtrace", "device"]
    program = [
        sys.executable,
        "-m",
        "tests.sanitize",
        *ops,
        "--part",
        str(part),
        "--parts",
        str(parts),
    ]
    done = subprocess.run([*command, *program], text=True, capture_output=True)
    lines = (done.stdout + done.stderr).splitlines()
    cases = sum(line.startswith("case ") for line in lines)
    failed = done.returncode and not (FINISHED in lines and only_lookups_failed(lines))
    print(f"{tool} {part + 1}/{parts}: {cases} cases, {'FAILED' if failed else 'clean'}")
    if failed:
        print(*first_reports(lines), sep="\n")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="by default all")
    parser.add_argument(
        "--parts",
        type=int,
        default=max(1, os.cpu_count() // len(TOOLS)),
        help="processes for each tool",
    )
    parser.add_argument("--part", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    known = {*(case.op for case in CASES), *LIST_CALLS}
    if unknown := set(args.ops) - known:
        parser.error(f"no such op: {', '.join(sorted(unknown))}")
    ops = args.ops or sorted(known)
    if args.part is not None:
        return run_cases(ops, args.part, args.parts)
    jobs = [(tool, ops, part, args.parts) for tool in TOOLS for part in range(args.parts)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        return int(any(list(pool.map(lambda job: sanitize(*job), jobs))))


if __name__ == "__main__":
    sys.exit(main())
