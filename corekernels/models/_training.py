"""Fine-tuning: the optimizer's step, and the run around it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import signal
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import corekernels as ck

from . import _saving
from ._arrays import on_host, place, zeros
from ._checkpoint import Config, Weights, read_json, read_weights
from ._data import Data
from ._loading import home_of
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

    def rate(self, step: int) -> float:
        peak = self.learning_rate or (2e-4 if self.lora else 2e-5)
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


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the step and the save."""
    noted: list[int] = []

    def note(number: int, frame: Any) -> None:
        noted.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield noted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass
class Run:
    """One command's worth of training. `given` has the settings that its user has named."""

    name: str
    data_path: Path
    out: Path
    xp: Any
    given: dict[str, Any]
    recompute: bool = False

    def begin(self, resume: bool, overwrite: bool) -> None:
        """Everything that can be refused is, before the first step."""
        if not (resume or overwrite) and _saving.holds_anything(self.out):
            raise ValueError(f"{self.out} exists; pass --resume to continue it, or --overwrite")
        self.base, adapter = home_of(self.name)
        if adapter or self.base.resolve() == self.out.resolve():
            raise ValueError("MODEL must be a whole model, and another folder than --out")
        stored, state = _saving.read_state(self.out) if resume else ({}, {})
        known = asdict(Settings("float32" if self.xp is np else "bfloat16"))
        known |= state.get("settings", {})
        for key in (key for key, value in self.given.items() if resume and value != known[key]):
            raise ValueError(f"--{key.replace('_', '-')} was {known[key]} in the run to resume")
        self.settings = settings = Settings(**known | self.given)
        config = Config.parse(read_json(self.base / "config.json"))
        length = min(settings.length, config.max_positions)
        self.data = Data(self.data_path, self.base, config, length, settings.seed)
        weights = read_weights(self.base, config)
        self.digests = {"data": self.data.digest, "base": _digest(weights)}
        for key, what in (("data", self.data_path), ("base", self.name)):
            if resume and state[key] != self.digests[key]:
                raise ValueError(f"{what} is not what the run to resume was trained on")
        weights = with_factors(weights, settings.lora, settings.seed) if settings.lora else weights
        weights |= {
            n.removeprefix("weight/"): w for n, w in stored.items() if n.startswith("weight/")
        }
        model = Model(
            config, weights, self.xp, settings.dtype, recompute=self.recompute, fp8=settings.fp8
        )
        self.trainer, self.seen = (
            Trainer(model, settings, stored, state.get("step", 0)),
            state.get("seen", 0),
        )
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        except OSError as error:
            raise ValueError(f"can't write in {self.out}: {error.strerror}") from None

    def _held_out(self) -> str:
        batches = list(self.data.held_out(self.settings.batch_tokens))
        if not batches:
            return "too little data to hold any out"
        if not math.isfinite(loss := self.trainer.mean_loss(batches)):
            raise ValueError(f"the held-out loss is {loss}, so nothing more was saved")
        return f"held-out loss {loss:.4f}"

    def _save(self) -> None:
        trainer = self.trainer
        weights = {name: on_host(trainer.model.weights[name]) for name in trainer.names}
        if not all(np.isfinite(weight).all() for weight in weights.values()):
            raise ValueError(
                f"a weight is NaN or infinite at step {trainer.step}, so nothing more was saved"
            )
        name = str(self.base.resolve()) if Path(self.name).is_dir() else self.name
        state = {
            "step": trainer.step,
            "seen": self.seen,
            "model": name,
            "settings": asdict(self.settings),
        }
        moments = {name: on_host(moment) for name, moment in trainer.moments.items()}
        _saving.save(self.out, self.base, weights, moments, state | self.digests)

    def train(self, steps: int, save_every: int) -> int:
        """Up to the step `steps`. Returns the number of the signal that ended it early, or 0."""
        trainer, settings = self.trainer, self.settings
        print(f"step {trainer.step}: {self._held_out()}", flush=True)
        source, losses, tokens, seconds = (
            self.data.batches(settings.batch_tokens, self.seen),
            [],
            0,
            0.0,
        )
        with (
            _noting_signals() as signals,
            tqdm(total=steps, initial=trainer.step, unit="step") as bar,
        ):
            while trainer.step < steps:
                started = time.perf_counter()
                batches, counts = zip(*itertools.islice(source, settings.accumulate), strict=True)
                losses.append(trainer.take_step(batches))
                self.seen, tokens = (
                    self.seen + sum(counts),
                    tokens + sum(len(b.tokens) for b in batches),
                )
                seconds += time.perf_counter() - started
                bar.set_postfix_str(
                    f"loss {losses[-1]:.4f}, {tokens / seconds:.0f} tokens/s", refresh=False
                )
                bar.update()
                if (
                    (stops := bool(signals))
                    or trainer.step == steps
                    or trainer.step % save_every == 0
                ):
                    found = [f"loss {np.mean(losses):.4f}", f"{tokens / seconds:.0f} tokens/s"]
                    found += [] if stops else [self._held_out()]
                    self._save()
                    bar.write(f"step {trainer.step}: {', '.join(found)}; saved in {self.out}")
                    sys.stdout.flush()
                    losses, tokens, seconds = [], 0, 0.0
                    if signals:
                        return signals[0]
        return 0


def _digest(weights: Weights) -> str:
    """Of the start of each array, which is enough to tell two checkpoints apart."""
    starts = (weights[name].ravel()[:1024].tobytes() for name in sorted(weights))
    return hashlib.sha256(b"".join(starts)).hexdigest()
