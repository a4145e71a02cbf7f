"""The whole jobs: a step is forward, backward and AdamW on a model with random weights."""

from __future__ import annotations

from bench.jobs import workloads as w
from bench.jobs.job import Job
from bench.jobs.workloads import Workload

BENCHMARKS = [
    Job(
        name="dense",
        shape="Llama 3.2 1B, 4 x 2048",
        workload=Workload("llama", w.LLAMA_3_2_1B, w.equal(4, 2048)),
        speed=1.12,
        memory=0.8,
    ),
    Job(
        name="packed",
        shape="Llama 3.2 1B, one row of 8192 in documents of 128 to 2048, flex attention",
        workload=Workload(
            "llama",
            w.LLAMA_3_2_1B,
            w.filling(8192, 128, 2048),
            packed=True,
            attention="flex_attention",
        ),
        speed=1.2,
        memory=0.8,
    ),
    Job(
        name="padded",
        shape="Qwen3 0.6B, 8 rows of a new width of 768 to 1024 each step, 62% real, no cuDNN",
        workload=Workload("qwen3", w.QWEN3_0_6B, w.ragged(8, 768, 1024, 0.62), cudnn=False),
        speed=2.5,
        memory=0.65,
    ),
    Job(
        name="lora",
        shape="Llama 3.1 8B, float32 adapters of rank 16 on every projection, 2 x 2048",
        workload=Workload("llama", w.LLAMA_3_1_8B, w.equal(2, 2048), lora_rank=16),
        speed=1.35,
        memory=0.8,
    ),
    Job(
        name="small_lora",
        shape="Qwen3 0.6B, the same adapters, 2 x 512",
        workload=Workload("qwen3", w.QWEN3_0_6B, w.equal(2, 512), lora_rank=16),
        speed=3,
        memory=1,
    ),
    Job(
        name="moe",
        shape="Qwen3 30B-A3B, 4 layers, 4 x 2048",
        workload=Workload(
            "qwen3_moe", w.QWEN3_30B_A3B_CUT, w.equal(4, 2048), scratch_bytes=2560 << 20
        ),
        speed=1.4,
        memory=0.95,
    ),
    Job(
        name="hybrid",
        shape="Qwen3.5 2B, 2 x 4096, the delta rule on FLA",
        workload=Workload("qwen3_5_text", w.QWEN3_5_2B, w.equal(2, 4096)),
        speed=1.5,
        memory=0.8,
    ),
]
