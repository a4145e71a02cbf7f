"""What one small call costs: inside a CUDA graph, and on the host."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import corekernels.adapters.torch as ck
from bench import timing
from bench.benchmark import OURS, Benchmark, Result
from bench.op_benchmark import TOLERANCE, Function, randn
from bench.peers import liger
from corekernels.adapters import sglang

from .serving import flashinfer, flashinfer_qk_norm, qkv_slices

_FLASHINFER = "FlashInfer"
_HIDDEN = 4096

Arguments = Callable[[], list[Any]]
Contenders = Mapping[str, Callable[[], Function]]
"""For each, a function that imports it. The first peer is the one to beat."""


@dataclass(frozen=True)
class Call:
    arguments: Arguments
    contenders: Contenders
    out: bool = False
    """Whether the last argument is passed as `out`."""
    cupy: bool = False
    """Whether ours gets CuPy arrays."""

    def step(self, name: str) -> tuple[timing.Step, list[torch.Tensor]]:
        """One contender's call on arguments of its own, and all that it returned or was given."""
        torch.manual_seed(0)
        with torch.device("cuda"):
            given = tensors = self.arguments()
        if self.cupy and name == OURS:
            given = [importlib.import_module("cupy").from_dlpack(t) for t in tensors]
        function = self.contenders[name]()
        step = (
            partial(function, *given[:-1], out=given[-1]) if self.out else partial(function, *given)
        )
        made = step()
        found = (
            tensors
            if made is None
            else [made if torch.is_tensor(made) else torch.from_dlpack(made)]
        )
        return step, [t.detach().float() for t in found]


@dataclass(kw_only=True)
class PerCall(Benchmark):
    calls: Mapping[str, Call]
    clock: Callable[[Mapping[str, timing.Step]], dict[str, float]]
    limit: float
    section: str = "Per call"

    def prepare(self) -> None:
        for call in self.calls.values():
            for name in call.contenders:
                with contextlib.suppress(Exception):  # `measure` meets it again and reports it
                    call.step(name)

    def _checked(self, call: Call, result: Result) -> Iterator[tuple[str, timing.Step]]:
        step, ours = call.step(OURS)
        yield OURS, step
        for name in list(call.contenders)[1:]:
            try:
                step, theirs = call.step(name)
            except Exception as error:
                result.fail(name, error)
                continue
            for a, b in zip(ours, theirs, strict=True):
                if not (a - b).norm() <= TOLERANCE * b.norm():
                    raise ArithmeticError(f"ours and {name} differ")
            yield name, step

    def measure(self) -> Result:
        result = Result()
        for label, call in self.calls.items():
            quantity, rival = f"{label}, µs", list(call.contenders)[1]
            result.figures[quantity] = self.clock(dict(self._checked(call, result)))
            result.against(quantity, rival, self.limit, f"{label} vs {rival}")
        return result


def _beside_flashinfer(ours: Function, name: str) -> Contenders:
    return {OURS: lambda: ours, _FLASHINFER: lambda: getattr(flashinfer(), name)}


def _in_graph(
    name: str,
    shape: str,
    arguments: Callable[[int], list[Any]],
    contenders: Contenders,
    out: bool = False,
) -> PerCall:
    calls = {
        f"{tokens} token{'s' * (tokens > 1)}": Call(partial(arguments, tokens), contenders, out)
        for tokens in (1, 4, 32, 256)
    }
    shape = f"{shape}, in a CUDA graph"
    return PerCall(name=f"graph_{name}", shape=shape, calls=calls, clock=timing.graph_us, limit=1)


def _packed_in_graph(op: str, width: int, suffix: str = "") -> PerCall:
    def arguments(tokens: int) -> list[Any]:
        return [randn(tokens, width), randn(tokens, width // 2)]

    contenders = _beside_flashinfer(getattr(ck, op), op)
    return _in_graph(op + suffix, f"tokens x {width}", arguments, contenders, out=True)


def _norm_arguments(tokens: int) -> list[Any]:
    return [randn(tokens, _HIDDEN), randn(_HIDDEN), randn(tokens, _HIDDEN)]


def _add_norm_arguments(tokens: int) -> list[Any]:
    return [randn(tokens, _HIDDEN), randn(tokens, _HIDDEN), randn(_HIDDEN)]


def _on_host(name: str, op: str, arguments: Arguments) -> PerCall:
    """`arguments` ends with the output."""
    contenders = _beside_flashinfer(getattr(ck, op), name)
    calls = {
        f"{library}, {'out=' if out else 'allocating'}": Call(
            arguments if out else lambda: arguments()[:-1], contenders, out, library == "CuPy"
        )
        for library in ("torch", "CuPy")
        for out in (False, True)
    }
    shape = f"4 x {_HIDDEN}, host time"
    return PerCall(name=f"host_{name}", shape=shape, calls=calls, clock=timing.host_us, limit=1.15)


def _with_autograd(
    shapes: list[tuple[int, ...]], ours: Function, ligers: Callable[[], Function]
) -> Call:
    return Call(
        lambda: [randn(*shape).requires_grad_() for shape in shapes],
        {OURS: lambda: ours, "Liger": ligers},
    )


_ADD_NORM = _beside_flashinfer(sglang.fused_add_rmsnorm, "fused_add_rmsnorm")
_QK_NORM = {OURS: lambda: sglang.fused_inplace_qknorm, _FLASHINFER: lambda: flashinfer_qk_norm}


class _NewRows(Benchmark):
    """Both sides slice their rows out of one array, so they differ in the count alone."""

    def _step(self, counts: Iterator[int]) -> timing.Step:
        with torch.device("cuda"):
            x, weight = randn(8192, 1024), randn(1024).requires_grad_()

        def step() -> None:
            rows = x[: next(counts)]
            leaf = rows.detach().requires_grad_()
            torch.autograd.grad(ck.rms_norm(leaf, weight), (leaf, weight), rows)

        return step

    def prepare(self) -> None:
        self._step(itertools.repeat(4096))()

    def measure(self) -> Result:
        fresh = random.Random(0).sample(range(2048, 8192), 4096)
        steps = {OURS: self._step(iter(fresh)), "repeated": self._step(itertools.repeat(8192))}
        result = Result({"µs": timing.host_us(steps, 100)})
        result.against("µs", "repeated", 1.5)
        return result


BENCHMARKS = [
    _NewRows(
        name="host_new_rows",
        shape="rms_norm with backward, host time with a row count not seen before",
        section="Per call",
    ),
    _in_graph(
        "rmsnorm",
        f"tokens x {_HIDDEN}",
        _norm_arguments,
        _beside_flashinfer(ck.rms_norm, "rmsnorm"),
        out=True,
    ),
    _in_graph(
        "fused_add_rmsnorm",
        f"tokens x {_HIDDEN}",
        _add_norm_arguments,
        _ADD_NORM,
    ),
    _in_graph(
        "qk_norm",
        "32 + 8 heads of 128",
        lambda tokens: [*qkv_slices(tokens).values()],
        _QK_NORM,
    ),
    _packed_in_graph("silu_and_mul", _HIDDEN),
    _packed_in_graph("silu_and_mul", 28672, "_wide"),
    _packed_in_graph("gelu_and_mul", _HIDDEN),
    _packed_in_graph("gelu_tanh_and_mul", _HIDDEN),
    _on_host("rmsnorm", "rms_norm", partial(_norm_arguments, 4)),
    _on_host("silu_and_mul", "silu_and_mul", lambda: [randn(4, _HIDDEN), randn(4, _HIDDEN // 2)]),
    PerCall(
        name="host_in_place",
        shape="4 tokens through adapters.sglang, host time",
        calls={
            "fused_add_rmsnorm": Call(partial(_add_norm_arguments, 4), _ADD_NORM),
            "fused_inplace_qknorm": Call(lambda: [*qkv_slices(4).values()], _QK_NORM),
        },
        clock=torch.no_grad()(timing.host_us),
        limit=1.15,
    ),
    PerCall(
        name="host_autograd",
        shape=f"4 x {_HIDDEN}, host time of a forward with autograd",
        calls={
            "rms_norm": _with_autograd(
                [(4, _HIDDEN), (_HIDDEN,)],
                ck.rms_norm,
                lambda: partial(liger("rms_norm"), eps=1e-6),
            ),
            "swiglu": _with_autograd([(4, _HIDDEN)] * 2, ck.swiglu, lambda: liger("swiglu")),
        },
        clock=timing.host_us,
        limit=1 / 3,
    ),
]
