"""A tiny model of each type that Liger patches. Run as a module, it writes docs/models.md."""

import copy
import pathlib

import torch
import transformers

from corekernels.adapters.transformers import patch
from tests.models import SIZES, batch, recorded_ops, scrambled, watched_packing

_HEADS = {"head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_MOE = _HEADS | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_ROUTED = _EXPERTS | {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
_LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4, "n_shared_experts": 1}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = _HEADS | {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}


def _axes(*sections, **more):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": list(sections),
        }
        | more
    }


_NO_ROPE = {"no_rope_layers": [1, 0]}
_HALF = {"partial_rotary_factor": 0.5}
TEXT = {
    "deepseek_v2": _ROUTED | _LATENT,
    "deepseek_v3": _ROUTED | _LATENT,
    "deepseek_v4": _EXPERTS
    | {"n_routed_experts": 4, "head_dim": 16, "qk_rope_head_dim": 4, "num_key_value_heads": 1}
    | {"q_lora_rank": 16, "o_lora_rank": 8, "o_groups": 2, "index_n_heads": 2, "index_head_dim": 8},
    "exaone4": _WINDOW,
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4},
    "gemma": _HEADS,
    "gemma2": _HEADS | _WINDOW,
    "gemma3_text": _HEADS | _WINDOW,
    "gemma4_text": _HEADS
    | _WINDOW
    | {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8},
    "glm4": _HEADS,
    "gpt_oss": _HEADS | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"logits_scaling": 16.0, "residual_multiplier": 0.3},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS | {"num_experts": 4, "moe_topk": 2},
    "llama": {},
    "llama4_text": _HEADS | {"num_local_experts": 2, "intermediate_size_mlp": 48} | _NO_ROPE,
    "ministral": _HEADS | _WINDOW,
    "mistral": {},
    "mixtral": {"num_local_experts": 4},
    "nemotron": {},
    "olmo2": {},
    "olmo3": _WINDOW,
    "phi3": {},
    "qwen2": {},
    "qwen3": _HEADS,
    "qwen3_5_moe_text": _HYBRID | _QWEN_MOE | _axes(1, 1, 0, **_HALF),
    "qwen3_5_text": _HYBRID | _axes(1, 1, 0, **_HALF),
    "qwen3_moe": _QWEN_MOE | {"norm_topk_prob": True},
    "qwen3_next": _HYBRID | _QWEN_MOE,
    "smollm3": _NO_ROPE,
}
MULTIMODAL = {
    "gemma3": TEXT["gemma3_text"],
    "gemma4": TEXT["gemma4_text"],
    "glm4v": _axes(1, 1, 0, **_HALF),
    "glm4v_moe": _HEADS | _ROUTED | _axes(1, 1, 0, **_HALF),
    "internvl": {"model_type": "qwen2"},
    "llama4": TEXT["llama4_text"],
    "llava": {"model_type": "llama"},
    "mllama": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "muse_glimmer": _HEADS | _WINDOW,
    "paligemma": _HEADS | {"model_type": "gemma"},
    "qwen2_5_vl": _axes(2, 1, 1),
    "qwen2_vl": _axes(2, 1, 1),
    "qwen3_5": TEXT["qwen3_5_text"],
    "qwen3_5_moe": TEXT["qwen3_5_moe_text"],
    "qwen3_vl": _HEADS | _axes(2, 1, 1),
    "qwen3_vl_moe": _QWEN_MOE | _axes(2, 1, 1),
    "smolvlm": _HEADS | {"model_type": "llama"},
}
TYPES = sorted(kind for kind in TEXT | MULTIMODAL if kind in transformers.CONFIG_MAPPING)
_TOWER_SIZES = (
    "hidden_size",
    "intermediate_size",
    "embed_dim",
    "out_hidden_size",
    "projection_dim",
)
_TOWER_SIZES += ("vision_output_dim", "projector_input_dim", "projector_output_dim")
_TOWER_COUNTS = ("depth", "num_hidden_layers", "num_global_layers")


def tiny(kind, device="cpu", **changes):
    text = copy.deepcopy(SIZES | (TEXT | MULTIMODAL)[kind] | changes)
    torch.manual_seed(0)
    if kind in TEXT:
        config = transformers.AutoConfig.for_model(kind, **text)
        return scrambled(transformers.AutoModelForCausalLM.from_config(config)).to(device)
    config = transformers.AutoConfig.for_model(kind, text_config=text)
    small = dict.fromkeys(_TOWER_SIZES, 64) | dict.fromkeys(_TOWER_COUNTS, 1)
    small |= dict.fromkeys(("num_heads", "num_attention_heads", "attention_heads"), 2)
    for name, value in small.items():
        if hasattr(config.vision_config, name):
            setattr(config.vision_config, name, value)
    return scrambled(transformers.AutoModelForImageTextToText.from_config(config)).to(device)


def tiny_twins(kind, device="cpu", **changes):
    stock = tiny(kind, device, **changes)
    patched = copy.deepcopy(stock)
    return patched, stock, patch(patched)


_COLUMNS = ("norms", "RoPE", "MLP", "residual adds", "attention", "padding", "loss")
_COLUMNS += ("experts", "routers", "linear attention")
PAGE = pathlib.Path(__file__).parent.parent / "docs/models.md"


def row(kind, model, report):
    """From the report, but for the two parts that each call decides anew: those must run."""
    with recorded_ops() as ran, watched_packing() as pack:
        model(**batch(), use_cache=False)
    decided = {"attention": "attention" in ran, "padding": pack.called}

    def cell(part):
        if part in decided:
            return "yes" if decided[part] else "no"
        left = any(why != "found none" for why in report.left.get(part, {}).values())
        return ("some" if left else "yes") if part in report.fused else "no" if left else ""

    return f"| `{kind}` | {' | '.join(map(cell, _COLUMNS))} |"


if __name__ == "__main__":
    head = [f"| Model type | {' | '.join(_COLUMNS)} |", "|---" * (len(_COLUMNS) + 1) + "|"]
    table = "\n".join(head + [row(kind, model := tiny(kind), patch(model)) for kind in TYPES])
    PAGE.write_text(PAGE.read_text().partition("| Model type")[0] + table + "\n")
