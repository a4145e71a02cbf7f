"""One line of JSON Lines as tokens, of which only the answers count."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ._checkpoint import stop_tokens
from ._text import chat_template, read_tokenizer, special_tokens

_FORMS = 'it needs "text", or "messages", or "prompt" and "completion"'
_MARK = "\ue000"
"""Added to a message, it shows where a template puts that message's end."""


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


def _marked(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": message["content"] + _MARK}


def _variables(record: dict[str, Any]) -> dict[str, Any]:
    """Those of the chat template, under the keys that TRL reads."""
    variables, tools = record.get("chat_template_kwargs") or {}, record.get("tools") or []
    if not (isinstance(variables, dict) and isinstance(tools, list)):
        raise ValueError('"tools" must be a list, and "chat_template_kwargs" an object')
    return variables | {"tools": tools} if tools else variables


class Encoder:
    """Turns an example into tokens. One that is not to be predicted is stored as ~token."""

    def __init__(self, folder: Path, today: datetime.date | None) -> None:
        self.folder, self.today, self.tokenizer = folder, today, read_tokenizer(folder)
        special = special_tokens(folder)
        self.start_text, end = (special.get(name) or "" for name in ("bos_token", "eos_token"))
        self.end = self.encode(end, False) or sorted(stop_tokens(folder))[:1]

    @functools.cached_property
    def render(self) -> Any:
        return chat_template(self.folder, self.today)

    def encode(self, text: str, special: bool) -> list[int]:
        text = unicodedata.normalize("NFC", text)
        tokens = list(self.tokenizer.encode(text, add_special_tokens=special).ids)
        written = special and self.start_text and text.startswith(self.start_text)
        return tokens[1:] if written and tokens[:1] == tokens[1:2] else tokens

    def _ended(self, text: str) -> list[int]:
        tokens = self.encode(text, True)
        return tokens if tokens[-1:] == self.end else tokens + self.end

    def _before(self, tokens: list[int], text: str, special: bool) -> int:
        """How many of the tokens lie wholly within this start of their text."""
        return _shared(tokens, self.encode(text, special))

    def _whole_chat(self, messages: list[Any], variables: dict[str, Any]) -> str:
        """A template drops what it does not know without a word."""
        text: str = self.render(messages, False, **variables)

        def shows(others: list[Any], **changes: Any) -> bool:
            with contextlib.suppress(ValueError):
                return bool(text != self.render(others, False, **variables | changes))
            return True

        if variables.get("tools") and not shows(messages, tools=None):
            raise ValueError('the chat template has no place for "tools"')
        plain = [{n: v for n, v in each.items() if n != "tool_calls"} for each in messages]
        if any(each.get("tool_calls") for each in messages) and not shows(plain):
            raise ValueError('the chat template has no place for "tool_calls"')
        roles = {each["role"] for each in messages if each["content"].strip()}
        for role in sorted(roles - {"assistant"}):
            marked = [_marked(each) if each["role"] == role else each for each in messages]
            if not shows(marked):
                raise ValueError(
                    f"the chat template leaves out the {role!r} message; move its text to another"
                )
        return text

    def _answer(self, text: str, messages: list[Any], at: int, variables: Any) -> tuple[int, int]:
        """Where a message lies in the whole chat's text.

        A template may lay a turn out otherwise once it is no longer the last, as by moving the
        tools or dropping its reasoning. Then the shorter chats are no starts of the text.
        """
        render = functools.partial(self.render, **variables)
        prompt, through = render(messages[:at], True), render(messages[: at + 1], False)
        start = _shared(prompt, text)
        if start < len(prompt):
            marked = [*messages[: at - 1], _marked(messages[at - 1]), *messages[at:]]
            if (asked := _shared(text, render(marked, False))) < len(text):
                after = prompt[_shared(prompt, render(marked[:at], True)) :]
                start = asked + _shared(after, text[asked:])
        if text.startswith(through):
            return start, len(through)
        ending = render([*messages[:at], {"role": "assistant", "content": _MARK}], False)
        closing = re.search(_MARK + r"\s*(<[^<>]+>|\S+)", ending)
        if not closing or (end := text.find(closing[1], start)) < 0:
            raise ValueError("the chat template does not show where an answer ends")
        return start, end + len(closing[1])

    def _chat(self, messages: list[Any], first: int, variables: dict[str, Any]) -> list[int]:
        text = self._whole_chat(messages, variables)
        tokens = self.encode(text, False)
        found = [~token for token in tokens]
        for at in range(first, len(messages)):
            if messages[at]["role"] == "assistant" and messages[at].get("weight") != 0:
                edges = self._answer(text, messages, at, variables)
                own = slice(*(self._before(tokens, text[:edge], False) for edge in edges))
                found[own] = tokens[own]
        return found

    def example(self, line: str) -> tuple[list[int], bool]:
        """Also says whether it may be cut into several documents."""
        if not isinstance(record := json.loads(line.strip("\ufeff")), dict):
            raise ValueError("each line must be one JSON object, not an array or a bare value")
        keys = [key for key in ("text", "messages", "completion") if record.get(key) is not None]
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
