"""Tokenizers and chat templates."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ._checkpoint import CheckpointError, optional_json


def read_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        tokenizer: Any = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"can't read {folder / 'tokenizer.json'}: {error}") from None
    if hasattr(tokenizer, "compile"):  # tokenizers 1, which transformers 5 does not accept yet
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def text_stream(tokenizer: Any, prompt: list[int]) -> Callable[[int], str | None]:
    """A function from each token after the prompt to the text that it completes."""
    from tokenizers.decoders import DecodeStream

    def begin() -> Callable[[int], str | None]:
        if hasattr(tokenizer, "decode_stream"):
            return tokenizer.decode_stream(prompt, skip_special_tokens=True).step
        return functools.partial(DecodeStream(prompt, skip_special_tokens=True).step, tokenizer)

    step = begin()

    def text_of(token: int) -> str | None:
        nonlocal step
        try:
            return step(token)
        except Exception:  # a run of byte tokens that is no UTF-8 takes back text already given
            step = begin()
            return "\ufffd" + (step(token) or "")

    return text_of


def special_tokens(folder: Path) -> dict[str, Any]:
    paths = (folder / name for name in ("special_tokens_map.json", "tokenizer_config.json"))
    return {
        name: value["content"] if isinstance(value, dict) else value
        for path in paths
        for name, value in optional_json(path).items()
        if name.endswith("_token") and value is not None
    }


def _refuse(message: str) -> None:
    raise ValueError(f"the chat template refuses this: {message}")


def templates(folder: Path) -> dict[str, str]:
    """The sources of a checkpoint's chat templates, by their names."""
    if (file := folder / "chat_template.jinja").exists():
        return {"default": file.read_text("utf-8-sig")}
    given = optional_json(folder / "tokenizer_config.json").get("chat_template")
    listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = ((each.get("name"), each.get("template")) for each in listed if isinstance(each, dict))
    return {str(name): source for name, source in named if isinstance(source, str)}


def chat_template(folder: Path, today: datetime.date | None = None) -> Callable[..., str]:
    """A function of messages, whether an answer is to follow them, and the template's variables."""
    from jinja2 import TemplateError, UndefinedError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if "default" not in (sources := templates(folder)):
        raise CheckpointError(
            "the checkpoint has no default chat_template, so it takes only plain text"
        )
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    known = {
        "strftime_now": (today or datetime.datetime.now()).strftime,
        "raise_exception": _refuse,
        "tools": None,
    }

    @functools.cache
    def template(name: str) -> Any:
        # "generation" is transformers' tag for the assistant's part of a chat.
        source = re.sub(r"(\{%[-+]?\s*(end)?)generation\b", r"\1with", sources[name])
        return jinja.from_string(source, known | special_tokens(folder))

    def render(messages: Sequence[Any], prompting: bool, /, **variables: Any) -> str:
        name = "tool_use" if variables.get("tools") and "tool_use" in sources else "default"
        try:
            return template(name).render(
                variables, messages=messages, add_generation_prompt=prompting
            )
        except (TypeError, UndefinedError) as error:
            raise ValueError(f"the chat template fails on these messages: {error}") from None
        except TemplateError as error:
            raise CheckpointError(f"the checkpoint's chat template is damaged: {error}") from None

    return render


def as_chat(folder: Path, message: str) -> str:
    """A user's message in the checkpoint's chat template."""
    return chat_template(folder)([{"role": "user", "content": message}], True)
