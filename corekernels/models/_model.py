"""The model for training, forward and backward, with no autograd.

Each `_forward` returns what its `_backward` needs, and backward calls those in reverse order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import corekernels as ck
from corekernels.ops.shared.add import _add
from corekernels.ops.shared.fp8 import KEPT, keeping_casts, kept_bytes
from corekernels.runtime.gradients import Saved
from corekernels.runtime.op import OPS
from corekernels.runtime.views import Array

from ._arrays import place, zeros
from ._checkpoint import Config, rotary_table

IGNORED = -100
LORA_SCALE = 2.0

Names = dict[str, str]
"""For each of an op's arguments, the name of a weight."""


class Batch(NamedTuple):
    """Documents packed into one row, as NumPy integers."""

    tokens: Array
    targets: Array
    """What each token should predict, or -100."""
    offsets: Array
    """Where each document starts, and where the last ends."""


def _projections(prefix: str, *names: str) -> Names:
    parts = {"weight": "weight", "bias": "bias", "a": "lora_A.weight", "b": "lora_B.weight"}
    return {f"{n}_{own}": f"{prefix}{n}_proj.{part}" for n in names for own, part in parts.items()}


class _Saved(Saved):
    """As an op's first argument it also hands the op these casts of its weights."""

    casts: Mapping[str, Array] = {}

    def _forward(
        self, op: Any, arrays: tuple[Array, ...], options: tuple[Any, ...]
    ) -> Sequence[Array]:
        if self.casts:
            op = keeping_casts(op)
            arrays += tuple(self.casts[name] for name in op.inputs[len(arrays) :])
        return super()._forward(op, arrays, options)


class Model:
    """A model whose `loss` also gives its gradients.

    Args:
        weights: NumPy or `xp` arrays, by their names in the checkpoint. With LoRA's factors among
            them, only those are trained. Arrays that need no move or cast are used, not copied.
        xp: The module cupy or numpy.
        recompute: Whether backward runs each layer again, in place of keeping its activations.
        fp8: Whether the layers' products are in FP8, as in `corekernels.lora_linear`.

    Attributes:
        weights: On the device. LoRA's factors are float32.
        trained: The names of those that get gradients.
    """

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, Array],
        xp: Any,
        dtype: str,
        *,
        recompute: bool = False,
        fp8: bool = False,
    ) -> None:
        if config.mlp_bias or config.fp8_block:
            what = "FP8 weights" if config.fp8_block else "mlp_bias"
            raise ValueError(f"a model with {what} can generate, but not be trained")
        self.config, self.xp, self.recompute, self.fp8 = config, xp, recompute, fp8
        self.weights = {
            n: place(xp, "float32" if ".lora_" in n else dtype, w) for n, w in weights.items()
        }
        self.trained = [name for name in weights if ".lora_" in name] or list(weights)
        self._trained, self._rotary = set(self.trained), xp.empty((0, 0))
        self._head = (
            "lm_head.weight" if "lm_head.weight" in weights else "model.embed_tokens.weight"
        )
        self._gradients: dict[str, Array] | None = None
        self._casts: dict[str, Array] = {}
        self._norm: Any = {"eps": config.eps, "round_before_weight": True}

    def _forward(self, op: str, names: Names, flowing: Sequence[str], **given: Any) -> Any:
        """Run an op with these weights. `flowing` names its other inputs that need gradients."""
        names = {own: name for own, name in names.items() if name in self.weights}
        learning = {own: name for own, name in names.items() if name in self._trained}
        given |= {own: self.weights[name] for own, name in names.items()}
        given |= {"fp8": self.fp8} if op.startswith("lora_") else {}
        if self._gradients is None:
            return getattr(ck, op)(**given), None
        saved = _Saved(given[first := OPS[op].inputs[0]], (*flowing, *learning))
        if given.get("fp8"):
            saved.casts = {
                own + KEPT: self._casts_of(n) for own, n in names.items() if "weight" in own
            }
        return getattr(ck, op)(**given | {first: saved}), (op, saved, learning)

    def _casts_of(self, name: str) -> Array:
        if name not in self._casts:
            self._casts[name] = self.xp.zeros(kept_bytes(self.weights[name].shape), "uint8")
        return self._casts[name]

    def _backward(self, kept: Any, *incoming: Array) -> dict[str, Array]:
        """Add to the weights' gradients. Returns all of the op's, by its own names."""
        (op, saved, learning), totals = kept, self._gradients
        assert totals is not None
        onto = {
            own: totals[n]
            for own, n in learning.items()
            if n in totals and own in OPS[op].accumulates
        }
        found = getattr(ck, op + "_backward")(saved, *incoming, **{"onto": onto} if onto else {})
        named = dict(
            zip(
                OPS[op].differentiable, found if isinstance(found, tuple) else (found,), strict=True
            )
        )
        for own, name in learning.items():
            if name not in totals:
                totals[name] = named[own]
            elif own not in onto:
                _add(totals[name], named[own], out=totals[name])
        return named

    def _add_and_normalise(self, name: str, branch: Array, residual: Array) -> Any:
        arrays = {"x": branch, "residual": residual, **self._norm}
        return self._forward("fused_add_rms_norm", {"weight": name + ".weight"}, ["x"], **arrays)

    def _layer(self, index: int, branch: Array, residual: Array, places: Any) -> Any:
        """A layer's input and its result are both branch + residual."""
        config, at = self.config, f"model.layers.{index}."
        cos, sin, offsets = places
        (x, residual), first_norm = self._add_and_normalise(
            at + "input_layernorm", branch, residual
        )

        names = _projections(at + "self_attn.", *"qkv") | {
            f"{n}_norm": f"{at}self_attn.{n}_norm.weight" for n in "qk"
        }
        options = {f"{n}_scale": LORA_SCALE for n in "qkv"} | {
            "head_dim": config.head_dim,
            "eps": config.eps,
        }
        (q, k, v), heads = self._forward(
            "lora_qkv_projection", names, ["x"], x=x, cos=cos, sin=sin, **options
        )
        x, attention = self._forward(
            "attention", {}, "qkv", q=q, k=k, v=v, cu_seqlens=offsets, window=config.window
        )

        names = dict(
            zip(
                ("weight", "bias", "lora_a", "lora_b"),
                _projections(at + "self_attn.", "o").values(),
                strict=True,
            )
        )
        plain = {"x": x.reshape(*x.shape[:2], -1), "lora_a": None, "lora_b": None}
        x, output = self._forward("lora_linear", names, ["x"], **plain, scale=LORA_SCALE)
        (x, residual), second_norm = self._add_and_normalise(
            at + "post_attention_layernorm", x, residual
        )

        scales = {f"{n}_scale": LORA_SCALE for n in ("gate", "up", "down")}
        x, mlp = self._forward(
            "lora_gated_mlp", _projections(at + "mlp.", "gate", "up", "down"), ["x"], x=x, **scales
        )
        return x, residual, [first_norm, heads, attention, output, second_norm, mlp]

    def _layer_backward(self, kept: list[Any], dy: Array) -> Array:
        """Each step drops what it has used."""
        dx = self._backward(kept.pop(), dy)["x"]
        dy = self._backward(kept.pop(), dx, dy)["x"]
        dx = self._backward(kept.pop(), dy)["x"]
        heads = self._backward(kept.pop(), dx.reshape(*dx.shape[:2], -1, self.config.head_dim))
        dx = self._backward(kept.pop(), heads["q"], heads["k"], heads["v"])["x"]
        return self._backward(kept.pop(), dx, dy)["x"]

    def _places(self, batch: Batch) -> tuple[Array, Array, Array]:
        """Each token's cosines and sines, and the offsets."""
        lengths = np.diff(batch.offsets)
        if (longest := int(lengths.max(initial=0))) > self.config.max_positions:
            raise ValueError(
                f"{longest} tokens exceed max_position_embeddings = {self.config.max_positions}"
            )
        if longest > len(self._rotary):
            self._rotary = self.xp.asarray(
                rotary_table(self.config, 2 * longest).reshape(2 * longest, -1)
            )
        positions = np.arange(len(batch.tokens)) - np.repeat(batch.offsets[:-1], lengths)
        tables = ck.embedding(self.xp.asarray(positions), self._rotary)
        return *self.xp.split(tables, 2, axis=1), self.xp.asarray(batch.offsets)

    def loss(
        self, batch: Batch, gradients: dict[str, Array] | None = None, divisor: int | None = None
    ) -> Array:
        """The mean cross entropy of a batch, as a float32 array of no axes.

        Args:
            gradients: If given, the trained weights' gradients are put there, or added to those
                that it holds.
            divisor: The number of targets, if several batches make up a step.
        """
        self._gradients, xp = gradients, self.xp
        kept: list[Any] = []
        places, targets = self._places(batch), xp.asarray(batch.targets[None])
        names = {"weight": "model.embed_tokens.weight"}
        x, embedding = self._forward("embedding", names, [], ids=xp.asarray(batch.tokens[None]))
        residual = zeros(xp, x.shape, x.dtype)
        for index in range(self.config.layers):
            given = (index, x, residual, places)
            x, residual, saved = self._layer(*given)
            if gradients is not None:
                kept.append(given if self.recompute else saved)
        (x, _), norm = self._add_and_normalise("model.norm", x, residual)
        arrays = {"x": x, "target": targets, "divisor": divisor}
        loss, head = self._forward(
            "fused_linear_cross_entropy", {"weight": self._head}, ["x"], **arrays
        )
        if gradients is None:
            return loss

        dx = self._backward(head, xp.ones_like(loss))["x"]
        dx = self._backward(norm, dx, None)["x"]
        while kept:
            dx = self._layer_backward(
                self._layer(*kept.pop())[2] if self.recompute else kept.pop(), dx
            )
        if embedding[2]:
            self._backward(embedding, dx)
        self._gradients = None
        return loss
