"""From a model's name to its config and weights."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from ._checkpoint import (
    ADAPTER,
    ADAPTER_CONFIG,
    SCALES,
    CheckpointError,
    Config,
    Weights,
    locate,
    read_json,
    read_tensors,
    read_weights,
    widened,
)

ADAPTER_PREFIX = "base_model.model."
_OTHER_KINDS = re.compile(
    r"use_.*|alpha_pattern|fan_in_fan_out|alora_invocation_tokens|layer_replication"
    r"|(?!eva_|corda_|loftq_|lora_ga_|astra_).*_config"
)
"""The settings by which an adapter is more than a product of factors. The excepted ones only say
how the factors started."""
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
"""The others may change the model's own weights, which PEFT does again on loading."""


def home_of(name: str) -> tuple[Path, Path | None]:
    """The folder of the model, and that of a LoRA adapter on it if `name` is one."""
    folder = locate(name)
    if not (folder / ADAPTER_CONFIG).exists():
        return folder, None
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    try:
        return locate(str(base)), folder
    except CheckpointError as error:
        where = f"{folder / ADAPTER_CONFIG}, base_model_name_or_path"
        raise CheckpointError(f"{where}: {error}") from None


def tied(config: Config, weights: Weights) -> Weights:
    """Without a head that is only a stored copy of the embedding. transformers keeps any other."""
    head, table = weights.get("lm_head.weight"), weights["model.embed_tokens.weight"]
    copied = config.tied and head is not None and np.array_equal(head, table)
    return {name: w for name, w in weights.items() if not (copied and name == "lm_head.weight")}


def _merge(config: Config, weights: Weights, folder: Path) -> None:
    settings, factors = read_json(folder / ADAPTER_CONFIG), read_tensors(folder / ADAPTER)[0]
    for key, value in settings.items():
        starts_otherwise = key == "init_lora_weights" and value not in _PLAIN_STARTS
        if starts_otherwise or (value and _OTHER_KINDS.fullmatch(key)):
            raise CheckpointError(f"{folder / ADAPTER_CONFIG}: {key} = {value!r} is not supported")
    for name in [name for name in factors if name.endswith("lora_A.weight")]:
        own = name.removeprefix(ADAPTER_PREFIX).replace("lora_A.", "")
        try:
            a, b = (
                factors.pop(n).astype(np.float32) for n in (name, name.replace("lora_A", "lora_B"))
            )
            base = widened(weights, own, config).astype(np.float32)
            weights[own] = base + settings["lora_alpha"] / len(a) * b @ a
            weights.pop(own + SCALES, None)
        except (KeyError, ValueError):
            raise CheckpointError(f"{folder / ADAPTER}: {name} does not fit the model") from None
    for name in factors:
        raise CheckpointError(f"{folder / ADAPTER} holds {name}, which is no plain LoRA factor")


def load(name: str) -> tuple[Config, Weights]:
    """A checkpoint in a folder or on the hub, as NumPy arrays. A LoRA adapter comes merged.

    Raises:
        CheckpointError: If it is damaged, or needs something that we don't implement.
    """
    return read_model(*home_of(str(name)))


def read_model(folder: Path, adapter: Path | None) -> tuple[Config, Weights]:
    """`load`, from what `home_of` has found."""
    config = Config.parse(read_json(folder / "config.json"))
    weights = read_weights(folder, config)
    if adapter:
        _merge(config, weights, adapter)
    return config, tied(config, weights)
