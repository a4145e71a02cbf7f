"""Train a small Llama on text twice, with corekernels and with plain torch, and compare.

python -m examples.train_llama [--text FILE] [--steps N]
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import corekernels.adapters.torch as ck

from .text import batches, load_tokens

EPS, HEAD = 1e-5, 64
WARM_UP = 3  # steps that compile kernels, left out of the speed


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    vocabulary: int
    batch: int
    length: int
    learning_rate: float


SIZES = {"cpu": Sizes(2, 128, 2048, 8, 64, 2e-3), "cuda": Sizes(8, 1024, 32768, 16, 1024, 3e-4)}


class Fused:
    """The four steps that corekernels fuses."""

    @staticmethod
    def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return ck.fused_add_rms_norm(x, residual, weight, eps=EPS)

    @staticmethod
    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return ck.rope(q, k, cos, sin, rotary_dim=HEAD)

    swiglu = staticmethod(ck.swiglu)
    loss = staticmethod(ck.fused_linear_cross_entropy)


class Plain:
    """The same steps in torch."""

    @staticmethod
    def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.rms_norm(total, weight.shape, weight, EPS), total

    @staticmethod
    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        halves = (x.chunk(2, -1) for x in (q, k))
        return [torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves]

    @staticmethod
    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    @staticmethod
    def loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).flatten(0, 1).float(), target.flatten())


Ops = type[Fused] | type[Plain]


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (nn.Parameter(torch.ones(hidden)) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(hidden, hidden, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(hidden, 3 * hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * hidden, hidden, bias=False)

    def forward(
        self, ops: Ops, x: Tensor, stream: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, stream = ops.add_norm(x, stream, self.attention_norm)
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = ops.rope(q, k, cos, sin)
        x = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x, stream = ops.add_norm(self.o(x), stream, self.mlp_norm)
        return self.down(ops.swiglu(self.gate(x), self.up(x))), stream


class Llama(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(sizes.vocabulary, sizes.hidden))
        self.blocks = nn.ModuleList(Block(sizes.hidden) for _ in range(sizes.layers))
        self.norm = nn.Parameter(torch.ones(sizes.hidden))
        angles = torch.arange(sizes.length).outer(1e4 ** -(torch.arange(0, HEAD, 2) / HEAD))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, ops: Ops, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens[:, :-1], self.embedding)
        stream = torch.zeros_like(x)
        for block in self.blocks:
            x, stream = block(ops, x, stream, self.cos, self.sin)
        return ops.loss(ops.add_norm(x, stream, self.norm)[0], self.embedding, tokens[:, 1:])


def train(
    label: str, ops: Ops, device: str, tokens: np.ndarray, steps: int
) -> tuple[list[float], float, float]:
    """Return each step's loss, tokens a second and peak memory in MiB."""
    sizes, on_gpu = SIZES[device], device == "cuda"
    torch.manual_seed(0)
    with torch.device(device):
        model = Llama(sizes).to(torch.bfloat16 if on_gpu else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), sizes.learning_rate, fused=True)
    data, losses, started = batches(tokens, sizes.batch, sizes.length + 1), [], 0.0
    for step in (bar := trange(steps, desc=label, unit="step")):
        if step == WARM_UP:
            started = time.perf_counter()
        loss = model(ops, torch.from_numpy(next(data)).to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    speed = (steps - WARM_UP) * sizes.batch * sizes.length / (time.perf_counter() - started)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return losses, speed, (torch.cuda.max_memory_allocated() if on_gpu else resident) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file; by default Python's own manual")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    if args.steps <= WARM_UP:
        parser.error(f"--steps must be more than {WARM_UP}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokens = load_tokens(args.text, SIZES[device].vocabulary, least=SIZES[device].length + 1)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    runs = {}
    for label, ops in (("corekernels", Fused), ("plain torch", Plain)):
        # A process for each run, so that each has its own peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs[label] = pool.submit(train, label, ops, device, tokens, args.steps).result()

    if device == "cuda":
        print(f"\nPath: CUDA kernels on {torch.cuda.get_device_name()}, bfloat16")
    else:
        print("\nPath: NumPy on the CPU, float32. It shows agreement; the speed needs a GPU.")
    print(f"{'':12} {'first loss':>10} {'last loss':>10} {'tokens/s':>10} {'peak MiB':>10}")
    for label, (losses, speed, peak) in runs.items():
        print(f"{label:12} {losses[0]:10.4f} {losses[-1]:10.4f} {speed:10,.0f} {peak:10,.0f}")
    gaps = np.abs(np.divide(runs["corekernels"][0], runs["plain torch"][0]) - 1)
    print(f"The loss curves differ by {gaps.mean():.4%} on average and {gaps.max():.4%} at most.")


if __name__ == "__main__":
    main()
