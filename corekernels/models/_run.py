"""One `corekernels finetune`: its checks, progress, signals and saves."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import itertools
import math
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from . import _saving
from ._arrays import on_host
from ._checkpoint import Config, Weights, read_json, read_weights
from ._data import Data
from ._loading import home_of, tied
from ._model import Model
from ._training import Settings, Trainer, with_factors


class _MayBeUnread:
    """An output that never fails. Ctrl-C also ends a `tee`, and the save must still follow."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Ctrl-C, SIGTERM and a closed terminal wait for the step and the save."""
    noted: list[int] = []

    def note(number: int, frame: Any) -> None:
        noted.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # as by nohup
    before = {number: signal.signal(number, note) for number in numbers}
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
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """The claim on `out`, for the caller to end."""

    def _claim(self, may_exist: bool) -> None:
        if self.out.is_dir():
            self.held.enter_context(_saving.claim(self.out))
        if not may_exist and _saving.holds_anything(self.out):
            raise ValueError(f"{self.out} exists; pass --resume to continue it, or --overwrite")

    def _settings(self, earlier: dict[str, Any]) -> Settings:
        known = replace(Settings("float32" if self.xp is np else "bfloat16"), **earlier)
        values = asdict(known) | {"learning_rate": known.peak}
        for key in (key for key, value in self.given.items() if earlier and value != values[key]):
            raise ValueError(f"--{key.replace('_', '-')} was {values[key]} in the run to resume")
        return known if earlier else replace(known, **self.given)

    def begin(self, resume: bool, overwrite: bool) -> None:
        """Everything that can be refused is, before the first step."""
        existed, self.saved = self.out.is_dir(), resume
        self._claim(resume or overwrite)
        self.base, adapter = home_of(self.name)
        if adapter:
            raise ValueError(
                f"{self.name} is a LoRA adapter; go on with its run by --resume, "
                "or merge it into its model with PEFT first"
            )
        if self.base.resolve() == self.out.resolve():
            raise ValueError("--out must be another folder than MODEL")
        stored, state = _saving.read_state(self.out) if resume else ({}, {})
        self.settings = settings = self._settings(state.get("settings", {}))
        config = Config.parse(read_json(self.base / "config.json"))
        length = min(settings.length, config.max_positions)
        today = datetime.date.fromisoformat(state.get("date") or _today())
        self.data = Data(self.data_path, self.base, config, length, settings.seed, today)
        weights = read_weights(self.base, config)
        self.origin: dict[str, Any] = {
            "base": _digest(weights),
            "config": {name: getattr(config, name) for name in ("heads", "eps", "rope", "window")},
            "data": self.data.digest,
            "date": today.isoformat(),
        }
        for key, what in (("base", self.name), ("config", self.name), ("data", self.data_path)):
            if state.get(key, self.origin[key]) != self.origin[key]:
                older = key == "data" and "date" not in state
                raise ValueError(
                    f"{what} is not what the run to resume was trained on"
                    + ", or the version that saved it masked answers or added start tokens wrongly"
                    * older
                )
        weights = tied(config, weights)
        weights = with_factors(weights, settings.lora, settings.seed) if settings.lora else weights
        weights |= {
            n.removeprefix("weight/"): w for n, w in stored.items() if n.startswith("weight/")
        }
        model = Model(
            config, weights, self.xp, settings.dtype, recompute=self.recompute, fp8=settings.fp8
        )
        self.trainer = Trainer(model, settings, stored, state.get("step", 0))
        self.seen = state.get("seen", 0)
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        except OSError as error:
            raise ValueError(f"can't write in {self.out}: {error.strerror}") from None
        if not existed:
            self._claim(overwrite)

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
        _saving.save(self.out, self.base, weights, moments, state | self.origin, not self.saved)
        self.saved = True

    def _cautions(self, steps: int) -> Iterator[str]:
        settings = self.settings
        if steps <= self.trainer.step:
            yield f"the run is at step {self.trainer.step} already; raise --steps to go on"
        if settings.cosine and settings.cosine <= settings.warmup:
            yield f"the warmup outlasts --cosine, so the rate is 0 after step {settings.warmup}"
        elif settings.cosine and settings.cosine < steps:
            yield f"--cosine ends the rate at step {settings.cosine}; later steps learn nothing"

    def train(self, steps: int, save_every: int) -> int:
        """Up to the step `steps`. Returns the number of the signal that ended it early, or 0."""
        trainer, settings = self.trainer, self.settings
        for caution in self._cautions(steps):
            print(f"note: {caution}", file=sys.stderr)
        print(f"step {trainer.step}: {self._held_out()}", flush=True)
        source = self.data.batches(settings.batch_tokens, self.seen)
        losses, tokens, seconds = [], 0, 0.0
        with (
            _noting_signals() as signals,
            contextlib.redirect_stdout(_MayBeUnread(sys.stdout)),
            contextlib.redirect_stderr(_MayBeUnread(sys.stderr)),
            tqdm(total=steps, initial=trainer.step, unit="step") as bar,
        ):
            while trainer.step < steps:
                started = time.perf_counter()
                batches, counts = zip(*itertools.islice(source, settings.accumulate), strict=True)
                losses.append(trainer.take_step(batches))
                self.seen += sum(counts)
                tokens += sum(len(batch.tokens) for batch in batches)
                seconds += time.perf_counter() - started
                speed = f"{tokens / seconds:.0f} tokens/s"
                bar.set_postfix_str(f"loss {losses[-1]:.4f}, {speed}", refresh=False)
                bar.update()
                stops = bool(signals)
                if stops or trainer.step == steps or trainer.step % save_every == 0:
                    found = [f"loss {np.mean(losses):.4f}", speed]
                    found += [] if stops else [self._held_out()]
                    self._save()
                    bar.write(f"step {trainer.step}: {', '.join(found)}; saved in {self.out}")
                    sys.stdout.flush()
                    losses, tokens, seconds = [], 0, 0.0
                    if signals:
                        return signals[0]
        return 0


def _today() -> str:
    return datetime.date.today().isoformat()


def _digest(weights: Weights) -> str:
    """Of the start of each array, which is enough to tell two checkpoints apart."""
    starts = (weights[name].ravel()[:1024].tobytes() for name in sorted(weights))
    return hashlib.sha256(b"".join(starts)).hexdigest()
