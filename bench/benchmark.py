"""What a benchmark is, and what it stores."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from . import fingerprint

RESULTS = Path(__file__).parent / "results"
OURS, COPY = "corekernels", "copy"
WITHOUT_FP8 = "ours in bfloat16"
PEER_MARGIN = 1.03


@dataclass
class Result:
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each quantity with its unit, each contender's value. The first is the main one."""
    goals: list[dict[str, Any]] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    """Peers that did not run, or gave a wrong result."""
    details: dict[str, Any] = field(default_factory=dict)

    def goal(self, what: str, value: float, limit: float) -> None:
        self.goals.append({"what": what, "value": value, "limit": limit})

    def against(self, quantity: str, other: str, limit: float, what: str = "") -> None:
        """Set the goal that ours is at most `limit` times another contender's."""
        values = self.figures[quantity]
        self.goal(what or f"vs {other}", values[OURS] / values.get(other, float("nan")), limit)

    def fail(self, peer: str, error: BaseException) -> None:
        self.failed[peer] = f"{type(error).__name__}: {error}".splitlines()[0][:160]


@dataclass(kw_only=True)
class Benchmark:
    name: str
    shape: str
    """The sizes, for a reader."""
    section: str = "Bound by memory"
    needs_gpu: ClassVar[bool] = True

    def prepare(self) -> None:
        """Compile and tune, beside other benchmarks. The calls of ours that it makes are those by
        which the result goes stale.
        """

    def measure(self) -> Result:
        raise NotImplementedError

    def store(self, result: dict[str, Any]) -> None:
        RESULTS.mkdir(exist_ok=True)
        partial = RESULTS / f"{self.name}.partial"
        partial.write_text(json.dumps(result, indent=1) + "\n")
        partial.replace(partial.with_suffix(".json"))

    def stored(self) -> dict[str, Any] | None:
        path = RESULTS / f"{self.name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def stale(self) -> bool:
        stored = self.stored()
        try:
            return stored is None or stored["code"] != fingerprint.of(stored["calls"])
        except (LookupError, TypeError, ValueError):  # today's ops refuse one of its calls
            return True
