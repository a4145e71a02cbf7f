"""What a benchmark is, and what it stores."""

from __future__ import annotations

import hashlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corekernels.runtime.op import OPS
from corekernels.runtime.source import PACKAGE, included_files

RESULTS = Path(__file__).parent / "results"
OURS = "corekernels"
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
    ops: tuple[str, ...]
    """The ops measured. A stored result is stale once their source changes."""
    section: str = "Bound by memory"

    def prepare(self) -> None:
        """Compile and tune. It runs beside other benchmarks, so it times nothing."""

    def measure(self) -> Result:
        raise NotImplementedError

    def source_hash(self) -> str:
        """Covers the ops' modules, the modules of `ops` that those use, and their CUDA source."""
        modules = {OPS[name].__module__ for name in self.ops}
        pending = list(modules)
        while pending:
            for value in vars(sys.modules[pending.pop()]).values():
                used = str(getattr(value, "__module__", ""))
                if used.startswith("corekernels.ops.") and used not in modules:
                    modules.add(used)
                    pending.append(used)
        files = {PACKAGE.parent / f"{name.replace('.', '/')}.py" for name in modules}
        for module in list(files):
            for source in module.parent.glob("*.cu"):
                if f'"{source.name}"' in module.read_text():
                    files.update(included_files(source))
        return hashlib.sha256(b"".join(sorted(f.read_bytes() for f in files))).hexdigest()[:16]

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
        return stored is None or stored["source"] != self.source_hash()
