"""A training step of a Hugging Face Llama, and a run of 200 of them on real text."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from bench.benchmark import OURS, Benchmark, Result

_SECTION = "A whole training step"
_OPS: tuple[str, ...] = (
    "rms_norm",
    "fused_add_rms_norm",
    "rope",
    "swiglu",
    "fused_linear_cross_entropy",
)
_OPS += ("_rms_norm_replay", "_gated_replay")
_STEP, _PEAK, _FIRST = "ms a step", "peak GiB", "first step, s"
_ROUNDS = 3


class _Process:
    """A `bench.trainee` whose kernel caches start empty."""

    def __init__(self, name: str) -> None:
        self.name, self._cache = name, tempfile.TemporaryDirectory()
        caches = dict.fromkeys(("CUPY_CACHE_DIR", "TRITON_CACHE_DIR"), self._cache.name)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-m", "bench.trainee", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=os.environ | caches | {"CUDA_CACHE_DISABLE": "1"},
            text=True,
        )

    def ask(self, command: str) -> Any:
        print(command, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"the process of {self.name} ended during {command!r}")
        return json.loads(answer)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._cache.cleanup()


@dataclass(kw_only=True)
class _TrainingStep(Benchmark):
    processes: dict[str, _Process] = field(default_factory=dict)

    def prepare(self) -> None:
        self.processes = {name: _Process(name) for name in ("eager", OURS, "Liger")}
        for process in self.processes.values():
            process.ask("ready")

    def measure(self) -> Result:
        if not self.processes:
            self.prepare()
        result = Result({_STEP: {}, _PEAK: {}, _FIRST: {}}, details={"losses": {}})
        try:
            self._race(result, ["eager"], rounds=1)  # alone, since it needs most of the memory
            self._race(result, [OURS, "Liger"], _ROUNDS)
        finally:
            while self.processes:
                self.processes.popitem()[1].close()
        result.against(_STEP, "Liger", round(1 / 1.15, 4), "time vs Liger")
        result.against(_PEAK, "Liger", 1, "memory vs Liger")
        result.against(_FIRST, "Liger", 1, "first step vs Liger")
        losses = result.details["losses"]
        gaps = (abs(a / b - 1) for a, b in zip(losses[OURS], losses["eager"], strict=True))
        result.goal("loss, relative to eager's", max(gaps), 1e-3)
        return result

    def _race(self, result: Result, names: list[str], rounds: int) -> None:
        """The contenders take turns, so that all meet the same clocks and heat."""
        running = []
        for name in names:
            try:
                first = self.processes[name].ask("first")
            except (RuntimeError, OSError) as error:
                if name != "Liger":
                    raise
                result.fail(name, error)
                continue
            result.figures[_FIRST][name] = first["seconds"]
            result.details["losses"][name] = first["losses"]
            running.append(self.processes[name])
        turns = [{p.name: p.ask("steps") for p in running} for _ in range(rounds)]
        for process in running:
            name = process.name
            result.figures[_STEP][name] = statistics.median(turn[name]["ms"] for turn in turns)
            result.figures[_PEAK][name] = max(turn[name]["GiB"] for turn in turns)
            self.processes.pop(name).close()


def _losses(patched: bool, steps: int) -> list[float]:
    """Train from scratch, with float32 weights under autocast, on the bytes of Python's manual."""
    from bench.trainee import llama
    from corekernels.adapters.transformers import patch

    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}
    model = llama(torch.float32, **sizes, num_attention_heads=8, vocab_size=256)
    if patched:
        patch(model)
    text = bytearray("".join(topics.values()).encode())
    windows = torch.frombuffer(text, dtype=torch.uint8).cuda().long().unfold(0, 256, 1)
    starts = torch.randint(len(windows), (steps, 16), generator=torch.Generator().manual_seed(0))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True), []
    for ids in windows[starts.cuda()]:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


class _LossCurve(Benchmark):
    def prepare(self) -> None:
        _losses(False, 2), _losses(True, 2)

    def measure(self) -> Result:
        curves = {OURS: _losses(True, 200), "eager": _losses(False, 200)}
        last = {name: statistics.mean(curve[-20:]) for name, curve in curves.items()}
        result = Result({"mean loss of the last 20 steps": last}, details={"loss curves": curves})
        gaps = (abs(a / b - 1) for a, b in zip(*curves.values(), strict=True))
        result.goal("widest gap, relative to eager's loss", max(gaps), 0.02)
        return result


BENCHMARKS = [
    _TrainingStep(
        name="training_step",
        shape="Llama 3.2 1B, 4 x 2048 tokens, fused AdamW, SDPA",
        ops=_OPS,
        section=_SECTION,
    ),
    _LossCurve(
        name="loss_curve",
        shape="2 layers, 512 wide, 200 steps of 16 x 256 bytes of Python's manual",
        ops=_OPS,
        section=_SECTION,
    ),
]
