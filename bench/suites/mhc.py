"""The three ops of a hyper-connection."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from bench.op_benchmark import Function, OpBenchmark, Tensors, randn
from bench.peers import liger

_TOKENS, _STREAMS, _HIDDEN = 8192, 4, 4096
_STREAM_BYTES = 2 * _TOKENS * _HIDDEN
_SPLIT = [_STREAMS, _STREAMS, _STREAMS**2]


def _coeffs(
    x: Tensor, phi: Tensor, b: Tensor, alpha_pre: Tensor, alpha_post: Tensor, alpha_res: Tensor
) -> tuple[Tensor, ...]:
    u = x.flatten(-2)
    m = (u @ phi).float() * (u.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    parts = zip(
        (alpha_pre, alpha_post, alpha_res), m.split(_SPLIT, -1), b.split(_SPLIT), strict=True
    )
    pre, post, res = (alpha * part + bias for alpha, part, bias in parts)
    res = res.unflatten(-1, (_STREAMS, _STREAMS)).softmax(-1) + 1e-6
    for axis in [-2, *[-1, -2] * 19]:
        res = res / (res.sum(axis, keepdim=True) + 1e-6)
    return pre.sigmoid(), 2 * post.sigmoid(), res


def _post_res(x: Tensor, f_out: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
    y = h_post[..., None] * f_out[..., None, :]
    for i in range(_STREAMS):
        y = y + h_res[..., i, None] * x[..., i, None, :]
    return y.to(x.dtype)


def _wide(*shape: int) -> Tensor:
    return randn(*shape, dtype=torch.float32)


def _projection() -> Tensors:
    alphas = {"alpha_" + part: torch.ones(()) for part in ("pre", "post", "res")}
    return {
        "phi": randn(_STREAMS * _HIDDEN, sum(_SPLIT), std=0.01),
        "b": _wide(sum(_SPLIT)),
    } | alphas


def _benchmark(
    name: str, formula: Function, rest: Callable[[], Tensors], moved: tuple[int, int], limit: float
) -> OpBenchmark:
    """`moved` counts the streams that forward, and forward with backward, read and write."""
    return OpBenchmark(
        name=name,
        op=name,
        shape=f"{_TOKENS} x {_STREAMS} x {_HIDDEN}",
        inputs=lambda: {"x": randn(_TOKENS, _STREAMS, _HIDDEN), **rest()},
        formula=formula,
        peers={"Liger": lambda **tensors: liger(name)(*tensors.values())},
        forward_bytes=moved[0] * _STREAM_BYTES,
        total_bytes=moved[1] * _STREAM_BYTES,
        limits={"copy": limit},
    )


BENCHMARKS = [
    _benchmark("mhc_coeffs", _coeffs, _projection, (4, 12), 2),
    _benchmark(
        "mhc_pre",
        lambda x, h_pre: (h_pre[..., None] * x).sum(-2).to(x.dtype),
        lambda: {"h_pre": _wide(_TOKENS, _STREAMS)},
        (5, 14),
        1.15,
    ),
    _benchmark(
        "mhc_post_res",
        _post_res,
        lambda: {
            "f_out": randn(_TOKENS, _HIDDEN),
            "h_post": _wide(_TOKENS, _STREAMS),
            "h_res": _wide(_TOKENS, _STREAMS, _STREAMS),
        },
        (9, 23),
        1.2,
    ),
]
