"""Short causal convolutions along the tokens, one for each channel, with their state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.host import f32, put, sigmoid
from corekernels.ops.shared.offsets import count_sequences
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, ceil_div

from .sequences import Sequences, host_spans

_kernel = kernels(__file__, "convolution.cu")

MAX_TAPS = 32
TILE, THREADS = 32, 128
AHEAD = 8
"""Tokens that a thread loads before it uses the first."""


@dataclass(frozen=True)
class _Convolution(Op):
    activation: str | None

    optional = ("bias", "state", "cu_seqlens")
    results = ("y", "final_state")
    in_place = {"final_state": ("state",)}
    reads_indices = True

    def check(self, t: Arrays) -> Outputs:
        checks.one_of("activation", self.activation, ("silu", None))
        checks.array("x", t.x, axes="batch, length, channels")
        for name in "bc":
            checks.array(name, getattr(t, name, None), shape=t.x.shape, why="to match x")
        checks.array("weight", t.weight, axes="channels, taps")
        channels, taps = t.x.shape[2], t.weight.shape[1]
        checks.array("weight", t.weight, shape=(channels, taps), why="to match the channels of x")
        checks.number("the number of taps in weight", taps, least=1, most=MAX_TAPS)
        checks.per_column("bias", t.bias, t.x)
        shape = (count_sequences("x", t.x, t.cu_seqlens), channels, taps - 1)
        checks.array("state", t.state, shape=shape, why="(sequences, channels, taps - 1)")
        return {"y": t.x, "final_state": t.state or Spec(shape, "float32")}

    def forward(self, p: Plan, t: Arrays) -> None:
        sequences = Sequences.checked(p, t.cu_seqlens, t.y)
        channels, taps = t.weight.shape
        vector = 4 if taps <= 8 else 1
        parts = ceil_div(channels, THREADS * vector)
        names = ("x", "b", "c", "weight", "bias", "state", "y", "final_state")
        arrays: Any = {name: getattr(t, name, None) for name in names}
        p.launch(
            _kernel("causal_conv"),
            sequences.slots(TILE) * parts,
            THREADS,
            **arrays,
            **sequences.arguments,
            parts=parts,
            TAPS=taps,
            TILE=TILE,
            VEC=vector,
            AHEAD=AHEAD if sequences.longest > 1 else 1,
            WHOLE=channels % vector == 0,
            SILU=self.activation == "silu",
        )

    def forward_numpy(self, t: Arrays) -> None:
        x, weight = f32(t.x) * f32(getattr(t, "b", None), 1), f32(t.weight)
        state = np.broadcast_to(f32(t.state), t.final_state.shape).swapaxes(1, 2)
        y = np.zeros_like(x) + f32(t.bias)
        for which, tokens in host_spans(t.cu_seqlens, x.shape[1]):
            length = x[:, tokens].shape[1]
            joined = np.concatenate([state[which], x[:, tokens]], 1)
            for j in range(weight.shape[1]):
                y[:, tokens] += weight[:, j] * joined[:, j : j + length]
            put(t.final_state[which], joined[:, length:].swapaxes(1, 2))
        put(t.y, (y * sigmoid(y) if self.activation else y) * f32(getattr(t, "c", None), 1))


class CausalConv(_Convolution):
    name = "causal_conv"
    inputs = ("x", "weight", "bias", "state", "cu_seqlens")


class ShortConv(_Convolution):
    name = "short_conv"
    inputs = ("b", "c", "x", "weight", "bias", "state", "cu_seqlens")


def causal_conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    state: Array | None = None,
    cu_seqlens: Array | None = None,
    activation: str | None = "silu",
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """Convolve each channel with its own weights along the tokens, looking only back.

        p = state followed by x;  y[t] = activation(bias + sum(weight[:, j] * p[t + j] over j))

    The last tap meets the current token. For inference only.

    Args:
        x: Shape (batch, length, channels).
        weight: Shape (channels, taps), with 1 to 32 taps.
        bias: Shape (channels,).
        state: Earlier inputs, oldest first: (sequences, channels, taps - 1). None is zeros.
        cu_seqlens: Shape (sequences + 1,), rising from 0 to `length`: the bounds of sequences
            packed into a batch of 1. Without it each row of the batch is a sequence.
        activation: "silu" or None.
        out: Where to write (y, final_state). `(None, state)` updates the state in place.

    Returns:
        (y, final_state). `y` is like `x`. `final_state` has the dtype of `state`, or float32.

    Example:
        >>> y, state = causal_conv(np.float32([[[1], [2]]]), np.float32([[10, 1]]), activation=None)
        >>> y.ravel(), state.ravel()
        (array([ 1., 12.], dtype=float32), array([2.], dtype=float32))
    """
    found = call(CausalConv, (x, weight, bias, state, cu_seqlens), (activation,), out)
    return found[0], found[1]


def short_conv(
    b: Array,
    c: Array,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    state: Array | None = None,
    cu_seqlens: Array | None = None,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """A causal convolution between two gates, in one pass over memory.

        y = c * causal_conv(b * x, weight, bias, activation=None)

    Args:
        b, c, x: Each of shape (batch, length, channels).
        weight, bias, cu_seqlens, out: As in `causal_conv`.
        state: As in `causal_conv`, but it holds the products `b * x`.

    Returns:
        (y, final_state), as `causal_conv` does.

    Example:
        >>> x = np.float32([[[1], [2]]])
        >>> short_conv(x, -x, x, np.float32([[10, 1]]))[0].ravel()
        array([ -1., -28.], dtype=float32)
    """
    found = call(ShortConv, (b, c, x, weight, bias, state, cu_seqlens), (None,), out)
    return found[0], found[1]
