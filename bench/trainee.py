"""One contender's model in a process of its own, which runs a command for each line of its input.

Liger patches transformers' modules for the whole process, and a first step needs empty caches.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from typing import Any

import torch
import transformers

from .benchmark import OURS

BATCH, TOKENS = 4, 2048
LLAMA_3_2_1B = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_LIBRARIES = {
    OURS: ("cupy", "corekernels.adapters.transformers"),
    "Liger": ("liger_kernel.transformers.monkey_patch",),
    "eager": (),
}


def llama(dtype: torch.dtype, **sizes: int) -> Any:
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False)  # type: ignore[arg-type]
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


class Trainee:
    def __init__(self, name: str) -> None:
        """Import everything, and load torch's own kernels with a step of a tiny stock model."""
        self.name = name
        self.libraries = [importlib.import_module(module) for module in _LIBRARIES[name]]
        self._start(LLAMA_3_2_1B | {"num_hidden_layers": 1, "vocab_size": 512}, batch=1)
        self._step().item()
        del self.model, self.optimizer
        torch.cuda.empty_cache()

    def _start(self, sizes: dict[str, int], batch: int) -> None:
        self.model = llama(torch.bfloat16, **sizes)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.ids = torch.randint(sizes["vocab_size"], (batch, TOKENS), device="cuda")

    def _step(self) -> torch.Tensor:
        loss = self.model(input_ids=self.ids, labels=self.ids).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def first(self) -> dict[str, Any]:
        """Seconds for the patch and the first step, and the losses of two steps."""
        self._start(LLAMA_3_2_1B, BATCH)
        torch.cuda.synchronize()
        started = time.perf_counter()
        if self.name == OURS:
            self.libraries[-1].patch(self.model)
        elif self.name == "Liger":
            self.libraries[-1].apply_liger_kernel_to_llama(model=self.model)
        loss = self._step().item()
        return {"seconds": time.perf_counter() - started, "losses": [loss, self._step().item()]}

    def steps(self, count: int = 3) -> dict[str, float]:
        """Milliseconds a step, host gaps included, and the peak in GiB."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.reset_peak_memory_stats()
        self._step()  # from here on, the host is as far ahead as it gets in a long run
        start.record()
        for _ in range(count):
            self._step()
        end.record()
        end.synchronize()
        peak = torch.cuda.max_memory_allocated() / 2**30
        return {"ms": start.elapsed_time(end) / count, "GiB": peak}

    def ready(self) -> bool:
        return True


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep whatever the libraries print out of the answers
    trainee = Trainee(sys.argv[1])
    for line in sys.stdin:
        print(json.dumps(getattr(trainee, line.strip())()), file=answers, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
