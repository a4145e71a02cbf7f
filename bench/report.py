"""Writes the figures and charts of docs/performance.md from bench/results."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

from .benchmark import OURS, Benchmark
from .suites import BENCHMARKS

DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- Written from here on by `python -m bench --report`. -->\n"
_COLOURS = {OURS: "#d1495b", "Liger": "#00798c", "torch.compile": "#edae49", "floor": "black"}

_CHARTS = {
    "Row widths": ("Bandwidth against row width", "widths.png"),
    "A whole training step": ("Loss over 200 steps, patched and stock", "loss.png"),
}
_FIRST_SECTIONS = (
    "A whole training step",
    "Generating text",
    "Bound by memory",
    "Bound by arithmetic",
)

Stored = dict[str, Any]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def _results() -> dict[str, Stored]:
    return {name: stored for name, b in BENCHMARKS.items() if (stored := b.stored())}


def _met(goal: dict[str, Any]) -> bool:
    return bool(goal["value"] <= goal["limit"])


def _goals(stored: Stored) -> list[str]:
    texts = []
    for goal in stored["goals"]:
        value, limit = goal["value"], goal["limit"]
        if _met(goal):
            texts.append(f"{goal['what']} {_number(value)} (≤ {limit:g})")
        else:  # with all its digits, or a narrow miss would read as equal
            texts.append(f"**missed: {goal['what']} {value:g} (≤ {limit:g})**")
    return texts


def _others(values: dict[str, float]) -> str:
    ranked = sorted(values.items(), key=lambda item: item[1])
    return ", ".join(f"{name} {_number(value)}" for name, value in ranked if name != OURS)


def summary(name: str, stored: Stored) -> str:
    figures = (f"{q}: {_number(v[OURS])} ({_others(v)})" for q, v in stored["figures"].items())
    failed = (f"{peer} failed: {why}" for peer, why in stored["failed"].items())
    return f"{name}: " + " | ".join([*figures, *_goals(stored), *failed])


def _rows(benchmark: Benchmark) -> list[str]:
    stored, label = benchmark.stored(), f"`{benchmark.name}`<br>{benchmark.shape}"
    if stored is None:
        return [f"| {label} | no stored result | | | |"]
    label += " (stale)" * benchmark.stale()
    failed = [f"{peer} failed" for peer in stored["failed"]]
    goals, rows = "<br>".join(_goals(stored) + failed), []
    for quantity, values in stored["figures"].items():
        rows.append(
            f"| {label} | {quantity} | **{_number(values[OURS])}** | {_others(values)} | {goals} |"
        )
        label = goals = ""
    return rows


def page() -> str:
    found = _results()
    lines = [""]
    for card in sorted({stored["card"] for stored in found.values()}):
        own = [stored for stored in found.values() if stored["card"] == card]
        versions = {name: v for stored in own for name, v in stored["versions"].items()}
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        lines += [
            textwrap.fill(
                f"{len(own)} of the {len(BENCHMARKS)} benchmarks have a result from an {card}, "
                f"with {listed}.",
                100,
            ),
            "",
        ]
    missing = [f"`{name}`" for name, stored in found.items() if not all(map(_met, stored["goals"]))]
    if missing:
        lines += [textwrap.fill(f"These miss a goal: {', '.join(missing)}.", 100), ""]
    lines += ["![Time over the floor for each op](images/floor.png)", ""]
    for section in dict.fromkeys([*_FIRST_SECTIONS, *(b.section for b in BENCHMARKS.values())]):
        lines += [
            f"## {section}",
            "",
            "| Benchmark | Quantity | Ours | Others | Goals |",
            "|---|---|---|---|---|",
        ]
        lines += [row for b in BENCHMARKS.values() if b.section == section for row in _rows(b)]
        lines += [""]
        caption, file = _CHARTS.get(section, ("", ""))
        if (DOCS / "images" / file).is_file():
            lines += [f"![{caption}](images/{file})", ""]
    written = (DOCS / "performance.md").read_text().partition(MARK)[0]
    return written + MARK + "\n".join(lines)


def _chart_floor(pyplot: Any, found: dict[str, Stored]) -> None:
    mains = {name: next(iter(stored["figures"].values())) for name, stored in found.items()}
    mains = {name: values for name, values in mains.items() if "floor" in values}
    figure, axes = pyplot.subplots(figsize=(8, 1.2 + 0.3 * len(mains)), layout="constrained")
    best = [
        min((t for n, t in v.items() if n not in (OURS, "floor")), default=0) / v["floor"]
        for v in mains.values()
    ]
    ours = [v[OURS] / v["floor"] for v in mains.values()]
    for shift, ratios, label, colour in (
        (-0.2, ours, OURS, _COLOURS[OURS]),
        (0.2, best, "best peer", "#8d99ae"),
    ):
        bars = axes.barh(
            [i + shift for i in range(len(mains))],
            [min(r, 4) for r in ratios],
            0.4,
            label=label,
            color=colour,
        )
        axes.bar_label(bars, [f"{r:.2f}" for r in ratios], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        yticks=range(len(mains)),
        yticklabels=list(mains),
        xlabel="time over the memory floor (bars stop at 4)",
    )
    axes.set(xlim=(0, 4.4), ylim=(max(len(mains), 1) - 0.4, -0.6))
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(DOCS / "images" / "floor.png", dpi=100)


def _chart_widths(pyplot: Any, found: dict[str, Stored]) -> None:
    curves = {
        n: stored["details"]["TB/s"] for n, stored in found.items() if "TB/s" in stored["details"]
    }
    if not curves:
        return
    figure, panels = pyplot.subplots(
        1, len(curves), figsize=(12, 3.6), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (name, lines) in zip(panels[0], curves.items(), strict=True):
        for label, points in lines.items():
            axes.plot(
                [int(w) for w in points],
                list(points.values()),
                ".-" if label != "floor" else "--",
                label=label,
                color=_COLOURS.get(label),
            )
        axes.set_xscale("log", base=2)
        axes.set(title=name.removeprefix("widths_"), xlabel="row width", ylim=0)
    panels[0][0].set(ylabel="TB/s, forward and backward")
    keys = panels[0][0].get_legend_handles_labels()
    figure.legend(*keys, loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(DOCS / "images" / "widths.png", dpi=100)


def _chart_loss(pyplot: Any, found: dict[str, Stored]) -> None:
    if "loss_curve" not in found:
        return
    curves = found["loss_curve"]["details"]["loss curves"]
    figure, axes = pyplot.subplots(figsize=(8, 3.6), layout="constrained")
    steps = range(1, len(curves[OURS]) + 1)
    axes.plot(steps, curves["eager"], label="stock model", color="#8d99ae", linewidth=3.5)
    axes.plot(steps, curves[OURS], label="patched", color=_COLOURS[OURS], linewidth=1)
    axes.set(xlabel="step", ylabel="training loss, nats a byte")
    axes.legend(frameon=False)
    figure.savefig(DOCS / "images" / "loss.png", dpi=100)


def write() -> None:
    from matplotlib import pyplot

    (DOCS / "images").mkdir(exist_ok=True)
    found = _results()
    _chart_floor(pyplot, found)
    _chart_widths(pyplot, found)
    _chart_loss(pyplot, found)
    (DOCS / "performance.md").write_text(page())
