"""Tiny seeded Hugging Face models, and the comparison of a patched one with its twin."""

import contextlib
import copy
from unittest import mock

import torch
import transformers

from corekernels.adapters.torch import _dispatch, _eager
from corekernels.adapters.transformers import _padding, patch

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GEMMA = {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 1.5}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
FAMILIES = {
    "llama": {"mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "qwen2_vl": {"rope_parameters": {**_ROPE, "mrope_section": [2, 1, 1]}},
    "gemma2": _GEMMA,
    "gemma3_text": {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"rope_parameters": {**_ROPE, "partial_rotary_factor": 0.5}},
    "granite": {"logits_scaling": 16.0, "residual_multiplier": 0.3, "embedding_multiplier": 3.0},
}
IMAGE_TOKEN = VOCABULARY - 1
_VISION = {
    "qwen2_vl": {
        "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
        | {"patch_size": 2},
        "image_token_id": IMAGE_TOKEN,
    },
    "gemma3": {
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        | {"num_attention_heads": 2, "image_size": 8, "patch_size": 2},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN,
    },
}


def build(family="llama", device="cpu", **changes):
    """A model in training mode whose weights are large enough for every part to matter."""
    text = copy.deepcopy(SIZES | FAMILIES.get(family, FAMILIES["gemma3_text"]) | changes)
    if family in _VISION:
        settings = copy.deepcopy(_VISION[family]) | {"text_config": text}
        auto = transformers.AutoModelForImageTextToText
    else:
        settings, auto = text, transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    return scrambled(auto.from_config(transformers.AutoConfig.for_model(family, **settings))).to(
        device
    )


def scrambled(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(0.15 * torch.randn_like(parameter))
    return model.train()


def batch(device="cpu", rows=2, seed=0):
    """Its first row ends in padding."""
    ids = torch.randint(2, IMAGE_TOKEN, (rows, 9), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    made = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: t.to(device) for name, t in made.items()}


def step(model, inputs, autocast=None):
    """The loss, and every gradient by name."""
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(inputs["labels"].device.type, autocast, enabled=autocast is not None):
        loss = model(**inputs).loss
    (0.5 * loss).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **gradients}


def assert_same(found, expected, tolerance=2e-5):
    """Each element is within `tolerance` of the largest in its array."""
    assert found.keys() == expected.keys()
    for name, want in expected.items():
        # The floor is for gradients that are zero but for rounding, such as a key bias's.
        bound = tolerance * max(want.abs().max().item(), 1e-3)
        message = lambda text, name=name: f"{name}: {text}"  # noqa: E731
        torch.testing.assert_close(found[name], want, rtol=0, atol=bound, msg=message)


@contextlib.contextmanager
def recorded_ops():
    """The names of the stages that run on torch tensors, by any route, and of blocks' steps."""
    names, execute, run = [], _eager.execute, _eager.run

    def note(stage):
        names.append(stage.name)
        for each in getattr(stage.op, "steps", ()):
            name = each.op.name + "_backward" * stage.backward
            adapted = any(own.endswith("_a") for own, _ in each.inputs)
            names.append(name if adapted else name.removeprefix("lora_"))

    def executing(backend, stage, *rest):
        note(stage)
        return execute(backend, stage, *rest)

    def running(stage, arrays, options, wants=(), known=None):
        if known:
            note(stage)
        return run(stage, arrays, options, wants, known)

    no_shortcut = mock.patch.object(_dispatch, "recall", lambda key, default: default)
    _dispatch._latest.clear()
    with no_shortcut, mock.patch.multiple(_eager, execute=executing, run=running):
        yield names


def watched_packing():
    """A mock that is `called` if a model drops its padding."""
    return mock.patch.object(_padding, "pack", wraps=_padding.pack)


def twins(*args, **changes):
    stock = build(*args, **changes)
    patched = copy.deepcopy(stock)
    patch(patched)
    return patched, stock


def compare(patched, stock, inputs):
    """Returns the ops that ran."""
    with recorded_ops() as ran:
        found = step(patched, inputs)
    assert_same(found, step(stock, inputs))
    return ran
