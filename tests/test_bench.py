"""Every op is benchmarked, and the performance page shows what is stored."""

from bench import report, timing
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
