"""Fine-tuning's settings, and the optimizer's step."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import corekernels as ck

from ._arrays import place, zeros
from ._checkpoint import Weights
from ._model import IGNORED, Batch, Model
from ._replay import Reader

_PLATEAU = 100  # steps before the rate starts to fall as 1 / sqrt(step)


@dataclass(frozen=True)
class Settings:
    """All that decides the weights after a step. Each is an option of the command."""

    dtype: str
    lora: int | None = None
    learning_rate: float | None = None
    warmup: int = 10
    cosine: int | None = None
    weight_decay: float = 0.0
    clip: float = 1.0
    length: int = 1024
    batch_tokens: int = 2048
    accumulate: int = 1
    seed: int = 0
    fp8: bool = False

    @property
    def peak(self) -> float:
        return self.learning_rate or (2e-4 if self.lora else 2e-5)

    def rate(self, step: int) -> float:
        peak = self.peak
        if step < self.warmup:
            return peak * step / self.warmup
        if self.cosine is None:
            return peak * min(1, math.sqrt(max(self.warmup, _PLATEAU) / step))
        done = min(1, (step - self.warmup) / max(self.cosine - self.warmup, 1))
        return peak * (1 + math.cos(math.pi * done)) / 2


def with_factors(weights: Weights, rank: int, seed: int) -> Weights:
    """LoRA on every projection, started as PEFT starts it."""
    rng, factors = np.random.default_rng(seed), {}
    for name in sorted(name for name in weights if name.endswith("_proj.weight")):
        (outs, ins), prefix = weights[name].shape, name.removesuffix("weight")
        factors[prefix + "lora_A.weight"] = rng.uniform(-1, 1, (rank, ins)) * ins**-0.5
        factors[prefix + "lora_B.weight"] = np.zeros((outs, rank))
    return weights | factors


def _targets(batches: Iterable[Batch]) -> int:
    return sum(int((batch.targets != IGNORED).sum()) for batch in batches)


class Trainer:
    """AdamW on a model. bfloat16 weights are rounded at random, so that small updates add up."""

    def __init__(
        self, model: Model, settings: Settings, stored: Weights | None = None, step: int = 0
    ) -> None:
        self.model, self.settings, self.step = model, settings, step
        self.names = sorted(model.trained)
        self.moments = {}
        for kind, name in itertools.product(("exp_avg/", "exp_avg_sq/"), self.names):
            like = model.weights[name]
            self.moments[kind + name] = (
                place(model.xp, like.dtype.name, stored[kind + name])
                if stored
                else zeros(model.xp, like.shape, like.dtype)
            )

    def take_step(self, batches: Sequence[Batch]) -> float:
        """Returns the loss, perhaps before the update ends. If it is not finite it raises.

        A gradient that is not finite spoils weights, which the next loss or `Run._save` shows.
        """
        gradients: dict[str, Any] = {}
        targets = _targets(batches)
        losses = [self.model.loss(batch, gradients, targets) for batch in batches]
        self.step += 1
        settings, moments = self.settings, list(self.moments.values())
        update = functools.partial(
            ck.adamw,
            [self.model.weights[name] for name in self.names],
            [gradients[name] for name in self.names],
            moments[: len(self.names)],
            moments[len(self.names) :],
            self.step,
            lr=settings.rate(self.step),
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.clip,
            stochastic_rounding=True,
            seed=settings.seed,
        )
        loss = float(sum(Reader(self.model.xp.stack(losses))(update)))
        if not math.isfinite(loss):
            raise ValueError(
                f"the loss is NaN or infinite at step {self.step}, "
                "so nothing more was saved; try a lower --learning-rate"
            )
        return loss

    def mean_loss(self, batches: Sequence[Batch]) -> float:
        targets = _targets(batches)
        return sum(float(self.model.loss(batch, None, targets)) for batch in batches)
