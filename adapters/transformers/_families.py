"""How each family of models differs from Llama."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """Strings name attributes of the module, or of the config, that they describe."""

    eps: str = "variance_epsilon"
    offset: float = 0.0
    """Added to a norm's weight. Without one, the normalised row is rounded before the weight."""

    attention_inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"

    mlp_norm: str = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None
    """Modules between a branch and its residual add."""
    branch_scale: str | None = None

    logit_divisor: str | None = None
    softcap: str | None = None


_LLAMA = Family()
_GEMMA = Family(
    eps="eps",
    offset=1.0,
    mlp_norm="pre_feedforward_layernorm",
    after_attention="post_attention_layernorm",
    after_mlp="post_feedforward_layernorm",
    softcap="final_logit_softcapping",
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen2_vl": _LLAMA,
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "phi3": replace(
        _LLAMA,
        attention_inputs=("qkv_proj",),
        mlp_inputs=("gate_up_proj",),
        activation="activation_fn",
        after_attention="resid_attn_dropout",
        after_mlp="resid_mlp_dropout",
    ),
    "granite": replace(_LLAMA, branch_scale="residual_multiplier", logit_divisor="logits_scaling"),
}
"""By the name of the family's folder in `transformers.models`."""
