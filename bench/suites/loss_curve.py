"""A patched model trained on real text, beside the stock one."""

from __future__ import annotations

import statistics
from pydoc_data.topics import topics

import torch

from bench.benchmark import OURS, Benchmark, Result
from bench.jobs.workloads import Workload, equal

_SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 8, "vocab_size": 256, "tie_word_embeddings": True}


def _losses(patched: bool, steps: int) -> list[float]:
    """Train from scratch, with float32 weights under autocast, on the bytes of Python's manual."""
    from corekernels.adapters.transformers import patch

    with torch.device("cuda"):
        model = Workload("llama", _SIZES, equal(16, 256)).model(torch.float32)
    if patched:
        patch(model)
    text = bytearray("".join(topics.values()).encode())
    windows = torch.frombuffer(text, dtype=torch.uint8).cuda().long().unfold(0, 256, 1)
    starts = torch.randint(len(windows), (steps, 16), generator=torch.Generator().manual_seed(0))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True), []
    for ids in windows[starts.cuda()]:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


class _LossCurve(Benchmark):
    def prepare(self) -> None:
        _losses(False, 2), _losses(True, 2)

    def measure(self) -> Result:
        curves = {OURS: _losses(True, 200), "eager": _losses(False, 200)}
        last = {name: statistics.mean(curve[-20:]) for name, curve in curves.items()}
        result = Result({"mean loss of the last 20 steps": last}, details={"loss curves": curves})
        gaps = (abs(a / b - 1) for a, b in zip(*curves.values(), strict=True))
        result.goal("widest gap, relative to eager's loss", max(gaps), 0.02)
        return result


BENCHMARKS = [
    _LossCurve(
        name="loss_curve",
        shape="2 layers, 512 wide, 200 steps of 16 x 256 bytes of Python's manual",
        section="Loss curves",
    ),
]
