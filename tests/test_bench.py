"""Every op is benchmarked, and the performance page shows what is stored."""

import pytest

from bench import benchmark, report, timing
from bench.__main__ import _measure
from bench.benchmark import RESULTS
from bench.suites import BENCHMARKS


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

    fixed, folder = Fixed(name="fixed", shape="", ops=("rms_norm",)), tmp_path / "results"
    monkeypatch.setattr(benchmark, "RESULTS", folder)  # a clone has no folder that is empty
    if writable:
        assert _measure(fixed, {})
        assert fixed.stored()["figures"] == {"ms": {benchmark.OURS: 0.125}}
        assert not fixed.stale()
    else:
        folder.touch()
        with pytest.raises(FileExistsError):
            _measure(fixed, {})
    assert "fixed: ms: 0.125" in capsys.readouterr().out
