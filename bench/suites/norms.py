"""The norms beside RMSNorm, and softmax and sparsemax."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.op_benchmark import Function, OpBenchmark, randn
from bench.peers import liger

_ROWS = (16384, 4096)


def _poly_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    normed = [F.rms_norm(x**power, x.shape[-1:], eps=1e-6) for power in (3, 2, 1)]
    return weight[0] * normed[0] + weight[1] * normed[1] + weight[2] * normed[2] + bias


def _sparsemax(x: Tensor) -> Tensor:
    ordered = x.float().sort(descending=True).values
    taus = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
    tau = taus.gather(-1, (ordered > taus).sum(-1, keepdim=True) - 1)
    return F.relu(x - tau).to(x.dtype)


def _benchmark(
    name: str,
    limit: float,
    formula: Function,
    *peer_options: float,
    x: tuple[int, ...] = _ROWS,
    groups: int = 0,
    **parameters: tuple[int, ...],
) -> OpBenchmark:
    size = 2 * math.prod(x)
    return OpBenchmark(
        name=name,
        op=name,
        shape=" x ".join(map(str, x)) + f", {groups} groups" * bool(groups),
        inputs=lambda: {"x": randn(*x)} | {n: randn(*shape) for n, shape in parameters.items()},
        options={"groups": groups} if groups else {},
        formula=formula,
        peers={"Liger": lambda **tensors: liger(name)(*tensors.values(), *peer_options)},
        forward_bytes=2 * size,
        total_bytes=5 * size,
        limits={"copy": limit},
    )


BENCHMARKS = [
    _benchmark(
        "layer_norm",
        1.15,
        lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
        1e-5,
        weight=(4096,),
        bias=(4096,),
    ),
    _benchmark(
        "group_norm",
        1.3,
        lambda x, weight, bias: F.group_norm(x, 32, weight, bias),
        *(512, 32, 1e-5),
        x=(32, 512, 4096),
        groups=32,
        weight=(512,),
        bias=(512,),
    ),
    _benchmark("poly_norm", 1.25, _poly_norm, weight=(3,), bias=()),
    _benchmark(
        "dyt",
        1.2,
        lambda x, alpha, gamma, beta: gamma * torch.tanh(alpha * x) + beta,
        alpha=(1,),
        gamma=(4096,),
        beta=(4096,),
    ),
    _benchmark("softmax", 1.1, lambda x: x.softmax(-1)),
    _benchmark("sparsemax", 1.6, _sparsemax),
]
