"""Liger's ways to patch a transformers model, on `corekernels.adapters.transformers.patch`."""

from __future__ import annotations

import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

_LOSS = "cross_entropy fused_linear_cross_entropy"
_ARGUMENTS = {
    f"rope {_LOSS} rms_norm swiglu model": (
        "deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 glm4 glm4v glm4v_moe gpt_oss "
        "granite hunyuan_v1_dense hunyuan_v1_moe llama ministral mistral mixtral olmo2 olmo3 "
        "phi3 qwen2 qwen2_5_vl qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next "
        "qwen3_vl qwen3_vl_moe smollm3"
    ),
    f"rope {_LOSS} rms_norm geglu model": "gemma gemma2 gemma3_text gemma4_text",
    f"rope {_LOSS} layer_norm rms_norm geglu model": "gemma3 gemma4 paligemma",
    f"rope {_LOSS} layer_norm rms_norm swiglu model": "mllama muse_glimmer",
    f"rope {_LOSS} rms_norm layer_norm swiglu model": "qwen2_vl",
    f"rope {_LOSS} rms_norm swiglu model layer_norm": "llama4",
    f"{_LOSS} rms_norm layer_norm model": "internvl smolvlm",
    f"{_LOSS} model": "llava",
    f"relu_squared {_LOSS} model": "nemotron",
    "rope rms_norm swiglu model": "pixtral",
}
"""The families that take each order of arguments."""
_PARTS = {
    "rope": ["RoPE"],
    "rms_norm": ["norms"],
    "swiglu": ["MLP", "experts"],
    "geglu": ["MLP", "experts"],
    "layer_norm": [],
    "relu_squared": [],
}
_SWITCHES = (*_PARTS, *_LOSS.split())


def _options(switches: dict[str, Any]) -> dict[str, Any]:
    """Those of `patch`. As in Liger, a model in eval mode returns its logits."""
    plain = switches.get("cross_entropy", False)
    fused = switches.get("fused_linear_cross_entropy", True)
    if plain and fused:
        raise ValueError("cross_entropy and fused_linear_cross_entropy cannot both be True")
    skip = [
        part for name, parts in _PARTS.items() if not switches.get(name, True) for part in parts
    ]
    return {
        "skip": skip + ["loss"] * (not (plain or fused)),
        "logits": "always" if plain else "eval",
    }


def _patch(model: Any, options: dict[str, Any]) -> Any:
    from corekernels.adapters.transformers import patch

    patch(model, **options)
    return model


def _patch_future_models(family: str, options: dict[str, Any]) -> None:
    """Liger replaces the family's classes. We patch each of its models as it is built."""
    from transformers import PreTrainedModel

    def post_init(self: Any) -> None:
        PreTrainedModel.post_init(self)
        with warnings.catch_warnings():  # an inner model, such as a vision tower, may have nothing
            warnings.filterwarnings("ignore", "patch: fused nothing")
            _patch(self, options)

    folder = family.removesuffix("_text")
    home = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    for kind in vars(home).values():
        if (
            isinstance(kind, type)
            and PreTrainedModel in kind.__bases__
            and kind.__module__ == home.__name__
        ):
            kind.post_init = post_init  # type: ignore[attr-defined]


def _applier(family: str, names: list[str]) -> Callable[..., None]:
    defaults = dict.fromkeys(names, True) | {"model": None}
    if "cross_entropy" in names:
        plain = family == "granite"
        defaults |= {"cross_entropy": plain, "fused_linear_cross_entropy": not plain}
    either = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(n, either, default=d) for n, d in defaults.items()]
    )

    def apply(*args: Any, **kwargs: Any) -> None:
        # A model that holds a text model takes that one's switches too.
        others = {
            name: kwargs.pop(name) for name in _SWITCHES if name in kwargs and name not in names
        }
        switches = defaults | signature.bind(*args, **kwargs).arguments | others
        if (model := switches["model"]) is None:
            _patch_future_models(family, _options(switches))
        else:
            _patch(model, _options(switches))

    apply.__name__ = apply.__qualname__ = f"apply_liger_kernel_to_{family}"
    apply.__doc__ = f"Patch `model`, or without it every {family} model that is built from now on."
    apply.__signature__ = signature  # type: ignore[attr-defined]
    return apply


_APPLIERS = {
    f"apply_liger_kernel_to_{family}": _applier(family, names.split())
    for names, families in _ARGUMENTS.items()
    for family in families.split()
}
globals().update(_APPLIERS)


def _apply_liger_kernel_to_instance(model: Any, **kwargs: Any) -> None:
    """Patch a model of any type. Keywords that are no switch are ignored."""
    kind = getattr(getattr(model, "config", None), "model_type", None)
    switches = {name: kwargs[name] for name in _SWITCHES if name in kwargs}
    if apply := _APPLIERS.get(f"apply_liger_kernel_to_{kind}"):
        return apply(model=model, **switches)
    _patch(model, _options(switches))


class AutoLigerKernelForCausalLM:
    """`AutoModelForCausalLM`, whose models come patched. It also takes Liger's switches."""

    @staticmethod
    def _made_by(method: str, *args: Any, **kwargs: Any) -> Any:
        from transformers import AutoModelForCausalLM

        switches = {name: kwargs.pop(name) for name in _SWITCHES if name in kwargs}
        made = getattr(AutoModelForCausalLM, method)(*args, **kwargs)
        _apply_liger_kernel_to_instance(made[0] if isinstance(made, tuple) else made, **switches)
        return made

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any
    ) -> Any:
        return cls._made_by("from_pretrained", pretrained_model_name_or_path, *model_args, **kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return cls._made_by("from_config", config, **kwargs)


__all__ = ["AutoLigerKernelForCausalLM", "_apply_liger_kernel_to_instance"]
__all__.extend(_APPLIERS)
