"""Each module here lists BENCHMARKS. Peers are imported only when they are called."""

import importlib
import pkgutil

from bench.benchmark import Benchmark

BENCHMARKS: dict[str, Benchmark] = {
    benchmark.name: benchmark
    for module in pkgutil.iter_modules(__path__)
    for benchmark in importlib.import_module(f"{__name__}.{module.name}").BENCHMARKS
}
