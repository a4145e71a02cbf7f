"""Attention and its gradients in NumPy, a run of queries at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from corekernels.ops.shared.host import Floats, f32, put, row_sum
from corekernels.runtime.op import Arrays
from corekernels.runtime.views import Array

from .spans import Span, host_spans

LOG2_E = math.log2(math.e)

_SCORES = 2**22  # the most that are held at a time
_ROWS = 64  # queries that are taken together, over all keys that any of them sees


class Rules(NamedTuple):
    """An op's options, as the kernels and the host take them."""

    behind: int
    """How many keys a query sees before its own."""
    ahead: int
    scale: float
    """What multiplies the products, to give scores in powers of two or the argument of tanh."""
    cap: float
    """What multiplies that tanh, or 0."""

    @property
    def product_scale(self) -> float:
        """The user's `scale`."""
        return self.scale * (self.cap or 1.0) / LOG2_E


class _Block(NamedTuple):
    """A run of queries, and the keys in their reach. Arrays are (kv_heads, group, rows, ...)."""

    rows: tuple[int, slice]
    keys: tuple[int, slice]
    q: Floats
    k: Floats
    v: Floats
    scores: Floats
    """In powers of two."""
    slope: Floats | float
    """The soft cap's derivative."""


def _grouped(x: Array, kv_heads: int) -> Floats:
    """(rows, heads, width) as (kv_heads, group, rows, width)."""
    return f32(x.swapaxes(0, 1)).reshape(kv_heads, x.shape[1] // kv_heads, len(x), x.shape[2])


def _ungrouped(x: Floats) -> Floats:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]).swapaxes(0, 1)


def _blocks(t: Arrays, rules: Rules, span: Span) -> Iterator[_Block]:
    heads, kv_heads, length = t.q.shape[2], t.k.shape[2], len(span.keys)
    origin = length - len(span.tokens)  # the first query's position
    oldest = max(origin - rules.behind, 0)
    reach = np.s_[span.batch, span.keys.start + oldest : span.keys.stop]
    k, v = (_grouped(x[reach], kv_heads) for x in (t.k, t.v))
    widest = max(min(rules.behind + _ROWS + rules.ahead, length), 1)
    step = max(min(_SCORES // (heads * widest), _ROWS), 1)
    for start in range(0, len(span.tokens), step):
        tokens = span.tokens[start : start + step]
        first = max(origin + start - rules.behind, 0)
        end = max(min(origin + start + len(tokens) + rules.ahead, length), first)
        rows = span.batch, slice(tokens.start, tokens.stop)
        seen = np.s_[:, :, first - oldest : end - oldest]
        q = _grouped(t.q[rows], kv_heads)
        scores, slope = q @ k[seen].swapaxes(2, 3) * rules.scale, 1.0
        if rules.cap:
            scores = np.tanh(scores)
            scores, slope = scores * rules.cap, 1 - scores**2
        if t.mask is not None:
            _apply_mask(t, span, rows, first, scores)
        distance = np.arange(first, end) - (origin + start + np.arange(len(tokens)))[:, None]
        scores = np.where((distance < -rules.behind) | (distance > rules.ahead), -np.inf, scores)
        keys = span.batch, slice(span.keys.start + first, span.keys.start + end)
        yield _Block(rows, keys, q, k[seen], v[seen], scores, slope)


def _apply_mask(t: Arrays, span: Span, rows: tuple[int, slice], first: int, scores: Floats) -> None:
    (batch, tokens, heads, _), width = t.q.shape, t.mask.shape[-1]
    mask = np.broadcast_to(t.mask, (batch, heads, tokens, width)).swapaxes(1, 2)[rows]
    column = first + (span.keys.start if width == t.k.shape[1] else width - len(span.keys))
    mask = _grouped(mask[..., max(column, 0) : max(column + scores.shape[3], 0)], len(scores))
    covered = scores[..., scores.shape[3] - mask.shape[3] :]
    if t.mask.dtype == bool:
        covered[mask == 0] = -np.inf
    else:
        covered += mask * LOG2_E


def _sinks(t: Arrays) -> Floats:
    return _grouped(t.sinks[None, :, None], t.k.shape[2]) * LOG2_E


def forward(t: Arrays, rules: Rules) -> None:
    for span in host_spans(t):
        for block in _blocks(t, rules, span) if t.out.size else ():
            peak = block.scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min)
            if t.sinks is not None:
                peak = np.maximum(peak, _sinks(t))
            weights = np.exp2(block.scores - peak)
            total = row_sum(weights) + np.float32(np.nan if span.bad else 0)
            if t.sinks is not None:
                total += np.exp2(_sinks(t) - peak)
            put(t.out[block.rows], _ungrouped(weights @ block.v / np.where(total == 0, 1, total)))
            if t.lse is not None:
                put(t.lse[block.rows], _ungrouped((peak + np.log2(total)) / LOG2_E)[..., 0])
            if t.stats is not None:
                put(t.stats[block.rows], _ungrouped(np.concatenate([peak, total], -1)))


def backward(t: Arrays, rules: Rules) -> None:
    kv_heads, scale = t.k.shape[2], rules.product_scale
    dk, dv = np.zeros(t.k.shape, "float32"), np.zeros(t.v.shape, "float32")
    dsinks = np.zeros(t.q.shape[2], "float32")
    for span in host_spans(t):
        if span.bad:
            dk[span.batch] = dv[span.batch] = np.nan
        for block in _blocks(t, rules, span) if t.out.size else ():
            peak, total = np.split(_grouped(t.stats[block.rows], kv_heads), 2, -1)
            out = _grouped(t.out[block.rows], kv_heads)
            dout = np.zeros_like(out) if t.dout is None else _grouped(t.dout[block.rows], kv_heads)
            delta = row_sum(out * dout)
            if t.dlse is not None:
                delta = delta - _grouped(t.dlse[block.rows][..., None], kv_heads)
            delta, total = np.where(total == 0, 0, delta), np.where(total == 0, 1, total)
            weights = np.exp2(block.scores - peak) / total
            ds = weights * (dout @ block.v.swapaxes(2, 3) - delta) * (block.slope * scale)
            if t.dq is not None:
                put(t.dq[block.rows], np.nan if span.bad else _ungrouped(ds @ block.k))
            dk[block.keys] += (ds.swapaxes(2, 3) @ block.q).sum(1).swapaxes(0, 1)
            dv[block.keys] += (weights.swapaxes(2, 3) @ dout).sum(1).swapaxes(0, 1)
            if t.dsinks is not None:
                dsinks -= (np.exp2(_sinks(t) - peak) / total * delta).sum((2, 3)).ravel()
    for gradient, value in ((t.dk, dk), (t.dv, dv), (t.dsinks, dsinks)):
        if gradient is not None:
            put(gradient, value)
