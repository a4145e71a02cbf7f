"""Fine-tune a patched Hugging Face model on text, with DDP, FSDP2 or tensor parallel.

torchrun --nproc-per-node 2 -m examples.fine_tune [--parallel ddp|fsdp|tp] [--model NAME]
"""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

from corekernels.adapters.transformers import patch

from .text import batches, read_text


def load(name: str, parallel: str, device: str) -> Any:
    """The model, patched and spread over all ranks."""
    options: dict[str, Any] = {"dtype": torch.float32}
    if parallel == "tp":
        options["distributed_config"] = transformers.DistributedConfig(
            tp_size=dist.get_world_size()
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options).train()
    report = patch(model)
    if dist.get_rank() == 0:
        print(report)
    if parallel == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model.to(device))
    if parallel == "fsdp":
        mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    return model


def train(model: Any, parallel: str, device: str, data: Iterator[np.ndarray]) -> Iterator[float]:
    """Take a step on each batch, and yield its loss."""
    # Under tensor parallel all ranks see the whole batch, and only some parameters are DTensors.
    rank, ranks = (0, 1) if parallel == "tp" else (dist.get_rank(), dist.get_world_size())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, foreach=parallel != "tp")
    for rows in data:
        ids = torch.from_numpy(rows[rank::ranks]).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())
        yield total.item() / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parallel", choices=("ddp", "fsdp", "tp"), default="fsdp")
    parser.add_argument("--text", type=Path, help="a text file; by default Python's own manual")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=256, help="tokens in each rank's row")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    try:
        text = read_text(args.text) if args.text else "\n".join(topics.values())
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = np.array(tokenizer(text, verbose=False).input_ids, np.int64)
    if len(tokens) < args.length:
        parser.error(f"the text has {len(tokens)} tokens, fewer than --length")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    model = load(args.model, args.parallel, device)
    data = itertools.islice(batches(tokens, dist.get_world_size(), args.length), args.steps)
    for step, loss in enumerate(train(model, args.parallel, device, data), 1):
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
