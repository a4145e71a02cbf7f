"""Embedding, sampling, paged attention, and a training step without torch."""

from __future__ import annotations

import functools
import gc
import importlib
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import corekernels as ck
from bench import timing
from bench.benchmark import OURS, Benchmark, Result
from bench.jobs.trainee import TIMED, WARM, Trainee
from bench.jobs.workloads import LLAMA_3_2_1B, Workload, equal
from bench.op_benchmark import FORWARD, OpBenchmark, Tensors, randn
from corekernels import models
from corekernels.models._training import Settings, Trainer

_TOKENS, _CLASSES, _HIDDEN = 8192, 128256, 2048
_TOP_K, _TOP_P = 50, 0.9
_BATCH, _KEYS, _PAGE = 32, 4096, 16


def _embedding_inputs() -> Tensors:
    """The ids follow Zipf's law, as those of text do."""
    ids = (_CLASSES ** torch.rand(_TOKENS)).long() - 1
    return {"ids": ids, "weight": randn(_CLASSES, _HIDDEN)}


def _sorting(logits: Tensor) -> Tensor:
    top, ids = logits.topk(_TOP_K)
    p = top.softmax(-1)
    return ids.gather(1, torch.multinomial(p * (p.cumsum(-1) - p < _TOP_P), 1))[:, 0]


def _flashinfer(logits: Tensor) -> Tensor:
    sampling = importlib.import_module("flashinfer.sampling")
    return sampling.top_k_top_p_sampling_from_logits(logits, _TOP_K, _TOP_P)


class _Sampling(Benchmark):
    def prepare(self) -> None:
        ck.sample(torch.zeros(1, 151936, device="cuda"), top_k=_TOP_K, top_p=_TOP_P)

    def measure(self) -> Result:
        result, steps, logits = Result(), {}, 2 * torch.randn(64, 151936, device="cuda")
        ours = functools.partial(ck.sample, top_k=_TOP_K, top_p=_TOP_P)
        peers: Any = {"FlashInfer": _flashinfer, "torch.topk": _sorting}
        for name, draw in {OURS: ours, **peers}.items():
            try:
                chosen = logits.gather(1, draw(logits).long()[:, None])
                if (logits > chosen).sum(1).max() >= _TOP_K:
                    raise ArithmeticError("it drew a token outside the top k")
                steps[name] = functools.partial(draw, logits)
            except Exception as error:
                if name == OURS:
                    raise
                result.fail(name, error)
        result.figures[FORWARD] = timing.gpu_ms(steps, 10, lambda: None, False)[0]
        result.against(FORWARD, "FlashInfer", 1.0)
        return result


def _paged_inputs() -> Tensors:
    count = _BATCH * _KEYS // _PAGE
    pools = {name: randn(count, _PAGE, 8, 128) for name in "kv"}
    table, lengths = (
        torch.randperm(count).view(_BATCH, -1).int(),
        torch.full((_BATCH,), _KEYS).int(),
    )
    return {"q": randn(_BATCH, 1, 32, 128), **pools, "page_table": table, "lengths": lengths}


def _gathered(q: Tensor, k: Tensor, v: Tensor, page_table: Tensor, lengths: Tensor) -> Tensor:
    k, v = (pool[page_table].flatten(1, 2).transpose(1, 2) for pool in (k, v))
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, enable_gqa=True).transpose(1, 2)


def _contiguous(q: Tensor, k: Tensor, v: Tensor, page_table: Tensor, lengths: Tensor) -> Any:
    k, v = (pool.view(_BATCH, _KEYS, 8, 128) for pool in (k, v))
    return ck.attention(q, k, v, lengths=lengths)


class _WithoutTorch(Benchmark):
    """The step of `corekernels finetune`, which also clips and rounds at random."""

    WORKLOAD = Workload("llama", LLAMA_3_2_1B, equal(4, 2048))

    def _ours(self, workload: Workload) -> tuple[float, float]:
        cupy = importlib.import_module("cupy")
        with torch.device("cuda"):
            stock = workload.model()
        config = models.Config.parse(stock.config.to_dict())
        weights = {
            name: cupy.asarray(p.detach().view(torch.uint16)).view(np.dtype("bfloat16"))
            for name, p in stock.named_parameters()
        }
        trainer = Trainer(models.Model(config, weights, cupy, "bfloat16"), Settings("bfloat16"))
        losses, times = [], []
        for _, (batch, lengths) in zip(range(WARM + TIMED), workload.batches(), strict=False):
            ids = batch["input_ids"]
            targets = F.pad(ids[:, 1:], (0, 1), value=-100)
            rows = (ids.numpy().ravel(), targets.numpy().ravel(), np.cumsum([0, *lengths]))
            losses.append(trainer.take_step([models.Batch(*rows)]))
            times.append(time.perf_counter())
        del trainer, weights, stock
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        return 1e3 * (times[-1] - times[WARM - 1]) / TIMED, losses[0]

    def prepare(self) -> None:
        self._ours(self.WORKLOAD.cut())

    def measure(self) -> Result:
        peer, ours, theirs = "our patched torch model", [], []
        for is_ours in (True, False, False, True) * 2:  # the card's clock drifts by over 1%
            if is_ours:
                ours.append(self._ours(self.WORKLOAD))
            else:
                patched = Trainee(self.WORKLOAD, OURS).train()
                theirs.append((patched["ms"], patched["losses"][0]))
        (ms, loss), (peer_ms, peer_loss) = np.mean(ours, 0).tolist(), np.mean(theirs, 0).tolist()
        if abs(loss / peer_loss - 1) > 2e-3:
            raise ArithmeticError(f"the first loss is {loss}, not {peer_loss}")
        result = Result({"step, ms": {OURS: ms, peer: peer_ms}})
        result.details["each run, ms"] = {OURS: [r[0] for r in ours], peer: [r[0] for r in theirs]}
        result.against("step, ms", peer, 1.0)
        return result


BENCHMARKS = [
    OpBenchmark(
        name="embedding",
        op="embedding",
        shape=f"{_TOKENS} of {_CLASSES} x {_HIDDEN}",
        inputs=_embedding_inputs,
        formula=lambda ids, weight: F.embedding(ids, weight),
        formula_peers=("eager",),
        total_bytes=2
        * _HIDDEN
        * (2 * _TOKENS + _TOKENS // 2 + _CLASSES),  # about half the ids repeat
        limits={"copy": 1.15},
    ),
    _Sampling(
        name="sample",
        shape=f"64 x 151936, top {_TOP_K} and then {_TOP_P}",
        section="Generating text",
    ),
    OpBenchmark(
        name="attention_decode_paged",
        op="attention",
        shape=f"batch {_BATCH}, {_KEYS} cached, 32/8 heads of 128, pages of {_PAGE}",
        inputs=_paged_inputs,
        formula=_gathered,
        formula_peers=(),
        baselines={"contiguous": _contiguous},
        limits={"contiguous": 1.05},
        backward=False,
    ),
    _WithoutTorch(
        name="dense_without_torch", shape="Llama 3.2 1B, 4 x 2048, on CuPy", section="Trainers"
    ),
]
