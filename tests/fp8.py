"""FP8 by its definition, a block at a time, on ml_dtypes' rounding."""

import itertools

import ml_dtypes
import numpy as np
import torch

E4M3 = ml_dtypes.float8_e4m3fn


def blocks(shape, block):
    """The shape of the scales, and for each its index and that of its values."""
    sides = (*[1] * len(shape), *(block or (1, max(shape[-1], 1))))[-len(shape) :]
    counts = [-(-n // side) for n, side in zip(shape, sides, strict=True)]
    counts[-1] = counts[-1] if block else 1
    return tuple(counts), [
        (at, tuple(slice(i * side, (i + 1) * side) for i, side in zip(at, sides, strict=True)))
        for at in itertools.product(*map(range, counts))
    ]


def quantize(x, block=None, powers=False):
    """The codes are uint8."""
    x = np.asarray(x, np.float32)
    shape, places = blocks(x.shape, block)
    codes, scales = np.empty(x.shape, np.uint8), np.empty(shape, np.float32)
    for at, own in places:
        finite = np.isfinite(x[own])
        scales[at] = max(abs(x[own][finite]).max(initial=0) / np.float32(448), 2.0**-80)
        scales[at] = 2 ** np.ceil(np.log2(float(scales[at]))) if powers else scales[at]
        codes[own] = np.where(finite, (x[own] / scales[at]).astype(E4M3).view(np.uint8), 0x7F)
    return codes, scales


def dequantize(codes, scales, block=None):
    y = np.asarray(codes, np.uint8).view(E4M3).astype(np.float32)
    for at, own in blocks(y.shape, block)[1]:
        y[own] *= np.float32(scales[at])
    return y


def product(left, right, strip=256, square=256):
    def through(x, block):
        return torch.from_numpy(dequantize(*quantize(x.numpy(), block, True), block)).double()

    return through(left, (1, strip)) @ through(right, (square, square))


class Linear(torch.autograd.Function):
    """x @ weight.T of matrices, with all three products in FP8.

    `strip` is the width of x's blocks, and `tokens` the side of those for the weight's gradient.
    """

    @staticmethod
    def forward(ctx, x, weight, strip=256, tokens=256):
        ctx.operands, ctx.tokens = (x.detach(), weight.detach()), tokens
        return product(ctx.operands[0], ctx.operands[1].T, strip)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.operands
        return product(dy, weight), product(dy.T, x, ctx.tokens, ctx.tokens), None, None
