"""The first call of a process, with an empty kernel cache and with a full one."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

import numpy as np

import corekernels
from bench.benchmark import OURS, Benchmark, Result

_PROGRAM = """
import time, cupy, numpy, corekernels
x = cupy.asarray(numpy.ones((4, 4096), "float16"))
started = time.perf_counter()
corekernels.rms_norm(x, x[0]).get()
print(time.perf_counter() - started)
"""


class ColdStart(Benchmark):
    def prepare(self) -> None:
        x = np.ones((4, 4096), "float16")
        corekernels.rms_norm(x, x[0])

    def measure(self) -> Result:
        result = Result()
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            for quantity in ("empty cache, s", "second process, s"):
                printed = subprocess.check_output([sys.executable, "-c", _PROGRAM], env=environment)
                result.figures[quantity] = {OURS: float(printed)}
        result.goal("empty cache, s", result.figures["empty cache, s"][OURS], 1)
        return result


BENCHMARKS = [ColdStart(name="first_call", shape="rms_norm, 4 x 4096", section="Per call")]
