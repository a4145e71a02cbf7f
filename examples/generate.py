"""Generate text from a Llama or Qwen3 checkpoint with CuPy or NumPy. It needs no torch.

python -m examples.generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --chat
"""

from __future__ import annotations

import argparse
import datetime
import functools
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .checkpoint import CheckpointError, Config, locate, read_json, read_weights, stop_tokens
from .decoder import Decoder


def array_library(device: str) -> Any:
    """CuPy or NumPy. "auto" takes CuPy if it finds a GPU."""
    if device == "cpu":
        return np
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        if device == "cuda":
            raise ValueError(f"no GPU ({error}); `python -m corekernels` says more") from None
        return np
    return cupy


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

    if hasattr(tokenizer, "decode_stream"):
        return tokenizer.decode_stream(prompt, skip_special_tokens=True).step
    return functools.partial(DecodeStream(prompt, skip_special_tokens=True).step, tokenizer)


def as_chat(folder: Path, message: str) -> str:
    """A user's message in the checkpoint's chat template."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    settings, file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    template = file.read_text("utf-8-sig") if file.exists() else settings.get("chat_template")
    if not isinstance(template, str):
        raise CheckpointError("the checkpoint has no single chat_template; leave out --chat")
    tokens = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and value is not None
    }
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # transformers' tag for the assistant's part of a chat, which only training needs
    template = re.sub(r"(\{%[-+]?\s*(end)?)generation\b", r"\1with", template)
    try:
        return jinja.from_string(template).render(
            messages=[{"role": "user", "content": message}],
            add_generation_prompt=True,
            strftime_now=datetime.datetime.now().strftime,
            tools=None,
            **tokens,
        )
    except TemplateError as error:
        raise CheckpointError(f"the checkpoint's chat template is damaged: {error}") from None


def run(args: argparse.Namespace) -> None:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens must be at least 1, got {args.max_new_tokens}")
    xp, folder = array_library(args.device), locate(args.model)
    config, tokenizer = Config.parse(read_json(folder / "config.json")), read_tokenizer(folder)
    text, stops = as_chat(folder, args.prompt) if args.chat else args.prompt, stop_tokens(folder)
    prompt = tokenizer.encode(text, add_special_tokens=not args.chat).ids
    dtype = args.dtype or ("float32" if xp is np else "bfloat16")
    capacity = len(prompt) + args.max_new_tokens
    decoder = Decoder(config, read_weights(folder, config), xp, dtype, capacity)

    text_of, times = text_stream(tokenizer, prompt), []
    for token in decoder.generate(prompt, args.max_new_tokens):
        times.append(time.perf_counter())
        if token in stops:
            break
        print(text_of(token) or "", end="", flush=True)
    print()
    # The first two tokens include the prompt, compiling and capture.
    rate = f", {(len(times) - 2) / (times[-1] - times[1]):.1f} a second" if len(times) > 2 else ""
    print(f"{len(times)} tokens{rate}, with {xp.__name__} in {dtype}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.generate", description=__doc__)
    parser.add_argument("model", help="a folder, or a model's name on the Hugging Face hub")
    parser.add_argument("prompt")
    parser.add_argument("--chat", action="store_true", help="use the model's chat template")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="by default bfloat16 on a GPU and float32 on the CPU",
    )
    try:
        run(parser.parse_args(argv))
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
