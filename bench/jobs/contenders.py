"""What each contender does to a stock model, at the best settings that we know of."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from collections.abc import Iterable
from typing import Any

import torch

from bench.benchmark import OURS
from bench.peers import liger_chunks

from .workloads import Workload

STOCK, COMPILED, LIGER, UNSLOTH = "stock", "torch.compile", "Liger", "Unsloth"
DEFAULTS = "our defaults"
LEARNING_RATE = 1e-5


class Stock:
    """Making one imports its libraries, which no clock counts."""

    needs_fla = True
    shares_kernels = True
    """Whether what it compiles for a few layers serves the whole model too."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        torch.backends.cuda.enable_cudnn_sdp(workload.cudnn)
        if (
            "linear_num_key_heads" in workload.sizes
            and self.needs_fla
            and torch.cuda.is_available()
        ):
            # transformers gives the delta rule to FLA, which refuses its backward under some
            # Tritons because it can be wrong there. The gradients are compared in any case.
            vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True

    @staticmethod
    def enters(workload: Workload) -> bool:
        return True

    def build(self, workload: Workload, device: str) -> tuple[Any, Any]:
        """The model of transformers, and the one to train, which may wrap it."""
        with torch.device(device):
            base = workload.model()
        return base, workload.with_adapters(base)

    def change(self, model: Any) -> None:
        """`model` is transformers' own, and may have PEFT's layers in it."""

    def optimizer(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)


class Compiled(Stock):
    """Layer by layer, so that one layer's code serves all; a whole model takes minutes."""

    def change(self, model: Any) -> None:
        batches = self.workload.batches()
        dynamic = len({next(batches)[0]["input_ids"].shape for _ in range(4)}) > 1
        for module in (*model.model.layers, model.model.norm):
            module.compile(dynamic=dynamic)
        model.loss_function = torch.compile(model.loss_function, dynamic=dynamic)


class Liger(Stock):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
        liger_chunks(workload.sizes["hidden_size"])

    def change(self, model: Any) -> None:
        # Its own MoE kernel tunes itself for minutes; without it transformers uses _grouped_mm.
        dense = "num_experts" not in self.workload.sizes
        self.patches._apply_liger_kernel_to_instance(model, swiglu=dense)


class Unsloth(Stock):
    """In 16 bits and without checkpointing. It patches a model as it loads it, off the clock."""

    shares_kernels = False

    @staticmethod
    def enters(workload: Workload) -> bool:
        """It pins older libraries than our other peers, so `make bench` does not install it."""
        return bool(workload.lora_rank and importlib.util.find_spec("unsloth"))

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self._cache = tempfile.TemporaryDirectory()
        os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_COMPILE_LOCATION=self._cache.name)
        self._loader = importlib.import_module("unsloth").FastLanguageModel

    def build(self, workload: Workload, device: str) -> tuple[Any, Any]:
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast

        words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1}, "<pad>"))
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
        )
        plain = {"use_gradient_checkpointing": False}
        with tempfile.TemporaryDirectory() as folder:
            with torch.device(device):
                stock = workload.model()
            stock.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            named = workload.with_adapters(stock).named_parameters()
            factors = {name: each for name, each in named if each.requires_grad}
            del stock
            base, _ = self._loader.from_pretrained(
                folder, dtype=torch.bfloat16, load_in_4bit=False, fix_tokenizer=False, **plain
            )
        model = self._loader.get_peft_model(base, workload.lora_rank, lora_alpha=8, **plain)
        model.load_state_dict(factors, strict=False)  # those that the other contenders draw
        return base, model.train()


class Ours(Stock):
    needs_fla = False
    tuned = True
    """Whether it defers the experts' gradients, and takes the workload's scratch."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.adapter = importlib.import_module("corekernels.adapters.transformers")
        self.optim = importlib.import_module("corekernels.adapters.torch.optim")
        if torch.cuda.is_available():
            importlib.import_module("cupy")

    def change(self, model: Any) -> None:
        scratch = self.workload.scratch_bytes if self.tuned else None
        self.adapter.patch(model, fp8=self.workload.fp8, max_scratch_bytes=scratch)

    def optimizer(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        return self.optim.AdamW(parameters, lr=LEARNING_RATE, defer_gradients=self.tuned)


class Defaults(Ours):
    """Ours without its options, in the jobs where they matter. It sets no baseline."""

    tuned = False

    @staticmethod
    def enters(workload: Workload) -> bool:
        return "num_experts" in workload.sizes


CONTENDERS: dict[str, type[Stock]] = {
    OURS: Ours,
    DEFAULTS: Defaults,
    LIGER: Liger,
    COMPILED: Compiled,
    STOCK: Stock,
    UNSLOTH: Unsloth,
}
