"""Token log-probabilities with entropy, and a step of TRL's DPO trainer."""

from __future__ import annotations

import functools
import gc
import importlib
import tempfile
import time
from typing import Any

import torch
from torch import Tensor

import corekernels as ck
from bench.benchmark import OURS, Benchmark, Result
from bench.jobs.trainee import TIMED, WARM
from bench.jobs.workloads import QWEN3_0_6B, Workload, equal
from bench.op_benchmark import OpBenchmark, Tensors, randn

_TOKENS, _HIDDEN, _CLASSES = 8192, 2048, 151936


def _inputs() -> Tensors:
    weight, target = randn(_CLASSES, _HIDDEN, std=0.02), torch.randint(_CLASSES, (_TOKENS,))
    return {"x": randn(_TOKENS, _HIDDEN), "weight": weight, "target": target}


def _formula(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_p = (x @ weight.T).float().log_softmax(-1)
    return log_p.gather(1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def _products(frozen: bool, x: Tensor, weight: Tensor, target: Tensor) -> Any:
    x @ weight.T
    logits = x @ weight.T
    return logits @ weight, frozen or logits.T @ x


class _LogProbs(OpBenchmark):
    def __post_init__(self) -> None:
        self.gradients = ("x",) if "frozen" in self.name else ("x", "weight")

    def ours(self, **tensors: Any) -> Any:
        return ck.fused_linear_log_probs(**tensors, return_entropy=True)[:2]


def _log_probs(name: str, products: str, frozen: bool) -> OpBenchmark:
    return _LogProbs(
        name=name,
        op="fused_linear_log_probs",
        section="Bound by arithmetic",
        shape=f"{_TOKENS} x {_HIDDEN} x {_CLASSES}, with entropy{', frozen head' * frozen}",
        inputs=_inputs,
        formula=_formula,
        formula_peers=("torch.compile",),
        baselines={products: functools.partial(_products, frozen)},
        limits={products: 1.05},
        beat_peers=False,
        calls=2,
        hot=True,
    )


class _Dpo(Benchmark):
    """The trainer's own loop, by the wall clock, after a few steps."""

    def _trainer(self, folder: str) -> Any:
        trl, datasets, tokenizers = map(importlib.import_module, ("trl", "datasets", "tokenizers"))
        from transformers import PreTrainedTokenizerFast

        made = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({f"w{n}": n for n in range(9999)}, "w1")
        )
        made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=made, pad_token="w0", eos_token=" w2")
        generator, steps = torch.Generator().manual_seed(0), WARM + TIMED

        def text(most: int) -> str:
            length = int(torch.randint(most // 4, most, (), generator=generator))
            return "".join(
                f" w{n}" for n in torch.randint(3, 9999, (length,), generator=generator).tolist()
            )

        rows = [
            {"prompt": text(256), "chosen": text(768), "rejected": text(768)}
            for _ in range(4 * steps)
        ]
        with torch.device("cuda"):
            models = [Workload("qwen3", QWEN3_0_6B, equal(1, 1)).model() for _ in range(2)]
        quiet = {
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
            "report_to": [],
        }
        sizes = {
            "per_device_train_batch_size": 4,
            "max_steps": steps,
            "gradient_checkpointing": False,
        }
        data, arguments = datasets.Dataset.from_list(rows), trl.DPOConfig(folder, **quiet, **sizes)
        return trl.DPOTrainer(
            *models, args=arguments, train_dataset=data, processing_class=tokenizer
        )

    def _run(self, patched: bool) -> tuple[float, float, float]:
        from transformers import TrainerCallback

        from corekernels.adapters.transformers import patch

        times: list[float] = []

        class Clock(TrainerCallback):
            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                torch.cuda.synchronize()
                times.append(time.perf_counter())

        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape
        with tempfile.TemporaryDirectory() as folder:
            trainer = self._trainer(folder)
            if patched:
                patch(trainer)
            trainer.add_callback(Clock())
            loss = trainer.train().training_loss
        ms = 1e3 * (times[-1] - times[WARM - 1]) / TIMED
        return ms, torch.cuda.max_memory_allocated() / 2**30, loss

    def prepare(self) -> None:
        self._run(True)

    def measure(self) -> Result:
        found = {OURS: self._run(True), "TRL": self._run(False)}
        quantities = enumerate(("step, ms", "peak memory, GiB", "mean loss"))
        result = Result(
            {q: {name: each[at] for name, each in found.items()} for at, q in quantities}
        )
        result.against("step, ms", "TRL", 1.0)
        return result


BENCHMARKS = [
    _log_probs("log_probs", "four products", False),
    _log_probs("log_probs_frozen", "three products", True),
    _Dpo(
        name="dpo",
        shape="Qwen3 0.6B and its reference, 4 pairs of up to 1024 tokens",
        section="Trainers",
    ),
]
