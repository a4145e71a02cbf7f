"""Multi-token attention: causal probabilities, mixed across neighbours and heads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.activations.softmax import Softmax, Sparsemax
from corekernels.ops.shared.host import Floats, f32, put, rounded
from corekernels.ops.shared.rows import launch_rows
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.source import kernels
from corekernels.runtime.views import Array, Spec, View

from . import masked_conv
from .masked_conv import Axis

_kernel = kernels(__file__, "causal_softmax.cu")

MAX_SPACING = 2**16
"""The most that a stride, padding or dilation may be. It keeps positions within 32 bits."""

Pair = int | Sequence[int]


@dataclass(frozen=True)
class MultiTokenAttention(Op):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    sparse: bool

    name = "multi_token_attention"
    inputs = differentiable = ("scores", "weight", "bias")
    optional = ("bias",)
    results = ("y",)
    extras = ("p",)
    saves = ("p", "weight")
    row_wise = ("scores",)

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        return (0,)

    def check(self, t: Arrays) -> Outputs:
        checks.array("scores", t.scores, axes="batch, channels, tokens, tokens")
        checks.array("weight", t.weight, axes="out channels, channels / groups, height, width")
        (batch, channels, tokens, _), outs = t.scores.shape, t.weight.shape[0]
        square = (batch, channels, tokens, tokens)
        checks.array("scores", t.scores, shape=square, why="to be square")
        checks.array("bias", t.bias, shape=(outs,), why="to match the first axis of weight")
        checks.number("groups", self.groups, least=1)
        for name, least in (("stride", 1), ("padding", 0), ("dilation", 1)):
            pair = getattr(self, name)
            if len(pair) != 2:
                raise ValueError(f"{name} must be an int or a pair, got {pair}")
            for value in pair:
                checks.number(name, value, least=least, most=MAX_SPACING)
        if any(size == 0 for size in t.weight.shape):
            raise ValueError(f"weight must not be empty, got shape {t.weight.shape}")
        if outs % self.groups or t.weight.shape[1] * self.groups != channels:
            raise ValueError(
                f"weight must have shape (a multiple of {self.groups}, {channels} / {self.groups}, "
                f"height, width) for {channels} channels in {self.groups} groups, "
                f"got {t.weight.shape}"
            )
        grid = []
        for axis in self._axes(t.weight.shape):
            room = tokens - 2 * axis.origin
            if axis.span >= room:
                raise ValueError(
                    f"weight must fit in the padded scores, but spans {axis.span + 1} of {room}"
                )
            grid.append((room - axis.span - 1) // axis.step + 1)
        return {"y": Spec((batch, outs, *grid), t.scores.dtype), "p": t.scores}

    def _axes(self, weight_shape: tuple[int, ...]) -> list[Axis]:
        return [
            Axis(weight_shape[i - 2], self.stride[i], self.dilation[i], -self.padding[i])
            for i in range(2)
        ]

    def _grouped(self, weight: View) -> View:
        return weight.split(0, self.groups, weight.shape[0] // self.groups)

    def forward(self, p: Plan, t: Arrays) -> None:
        found = t.p or p.empty(t.scores.shape, t.scores.dtype)
        kernel = _kernel("causal_softmax_forward")
        if found.size:
            launch_rows(p, kernel, found, scores=t.scores, y=found, SPARSE=self.sparse)
        axes = self._axes(t.weight.shape)
        masked_conv.forward(p, axes, found, self._grouped(t.weight), t.bias, t.y)

    def backward(self, p: Plan, t: Arrays) -> None:
        axes, weight = self._axes(t.weight.shape), self._grouped(t.weight)
        if t.dweight or t.dbias:
            masked_conv.parameter_gradients(p, axes, t.p, t.dy, weight, t.dweight, t.dbias)
        if t.dscores and t.dscores.size:
            # The gradient of p waits in dscores, so backward needs no array of its own.
            masked_conv.input_gradient(p, axes, t.dy, weight, t.dscores)
            arguments: dict[str, Any] = {"p": t.p, "dp": t.dscores.read_only()}
            arguments |= masked_conv.input_reach(axes)
            kernel = _kernel("causal_softmax_backward")
            launch_rows(p, kernel, t.p, dscores=t.dscores, SPARSE=self.sparse, **arguments)

    def _in_groups(self, array: Floats, axis: int) -> Floats:
        shape = array.shape
        return array.reshape(
            *shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :]
        )

    @property
    def _rule(self) -> type[Softmax | Sparsemax]:
        return Sparsemax if self.sparse else Softmax

    def forward_numpy(self, t: Arrays) -> None:
        tokens, dtype = t.scores.shape[-1], t.scores.dtype
        z = np.where(np.tri(tokens, dtype=bool), f32(t.scores), rounded(f32(-1e9), dtype))
        found = rounded(self._rule.of_rows(z - z.max(-1, keepdims=True, initial=-np.inf)), dtype)
        put(t.p, found)
        x, weight = self._in_groups(found, 1), self._in_groups(f32(t.weight), 0)
        y = np.zeros(t.y.shape, np.float32) + f32(t.bias)[..., None, None]
        for tap, outputs, inputs in masked_conv.taps(self._axes(weight.shape), tokens, y.shape[2:]):
            self._in_groups(y, 1)[outputs] += masked_conv.mix_channels(weight[tap], x[inputs])
        put(t.y, np.tril(y))

    def backward_numpy(self, t: Arrays) -> None:
        found, weight = f32(t.p), self._in_groups(f32(t.weight), 0)
        x, dy = self._in_groups(found, 1), self._in_groups(np.tril(f32(t.dy)), 1)
        dx, dweight = np.zeros_like(x), np.zeros_like(weight)
        axes = self._axes(weight.shape)
        for tap, outputs, inputs in masked_conv.taps(axes, x.shape[-1], dy.shape[3:]):
            if t.dscores is not None:
                dx[inputs] += masked_conv.mix_channels(weight[tap].swapaxes(1, 2), dy[outputs])
            if t.dweight is not None:
                by_row = dy[outputs].swapaxes(2, 3) @ x[inputs].transpose(0, 1, 3, 4, 2)
                dweight[tap] = by_row.sum((0, 2), np.float64)
        if t.dscores is not None:
            put(t.dscores, np.tril(self._rule.gradient(found, dx.reshape(found.shape))))
        put(t.dweight, dweight.reshape(t.weight.shape))
        put(t.dbias, dy.sum((0, 3, 4), np.float64).ravel())


def pair(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value, value)


def multi_token_attention(
    scores: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    sparse: bool = False,
    out: Array | None = None,
) -> Array:
    """Turn scores into causal probabilities, and convolve those over queries, keys and heads.

        p = softmax(scores, with -1e9 above the diagonal), rounded to the dtype of `scores`
        y = conv2d(p, weight, bias), with 0 above the diagonal

    The scores above the diagonal are never read. The convolution itself is not made causal: with
    padding, a row of `y` draws on later rows of `p`.

    Args:
        scores: Shape (batch, channels, tokens, tokens).
        weight: Shape (out_channels, channels / groups, height, width), of any floating dtype.
        bias: Shape (out_channels,), of any floating dtype.
        stride, padding, dilation, groups: As in torch's `conv2d`. The first three are an int or
            a pair for (rows, columns), at most 65536.
        sparse: Use sparsemax in place of softmax.
        out: Where to write the result.

    Returns:
        An array (batch, out_channels, rows, columns) with the dtype of `scores`, where
        rows = (tokens + 2 * padding - dilation * (height - 1) - 1) // stride + 1.

    Example:
        >>> weight = np.float32([4, 2]).reshape(1, 1, 1, 2)
        >>> multi_token_attention(np.zeros((1, 1, 2, 2), np.float32), weight, padding=(0, 1))[0, 0]
        array([[2., 0., 0.],
               [1., 3., 0.]], dtype=float32)
    """
    options = MultiTokenAttention.options(
        stride=pair(stride),
        padding=pair(padding),
        dilation=pair(dilation),
        groups=groups,
        sparse=sparse,
    )
    return call(MultiTokenAttention, (scores, weight, bias), options, out)[0]


multi_token_attention_forward, multi_token_attention_backward = explicit(
    MultiTokenAttention, multi_token_attention
)
