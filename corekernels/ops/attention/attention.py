"""Scaled dot-product attention, for inference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from corekernels.ops.shared.copy import aligned
from corekernels.ops.shared.host import Floats, f32, put, row_sum
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.index_errors import OutOfBoundsError
from corekernels.runtime.op import Arrays, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import INDICES, Array, Spec

from .launch import launch

AXES = "batch, tokens, heads, dim"
MAX_DIM, MAX_TOKENS = 256, 2**29
NO_ROOM = -1
"""The length that stands for a sequence whose cache was full."""

_BAD_LENGTH = "lengths must be from 0 to the number of keys in k, got {}"
_LOG2_E = math.log2(math.e)
_HOST_SCORES = 2**22  # the most that the NumPy path holds at a time
_HOST_ROWS = 64  # queries that it takes together, over all keys that any of them sees


@dataclass(frozen=True)
class Attention(Op):
    causal: bool
    window: int | None
    scale: float | None
    softcap: float | None
    splits: int | None
    return_lse: bool

    name = "attention"
    inputs = ("q", "k", "v", "mask", "lengths")
    optional = ("mask", "lengths")
    results = ("out", "lse")
    reads_indices = True

    def check(self, t: Arrays) -> Outputs:
        checks.array("q", t.q, axes=AXES)
        checks.array("k", t.k, dtypes=(t.q.dtype,), axes=AXES)
        batch, tokens, heads, dim = t.q.shape
        keys, kv_heads = t.k.shape[1:3]
        checks.array("k", t.k, shape=(batch, keys, kv_heads, dim), why="to match q")
        checks.array("v", t.v, dtypes=(t.q.dtype,), shape=t.k.shape, why="to match k")
        checks.array("lengths", t.lengths, dtypes=INDICES, shape=(batch,), why="to match q")
        if kv_heads == 0 or heads % kv_heads:
            raise ValueError(f"the heads of k must divide the {heads} of q, got {kv_heads}")
        checks.number("the head size", dim, least=1, most=MAX_DIM)
        checks.number("the number of keys", keys, most=MAX_TOKENS)
        checks.number(
            "tokens times heads for each key", tokens * heads // kv_heads, most=MAX_TOKENS
        )
        checks.number("window", self.window, least=1)
        checks.number("scale", self.scale, least=1e-30, most=1e30)
        checks.number("softcap", self.softcap, least=1e-30, most=1e30)
        checks.number("splits", self.splits, least=1, most=1024)
        if t.mask is not None:
            self._check_mask(t)
        lse = Spec((batch, tokens, heads), "float32") if self.return_lse else None
        return {"out": Spec(t.q.shape, t.q.dtype), "lse": lse}

    def _check_mask(self, t: Arrays) -> None:
        checks.array("mask", t.mask, axes="..., tokens, keys")
        (batch, tokens, heads, _), keys, width = t.q.shape, t.k.shape[1], t.mask.shape[-1]
        sizes = zip(t.mask.shape[-2::-1], (tokens, heads, batch), strict=False)
        narrow = tokens <= width < keys and (width == tokens or t.lengths is not None)
        if t.mask.ndim > 4 or any(m != 1 and m != n for m, n in sizes):
            raise ValueError(
                f"mask must broadcast to {(batch, heads, tokens, keys)}, got {t.mask.shape}"
            )
        if width != keys and not narrow:
            raise ValueError(
                f"mask must have a column for each of the {keys} keys, or for the last {tokens}"
                f"{'' if t.lengths is None else ' or more'}, got {width}"
            )

    def _reach(self, t: Arrays) -> tuple[int, int]:
        """How many keys a query sees before its own, and after it."""
        tokens, keys = t.q.shape[1], t.k.shape[1]
        reach = MAX_TOKENS if self.window is None else self.window - 1
        return min(reach, keys), 0 if self.causal else min(reach, tokens)

    def _factors(self, t: Arrays) -> tuple[float, float]:
        """What multiplies the products, and then their tanh, to give scores in powers of two."""
        scale = self.scale or t.q.shape[3] ** -0.5
        if self.softcap is None:
            return scale * _LOG2_E, 0.0
        return scale / self.softcap, self.softcap * _LOG2_E

    def forward(self, p: Plan, t: Arrays) -> None:
        if not t.out.size:
            return
        batch, tokens, heads, _ = t.q.shape
        mask = t.mask and t.mask.broadcast_to((batch, heads, tokens, t.mask.shape[-1]))
        (behind, ahead), (scale, cap) = self._reach(t), self._factors(t)
        launch(
            p,
            self.splits,
            q=aligned(p, t.q),
            k=aligned(p, t.k),
            v=aligned(p, t.v),
            mask=mask and mask.permute(0, 2, 1, 3),
            lengths=t.lengths,
            out=t.out,
            lse=t.lse,
            flag=p.error_flag(_BAD_LENGTH),
            behind=behind,
            ahead=ahead,
            scale=scale,
            cap=cap,
            CAPPED=self.softcap is not None,
        )

    def forward_numpy(self, t: Arrays) -> None:
        (batch, _, heads, _), keys = t.q.shape, t.k.shape[1]
        lengths = np.full(batch, keys) if t.lengths is None else t.lengths
        if (bad := lengths[(lengths < NO_ROOM) | (lengths > keys)]).size:
            raise OutOfBoundsError(_BAD_LENGTH.format(bad[0]))
        for b, length in enumerate(lengths.tolist() if t.out.size else ()):
            for rows, scores, v in self._blocks(t, b, max(length, 0)):
                peak = scores.max(-1, keepdims=True, initial=np.finfo(np.float32).min)
                weights = np.exp2(scores - peak)
                total = row_sum(weights) + np.float32(np.nan if length == NO_ROOM else 0)
                mixed = weights.reshape(len(v), heads // len(v), *scores.shape[1:]) @ v
                mixed = mixed.reshape(heads, *mixed.shape[2:]) / np.where(total == 0, 1, total)
                put(t.out[b, rows], mixed.swapaxes(0, 1))
                if t.lse is not None:
                    put(t.lse[b, rows], ((peak + np.log2(total)) / _LOG2_E)[..., 0].T)

    def _blocks(self, t: Arrays, b: int, length: int) -> Iterator[tuple[slice, Floats, Floats]]:
        """Runs of sequence `b`'s queries, with the scores and values of the keys in their reach."""
        (_, tokens, heads, _), (behind, ahead) = t.q.shape, self._reach(t)
        origin = length - tokens  # the first query's position
        oldest = max(origin - behind, 0)
        k, v = (f32(x[b, oldest:length].swapaxes(0, 1))[:, None] for x in (t.k, t.v))
        widest = max(min(behind + _HOST_ROWS + ahead, length), 1)
        step = max(min(_HOST_SCORES // (heads * widest), _HOST_ROWS), 1)
        for start in range(0, tokens, step):
            rows = slice(start, min(start + step, tokens))
            first = max(origin + start - behind, 0)
            end = max(min(origin + rows.stop + ahead, length), first)
            seen = np.s_[:, :, first - oldest : end - oldest]
            scores = self._scores(t, t.q[b, rows], k[seen])
            if t.mask is not None:
                width = t.mask.shape[-1]
                mask = np.broadcast_to(t.mask, (len(t.q), heads, tokens, width))[b, :, rows]
                left = 0 if width == t.k.shape[1] else length - width  # its first column's key
                mask = mask[..., max(first - left, 0) : max(end - left, 0)]
                scores[..., end - first - mask.shape[-1] :] += f32(mask) * _LOG2_E
            distance = np.arange(first, end) - (origin + np.arange(start, rows.stop))[:, None]
            hidden = (distance < -behind) | (distance > ahead)
            yield rows, np.where(hidden, -np.inf, scores), v[seen]

    def _scores(self, t: Arrays, q: Array, k: Floats) -> Floats:
        """(heads, rows, keys), in powers of two."""
        (rows, heads, dim), (scale, cap) = q.shape, self._factors(t)
        scores = f32(q.swapaxes(0, 1)).reshape(len(k), -1, rows, dim) @ k.swapaxes(2, 3) * scale
        return (np.tanh(scores) * cap if cap else scores).reshape(heads, rows, k.shape[2])


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    lengths: Array | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    splits: int | None = None,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """Mix the values of the keys that each query sees. For inference: it has no backward.

        out = softmax(q @ k.T * scale + mask) @ v

    The queries are the last tokens of their sequence. One that sees no key gets zeros, and an
    `lse` of -inf. `KVCache` keeps `k`, `v` and `lengths` between calls.

    Args:
        q: Shape (batch, tokens, heads, dim), with dim up to 256.
        k, v: Shape (batch, keys, kv_heads, dim). Head h of `q` uses h // (heads / kv_heads).
        mask: Added to the scores; -inf or the lowest float32 or bfloat16 hides a key. It
            broadcasts to (batch, heads, tokens, keys), except along the keys. A narrower mask
            covers the last keys of each sequence: `tokens` of them, or with `lengths` any more.
        lengths: Shape (batch,), integers: how many keys each sequence has. What lies beyond has
            no effect. The -1 of a failed `kv_cache_append` gives NaN.
        causal: Whether later keys are hidden, with or without a mask.
        window: Hides the keys that are this many tokens away, or more.
        scale: Positive. By default 1 / sqrt(dim).
        softcap: Replaces each scaled product s by softcap * tanh(s / softcap), before the mask.
        splits: Into how many parts decoding divides the keys. By default enough to fill the GPU;
            a fixed number makes the result's bits independent of the batch.
        return_lse: Whether to return the log-sum-exp of the scores too.
        out: Where to write the result, or with `return_lse` both results.

    Returns:
        An array like `q`, or with `return_lse` that and a float32 one (batch, tokens, heads).

    Example:
        >>> zeros, v = np.zeros((1, 2, 1, 1), "float32"), np.float32([2, 4]).reshape(1, 2, 1, 1)
        >>> attention(zeros, zeros, v).ravel()
        array([2., 3.], dtype=float32)
    """
    if not (out is None or return_lse or isinstance(out, tuple | list)):
        out = (out, None)
    options = (causal, window, scale, softcap, splits, return_lse)
    found = call(Attention, (q, k, v, mask, lengths), options, out)
    return (found[0], found[1]) if return_lse else found[0]
