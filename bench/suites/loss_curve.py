"""A patched model trained on real text, beside the stock one."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pydoc_data.topics import topics
from typing import Any

import torch

from bench.benchmark import OURS, WITHOUT_FP8, Benchmark, Result
from bench.jobs.workloads import IGNORED, Batch, Workload, equal
from corekernels.adapters.torch.optim import AdamW

_SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 8, "vocab_size": 256, "tie_word_embeddings": True}
_LLAMA = Workload("llama", _SIZES, equal(16, 256))
_MOE = _SIZES | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_MOE |= {"num_key_value_heads": 2, "norm_topk_prob": True}
_HYBRID = _SIZES | {
    "num_key_value_heads": 2,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_FINAL = "mean loss of the last 20 steps"
_TORCH = functools.partial(torch.optim.AdamW, lr=3e-4, fused=True)


def _plain(ids: torch.Tensor) -> Batch:
    return {"input_ids": ids, "labels": ids}


def _packed(ids: torch.Tensor) -> Batch:
    """One row, in which each line of the text is a document."""
    ids = ids.view(1, -1)
    places = torch.arange(ids.shape[1], device=ids.device)
    positions = places - (places * (ids == ord("\n"))).cummax(1).values
    return {
        "input_ids": ids,
        "labels": ids.where(positions > 0, IGNORED),
        "position_ids": positions,
    }


def _padded(ids: torch.Tensor) -> Batch:
    """Each row ends with its second line. The odd rows are padded on the left."""
    real = (ids == ord("\n")).cumsum(1) < 2
    real[1::2] = real[1::2].flip(1)
    return {"input_ids": ids, "labels": ids.where(real, IGNORED), "attention_mask": real.long()}


def _losses(
    patched: bool,
    steps: int,
    make: Callable[..., Any] = _TORCH,
    dtype: torch.dtype = torch.float32,
    workload: Workload = _LLAMA,
    collate: Callable[[torch.Tensor], Batch] = _plain,
) -> list[float]:
    """Train from scratch, under autocast, on the bytes of Python's manual."""
    from corekernels.adapters.transformers import patch

    with torch.device("cuda"):
        model = workload.model(torch.float32)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model = workload.with_adapters(model)
    if patched:
        patch(model, fp8=workload.fp8)
    text = bytearray("".join(topics.values()).encode())
    windows = torch.frombuffer(text, dtype=torch.uint8).cuda().long().unfold(0, 256, 1)
    starts = torch.randint(len(windows), (steps, 16), generator=torch.Generator().manual_seed(0))
    optimizer, losses = make(model.parameters()), []
    for ids in windows[starts.cuda()]:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**collate(ids)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def _result(curves: dict[str, list[float]]) -> Result:
    last = {name: statistics.mean(curve[-20:]) for name, curve in curves.items()}
    return Result({_FINAL: last}, details={"loss curves": curves})


@dataclass(kw_only=True)
class _LossCurve(Benchmark):
    workload: Workload = _LLAMA
    collate: Callable[[torch.Tensor], Batch] = _plain
    section: str = "Loss curves"

    def _curves(self, steps: int) -> dict[str, list[float]]:
        losses = functools.partial(_losses, workload=self.workload, collate=self.collate)
        return {OURS: losses(True, steps), "eager": losses(False, steps)}

    def prepare(self) -> None:
        self._curves(2)

    def measure(self) -> Result:
        curves = self._curves(200)
        result = _result(curves)
        gaps = (abs(a / b - 1) for a, b in zip(*curves.values(), strict=True))
        result.goal("widest gap, relative to eager's loss", max(gaps), 0.02)
        return result


def _rounding(steps: int) -> dict[str, list[float]]:
    """The rate is so low that most updates are under half of a bfloat16 weight's last place."""
    plain = functools.partial(AdamW, lr=1e-5)
    stochastic = functools.partial(plain, stochastic_rounding=True)
    return {
        OURS: _losses(True, steps, stochastic, torch.bfloat16),
        "float32 weights": _losses(True, steps, functools.partial(torch.optim.AdamW, lr=1e-5)),
        "rounded to nearest": _losses(True, steps, plain, torch.bfloat16),
    }


def _fp8(steps: int) -> dict[str, list[float]]:
    coded = replace(_LLAMA, fp8=True)
    return {OURS: _losses(True, steps, workload=coded), WITHOUT_FP8: _losses(True, steps)}


@dataclass(kw_only=True)
class _FinalLoss(Benchmark):
    curves: Callable[[int], dict[str, list[float]]]
    """The second is the one to match."""
    steps: int
    limit: float
    section: str = "Loss curves"

    def prepare(self) -> None:
        self.curves(2)

    def measure(self) -> Result:
        curves = self.curves(self.steps)
        result = _result(curves)
        result.against(_FINAL, list(curves)[1], self.limit)
        return result


BENCHMARKS = [
    _LossCurve(
        name="loss_curve",
        shape="2 layers, 512 wide, 200 steps of 16 x 256 bytes of Python's manual",
    ),
    _LossCurve(name="loss_curve_packed", shape="The same, a document a line", collate=_packed),
    _LossCurve(name="loss_curve_padded", shape="The same, two lines a row", collate=_padded),
    *(
        _LossCurve(name=f"loss_curve_{name}", shape=f"The same {shape}", workload=workload)
        for name, shape, workload in (
            ("lora", "with LoRA of rank 16", replace(_LLAMA, lora_rank=16)),
            ("moe", "with 2 of 8 experts", replace(_LLAMA, model_type="qwen3_moe", sizes=_MOE)),
            (
                "hybrid",
                "with a delta-rule layer",
                replace(_LLAMA, model_type="qwen3_5_text", sizes=_HYBRID),
            ),
        )
    ),
    _FinalLoss(
        name="loss_curve_stochastic_rounding",
        shape="The same at a rate of 1e-5, with bfloat16 weights and moments",
        curves=_rounding,
        steps=200,
        limit=1.01,
    ),
    _FinalLoss(
        name="loss_curve_fp8",
        shape="500 steps of the first, with the layers in FP8",
        curves=_fp8,
        steps=500,
        limit=1.005,
    ),
]
