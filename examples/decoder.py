"""Llama and Qwen3 on CuPy or NumPy: greedy decoding of one sequence, a CUDA graph a token."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import corekernels as ck

from .checkpoint import Config

Array = Any

_GROUP = 512  # logits that one warp searches for their largest


def rotary_table(config: Config, positions: int) -> np.ndarray[Any, Any]:
    """Shape (positions, 2, head_dim): the cosines, then the sines."""
    rope = config.rope
    rates = rope["theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    kept: Array = 0.0  # the share of each rate that escapes scaling
    if "low_freq_factor" in rope:
        turns = rope["original_max_position_embeddings"] * rates / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    rates *= kept + (1 - kept) / rope.get("factor", 1)
    angles = np.outer(np.arange(positions), np.tile(rates, 2))
    return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)


def _take(table: Array, indices: Array) -> Array:
    """Rows of a table, moved as integers so that any dtype will do."""
    return table.view(f"u{table.itemsize}").take(indices, axis=0).view(table.dtype)


def _largest(x: Array) -> Array:
    """The index of the first largest value along the last axis, which it keeps."""
    return ck.moe_route(x, top_k=1)[1]


class Decoder:
    """A model with room for one sequence of `capacity` tokens.

    Args:
        weights: NumPy or `xp` arrays, by their names in the checkpoint.
        xp: The module cupy or numpy.

    Attributes:
        logits: Those from which the last token was chosen.
    """

    def __init__(
        self, config: Config, weights: Mapping[str, Array], xp: Any, dtype: str, capacity: int
    ) -> None:
        if capacity > config.max_positions:
            raise ValueError(
                f"{capacity} tokens exceed max_position_embeddings = {config.max_positions}"
            )
        self.config, self.xp, self.capacity = config, xp, capacity

        def place(*arrays: Array) -> Array:
            """The arrays joined along their first axis, on the device and in `dtype`."""
            parts = [a.astype(dtype, copy=False) for a in arrays]
            bits = [xp.asarray(part.view(f"u{part.itemsize}")) for part in parts]
            return (xp.concatenate(bits) if len(bits) > 1 else bits[0]).view(dtype)

        def load(*names: str) -> Array:
            return place(*(weights[n] for n in names)) if names[0] in weights else None

        def layer(prefix: str) -> SimpleNamespace:
            def product(*names: str) -> list[Array]:
                return [load(*(f"{prefix}{n}_proj.{p}" for n in names)) for p in ("weight", "bias")]

            return SimpleNamespace(
                attention_norm=load(prefix + "input_layernorm.weight"),
                qkv=product("self_attn.q", "self_attn.k", "self_attn.v"),
                qk_norms=[load(f"{prefix}self_attn.{n}_norm.weight") for n in "qk"],
                cache=ck.KVCache(capacity),
                o=product("self_attn.o"),
                mlp_norm=load(prefix + "post_attention_layernorm.weight"),
                gate_up=product("mlp.gate", "mlp.up"),
                down=product("mlp.down"),
            )

        self._layers = [layer(f"model.layers.{i}.") for i in range(config.layers)]
        self._embedding, self._norm = load("model.embed_tokens.weight"), load("model.norm.weight")
        self._head = load("lm_head.weight") if "lm_head.weight" in weights else self._embedding
        self._rotary = xp.asarray(rotary_table(config, capacity))

        groups = -(-config.vocabulary // _GROUP)
        self._grouped = place(np.full((groups, _GROUP), -np.inf, np.float32))
        self._group_starts = xp.asarray(np.arange(groups, dtype=np.int32) * _GROUP)
        self.logits = self._grouped.reshape(-1)[: config.vocabulary]
        # The token and each group's largest logit, which the host reads in one copy.
        self._found, self._position = xp.zeros(1 + groups, "int32"), xp.zeros(1, "int32")
        self._token = self._found[:1]
        self._peaks = self._found[1:].view(f"u{self.logits.itemsize}")[:groups]

        self._graph: Any = None
        self._stream = contextlib.nullcontext() if xp is np else xp.cuda.Stream()

    def _attend(self, layer: SimpleNamespace, x: Array, rotary: Array) -> Array:
        heads, kv_heads, eps = self.config.heads, self.config.kv_heads, self.config.eps
        qkv = ck.linear(x, *layer.qkv).reshape(1, len(x), -1, self.config.head_dim)
        q, k, v = qkv[:, :, :heads], qkv[:, :, heads:-kv_heads], qkv[:, :, -kv_heads:]
        cos, sin = rotary[:, 0], rotary[:, 1]
        q, k = ck.qk_norm_rope(q, k, cos, sin, *layer.qk_norms, q_eps=eps, k_eps=eps)
        mixed: Array = layer.cache.attend(q, k, v)
        return ck.linear(mixed.reshape(len(x), -1), *layer.o)

    def _forward(self, tokens: Array, positions: Array) -> None:
        """Add tokens to the sequence and choose the next. The host reads nothing."""
        norm: dict[str, Any] = {"eps": self.config.eps, "round_before_weight": True}
        residual, rotary = _take(self._embedding, tokens), _take(self._rotary, positions)
        x = ck.rms_norm(residual, self._layers[0].attention_norm, **norm)
        next_norms = [layer.attention_norm for layer in self._layers[1:]] + [self._norm]
        for layer, next_norm in zip(self._layers, next_norms, strict=True):
            x = self._attend(layer, x, rotary)
            x, residual = ck.fused_add_rms_norm(x, residual, layer.mlp_norm, **norm)
            x = ck.linear(ck.silu_and_mul(ck.linear(x, *layer.gate_up)), *layer.down)
            x, residual = ck.fused_add_rms_norm(x, residual, next_norm, **norm)
        ck.linear(x[-1], self._head, out=self.logits)
        winners = _largest(self._grouped)[:, 0] + self._group_starts
        self.logits.view(self._peaks.dtype).take(winners, out=self._peaks)
        winners.take(_largest(self._peaks.view(self.logits.dtype)), out=self._token)
        self.xp.add(positions[-1:], 1, out=self._position)

    def _step(self) -> None:
        if self._graph is not None:
            self._graph.launch()
            return
        self._forward(self._token, self._position)  # on a GPU this also compiles every kernel
        if self.xp is not np:
            # Each replay writes to the arrays made here, so they come from a pool of their own.
            self._pool, stream = self.xp.cuda.MemoryPool(), self.xp.cuda.get_current_stream()
            with self.xp.cuda.using_allocator(self._pool.malloc):
                stream.begin_capture()
                try:
                    self._forward(self._token, self._position)
                finally:
                    graph = stream.end_capture()
            self._graph = graph

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Start a new sequence, and yield the `count` most likely tokens, one after another."""
        if not prompt or not all(0 <= token < self.config.vocabulary for token in prompt):
            raise ValueError(
                f"the prompt must be one or more tokens below {self.config.vocabulary}"
            )
        if len(prompt) + count > self.capacity:
            raise ValueError(f"{len(prompt)} + {count} tokens exceed the capacity {self.capacity}")
        with self._stream:
            for layer in self._layers:
                layer.cache.reset()
            tokens, positions = np.array(prompt, np.int32), np.arange(len(prompt), dtype=np.int32)
            self._forward(self.xp.asarray(tokens), self.xp.asarray(positions))
        for done in range(count):
            with self._stream:
                if done:
                    self._step()
                found = self._found if self.xp is np else self._found.get()
            peaks = found[1:].view(self.logits.dtype)[: len(self._peaks)]
            if not np.isfinite(peaks.astype(np.float32)).all():  # a NaN counts as the largest
                raise ValueError(
                    f"the logits of new token {done + 1} are not finite: a weight is NaN or "
                    f"infinite, or {self.logits.dtype} has overflowed"
                )
            yield int(found[0])
