"""`corekernels generate` and `corekernels finetune`."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ._arrays import array_library
from ._checkpoint import stop_tokens, unapplied_settings
from ._decoder import Decoder, Sampling
from ._loading import home_of, read_model
from ._run import Run
from ._text import as_chat, read_tokenizer, templates, text_stream
from ._training import Settings

_EXTRA = ("tokenizers", "safetensors", "jinja2", "huggingface_hub")


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (least <= (value := kind(text)) <= most and math.isfinite(value)):
            bound = f" and at most {most:g}" if most < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {least:g}{bound}, got {text}")
        return value

    return number


def _add_common(parser: argparse.ArgumentParser, run: Any, dtypes: list[str]) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("model", help="a folder, or a model's name on the Hugging Face hub")
    parser.add_argument("--device", dest="place", choices=["auto", "cuda", "cpu"], default="auto")
    parser.add_argument(
        "--dtype", choices=dtypes, help="default: bfloat16 on a GPU, float32 on the CPU"
    )


def add_generate(parser: argparse.ArgumentParser) -> None:
    _add_common(parser, _generate, ["float32", "bfloat16", "float16"])
    add = parser.add_argument
    add("prompt")
    add("--chat", action="store_true", help="use the model's chat template")
    add("--fp8", action="store_true", help="read the weights in FP8")
    add("--fp8-cache", action="store_true", help="keep keys and values in FP8")
    add("--max-new-tokens", type=int, default=128)
    add(
        "--temperature",
        type=_number(float, 0),
        help="default: 1 with a cut below, else 0, which is greedy",
    )
    add("--top-k", type=_number(int, 0, 2**31), default=0)
    add("--top-p", type=_number(float, 1e-30, 1), default=1.0)
    add("--min-p", type=_number(float, 0, 1), default=0.0)
    add("--seed", type=_number(int, 0, 2**62), default=0)


def _generate(args: argparse.Namespace) -> int:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens must be at least 1, got {args.max_new_tokens}")
    if args.prompt != args.prompt.encode(errors="replace").decode():
        raise ValueError("the prompt is not UTF-8")
    xp, (folder, adapter) = array_library(args.place), home_of(args.model)

    def home(name: str) -> Path:
        """An adapter's own files come before its model's."""
        return adapter if adapter and (adapter / name).exists() else folder

    (config, weights), text = read_model(folder, adapter), args.prompt
    tokenizer, settings = read_tokenizer(home("tokenizer.json")), home("generation_config.json")
    if args.chat:
        text = as_chat(adapter if adapter and templates(adapter) else folder, text)
    stops = stop_tokens(settings) or stop_tokens(folder)
    for key in unapplied_settings(settings):
        print(f"note: {key} of generation_config.json is not applied", file=sys.stderr)
    prompt = tokenizer.encode(text, add_special_tokens=not args.chat).ids
    dtype = args.dtype or ("float32" if xp is np else "bfloat16")
    decoder = Decoder(
        config,
        weights,
        xp,
        dtype,
        len(prompt) + args.max_new_tokens,
        fp8=args.fp8,
        fp8_cache=args.fp8_cache,
    )
    del weights
    cuts = (args.top_k, args.top_p, args.min_p)
    temperature = float(cuts != (0, 1, 0)) if args.temperature is None else args.temperature

    text_of, times = text_stream(tokenizer, prompt), []
    for token in decoder.generate(
        prompt, args.max_new_tokens, Sampling(temperature, *cuts, args.seed)
    ):
        times.append(time.perf_counter())
        if token in stops:
            break
        print(text_of(token) or "", end="", flush=True)
    print()
    # The first two tokens include the prompt, compiling and capture.
    rate = f", {(len(times) - 2) / (times[-1] - times[1]):.1f} a second" if len(times) > 2 else ""
    dtype += ", with FP8 weights" * bool(args.fp8 or config.fp8_block)
    print(f"{len(times)} tokens{rate}, with {xp.__name__} in {dtype}", file=sys.stderr)
    return 0


def add_finetune(parser: argparse.ArgumentParser) -> None:
    _add_common(parser, _finetune, ["float32", "bfloat16"])
    add, count, positive = parser.add_argument, _number(int, 1), _number(float, 1e-30)
    add("data", type=Path, help="plain text, or JSON Lines if it ends in .jsonl")
    add("--out", type=Path, required=True, metavar="FOLDER")
    add("--steps", type=count, default=100, help="the last step, also with --resume; default: 100")
    add("--lora", type=count, metavar="RANK", help="train LoRA's factors, not the weights")
    add("--learning-rate", "--lr", type=positive, help="its peak; default: 2e-5, or with LoRA 2e-4")
    add("--warmup", type=_number(int, 0), metavar="STEPS", help="default: 10")
    add(
        "--cosine",
        type=count,
        metavar="STEP",
        help="let the rate fall to 0 at this step, not as 1/sqrt(step)",
    )
    add("--weight-decay", type=_number(float, 0), help="default: 0")
    add("--clip", type=positive, help="the gradient's largest norm; default: 1")
    add("--length", type=_number(int, 2), help="tokens in a piece of plain text; default: 1024")
    add("--batch-tokens", type=count, help="default: 2048")
    add("--accumulate", type=count, metavar="BATCHES", help="in a step; default: 1")
    add("--seed", type=_number(int, 0, 2**62), help="default: 0")
    add("--fp8", action="store_true", default=None, help="run the layers' products in FP8")
    add("--recompute", action="store_true", help="save memory by running each layer twice")
    add("--save-every", type=count, default=100, metavar="STEPS", help="default: 100")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--resume", action="store_true", help="continue the run in FOLDER, with its settings")
    existing(
        "--overwrite", action="store_true", help="replace the model in FOLDER at the first save"
    )


def _finetune(args: argparse.Namespace) -> int:
    named = ((field.name, getattr(args, field.name)) for field in dataclasses.fields(Settings))
    given = {name: value for name, value in named if value is not None}
    run = Run(args.model, args.data, args.out, array_library(args.place), given, args.recompute)
    with run.held:
        run.begin(args.resume, args.overwrite)
        number = run.train(args.steps, args.save_every)
    if number:
        print("Stopped. Add --resume to go on.", file=sys.stderr)
    return number and 128 + number


def run(args: argparse.Namespace) -> int:
    """Raises ValueError for all that a user can put right."""
    try:
        return args.run(args)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise ValueError(f"{error.name} is missing: pip install 'corekernels[models]'") from None
    except MemoryError as error:
        advice = "; try --recompute, --lora or fewer --batch-tokens" * (args.run is _finetune)
        raise ValueError(f"out of memory ({error}){advice}") from None
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # Python would complain again, as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        raise ValueError(str(error)) from None
