"""Shows bench/results: in full on the terminal, and in short in docs/performance.md."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .benchmark import COPY, OURS
from .jobs import job as jobs
from .jobs.trainee import KINDS
from .suites import BENCHMARKS

DOCS = Path(__file__).parent.parent / "docs"
FIGURES = "<!-- `python -m bench --report` writes from here to the heading Method. -->\n"
METHOD = "\n## Method\n"
_TABLED = ("Bound by memory", "Bound by arithmetic", "Generating text", "FP8")
"""The sections whose benchmarks have a row in the table of ops."""

Stored = dict[str, Any]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def _results() -> dict[str, Stored]:
    return {name: stored for name, b in BENCHMARKS.items() if (stored := b.stored())}


def _missed(stored: Stored) -> list[dict[str, Any]]:
    return [goal for goal in stored["goals"] if not goal["value"] <= goal["limit"]]


def _goal(goal: Mapping[str, Any]) -> str:
    """With five digits, or a narrow miss would read as equal."""
    return f"{goal['what']} {goal['value']:.5g} (goal {goal['limit']:.4g})"


def summary(name: str, stored: Stored) -> str:
    lines = [f"{name}: {BENCHMARKS[name].shape}" if name in BENCHMARKS else name]
    for quantity, values in stored["figures"].items():
        lines.append(f"{quantity}: " + ", ".join(f"{n} {_number(v)}" for n, v in values.items()))
    lines += [("MISSED " if g in _missed(stored) else "met ") + _goal(g) for g in stored["goals"]]
    lines += [f"{peer} failed: {why}" for peer, why in stored["failed"].items()]
    return "\n  ".join(lines)


def details(name: str) -> str:
    if not (stored := BENCHMARKS[name].stored()):
        return f"{name}: no stored result"
    rest = {"card": stored["card"], "versions": stored["versions"], **stored["details"]}
    lines = (f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in rest.items())
    return "\n  ".join([summary(name, stored), *lines])


def _table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    heads = list(heads)
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))


def _score_row(job: jobs.Job, stored: Stored) -> list[str]:
    times, memory = (stored["figures"][quantity] for quantity in (jobs.STEP, jobs.MEMORY))
    best = jobs.best_peer(times)
    if best not in times:
        return [f"`{job.name}`", job.shape, "all failed", "", ""]
    speed = f"**{times[best] / times[OURS]:.2f}x** ({job.speed:g}x)"
    peak = f"{memory[OURS] / memory[best]:.2f}x ({job.memory:g}x)"
    return [f"`{job.name}`", job.shape, best, speed, peak]


def _contender_rows(name: str, stored: Stored, quantities: list[str]) -> Iterator[list[str]]:
    figures, label = stored["figures"], f"`{name}`"
    for who in figures[jobs.STEP]:
        cells = [who, *(_number(figures.get(q, {}).get(who)) for q in quantities)]
        yield [label, *(f"**{cell}**" if who == OURS and cell else cell for cell in cells)]
        label = ""
    for who, why in stored["failed"].items():
        yield ["", f"{who} failed: {why}", *[""] * len(quantities)]


def _jobs(found: Mapping[str, Stored]) -> list[str]:
    own = [(b, found[n]) for n, b in BENCHMARKS.items() if n in found and isinstance(b, jobs.Job)]
    totals = [jobs.STEP, jobs.TOKENS, jobs.SHARE, jobs.MEMORY, jobs.FIRST]
    quantities = [*totals, *(f"{kind}, ms" for kind in KINDS)]
    scores = ("Job", "Model and batch", "Best peer", "Our speed (goal)", "Our memory (goal)")
    rows = [row for job, stored in own for row in _contender_rows(job.name, stored, quantities)]
    return [
        "## Whole jobs",
        _table(scores, [_score_row(*each) for each in own]),
        "The last five columns say where the GPU's time goes in a step.",
        _table(["Job", "Contender", *totals, *KINDS], rows),
    ]


def _best_peer(values: Mapping[str, float], name: str) -> str | None:
    rivals = set(values) - {OURS, COPY, *getattr(BENCHMARKS[name], "baselines", ())}
    return min(sorted(rivals), key=values.__getitem__, default=None)


def _op_row(name: str, stored: Stored) -> list[str]:
    quantity, values = next(iter(stored["figures"].items()))
    best, ours = _best_peer(values, name), values[OURS]
    peer = [f"{best} {_number(values[best])}", f"{values[best] / ours:.2f}x"] if best else ["", ""]
    timed = quantity.replace("forward and backward", "both").removesuffix(", ms")
    shape = BENCHMARKS[name].shape
    return [f"`{name}`", shape, timed, f"**{_number(ours)}**", _number(values.get(COPY)), *peer]


def _ops(found: Mapping[str, Stored]) -> list[str]:
    tabled = [n for section in _TABLED for n in found if BENCHMARKS[n].section == section]
    heads = ("Benchmark", "Shape", "Timed", "Ours", "Copy", "Best peer", "Our speed")
    misses = [
        f"- `{name}`: {'; '.join(map(_goal, _missed(stored)))}"
        for name, stored in found.items()
        if _missed(stored) and not isinstance(BENCHMARKS[name], jobs.Job)
    ]
    return [
        "## Ops",
        "![Each op's time over that of a copy of its bytes](images/ops.png)",
        'Times are in ms unless a row says otherwise; "both" is forward and backward. The '
        "benchmarks of host time, small calls, row widths and other sizes are left to `--show`.",
        _table(heads, [_op_row(name, found[name]) for name in tabled]),
        *(["These miss a goal, which is an upper limit:", "\n".join(misses)] if misses else []),
    ]


def _hardware(found: Mapping[str, Stored]) -> Iterator[str]:
    for card in sorted({stored["card"] for stored in found.values()}):
        own = {name: stored for name, stored in found.items() if stored["card"] == card}
        versions = {name: v for stored in own.values() for name, v in stored["versions"].items()}
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        which = ", ".join(f"`{name}`" for name in own)
        which = "All" if own == found else which if 2 * len(own) < len(found) else "Most"
        verb = "was" if len(own) == 1 else "were"
        yield f"{which} {verb} measured on an {card}, with {listed}."
    if absent := [f"`{name}`" for name in BENCHMARKS if name not in found]:
        yield f"These have no stored result: {', '.join(absent)}."


def page() -> str:
    found = _results()
    parts = [*_jobs(found), *_ops(found), *_hardware(found)]
    filled = (p if p.startswith(("|", "-", "!")) else textwrap.fill(p, 100) for p in parts)
    written = (DOCS / "performance.md").read_text()
    before, after = written.partition(FIGURES)[0], written.partition(METHOD)[2]
    return before + FIGURES + "\n" + "\n\n".join(filled) + "\n" + METHOD + after


def _plot(found: Mapping[str, Stored]) -> None:
    from matplotlib import pyplot

    ratios = {}
    for name, stored in found.items():
        values = next(iter(stored["figures"].values()))
        if BENCHMARKS[name].section == _TABLED[0] and COPY in values:
            best = values.get(_best_peer(values, name), 0)
            ratios[name] = (values[OURS] / values[COPY], best / values[COPY])
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.26 * len(ratios)), layout="constrained")
    for side, (label, colour) in enumerate(((OURS, "#d1495b"), ("best peer", "#8d99ae"))):
        own = [pair[side] for pair in ratios.values()]
        places = [i - 0.2 + 0.4 * side for i in range(len(own))]
        bars = axes.barh(places, [min(r, 4) for r in own], 0.4, label=label, color=colour)
        axes.bar_label(bars, [f"{r:.2f}" for r in own], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(yticks=range(len(ratios)), yticklabels=list(ratios))
    axes.set(xlabel="time over that of a copy of the op's bytes (bars stop at 4)")
    axes.set(xlim=(0, 4.4), ylim=(max(len(ratios), 1) - 0.4, -0.6))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(DOCS / "images" / "ops.png", dpi=100)


def write() -> None:
    _plot(_results())
    (DOCS / "performance.md").write_text(page())
