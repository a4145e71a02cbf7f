"""One contender's training steps, as its own process runs them."""

from __future__ import annotations

import gc
import itertools
import re
import time
from typing import Any

import torch

from bench import fingerprint, timing

from .contenders import CONTENDERS
from .workloads import Batch, Workload

WARM, TIMED, PROFILED = 3, 8, 2
_STEPS = WARM + TIMED + 2 * PROFILED

_KINDS = {
    "optimizer": r"adam|multi_tensor_apply",
    "attention": r"attention|sdpa|flash|fmha|flex|cudnn::fusion|delta|chunk_|wy_repr|w_u_fwd",
    "products": r"nvjet|gemm|cutlass|cublas|splitk|product|gate_and_up|project_and|of_live_rows"
    r"|moe_prefill|moe_weight",
    "rest": "",
}
"""A kernel is of the first kind whose pattern is in its name. The delta rule is attention."""
KINDS = ("products", "attention", "optimizer", "rest", "idle")


def kind_of(kernel: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.search(pattern, kernel, re.I))


class Trainee:
    def __init__(self, workload: Workload, contender: str, device: str = "cuda") -> None:
        self._workload, self._device = workload, device
        self._contender = CONTENDERS[contender](workload)
        self._first: tuple[float, torch.Tensor, torch.Tensor] | None = None

    def _clock(self) -> float:
        torch.get_device_module(self._device).synchronize()
        return time.perf_counter()

    def _start(self, workload: Workload, steps: int) -> tuple[float, torch.Tensor, torch.Tensor]:
        """Build a model and take its first step: the seconds, the loss and the gradient's norm."""
        self._batches, self._lengths = [], []
        for batch, lengths in itertools.islice(workload.batches(), steps):
            self._batches.append({name: t.to(self._device) for name, t in batch.items()})
            self._lengths.append(lengths)
        base, self._model = self._contender.build(workload, self._device)
        trained = [p for p in self._model.parameters() if p.requires_grad]
        started = self._clock()
        self._contender.change(base)
        self._optimizer = self._contender.optimizer(trained)
        loss = self._backward(self._batches[0])
        self._optimizer.step()  # first, since to read a deferred gradient would change its route
        norms = [p.grad.norm(dtype=torch.float32) for p in trained if p.grad is not None]
        self._optimizer.zero_grad()
        return self._clock() - started, loss, torch.stack(norms).norm()

    def _backward(self, batch: Batch) -> torch.Tensor:
        with torch.autocast(self._device, torch.bfloat16, enabled=bool(self._workload.lora_rank)):
            loss = self._model(**batch).loss
        loss.backward()
        return loss.detach()

    def _step(self, batch: Batch) -> torch.Tensor:
        loss = self._backward(batch)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def _release(self) -> None:
        del self._model, self._optimizer, self._batches
        gc.collect()
        torch.cuda.empty_cache()

    def compile(self) -> dict[str, Any]:
        """Fill the empty caches with a few layers of the model, which leave room for others."""
        if not self._contender.shares_kernels:
            self._first = self._start(self._workload, _STEPS)
            return {"seconds": 0.0, "calls": []}
        with fingerprint.recording() as calls:
            seconds = self._start(self._workload.cut(), 2)[0]
        self._step(self._batches[1])  # a second shape may compile more
        self._release()
        return {"seconds": seconds, "calls": calls}

    def train(self) -> dict[str, Any]:
        seconds, loss, norm = self._first or self._start(self._workload, _STEPS)
        batches = iter(self._batches[1:])
        losses = [loss, *map(self._step, itertools.islice(batches, WARM - 1))]
        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        started = self._clock()
        losses += map(self._step, itertools.islice(batches, TIMED))
        ms = 1e3 * (self._clock() - started) / TIMED
        timed = self._lengths[WARM : WARM + TIMED]
        found = {
            "seconds": seconds,
            "ms": ms,
            "tokens": sum(map(sum, timed)) / TIMED,
            "operations": sum(self._workload.operations(self._model, n) for n in timed) / TIMED,
            "losses": torch.stack(losses).tolist(),
            "gradient norm": norm.item(),
        }
        if self._device == "cuda":
            found["GiB"] = torch.cuda.max_memory_allocated() / 2**30
            found["kernels"] = timing.kernel_ms(lambda: self._step(next(batches)), PROFILED)
        self._release()
        return found
