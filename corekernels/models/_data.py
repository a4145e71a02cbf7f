"""A file of training text, as tokens in documents, and its batches."""

from __future__ import annotations

import array
import functools
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corekernels.runtime.views import ceil_div

from ._checkpoint import CheckpointError, Config, stop_tokens
from ._model import IGNORED, Batch
from ._text import chat_template, read_tokenizer, special_tokens

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_BLOCK = 1 << 16  # characters of plain text that are tokenised at once
_HELD_OUT_SHARE, _HELD_OUT_TOKENS = 20, 1 << 14
_FORMS = 'it needs "text", or "messages", or "prompt" and "completion"'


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


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of their common start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _messages(given: Any, key: str) -> list[Any]:
    def whole(message: Any) -> bool:
        if not (isinstance(message, dict) and type(message.get("role")) is str):
            return False
        content = message.get("content")
        return type(content) is str or (content is None and bool(message.get("tool_calls")))

    if not (isinstance(given, list) and given and all(map(whole, given))):
        raise ValueError(
            f'"{key}" must be a list of messages, each with strings for "role" and "content"'
        )
    for role in (each["role"] for each in given if not re.fullmatch("[a-z_]+", each["role"])):
        raise ValueError(f'a role is a lower-case word, such as "assistant", got {role!r}')
    # Tables write null for the keys that only other rows have.
    return [{"content": ""} | {n: v for n, v in each.items() if v is not None} for each in given]


def _variables(record: dict[str, Any]) -> dict[str, Any]:
    """Those of the chat template, under the keys that TRL reads."""
    variables, tools = record.get("chat_template_kwargs") or {}, record.get("tools") or []
    if not (isinstance(variables, dict) and isinstance(tools, list)):
        raise ValueError('"tools" must be a list, and "chat_template_kwargs" an object')
    return variables | {"tools": tools} if tools else variables


class _Encoder:
    """Turns an example into tokens. One that is not to be predicted is stored as ~token."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.tokenizer = folder, read_tokenizer(folder)
        self.end_text = special_tokens(folder).get("eos_token") or ""
        self.end = self.encode(self.end_text, False) or sorted(stop_tokens(folder))[:1]

    @functools.cached_property
    def render(self) -> Any:
        return chat_template(self.folder)

    def encode(self, text: str, special: bool) -> list[int]:
        text = unicodedata.normalize("NFC", text)
        return list(self.tokenizer.encode(text, add_special_tokens=special).ids)

    def _ended(self, text: str) -> list[int]:
        tokens = self.encode(text, True)
        return tokens if tokens[-1:] == self.end else tokens + self.end

    def _before(self, tokens: list[int], text: str, special: bool) -> int:
        """How many of the tokens lie wholly within this start of their text."""
        return _shared(tokens, self.encode(text, special))

    def _whole_chat(self, messages: list[Any], variables: dict[str, Any]) -> str:
        """A template that knows no tools would drop them without a word."""
        text: str = self.render(messages, False, **variables)
        without = variables | {"tools": None}
        if variables.get("tools") and text == self.render(messages, False, **without):
            raise ValueError('the chat template has no place for "tools"')
        if any(each.get("tool_calls") for each in messages):
            plain = [{n: v for n, v in each.items() if n != "tool_calls"} for each in messages]
            if text == self.render(plain, False, **variables):
                raise ValueError('the chat template has no place for "tool_calls"')
        return text

    def _chat(self, messages: list[Any], first: int, variables: dict[str, Any]) -> list[int]:
        text = self._whole_chat(messages, variables)
        tokens = self.encode(text, False)
        found = [~token for token in tokens]
        for at in range(first, len(messages)):
            if messages[at]["role"] != "assistant" or messages[at].get("weight") == 0:
                continue
            prompt = self.render(messages[:at], True, **variables)
            through = self.render(messages[: at + 1], False, **variables)
            start = _shared(prompt, text)
            if text.startswith(through):
                end = len(through)
            elif (end := text.find(self.end_text, start) + len(self.end_text)) <= start:
                raise ValueError("the chat template does not show where an answer ends")
            own = slice(
                self._before(tokens, text[:start], False), self._before(tokens, text[:end], False)
            )
            found[own] = tokens[own]
        return found

    def example(self, line: str) -> tuple[list[int], bool]:
        """Also says whether it may be cut into several documents."""
        record = json.loads(line.strip("\ufeff"))
        keys = [
            k
            for k in ("text", "messages", "completion")
            if isinstance(record, dict) and record.get(k) is not None
        ]
        if len(keys) != 1:
            raise ValueError(
                f"it has both {keys[0]!r} and {keys[1]!r}; keep one" if keys else _FORMS
            )
        json.dumps(record, ensure_ascii=False).encode()  # refuses half of a surrogate pair
        prompt, given = record.get("prompt"), record[keys[0]]
        if keys == ["text"]:
            if type(given) is not str:
                raise ValueError('"text" must be a string')
            return self._ended(given), True
        if keys == ["messages"]:
            tokens = self._chat(_messages(given, "messages"), 1, _variables(record))
        elif type(prompt) is str and type(given) is str:
            tokens = self._ended(prompt + given)
            start = self._before(tokens, prompt, True)
            tokens[:start] = [~token for token in tokens[:start]]
        elif isinstance(prompt, list):
            messages = _messages(prompt, "prompt") + _messages(given, "completion")
            tokens = self._chat(messages, len(prompt), _variables(record))
        else:
            raise ValueError(
                '"prompt" and "completion" must be two strings, or two lists of messages'
            )
        if max(tokens[1:], default=-1) < 0:
            raise ValueError("it has no answer to learn")
        return tokens, False


class Data:
    """It keeps 4 bytes a token. A twentieth of the documents, up to 16384 tokens, is held out.

    Args:
        folder: The model's.
        length: Plain text is cut into documents of so many tokens. Answers stay whole.
    """

    def __init__(self, path: Path, folder: Path, config: Config, length: int, seed: int) -> None:
        self._stored, self._starts, self._length = array.array("i"), array.array("q"), length
        encoder = _Encoder(folder)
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

    def _read_text(self, path: Path, encoder: _Encoder) -> None:
        block = ""
        for number, line in _lines(path, _BLOCK):
            if number == 1 and re.match(r'\s*\{\s*"(text|messages|prompt|completion)"\s*:', line):
                raise ValueError(f"{path} looks like JSON Lines; give it the suffix .jsonl")
            if len(block) >= _BLOCK and (line[0].strip() or len(block) >= 2 * _BLOCK):
                self._stored.extend(encoder.encode(block, not self._stored))
                block = ""
            block += line
        if block.strip():
            self._stored.extend(encoder.encode(block.rstrip(), not self._stored))
        self._add_cut(0)

    def _read_examples(self, path: Path, encoder: _Encoder, config: Config) -> None:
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
