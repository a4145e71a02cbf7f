"""NVFP4 from tables and byte offsets, sharing nothing with the kernels or the NumPy path."""

import numpy as np

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.float32([b / 512 if b < 8 else (8 + b % 8) * 2.0 ** (b // 8 - 10) for b in range(127)])


def _nearest(table, magnitudes):
    """The index of the nearest entry, and the even one in a tie."""
    middles = (table[1:].astype(np.float64) + table[:-1]) / 2
    low, high = (np.searchsorted(middles, magnitudes, side) for side in ("left", "right"))
    return np.where(low % 2, high, low).astype(np.uint8)


def _place(experts, rows, cols):
    """For each expert, row and group, the index of its scale."""
    e, m, c = np.ogrid[:experts, :rows, : cols // 16]
    return m % 32, m % 128 // 32, m // 128, c % 4, c // 4, e


def _live(rows, row_counts):
    counts = rows if row_counts is None else np.reshape(row_counts, (-1, 1, 1))
    return np.arange(rows)[:, None] < counts


def quantize(y, global_scale, row_counts=None):
    (experts, rows, cols), one = y.shape, np.float32(1)
    y = np.where(_live(rows, row_counts), y.astype(np.float32), 0)
    y, g = y.reshape(experts, rows, cols // 16, 16), np.float32(global_scale).reshape(-1, 1, 1)
    scales = _nearest(E4M3, g * (np.abs(y).max(-1) * (one / 6)))
    with np.errstate(divide="ignore"):
        scaled = y * np.where(scales, one / (E4M3[scales] * (one / g)), 0)[..., None]
    codes = _nearest(E2M1, np.abs(scaled)) + np.uint8(8) * np.signbit(scaled)
    pairs = (codes[..., ::2] + 16 * codes[..., 1::2]).reshape(experts, rows, cols // 2)
    tiles = np.zeros((32, 4, -(-rows // 128), 4, -(-cols // 64), experts), np.uint8)
    tiles[_place(experts, rows, cols)] = scales
    return pairs.transpose(1, 2, 0), tiles


def dequantize(pairs, tiles, global_scale, row_counts=None):
    rows, cols, experts = pairs.shape[0], 2 * pairs.shape[1], pairs.shape[2]
    codes = pairs.transpose(2, 0, 1).repeat(2, -1) >> np.arange(cols) % 2 * 4 & 15
    values = np.where(codes < 8, 1.0, -1.0) * E2M1[codes % 8]
    scales = E4M3[tiles[_place(experts, rows, cols)]].repeat(16, -1)
    y = values * scales / np.reshape(global_scale, (-1, 1, 1))
    return np.where(_live(rows, row_counts), y, 0)
