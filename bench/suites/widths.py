"""Bandwidth against row width, odd widths and real models' among them: there must be no cliff."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch

import corekernels.adapters.torch as ck
from bench import timing
from bench.benchmark import OURS, Benchmark, Result
from bench.op_benchmark import Function, Tensors, randn
from bench.peers import liger

from .cross_entropy import cross_entropy
from .training import rms_norm

WIDTHS = sorted(
    [
        *(64, 256, 4096, 16384, 65536, 262144),
        *(127, 1001, 8191),
        *(896, 2880, 5120, 7168, 32000, 50257, 128256, 151936),
    ]
)
PEER_WIDTHS = (64, 256, 1001, 4096, 16384, 65536, 262144)  # each costs a peer a compilation
ELEMENTS = 2**26


@dataclass(kw_only=True)
class Widths(Benchmark):
    """One width after another, at the same total size, forward and backward."""

    op: str
    others: Callable[[int, int], Tensors]
    """The inputs after the first, for given rows and width."""
    formula: Function
    peer: Function
    passes: int

    @functools.cached_property
    def _contenders(self) -> dict[str, Function]:
        compiled = torch.compile(self.formula, dynamic=False)
        return {OURS: getattr(ck, self.op), "Liger": self.peer, "torch.compile": compiled}

    def _steps(self, result: Result) -> tuple[dict[str, timing.Step], timing.Step]:
        """A step for each contender and width that runs, and one that restores their input."""
        with torch.device("cuda"):
            fresh, incoming = randn(ELEMENTS), randn(ELEMENTS)
        data = fresh.clone()
        steps: dict[str, timing.Step] = {}
        for width in WIDTHS:
            rows = ELEMENTS // width
            x, g = (t[: rows * width].view(rows, width) for t in (data, incoming))
            others = [t.cuda() for t in self.others(rows, width).values()]
            expected = self.formula(x.float(), *(_widened(t) for t in others))
            for name, function in self._contenders.items():
                if name != OURS and width not in PEER_WIDTHS:
                    continue
                step = functools.partial(_step, function, x, others, g)
                try:
                    error = (step()[0] - expected).norm() / expected.norm()
                    if name == OURS and not error < 1e-2:
                        raise ArithmeticError(f"relative error {error:.2g} at width {width}")
                    steps[f"{name}@{width}"] = step
                except Exception as failure:
                    if name == OURS:
                        raise
                    result.fail(f"{name} at {width}", failure)
                data.copy_(fresh)
        return steps, functools.partial(data.copy_, fresh)

    def prepare(self) -> None:
        self._steps(Result())

    def measure(self) -> Result:
        result = Result()
        steps, reset = self._steps(result)
        copy = timing.large_copy()
        times = timing.gpu_ms({"copy": copy, **steps}, 3, reset)[0]
        copying = timing.COPY_BYTES / times.pop("copy") / 1e9
        curves: dict[str, dict[int, float]] = {}
        for key, ms in times.items():
            name, width = key.split("@")
            moved = self.passes * 2 * (ELEMENTS - ELEMENTS % int(width))
            curves.setdefault(name, {})[int(width)] = moved / ms / 1e9
        result.figures["lowest TB/s"] = {name: min(c.values()) for name, c in curves.items()}
        result.details["TB/s"] = curves | {"copy": dict.fromkeys(WIDTHS, copying)}
        drops = (1 - min(pair) / max(pair) for pair in pairwise(curves[OURS].values()))
        result.goal("largest drop beside a neighbour, %", 100 * max(drops), 25)
        return result


def _widened(t: torch.Tensor) -> torch.Tensor:
    return t.float() if t.is_floating_point() else t


def _step(
    function: Function, x: torch.Tensor, others: list[torch.Tensor], g: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in (x, *others)]
    y = function(*inputs)
    leaves = [t for t in inputs if t.requires_grad]
    return y.detach(), *torch.autograd.grad(y, leaves, g if y.ndim else torch.full_like(y, 0.5))


def _widths(
    op: str, others: Callable[[int, int], Tensors], formula: Function, passes: int, *more: float
) -> Widths:
    return Widths(
        name="widths_" + op,
        op=op,
        section="Row widths",
        shape="2^26 elements in rows of 64 to 262,144",
        others=others,
        formula=formula,
        peer=lambda *tensors: liger(op)(*tensors, *more),
        passes=passes,
    )


def _softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


BENCHMARKS = [
    _widths("rms_norm", lambda rows, width: {"weight": randn(width)}, rms_norm, 5, 1e-6),
    _widths("softmax", lambda rows, width: {}, _softmax, 5),
    _widths(
        "cross_entropy",
        lambda rows, width: {"target": torch.randint(width, (rows,))},
        cross_entropy,
        3,
    ),
]
