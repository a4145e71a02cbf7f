"""Short causal convolutions along the tokens, one for each channel, with their state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from corekernels.ops.activations.gated import GATES
from corekernels.ops.shared.host import Floats, column_sum, f32, put, sigmoid
from corekernels.ops.shared.offsets import count_sequences
from corekernels.ops.shared.rows import column_sum as plan_column_sum
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, ceil_div

from .sequences import Sequences, host_spans

_kernel = kernels(__file__, "convolution.cu")

MAX_TAPS = 32
THREADS, BACKWARD_TILE = 128, 192
AHEAD, BACKWARD_AHEAD = 6, 4
"""Tokens that a thread loads while it uses those before them."""


@dataclass(frozen=True)
class _Convolution(Op):
    activation: str | None

    optional: ClassVar[tuple[str, ...]] = ("bias", "state", "cu_seqlens")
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

    def _launch(
        self, p: Plan, t: Arrays, name: str, sequences: Sequences, tile: int, **outputs: Any
    ) -> None:
        channels, taps = t.weight.shape
        backward = "dx" in outputs
        vector = 4 if taps <= 8 else 1
        lean = taps <= 4 and t.x.itemsize == 2 and not getattr(t, "b", None)
        parts = ceil_div(channels, THREADS * vector)
        arrays: Any = {
            name: getattr(t, name, None) for name in ("x", "b", "c", "weight", "bias", "state")
        }
        p.launch(
            _kernel(name),
            sequences.slots(tile) * parts,
            THREADS,
            **arrays,
            **outputs,
            **sequences.arguments,
            parts=parts,
            TAPS=taps,
            TILE=tile,
            VEC=vector,
            occupancy=(4 if backward else 6) if lean else 1,
            PACKED_TAPS=taps == 4
            and t.weight.dense_rows
            and t.weight.alignment >= 4 * t.weight.itemsize,
            AHEAD=(BACKWARD_AHEAD if backward else AHEAD) if sequences.longest > 1 else 1,
            WHOLE=channels % vector == 0,
            SILU=self.activation == "silu",
        )

    def forward(self, p: Plan, t: Arrays) -> None:
        sequences = Sequences.checked(p, t.cu_seqlens, t.y)
        tile = 3 * AHEAD if t.weight.shape[1] <= 8 else MAX_TAPS
        self._launch(p, t, "causal_conv", sequences, tile, y=t.y, final_state=t.final_state)

    def _windows(self, t: Arrays) -> Iterator[tuple[slice, slice, Floats, Floats]]:
        """For each of `host_spans`, also its state and inputs in a row, and their convolution."""
        x, weight = f32(t.x) * f32(getattr(t, "b", None), 1), f32(t.weight)
        for which, tokens in host_spans(t.cu_seqlens, x.shape[1]):
            own, state = x[:, tokens], f32(None if t.state is None else t.state[which])
            state = np.broadcast_to(state, (len(own), len(weight), weight.shape[1] - 1))
            joined, y = (
                np.concatenate([state.swapaxes(1, 2), own], 1),
                np.zeros_like(own) + f32(t.bias),
            )
            for j in range(weight.shape[1]):
                y += weight[:, j] * joined[:, j : j + own.shape[1]]
            yield which, tokens, joined, y

    def forward_numpy(self, t: Arrays) -> None:
        y = np.empty(t.x.shape, np.float32)
        for which, tokens, joined, own in self._windows(t):
            y[:, tokens] = own
            put(t.final_state[which], joined[:, own.shape[1] :].swapaxes(1, 2))
        put(t.y, (y * sigmoid(y) if self.activation else y) * f32(getattr(t, "c", None), 1))


class CausalConv(_Convolution):
    name = "causal_conv"
    inputs = saves = ("x", "weight", "bias", "state", "cu_seqlens")
    optional = (*_Convolution.optional, "final_state")
    differentiable = inputs[:-1]
    row_wise = ("x", "state")

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        return (0,)

    def backward(self, p: Plan, t: Arrays) -> None:
        dx = t.dx or p.empty(t.x.shape, t.x.dtype)
        sequences = Sequences.checked(p, t.cu_seqlens, dx)
        outs = {"dweight": t.dweight, "dbias": t.dbias}
        slots = sequences.slots(BACKWARD_TILE)
        shares = {name: out and p.empty((slots, out.size), "float32") for name, out in outs.items()}
        arrays = {"dy": t.dy, "dfinal_state": t.dfinal_state, "dx": dx, "dstate": t.dstate}
        self._launch(p, t, "causal_conv_backward", sequences, BACKWARD_TILE, **arrays, **shares)
        for name, out in outs.items():
            if out:
                plan_column_sum(p, shares[name], out)

    def backward_numpy(self, t: Arrays) -> None:
        weight, dy = f32(t.weight), np.broadcast_to(f32(t.dy), t.x.shape)
        dweight, dbias, past = np.zeros(weight.shape), np.zeros(len(weight)), weight.shape[1] - 1
        for which, tokens, joined, y in self._windows(t):
            g = dy[:, tokens] * (GATES["Silu"](y)[1] if self.activation else 1)
            djoined, length = np.zeros_like(joined), y.shape[1]
            if t.dfinal_state is not None:
                djoined[:, length:] = t.dfinal_state[which].swapaxes(1, 2)
            for j in range(past + 1):
                djoined[:, j : j + length] += weight[:, j] * g
                dweight[:, j] += column_sum(g * joined[:, j : j + length])
            dbias += column_sum(g)
            if t.dx is not None:
                t.dx[:, tokens] = djoined[:, past:]
            if t.dstate is not None:
                t.dstate[which] = djoined[:, :past].swapaxes(1, 2)
        put(t.dweight, dweight)
        put(t.dbias, dbias)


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

    The last tap meets the current token.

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
    options = CausalConv.options(activation=activation)
    found = call(CausalConv, (x, weight, bias, state, cu_seqlens), options, out)
    return found[0], found[1]


causal_conv_forward, causal_conv_backward = explicit(CausalConv, causal_conv)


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
    """A causal convolution between two gates, in one pass over memory. For inference only.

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
    options = ShortConv.options(activation=None)
    found = call(ShortConv, (b, c, x, weight, bias, state, cu_seqlens), options, out)
    return found[0], found[1]
