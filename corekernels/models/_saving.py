"""The folder that fine-tuning writes. docs/finetune-command.md describes its resume file.

A save is first written whole into a subfolder, and then each file replaces its older self in one
step. The resume file has its own copy of the weights, so no two files have to change together.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._checkpoint import ADAPTER, ADAPTER_CONFIG, CheckpointError, Weights, read_json, read_tensors
from ._loading import ADAPTER_PREFIX
from ._model import LORA_SCALE

RESUME, FORMAT, VERSION = "resume.safetensors", "corekernels-resume", 1

_PARTIAL, _MODEL, _CONFIG = ".partial", "model.safetensors", "config.json"
_COPIED = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_LOADED = (ADAPTER_CONFIG, ADAPTER, _CONFIG, _MODEL, _MODEL + ".index.json", *_COPIED)


def holds_anything(folder: Path) -> bool:
    return folder.exists() and (
        not folder.is_dir() or any(p.name != _PARTIAL for p in folder.iterdir())
    )


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems lock no folder
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing in {folder}") from None
        yield
    finally:
        os.close(descriptor)


def read_state(folder: Path) -> tuple[Weights, dict[str, Any]]:
    if not (path := folder / RESUME).exists():
        raise CheckpointError(f"there is nothing to resume: {folder} has no {RESUME}")
    tensors, metadata = read_tensors(path)
    if metadata.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not a resume file of corekernels")
    if metadata.get("version") != str(VERSION):
        raise CheckpointError(
            f"{path} has format version {metadata.get('version')}; upgrade corekernels"
        )
    return tensors, json.loads(metadata["state"])


def _describe(base: Path, name: str, weights: Weights, rank: int | None) -> tuple[str, Any]:
    if rank is None:
        dtype = next(iter(weights.values())).dtype.name
        config = {k: v for k, v in read_json(base / _CONFIG).items() if k != "torch_dtype"}
        return _CONFIG, config | {"dtype": dtype}
    return ADAPTER_CONFIG, {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "r": rank,
        "lora_alpha": int(rank * LORA_SCALE),
        "target_modules": sorted({each.split(".")[-3] for each in weights}),
    }


def _is_loaded(path: Path) -> bool:
    return path.is_file() and bool(path.name in _LOADED or _SHARD.fullmatch(path.name))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def save(
    folder: Path, base: Path, weights: Weights, moments: Weights, state: dict[str, Any], first: bool
) -> None:
    """`weights` are the trained ones, and `base` is the folder of the model that they came from.

    Only a run's `first` save removes anything, or replaces the copies of the base's files.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    partial, rank = folder / _PARTIAL, state["settings"]["lora"]
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        for copied in _COPIED:
            if (base / copied).is_file() and (first or not (folder / copied).exists()):
                shutil.copyfile(base / copied, partial / copied)
        name, described = _describe(base, state["model"], weights, rank)
        (partial / name).write_text(json.dumps(described, indent=2) + "\n")
        named = {ADAPTER_PREFIX * bool(rank) + name: array for name, array in weights.items()}
        save_file(named, partial / (ADAPTER if rank else _MODEL), {"format": "pt"})
        metadata = {"format": FORMAT, "version": str(VERSION), "state": json.dumps(state)}
        save_file(
            {f"weight/{n}": w for n, w in weights.items()} | moments, partial / RESUME, metadata
        )
        written = sorted(
            partial.iterdir(), key=lambda path: (path.name == RESUME, path.suffix == ".safetensors")
        )
        for path in written:
            with contextlib.suppress(OSError):  # some file systems have no modes
                shutil.copymode(partial / name, path)  # safetensors lets only the owner read
            _flush(path)
        # What an overwritten run has left would be loaded in place of this one.
        stale = [
            p
            for p in folder.iterdir()
            if first and _is_loaded(p) and partial / p.name not in written
        ]
        for path in written[:-1]:
            path.replace(folder / path.name)
        for path in stale:
            path.unlink()
        (partial / RESUME).replace(folder / RESUME)
        _flush(folder)
    except (OSError, SafetensorError) as error:
        raise ValueError(
            f"can't save in {folder}, where any earlier save is whole: {error}"
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
