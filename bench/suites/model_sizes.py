"""A sample of real models' sizes, so that nothing is tuned to the main shapes alone."""

from __future__ import annotations

from dataclasses import replace

from bench.op_benchmark import OpBenchmark

from . import cross_entropy, training


def _sampled(benchmark: OpBenchmark) -> OpBenchmark:
    """Its only goal is to keep up with the best peer."""
    return replace(
        benchmark, section="Real models' sizes", limits={}, beat_peers=True, scratch_mib=None
    )


_NORMS = ((65536, 896), (16384, 2880), (8192, 7168), (1, 5120))
_HEADS = ((4096, 896, 151936), (4096, 2880, 50257), (4096, 5120, 32000), (1024, 7168, 262144))

BENCHMARKS = [
    *(_sampled(training.norm(f"rms_norm_{rows}x{cols}", rows, cols)) for rows, cols in _NORMS),
    *(_sampled(cross_entropy.fused("x".join(map(str, sizes)), sizes, {})) for sizes in _HEADS),
]
