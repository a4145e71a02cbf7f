"""A file of training text, as tokens in documents, and its batches."""

from __future__ import annotations

import array
import datetime
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corekernels.runtime.views import ceil_div

from ._checkpoint import CheckpointError, Config
from ._examples import Encoder
from ._model import IGNORED, Batch

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_BLOCK = 1 << 16  # characters of plain text that are tokenised at once
_HELD_OUT_SHARE, _HELD_OUT_TOKENS = 20, 1 << 14
_EXAMPLE = re.compile(r'\s*\{\s*(".*)?"(text|messages|prompt|completion)"\s*:')


def _lines(path: Path, most: int = -1) -> Iterator[tuple[int, str]]:
    """Each with its number. One that is longer than `most` comes in parts."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            number = 1
            for line in iter(functools.partial(file.readline, most), ""):
                if "\0" in line or line != line.encode(errors="replace").decode():
                    raise ValueError(
                        f"{path}, line {number}: this is not UTF-8, or holds NUL; save it as UTF-8"
                    )
                yield number, line
                number += line.endswith("\n")
    except OSError as error:
        raise ValueError(f"can't read {path}: {error.strerror}") from None


class Data:
    """It keeps 4 bytes a token. A twentieth of the documents, up to 16384 tokens, is held out.

    Args:
        folder: The model's.
        length: Plain text is cut into documents of so many tokens. Answers stay whole.
        today: For a chat template that writes the date.
    """

    def __init__(
        self,
        path: Path,
        folder: Path,
        config: Config,
        length: int,
        seed: int,
        today: datetime.date | None = None,
    ) -> None:
        self._stored, self._starts, self._length = array.array("i"), array.array("q"), length
        encoder = Encoder(folder, today)
        if path.suffix.lower() in _JSON_LINES:
            self._read_examples(path, encoder, config)
        else:
            self._read_text(path, encoder)
        self._starts.append(len(self._stored))
        self.tokens, self.starts = (
            np.frombuffer(self._stored, np.int32),
            np.frombuffer(self._starts, np.int64),
        )
        documents = np.flatnonzero(np.diff(self.starts) > 1)
        if not len(documents):
            raise ValueError(f"{path} has nothing to train on")
        if max(self.tokens.max(), ~self.tokens.min()) >= config.vocabulary:
            raise CheckpointError(
                f"the tokenizer has more tokens than the model's {config.vocabulary}"
            )
        digest = hashlib.sha256(self._stored)
        digest.update(self._starts)
        self.digest, self._seed = digest.hexdigest(), seed
        documents = np.random.default_rng(0).permutation(documents)
        totals = np.diff(self.starts)[documents].cumsum()
        held = min(
            ceil_div(len(documents), _HELD_OUT_SHARE), int((totals < _HELD_OUT_TOKENS).sum()) + 1
        )
        self._held, self._trained = np.split(documents, [min(held, len(documents) - 1)])

    def _add_cut(self, first: int) -> None:
        self._starts.extend(range(first, len(self._stored), self._length))

    def _read_text(self, path: Path, encoder: Encoder) -> None:
        block = ""
        for _, line in _lines(path, _BLOCK):
            if not (self._stored or block.strip()) and _EXAMPLE.match(line):
                raise ValueError(f"{path} looks like JSON Lines; give it the suffix .jsonl")
            if len(block) >= _BLOCK and (line[0].strip() or len(block) >= 2 * _BLOCK):
                self._stored.extend(encoder.encode(block, not self._stored))
                block = ""
            block += line
        if block.strip():
            self._stored.extend(encoder.encode(block.rstrip(), not self._stored))
        self._add_cut(0)

    def _read_examples(self, path: Path, encoder: Encoder, config: Config) -> None:
        for number, line in _lines(path):
            if not line.strip():
                continue
            try:
                tokens, may_cut = encoder.example(line)
                if not may_cut and len(tokens) > config.max_positions:
                    raise ValueError(
                        f"its {len(tokens)} tokens exceed the model's {config.max_positions}"
                    )
            except json.JSONDecodeError as error:
                cause = f"{error.msg} at column {error.colno}; each line must be one JSON object"
                raise ValueError(f"{path}, line {number}: {cause}") from None
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            first = len(self._stored)
            self._stored.extend(tokens)
            self._add_cut(first) if may_cut else self._starts.append(first)

    def _batch(self, documents: Sequence[int]) -> Batch:
        parts = [self.tokens[self.starts[n] : self.starts[n + 1]] for n in documents]
        stored, offsets = np.concatenate(parts), np.cumsum([0, *map(len, parts)])
        targets = np.roll(np.where(stored < 0, IGNORED, stored), -1)
        targets[offsets[1:] - 1] = IGNORED
        return Batch(np.where(stored < 0, ~stored, stored), targets, offsets)

    def _packed(self, documents: Any, tokens: int) -> Iterator[tuple[Batch, int]]:
        """Batches of at most `tokens`, or of one longer document, each with their number."""
        taken: list[int] = []
        total = 0
        for document in documents:
            size = int(self.starts[document + 1] - self.starts[document])
            if taken and total + size > tokens:
                yield self._batch(taken), len(taken)
                taken, total = [], 0
            taken.append(document)
            total += size
        if taken:
            yield self._batch(taken), len(taken)

    def held_out(self, tokens: int) -> Iterator[Batch]:
        return (batch for batch, _ in self._packed(self._held, tokens))

    def batches(self, tokens: int, seen: int) -> Iterator[tuple[Batch, int]]:
        """Endlessly, in a new order for each pass, from after `seen` documents on."""
        first, skipped = divmod(seen, len(self._trained))
        for epoch in itertools.count(first):
            order = np.random.default_rng([self._seed, epoch]).permutation(self._trained)
            yield from self._packed(order[skipped * (epoch == first) :], tokens)
