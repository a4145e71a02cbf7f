"""Generation for a batch of prompts. On a GPU each token is one replay of a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import corekernels as ck
from corekernels.ops.attention.next_token import _attend_next_token, suits
from corekernels.ops.linear.favourites import _rescore_favourites
from corekernels.ops.linear.serving import _serving_linear
from corekernels.ops.shared.fp8 import STRIP
from corekernels.runtime.views import Array

from ._arrays import place, zeros
from ._checkpoint import SCALES, Config, rotary_table, widened
from ._replay import Reader, Replayed


class Sampling(NamedTuple):
    """The settings of `corekernels.sample`. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


GREEDY = Sampling()


def _linear(
    config: Config,
    weights: Mapping[str, Array],
    xp: Any,
    dtype: str,
    fp8: bool,
    prefixes: Sequence[str],
) -> Any:
    """The function of these layers. Their results are side by side, or an MLP's two are gated."""
    names, biases = ([f"{n}.{part}" for n in prefixes] for part in ("weight", "bias"))
    bias = place(xp, dtype, *(weights[n] for n in biases)) if biases[0] in weights else None
    scales, width = None, STRIP[1]
    if config.fp8_block and all(name + SCALES in weights for name in names):
        # Each row gets its own scales, since a weight may end inside a block.
        height, width = config.fp8_block
        rows = (weights[n + SCALES].repeat(height, 0)[: len(weights[n])] for n in names)
        weight = place(xp, "uint8", *(weights[name].view(np.uint8) for name in names))
        scales = place(xp, "float32", *rows)
    else:
        weight = place(xp, dtype, *(widened(weights, name, config) for name in names))
        if fp8:
            weight, scales = ck.quantize_fp8(weight, block=STRIP)
    gated = prefixes[0].endswith("gate_proj")
    arrays = {"weight": weight, "weight_scales": scales, "bias": bias}
    return functools.partial(_serving_linear, **arrays, width=width, gated=gated, eps=config.eps)


class Decoder:
    """A model with room for `batch` sequences of `capacity` tokens each.

    Args:
        weights: NumPy or `xp` arrays, by their names in the checkpoint.
        xp: The module cupy or numpy.
        fp8: Whether the layers' weights are rounded to FP8, and the head for all but the likely
            tokens. Weights stored so stay so in any case.
        fp8_cache: Whether keys and values are kept in FP8.

    Attributes:
        logits: Those from which the first sequence's last token was chosen.
    """

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, Array],
        xp: Any,
        dtype: str,
        capacity: int,
        batch: int = 1,
        *,
        fp8: bool = False,
        fp8_cache: bool = False,
    ) -> None:
        if capacity > config.max_positions:
            raise ValueError(
                f"{capacity} tokens exceed max_position_embeddings = {config.max_positions}"
            )
        self.config, self.xp, self.capacity = config, xp, capacity

        def load(name: str) -> Array:
            return place(xp, dtype, weights[name]) if name in weights else None

        slots = (2, batch, capacity, config.kv_heads)

        def layer(prefix: str) -> SimpleNamespace:
            def product(*names: str) -> Any:
                return _linear(
                    config, weights, xp, dtype, fp8, [f"{prefix}{n}_proj" for n in names]
                )

            norms = (weights[f"{prefix}self_attn.{n}_norm.weight"] for n in "qk")
            return SimpleNamespace(
                attention_norm=load(prefix + "input_layernorm.weight"),
                qkv=product("self_attn.q", "self_attn.k", "self_attn.v"),
                qk_norms=place(xp, dtype, *norms).reshape(2, -1) if config.qk_norm else None,
                cache=zeros(xp, (*slots, config.head_dim), "uint8" if fp8_cache else dtype),
                scales={
                    f"{n}_scales": zeros(xp, (*slots[1:], 1), "float32") for n in "kv" * fp8_cache
                },
                o=product("self_attn.o"),
                mlp_norm=load(prefix + "post_attention_layernorm.weight"),
                gate_up=product("mlp.gate", "mlp.up"),
                down=product("mlp.down"),
            )

        self._layers = [layer(f"model.layers.{i}.") for i in range(config.layers)]
        self._embedding, self._norm = load("model.embed_tokens.weight"), load("model.norm.weight")
        self._head = load("lm_head.weight") if "lm_head.weight" in weights else self._embedding
        self._rough_head = ck.quantize_fp8(self._head, block=STRIP) if fp8 else None
        self._rotary = xp.asarray(rotary_table(config, capacity).reshape(capacity, -1))
        self._lengths, self._tokens = (
            xp.zeros((config.layers, batch), "int32"),
            xp.zeros(batch, "int64"),
        )
        self._logits, self._seeds = (
            zeros(xp, (batch, config.vocabulary), dtype),
            xp.zeros(batch, "int64"),
        )
        self.logits = self._logits[0]
        self._hidden = zeros(xp, (batch, 1, self._embedding.shape[1]), dtype)
        self._fuses = not fp8_cache and suits(config.heads, config.kv_heads, config.head_dim, dtype)
        self._layers_again, self._choice_again = Replayed(xp), Replayed(xp)
        self._read_tokens = Reader(self._tokens)
        self._stream = contextlib.nullcontext() if xp is np else xp.cuda.Stream()

    def _attend(self, index: int, qkv: Array, rotary: Array, rows: slice) -> Array:
        config, layer = self.config, self._layers[index]
        heads, kv_heads, eps, dim = config.heads, config.kv_heads, config.eps, config.head_dim
        q, k, v = qkv[:, :, :heads], qkv[:, :, heads:-kv_heads], qkv[:, :, -kv_heads:]
        cos, sin = rotary[..., :dim], rotary[..., dim:]
        norms = () if layer.qk_norms is None else layer.qk_norms
        q, k = ck.qk_norm_rope(q, k, cos, sin, *norms, q_eps=eps, k_eps=eps)
        keys, values = layer.cache[0, rows], layer.cache[1, rows]
        scales = {name: each[rows] for name, each in layer.scales.items()}
        ends = ck.kv_cache_append(k, v, keys, values, self._lengths[index, rows], **scales)
        return ck.attention(q, keys, values, lengths=ends, window=config.window, **scales)

    def _attend_to_one(self, index: int, qkv: Array, rotary: Array, rows: slice) -> Array:
        """The same for one new token, which the lengths count already."""
        layer, config = self._layers[index], self.config
        (keys, values), ends = layer.cache[:, rows], self._lengths[index, rows]
        arrays = qkv[:, 0], rotary.reshape(len(qkv), 2, -1), keys, values, ends, layer.qk_norms
        return _attend_next_token(*arrays, eps=config.eps, window=config.window)

    def _forward(self, tokens: Array, positions: Array, rows: slice, out: Array = None) -> Array:
        """Add tokens to these sequences, and return what the head takes. The host reads nothing."""
        rotary, attend = ck.embedding(positions, self._rotary), self._attend
        if self._fuses and tokens.shape[1] == 1:
            attend, lengths = self._attend_to_one, self._lengths[:, rows]
            lengths += 1
        # A layer's kernels start early, but not before all that precedes this one has ended.
        x = ck.embedding(tokens, self._embedding)
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(x, norm=layer.attention_norm)
            mixed = attend(
                index, qkv.reshape(*tokens.shape, -1, self.config.head_dim), rotary, rows
            )
            x = layer.o(mixed.reshape(*tokens.shape, -1), residual=x)
            x = layer.down(layer.gate_up(x, norm=layer.mlp_norm), residual=x)
        return ck.rms_norm(x, self._norm, eps=self.config.eps, round_before_weight=True, out=out)

    def _advance(self, rows: slice) -> None:
        newest = self._tokens[rows][:, None], self._lengths[0, rows][:, None]
        self._forward(*newest, rows, self._hidden[rows])

    def _choose(self, rows: slice, sampling: Sampling, x: Array = None) -> None:
        x, logits = (self._hidden[rows] if x is None else x)[:, -1], self._logits[rows]
        if self._rough_head:
            _serving_linear(x, *self._rough_head, out=logits)
            _rescore_favourites(x, self._head, logits)
        else:
            ck.linear(x, self._head, out=logits)
        settings = sampling._asdict() | {"seed": self._seeds[rows], "step": self._lengths[0, rows]}
        ck.sample(logits, **settings, out=self._tokens[rows])

    def _begin(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
        self._lengths.fill(0)
        self._seeds[...] = self.xp.asarray(np.arange(len(self._seeds)) + sampling.seed)
        for row, prompt in enumerate(prompts):
            arrays = (
                self.xp.asarray(np.array([each], np.int32)) for each in (prompt, range(len(prompt)))
            )
            rows = slice(row, row + 1)
            self._choose(rows, sampling, self._forward(next(arrays), next(arrays), rows))

    def generate_batch(
        self, prompts: Sequence[Sequence[int]], count: int, sampling: Sampling = GREEDY
    ) -> Iterator[list[int]]:
        """Start new sequences, and yield their next tokens `count` times.

        The prompts may differ in length. The n-th draws with the seed `sampling.seed + n`.
        Starting another generation ends this one.
        """
        if not 0 < len(prompts) <= len(self._tokens):
            raise ValueError(f"there must be 1 to {len(self._tokens)} prompts, got {len(prompts)}")
        for prompt in prompts:
            if not len(prompt):
                raise ValueError("the prompt must not be empty")
            if not all(0 <= token < self.config.vocabulary for token in prompt):
                raise ValueError(f"the prompt must be tokens below {self.config.vocabulary}")
            if len(prompt) + count > self.capacity:
                raise ValueError(
                    f"{len(prompt)} + {count} tokens exceed the capacity {self.capacity}"
                )
        rows = slice(len(prompts))
        advance = functools.partial(self._layers_again, self._advance, rows)
        self._turn = turn = object()
        for done in range(count):
            if self._turn is not turn:
                raise RuntimeError("a later generation has taken over this Decoder's caches")
            try:
                with self._stream:
                    if done:
                        self._choice_again(self._choose, rows, sampling._replace(seed=0))
                    else:
                        self._begin(prompts, sampling)
                    # The layers take the new tokens while the host deals with them.
                    tokens = self._read_tokens(advance if done + 1 < count else lambda: None)[rows]
                if min(tokens) < 0:
                    ck.check_errors()
            except ck.OutOfBoundsError:
                with contextlib.suppress(ck.OutOfBoundsError):  # that of the layers after it
                    ck.check_errors()
                raise ValueError(
                    f"the logits of new token {done + 1} are not finite: a weight is NaN or "
                    f"infinite, or {self.logits.dtype} has overflowed"
                ) from None
            yield tokens

    def generate(
        self, prompt: Sequence[int], count: int, sampling: Sampling = GREEDY
    ) -> Iterator[int]:
        """The same for one prompt."""
        return (tokens[0] for tokens in self.generate_batch([prompt], count, sampling))
