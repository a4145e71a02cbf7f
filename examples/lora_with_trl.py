"""Teach a small model to answer sums tersely, with LoRA in TRL's trainer."""

from __future__ import annotations

import argparse
import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from corekernels.adapters.transformers import patch


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.lora_with_trl", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=50)
    args, on_gpu = parser.parse_args(), torch.cuda.is_available()
    sums = [
        {"prompt": f"What is {a} + {b}?", "completion": f" {a + b}"}
        for a in range(20)
        for b in range(20)
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            max_steps=args.steps,
            learning_rate=1e-3,
            logging_steps=5,
            gradient_checkpointing=False,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            save_strategy="no",
        )
        lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = SFTTrainer(
            args.model, settings, train_dataset=Dataset.from_list(sums), peft_config=lora
        )
        print(patch(trainer))
        trainer.train()


if __name__ == "__main__":
    main()
