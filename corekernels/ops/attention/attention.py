"""Scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from corekernels.ops.shared import fp8
from corekernels.ops.shared.copy import aligned
from corekernels.ops.shared.offsets import count_sequences
from corekernels.runtime import checks
from corekernels.runtime.backend import call
from corekernels.runtime.gradients import explicit
from corekernels.runtime.op import Arrays, Cuts, Op, Outputs
from corekernels.runtime.plan import Plan
from corekernels.runtime.views import FLOATS, INDICES, Array, Spec

from . import host, pages
from .launch import BAD_LENGTH, decodes, launch
from .launch_backward import launch_backward

AXES = "batch, tokens, heads, dim"
MAX_DIM, MAX_TOKENS = 256, 2**29

Window = int | tuple[int | None, int | None] | None


def check_coded(t: Arrays, names: tuple[str, str], dtype: str) -> dict[str, Spec]:
    """If the keys and values so named are in FP8, check them and give what they stand for."""
    if t.k_scales is None and t.v_scales is None:
        return {}
    if t.k_scales is None or t.v_scales is None:
        raise TypeError("k_scales and v_scales must be given together")
    for name, scales in zip(names, ("k_scales", "v_scales"), strict=True):
        fp8.check_coded((name, scales), getattr(t, name), getattr(t, scales), None)
    return {name: Spec(getattr(t, name).shape, dtype) for name in names}


@dataclass(frozen=True)
class Attention(Op):
    causal: bool
    window: int | None
    window_ahead: int | None
    scale: float | None
    softcap: float | None
    splits: int | None
    return_lse: bool
    cached: bool
    """Whether k and v are a cache's copies, through which no gradient would reach the originals."""

    name = "attention"
    inputs = (
        "q",
        "k",
        "v",
        "mask",
        "lengths",
        "cu_seqlens",
        "cu_seqlens_k",
        "sinks",
        "page_table",
        "k_scales",
        "v_scales",
    )
    optional = (*inputs[3:], "lse")
    results = ("out", "lse")
    reads_indices = True
    differentiable = ("q", "k", "v", "sinks")
    constants = ("mask",)
    extras = ("stats",)
    saves = (*inputs, "out", "stats")
    row_wise = ("q", "k", "v", "lengths", "k_scales", "v_scales")

    def row_axes(self, ndim: int) -> tuple[int, ...]:
        return (0,)

    def cut_with(self, name: str, shape: Sequence[int], rows: Sequence[int]) -> Cuts:
        if name == "mask" and len(shape) == 4 and shape[0] != 1:
            return (0, None, None, None)
        return super().cut_with(name, shape, rows)

    def check(self, t: Arrays) -> Outputs:
        checks.array("q", t.q, axes=AXES)
        if coded := check_coded(t, ("k", "v"), t.q.dtype):
            t = self.inputs_with(t, **coded)
        checks.array("k", t.k, dtypes=(t.q.dtype,), axes=AXES)
        batch, tokens, heads, dim = t.q.shape
        if t.page_table is not None:
            checks.array("v", t.v, dtypes=(t.q.dtype,), axes=AXES)
            checks.array("v", t.v, shape=(*t.k.shape[:3], t.v.shape[3]), why="to match k")
            t = self._unpaged(t)
        keys, kv_heads = t.k.shape[1:3]
        checks.array("k", t.k, shape=(batch, keys, kv_heads, dim), why="to match q")
        checks.array("v", t.v, dtypes=(t.q.dtype,), axes=AXES)
        checks.array("v", t.v, shape=(*t.k.shape[:3], t.v.shape[3]), why="to match k")
        checks.array("sinks", t.sinks, shape=(heads,), why="to match q")
        checks.array("lengths", t.lengths, dtypes=INDICES, shape=(batch,), why="to match q")
        if kv_heads == 0 or heads % kv_heads:
            raise ValueError(f"the heads of k must divide the {heads} of q, got {kv_heads}")
        checks.number("the head size", dim, least=1, most=MAX_DIM)
        checks.number("the size of a value", t.v.shape[3], least=1, most=MAX_DIM)
        checks.number("the number of keys", keys, most=MAX_TOKENS)
        checks.number(
            "tokens times heads for each key", tokens * heads // kv_heads, most=MAX_TOKENS
        )
        checks.number("window", self.window, least=1)
        checks.number("window", self.window_ahead, least=1)
        checks.number("scale", self.scale, least=1e-30, most=1e30)
        checks.number("softcap", self.softcap, least=1e-30, most=1e30)
        checks.number("splits", self.splits, least=1, most=1024)
        self._check_packing(t)
        if t.mask is not None:
            self._check_mask(t)
        return {
            "out": Spec((batch, tokens, heads, t.v.shape[3]), t.q.dtype),
            "lse": Spec((batch, tokens, heads), "float32") if self.return_lse else None,
            "stats": Spec((batch, tokens, heads, 2), "float32"),
        }

    def _unpaged(self, t: Arrays) -> Arrays:
        """With what the pages stand for as k and v."""
        if t.lengths is None:
            raise TypeError("page_table needs lengths")
        k, v = (pages.as_sequences(t.page_table, pool, t.q.shape[0]) for pool in (t.k, t.v))
        return self.inputs_with(t, k=k, v=v)

    def _check_packing(self, t: Arrays) -> None:
        if t.cu_seqlens is None:
            if t.cu_seqlens_k is not None:
                raise ValueError("cu_seqlens_k needs cu_seqlens, the offsets of the queries")
            return
        count = count_sequences("q", t.q, t.cu_seqlens)
        checks.number("the number of sequences", count, most=2**24)
        why = "to match cu_seqlens"
        checks.array("cu_seqlens_k", t.cu_seqlens_k, dtypes=INDICES, shape=(count + 1,), why=why)
        if t.lengths is not None:
            raise ValueError("lengths can't be given with cu_seqlens; cu_seqlens_k places the keys")
        if t.cu_seqlens_k is None and t.k.shape[1] != t.q.shape[1]:
            raise ValueError(
                f"cu_seqlens_k must be given, since k has {t.k.shape[1]} tokens and q "
                f"{t.q.shape[1]}"
            )

    def _check_mask(self, t: Arrays) -> None:
        checks.array("mask", t.mask, dtypes=(*FLOATS, "bool"), axes="..., tokens, keys")
        (batch, tokens, heads, _), keys, width = t.q.shape, t.k.shape[1], t.mask.shape[-1]
        sizes = zip(t.mask.shape[-2::-1], (tokens, heads, batch))
        narrow = tokens <= width < keys and (width == tokens or t.lengths is not None)
        if t.mask.ndim > 4 or any(m != 1 and m != n for m, n in sizes):
            raise ValueError(
                f"mask must broadcast to {(batch, heads, tokens, keys)}, got {t.mask.shape}"
            )
        if width != keys and t.cu_seqlens is not None:
            raise ValueError(f"with cu_seqlens, mask must have all {keys} columns, got {width}")
        if width != keys and not narrow:
            raise ValueError(
                f"mask must have a column for each of the {keys} keys, or for the last {tokens}"
                f"{'' if t.lengths is None else ' or more'}, got {width}"
            )

    def rules(self, t: Arrays) -> host.Rules:
        behind = min((self.window or MAX_TOKENS + 1) - 1, t.k.shape[1])
        ahead = 0 if self.causal else min((self.window_ahead or MAX_TOKENS + 1) - 1, t.q.shape[1])
        scale = self.scale or t.q.shape[3] ** -0.5
        if self.softcap is None:
            return host.Rules(behind, ahead, scale * host.LOG2_E, 0.0)
        return host.Rules(behind, ahead, scale / self.softcap, self.softcap * host.LOG2_E)

    def _rules_for_backward(self, t: Arrays) -> host.Rules:
        if t.page_table is not None:
            raise NotImplementedError("attention: page_table is for inference and has no backward")
        if t.k_scales is not None:
            raise NotImplementedError(
                "attention: keys in FP8 are for inference and have no backward"
            )
        if self.cached:
            raise NotImplementedError("attention: a KVCache is for inference and has no backward")
        return self.rules(t)

    def forward(self, p: Plan, t: Arrays) -> None:
        if t.out.size and t.k_scales:
            whole = all(codes.aligned and codes.shape[3] % 8 == 0 for codes in (t.k, t.v))
            if not (whole and (t.page_table or decodes(t))):  # the other kernels need a copy
                pairs = (t.k, t.k_scales), (t.v, t.v_scales)
                t.k, t.v = (fp8.widened(p, *pair, t.q.dtype) for pair in pairs)
                t.k_scales = t.v_scales = None
        if t.out.size and t.page_table:
            t.k, t.v, shapes = aligned(p, t.k), aligned(p, t.v), self._unpaged(t)
            t.lengths = pages.checked_lengths(p, t.page_table, t.k, t.lengths, 0, BAD_LENGTH)
            # The views keep the pages' strides, which the kernels index in place of the batch's.
            t.page_size, t.k, t.v = (
                t.k.shape[1],
                replace(t.k, shape=shapes.k.shape),
                replace(t.v, shape=shapes.v.shape),
            )
        if t.out.size:
            launch(p, t, self.rules(t), self.splits)

    def backward(self, p: Plan, t: Arrays) -> None:
        launch_backward(p, t, self._rules_for_backward(t))

    def forward_numpy(self, t: Arrays) -> None:
        if t.k_scales is not None:
            pairs = (t.k, t.k_scales), (t.v, t.v_scales)
            t.k, t.v = (fp8.dequantize_numpy(*pair, None).astype(t.q.dtype) for pair in pairs)
        if t.page_table is not None:
            table = pages.host_pages(t.page_table, t.k, t.lengths)
            t.k, t.v = (
                pool[table].reshape(len(table), table.shape[1] * pool.shape[1], *pool.shape[2:])
                for pool in (t.k, t.v)
            )
        host.forward(t, self.rules(t))

    def backward_numpy(self, t: Arrays) -> None:
        host.backward(t, self._rules_for_backward(t))


def attend(
    arrays: tuple[Array, ...],
    cached: bool,
    causal: bool = True,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    splits: int | None = None,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """`attention` of the op's inputs, in their order."""
    if not (out is None or return_lse or isinstance(out, (tuple, list))):
        out = (out, None)
    windows = window if isinstance(window, (tuple, list)) else (window, window)
    if len(windows) != 2:
        raise ValueError(f"attention: window must be a number or a pair, got {window}")
    options = Attention.options(
        causal=causal,
        window=windows[0],
        window_ahead=windows[1],
        scale=scale,
        softcap=softcap,
        splits=splits,
        return_lse=return_lse,
        cached=cached,
    )
    found = call(Attention, arrays, options, out)
    return (found[0], found[1]) if return_lse else found[0]


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array | None = None,
    lengths: Array | None = None,
    cu_seqlens: Array | None = None,
    cu_seqlens_k: Array | None = None,
    sinks: Array | None = None,
    page_table: Array | None = None,
    k_scales: Array | None = None,
    v_scales: Array | None = None,
    causal: bool = True,
    window: Window = None,
    scale: float | None = None,
    softcap: float | None = None,
    splits: int | None = None,
    return_lse: bool = False,
    out: Array | tuple[Array, Array] | None = None,
) -> Any:
    """Mix the values of the keys that each query sees.

        out = softmax(q @ k.T * scale + mask) @ v

    The queries are the last tokens of their sequence. One that sees no key gets zeros, and an
    `lse` of -inf. `KVCache` keeps `k`, `v` and `lengths` between calls.

    Args:
        q: Shape (batch, tokens, heads, dim), with dim up to 256.
        k: Shape (batch, keys, kv_heads, dim). Head h of `q` uses h // (heads / kv_heads).
        v: Like `k`, but its last axis may have any size up to 256.
        mask: Added to the scores; -inf or the lowest float32 or bfloat16 hides a key, as does
            False in a boolean mask. It broadcasts to (batch, heads, tokens, keys), except along
            the keys. A narrower mask covers the last keys of each sequence: `tokens` of them, or
            with `lengths` any more. It has no gradient.
        lengths: Shape (batch,), integers: how many keys each sequence has. What lies beyond has
            no effect. The -1 of a failed `kv_cache_append` gives NaN.
        cu_seqlens: For a batch of 1 that packs several sequences: integers that rise from 0 to
            `tokens`, with each sequence between two of them.
        cu_seqlens_k: The same for the keys, if they are packed otherwise than the queries.
        page_table: Shape (batch, pages), int64 or int32. Then `k` and `v` are pools of shape
            (all pages, page size, heads, dim), and `lengths` is needed. For inference only.
        k_scales, v_scales: With these, `k` and `v` are FP8 codes, as `quantize_fp8` makes them by
            row. They are rounded to q's dtype. For inference only.
        sinks: Shape (heads,): the score of one more key, whose value is zero.
        causal: Whether later keys are hidden, with or without a mask.
        window: Hides the keys that are this many tokens away, or more. A pair gives that
            distance for earlier and for later keys, each a number or None.
        scale: Positive. By default 1 / sqrt(dim).
        softcap: Replaces each scaled product s by softcap * tanh(s / softcap), before the mask.
        splits: Into how many parts decoding divides the keys. By default enough to fill the GPU;
            a fixed number makes the result's bits independent of the batch.
        return_lse: Whether to return the log-sum-exp of the scores too.
        out: Where to write the result, or with `return_lse` both results.

    Returns:
        An array like `q` with the last axis of `v`, or with `return_lse` that and a float32 one
        (batch, tokens, heads).

    Example:
        >>> zeros, v = np.zeros((1, 2, 1, 1), "float32"), np.float32([2, 4]).reshape(1, 2, 1, 1)
        >>> attention(zeros, zeros, v).ravel()
        array([2., 3.], dtype=float32)
    """
    arrays = (
        q,
        k,
        v,
        mask,
        lengths,
        cu_seqlens,
        cu_seqlens_k,
        sinks,
        page_table,
        k_scales,
        v_scales,
    )
    return attend(arrays, False, causal, window, scale, softcap, splits, return_lse, out)


attention_forward, attention_backward = explicit(Attention, attention)
