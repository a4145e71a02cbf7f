"""Reads a checkpoint in Hugging Face's format, and refuses what we can't run."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # which also teaches NumPy, and so safetensors, bfloat16
import numpy as np

import corekernels as ck
from corekernels.runtime.views import ceil_div

Weights = dict[str, np.ndarray[Any, Any]]

ADAPTER_CONFIG, ADAPTER = "adapter_config.json", "adapter_model.safetensors"
SCALES = "_scale_inv"
"""After the name of a weight in FP8, it names that one's scales."""

# What transformers assumes where a config is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128, "num_key_value_heads": 32},
}
# Settings that change the mathematics, with the values that we implement.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
}
_LOGIT_RULES = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "bad_words_ids": [],
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class CheckpointError(ValueError):
    """A checkpoint is damaged, or needs something that we don't implement."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"can't read {path}: {error}") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return found


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _refuse_others(key: str, value: Any, supported: tuple[Any, ...]) -> None:
    if value not in supported:
        only = ", ".join(map(repr, supported))
        raise CheckpointError(f"config.json: {key} = {value!r} is not supported; only {only}")


def _positive(raw: Mapping[str, Any], key: str, default: Any = None, whole: bool = True) -> Any:
    value = default if raw.get(key) is None else raw[key]
    if type(value) not in (int, float) or not 0 < value < math.inf or (whole and value % 1):
        kind = "integer" if whole else "number"
        raise CheckpointError(f"config.json: {key} must be a positive {kind}, got {value!r}")
    return int(value) if whole else float(value)


def _flag(raw: Mapping[str, Any], key: str) -> bool:
    _refuse_others(key, raw.get(key), (True, False, None))
    return bool(raw.get(key))


def _rope(raw: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling, and transformers 5 rope_parameters."""
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise CheckpointError(f"config.json: rope_scaling must be an object, got {given!r}")
    kind: Any = given.get("rope_type", given.get("type", "default"))
    _refuse_others("rope_type", kind, tuple(_ROPE_KEYS))
    _refuse_others("partial_rotary_factor", given.get("partial_rotary_factor", 1), (1,))
    theta = _positive(given, "rope_theta", raw.get("rope_theta", 1e4), whole=False)
    return {"theta": theta} | {key: _positive(given, key, whole=False) for key in _ROPE_KEYS[kind]}


def _fp8_block(raw: Mapping[str, Any]) -> tuple[int, int] | None:
    if (given := raw.get("quantization_config")) is None:
        return None
    if not isinstance(given, dict) or given.get("quant_method") != "fp8":
        raise CheckpointError(
            f"config.json: quantization_config = {given!r} is not supported; "
            "only quant_method 'fp8'"
        )
    sides = given.get("weight_block_size", [128, 128])
    if not isinstance(sides, list | tuple) or len(sides) != 2:
        raise CheckpointError(f"config.json: weight_block_size must be two sizes, got {sides!r}")
    height, width = (_positive({"weight_block_size": n}, "weight_block_size") for n in sides)
    return height, width


@dataclass(frozen=True)
class Config:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_positions: int
    eps: float
    rope: dict[str, float]
    qk_norm: bool
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    qkv_bias: bool = False
    """Whether q, k and v have biases in any case."""
    window: int | None = None
    fp8_block: tuple[int, int] | None = None
    """The rows and columns that share a scale, if weights may be stored in FP8."""

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> Config:
        """From the contents of config.json."""
        _refuse_others("model_type", raw.get("model_type"), tuple(_DEFAULTS))
        raw = {**_DEFAULTS[raw["model_type"]], **raw}
        for key, supported in _SUPPORTED.items():
            if raw.get(key) is not None:
                _refuse_others(key, raw[key], supported)
        kinds = raw.get("layer_types") or []
        for kind in kinds if isinstance(kinds, list) else [kinds]:
            _refuse_others("layer_types", kind, ("full_attention",))
        hidden, heads = _positive(raw, "hidden_size"), _positive(raw, "num_attention_heads")
        family = raw["model_type"]
        slides = family == "mistral" and raw["sliding_window"] is not None and not kinds
        config = cls(
            layers=_positive(raw, "num_hidden_layers"),
            hidden=hidden,
            inner=_positive(raw, "intermediate_size"),
            heads=heads,
            kv_heads=_positive(raw, "num_key_value_heads", heads),
            head_dim=_positive(raw, "head_dim", hidden // heads),
            vocabulary=_positive(raw, "vocab_size"),
            max_positions=_positive(raw, "max_position_embeddings"),
            eps=_positive(raw, "rms_norm_eps", 1e-6, whole=False),
            rope=_rope(raw),
            qk_norm=raw["model_type"] == "qwen3",
            attention_bias=_flag(raw, "attention_bias") and family in ("llama", "qwen3"),
            qkv_bias=family == "qwen2",
            window=_positive(raw, "sliding_window") if slides else None,
            mlp_bias=_flag(raw, "mlp_bias") and raw["model_type"] == "llama",
            tied=_flag(raw, "tie_word_embeddings"),
            fp8_block=_fp8_block(raw),
        )
        if heads % config.kv_heads:
            raise CheckpointError(
                f"config.json: num_key_value_heads must divide {heads}, got {config.kv_heads}"
            )
        if config.head_dim % 2 or config.head_dim > 256:
            raise CheckpointError(
                f"config.json: head_dim must be even and at most 256, got {config.head_dim}"
            )
        return config

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that a checkpoint must hold."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        products = {
            "self_attn.q_proj": (q, self.hidden),
            "self_attn.k_proj": (kv, self.hidden),
            "self_attn.v_proj": (kv, self.hidden),
            "self_attn.o_proj": (self.hidden, q),
            "mlp.gate_proj": (self.inner, self.hidden),
            "mlp.up_proj": (self.inner, self.hidden),
            "mlp.down_proj": (self.hidden, self.inner),
        }
        layer: dict[str, tuple[int, ...]] = {f"{n}.weight": s for n, s in products.items()}
        for name, shape in products.items():
            attends = self.attention_bias or (self.qkv_bias and name != "self_attn.o_proj")
            if self.mlp_bias if name.startswith("mlp") else attends:
                layer[f"{name}.bias"] = shape[:1]
        layer |= {f"{n}_layernorm.weight": (self.hidden,) for n in ("input", "post_attention")}
        if self.qk_norm:
            layer |= {f"self_attn.{n}_norm.weight": (self.head_dim,) for n in "qk"}
        table = (self.vocabulary, self.hidden)
        return {
            "model.embed_tokens.weight": table,
            **{f"model.layers.{i}.{n}": s for i in range(self.layers) for n, s in layer.items()},
            "model.norm.weight": (self.hidden,),
            **({} if self.tied else {"lm_head.weight": table}),
        }


def rotary_table(config: Config, positions: int) -> np.ndarray[Any, Any]:
    """Shape (positions, 2, head_dim): the cosines, then the sines."""
    rope = config.rope
    rates = rope["theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    kept: Any = 0.0  # the share of each rate that escapes scaling
    if "low_freq_factor" in rope:
        turns = rope["original_max_position_embeddings"] * rates / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    rates *= kept + (1 - kept) / rope.get("factor", 1)
    angles = np.outer(np.arange(positions), np.tile(rates, 2))
    return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)


def locate(name: str) -> Path:
    """The folder called `name`, or else the hub's model or adapter, downloaded if need be."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja"]))
        if not (adapts := (folder / ADAPTER_CONFIG).exists()):
            Config.parse(read_json(folder / "config.json"))  # refuse before the large download
        snapshot_download(name, allow_patterns=[ADAPTER if adapts else "model*.safetensors"])
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{name} is no folder, and the hub did not give it: {error}"
        ) from None
    return folder


def _shards(folder: Path) -> dict[str, str]:
    """The file of each tensor, if the weights are in shards."""
    index = folder / "model.safetensors.index.json"
    if not index.exists() or (folder / "model.safetensors").exists():
        return {}
    homes = read_json(index).get("weight_map")
    if not (homes and isinstance(homes, dict) and all(type(f) is str for f in homes.values())):
        raise CheckpointError(f"{index}: weight_map must map tensor names to file names")
    return homes


def read_weights(folder: Path, config: Config) -> Weights:
    from safetensors import SafetensorError, deserialize, safe_open

    homes = _shards(folder)
    shapes, weights = config.shapes(), {}
    allowed = shapes | {"lm_head.weight": (config.vocabulary, config.hidden)}
    if block := config.fp8_block:
        allowed |= {
            name + SCALES: tuple(map(ceil_div, shape, block))
            for name, shape in shapes.items()
            if name.endswith("_proj.weight")
        }
    for file in sorted(set(homes.values()) or ["model.safetensors"]):
        path = folder / file
        try:
            with safe_open(path, "numpy") as tensors:
                # safetensors gives NumPy no FP8.
                stored = dict(deserialize(path.read_bytes())) if block else {}
                for name in tensors.keys():  # noqa: SIM118
                    if name.endswith("rotary_emb.inv_freq"):  # old checkpoints store this table
                        continue
                    if homes.get(name, file) != file:  # a stale copy
                        continue
                    if name in weights:
                        raise CheckpointError(
                            f"two shards hold {name}, and the index names neither"
                        )
                    part = tensors.get_slice(name)
                    _check_tensor(name, part.get_dtype(), tuple(part.get_shape()), allowed)
                    if part.get_dtype() == "F8_E4M3":
                        codes = np.frombuffer(stored[name]["data"], ml_dtypes.float8_e4m3fn)
                        weights[name] = codes.reshape(shapes[name])
                    else:
                        weights[name] = tensors.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"can't read {path}: {error}") from None
    if missing := [name for name in shapes if name not in weights]:
        raise CheckpointError(f"the checkpoint lacks {missing[0]}, which config.json calls for")
    for name in shapes:
        if (weights[name].itemsize == 1) != (name + SCALES in weights):
            raise CheckpointError(f"{name} must be F8_E4M3 if and only if there is {name}{SCALES}")
    return weights


def widened(weights: Mapping[str, Any], name: str, config: Config) -> Any:
    """A weight as it is, or in float32 if it is stored in FP8."""
    if name + SCALES not in weights:
        return weights[name]
    scales = weights[name + SCALES].astype(np.float32)
    return ck.dequantize_fp8(weights[name], scales, block=config.fp8_block)


def read_tensors(path: Path) -> tuple[Weights, dict[str, str]]:
    """All of a file's, and its metadata."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"can't read {path}: {error}") from None


def _check_tensor(name: str, dtype: str, shape: tuple[int, ...], shapes: Mapping[str, Any]) -> None:
    if name not in shapes:
        raise CheckpointError(f"the checkpoint holds {name}, for which config.json has no place")
    if dtype not in ("F32", "F16", "BF16") and not (dtype == "F8_E4M3" and name + SCALES in shapes):
        raise CheckpointError(f"{name} must be F32, F16 or BF16, got {dtype}")
    if shape != shapes[name]:
        raise CheckpointError(f"{name} must have shape {shapes[name]} by config.json, got {shape}")


def unapplied_settings(folder: Path) -> list[str]:
    """Those that change even the greedy tokens of transformers' `generate`."""
    given = optional_json(folder / "generation_config.json")
    return [key for key, off in _LOGIT_RULES.items() if given.get(key) not in (None, off)]


def stop_tokens(folder: Path) -> set[int]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        if (found := optional_json(path).get("eos_token_id")) is not None:
            tokens = found if isinstance(found, list) else [found]
            if not all(type(token) in (int, float) and token % 1 == 0 for token in tokens):
                raise CheckpointError(f"{path.name}: eos_token_id must be integers, got {found!r}")
            return set(map(int, tokens))
    return set()
