"""The model and the batches of a whole job, and the arithmetic that they need."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

IGNORED = -100

Batch = dict[str, torch.Tensor]
Lengths = Callable[[random.Random], list[int]]
"""Draws the lengths of one step's documents."""


def equal(rows: int, tokens: int) -> Lengths:
    return lambda rng: [tokens] * rows


def filling(total: int, shortest: int, longest: int) -> Lengths:
    """Documents that come to exactly `total` tokens."""

    def draw(rng: random.Random) -> list[int]:
        lengths: list[int] = []
        while (room := total - sum(lengths)) > longest:
            lengths.append(rng.randint(shortest, min(longest, room - shortest)))
        return [*lengths, room]

    return draw


def ragged(rows: int, narrowest: int, widest: int, real: float) -> Lengths:
    """One row sets the width, and the others leave a share of about `real` of it filled."""
    least = 2 * (real * rows - 1) / (rows - 1) - 1

    def draw(rng: random.Random) -> list[int]:
        width = rng.randint(narrowest, widest)
        return [width, *(round(width * rng.uniform(least, 1)) for _ in range(rows - 1))]

    return draw


@dataclass(frozen=True)
class Workload:
    model_type: str
    sizes: Mapping[str, Any]
    lengths: Lengths
    packed: bool = False
    """Whether a step's documents share one row. If not, each has a row, padded on the right."""
    lora_rank: int | None = None
    attention: str = "sdpa"
    cudnn: bool = True
    """cuDNN is SDPA's fastest back end, but plans anew for each shape."""
    fp8: bool = False
    """Whether we patch the model so."""
    scratch_bytes: int | None = None
    """The room that our loss gets for logits, where not the default."""

    def cut(self) -> Workload:
        """The first few layers, which need the same kernels as the whole model."""
        layers = max(2, self.sizes.get("full_attention_interval", 1))
        return replace(self, sizes={**self.sizes, "num_hidden_layers": layers})

    def model(self, dtype: torch.dtype = torch.bfloat16) -> Any:
        """With the same random weights at every call, on torch's default device."""
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(self.model_type, **self.sizes, use_cache=False)
        options = {"experts_implementation": "grouped_mm"} if "num_experts" in self.sizes else {}
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=self.attention, **options
        ).train()

    def with_adapters(self, model: Any) -> Any:
        if self.lora_rank is None:
            return model
        import peft

        torch.manual_seed(1)
        config = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear")
        return peft.get_peft_model(model, config)

    def batches(self) -> Iterator[tuple[Batch, list[int]]]:
        """The same endless run of batches on the host at every call, with their lengths."""
        rng, generator = random.Random(0), torch.Generator().manual_seed(0)
        while True:
            lengths = self.lengths(rng)
            shape = (1, sum(lengths)) if self.packed else (len(lengths), max(lengths))
            ids = torch.randint(self.sizes["vocab_size"], shape, generator=generator)
            batch = {"input_ids": ids, "labels": ids}
            if self.packed:
                positions = torch.cat([torch.arange(n) for n in lengths])[None]
                batch |= {"position_ids": positions, "labels": ids.where(positions > 0, IGNORED)}
            elif min(lengths) < max(lengths):
                real = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
                batch |= {"attention_mask": real.long(), "labels": ids.where(real, IGNORED)}
            yield batch, lengths

    def operations(self, model: Any, lengths: list[int]) -> float:
        """The multiplies and adds that one step needs, for real tokens, with nothing recomputed.

        It counts each matrix that a token meets and causal attention, but no delta rule.
        """
        config, head = model.config, model.get_output_embeddings().weight
        table, per_token = model.get_input_embeddings().weight, 0.0
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and (weight is head or weight is not table):
                share = config.num_experts_per_tok / len(weight) if ".experts." in name else 1
                per_token += (6 if weight.requires_grad else 4) * share * weight.numel()
        layers = config.num_hidden_layers // self.sizes.get("full_attention_interval", 1)
        per_pair = 12 * layers * config.num_attention_heads * config.head_dim
        return per_token * sum(lengths) + per_pair * sum(n * (n + 1) / 2 for n in lengths)

    def most_bytes(self) -> int:
        """A generous guess at the peak of a step that forms the logits, for a model that is cut."""
        with torch.device("meta"):
            weights = self.model().num_parameters()
        tokens = next(self.batches())[0]["input_ids"].numel()
        each = 2 if self.lora_rank else 8
        return each * weights + 12 * tokens * self.sizes["vocab_size"] + (3 << 30)


def _sizes(layers: int, hidden: int, inner: int, heads: tuple[int, int, int]) -> dict[str, Any]:
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    widths = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    return widths | dict(zip(names, heads, strict=True))


_TIED = {"tie_word_embeddings": True}
LLAMA_3_2_1B = _sizes(16, 2048, 8192, (32, 8, 64)) | {"vocab_size": 128256} | _TIED
LLAMA_3_1_8B = _sizes(32, 4096, 14336, (32, 8, 128)) | {"vocab_size": 128256}
QWEN3_0_6B = _sizes(28, 1024, 3072, (16, 8, 128)) | {"vocab_size": 151936} | _TIED
QWEN3_30B_A3B_CUT = _sizes(4, 2048, 6144, (32, 4, 128)) | {
    "vocab_size": 151936,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
QWEN3_5_2B = _sizes(24, 2048, 6144, (8, 2, 256)) | {
    "vocab_size": 248320,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    **_TIED,
}
