"""The benchmarks store what they measure, and the performance page shows what is stored."""

import json
import os
import subprocess
import sys

import pytest

from bench import benchmark, fingerprint, report, timing
from bench.benchmark import RESULTS
from bench.suites import BENCHMARKS
from bench.workers import _measure, _stamp
from tests.models import batch, step, twins


def test_the_page_is_up_to_date():
    assert (report.DOCS / "performance.md").read_text() == report.page(), (
        "run python -m bench --report"
    )


def test_every_stored_result_has_a_benchmark():
    assert {path.stem for path in RESULTS.glob("*.json")} <= set(BENCHMARKS)


def test_overlapping_kernels_count_once_and_gaps_not_at_all():
    assert (
        timing._busy_ms(
            [
                (0, 4_000_000),
                (1_000_000, 2_000_000),
                (3_000_000, 5_000_000),
                (9_000_000, 10_000_000),
            ]
        )
        == 6
    )


@pytest.mark.parametrize("writable", [True, False])
def test_a_measurement_is_never_lost(writable, tmp_path, monkeypatch, capsys):
    class Fixed(benchmark.Benchmark):
        def measure(self):
            return benchmark.Result({"ms": {benchmark.OURS: 0.125}})

    fixed, folder = Fixed(name="fixed", shape=""), tmp_path / "results"
    monkeypatch.setattr(benchmark, "RESULTS", folder)  # a clone has no folder that is empty
    if writable:
        assert _measure(fixed, fixed.measure, _stamp([]))
        assert fixed.stored()["figures"] == {"ms": {benchmark.OURS: 0.125}}
        assert not fixed.stale()
    else:
        folder.touch()
        with pytest.raises(FileExistsError):
            _measure(fixed, fixed.measure, _stamp([]))
    assert "ms: corekernels 0.125" in capsys.readouterr().out


# Python runs this at the start of the command and of each of its workers.
WITHOUT_A_GPU = """
import gc, os, pathlib, signal, sys, types
gc.disable()
import torch
suites = sys.modules["bench.suites"] = types.SimpleNamespace(BENCHMARKS={})  # slow to import
from bench import benchmark, report, workers
gc.freeze()

class Fixed(benchmark.Benchmark):
    def measure(self):
        return benchmark.Result({"ms": {benchmark.OURS: float(self.shape)}})

class BesideAPeer(Fixed):
    def prepare(self):
        import corekernels as ck
        from tests.nvrtc import _compile

        flags = "-Xnvvm -Xopt -Xnvvm -do-base-address-strength-reduce=0"  # one of cuDNN's
        _compile("__global__ void peer() {}", ("-arch=sm_90", *flags.split()))
        ck.attention(*(torch.zeros(32, n, 1, 128).bfloat16() for n in (1, 512, 512)))

class Killed(benchmark.Benchmark):
    def prepare(self):
        os.kill(os.getpid(), signal.SIGKILL)

suites.BENCHMARKS["killed"] = Killed(name="killed", shape="")
torch.cuda.is_available = lambda: True
workers._environment, report.write = dict, lambda: print("reported")
benchmark.RESULTS = pathlib.Path(__file__).parent
suites.BENCHMARKS["toy_b"] = BesideAPeer(name="toy_b", shape="2")
for name, shape in (("toy_a", "0.5"), ("toy_broken", "?")):
    suites.BENCHMARKS[name] = Fixed(name=name, shape=shape)
"""


def run_command(folder, *names):
    # multiprocessing also starts a tracker of resources, which needs none of it.
    start = f"import sys\nif 'resource_tracker' not in sys.orig_argv[-1]: exec({WITHOUT_A_GPU!r})"
    (folder / "sitecustomize.py").write_text(start)
    paths = os.pathsep.join([str(folder), str(report.DOCS.parent), *sys.path])
    return subprocess.run(
        [sys.executable, "-m", "bench", *names, "--jobs", "2"],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )


def test_the_command_ends_when_a_worker_is_killed(tmp_path):
    done = run_command(tmp_path, "killed", "toy_a")
    assert "A worker died with exit code -9" in done.stdout, done.stderr
    assert done.returncode == 1


def test_the_command_stores_what_its_workers_measure_and_fails_if_one_does(tmp_path):
    done = run_command(tmp_path, "toy_*")

    stored = {p.stem: json.loads(p.read_text())["figures"]["ms"] for p in tmp_path.glob("*.json")}
    assert stored == {"toy_a": {benchmark.OURS: 0.5}, "toy_b": {benchmark.OURS: 2}}, done.stderr
    assert "toy_broken FAILED" in done.stdout and "reported" in done.stdout
    assert done.returncode == 1
    stamp = json.loads((tmp_path / "toy_b.json").read_text())
    assert stamp["calls"] and stamp["code"] == fingerprint.of(stamp["calls"])


def test_the_calls_of_a_patched_model_can_be_planned_again():
    patched = twins("qwen3")[0]
    with fingerprint.recording() as calls:
        step(patched, batch())
    plans = [fingerprint._plan(line) for line in calls]
    assert max(len(plan.steps) for plan in plans) > 15  # a whole layer's
