"""A sample has the same bits in a batch that leaves the card idle and in one that fills it."""

import numpy as np
import pytest

from tests.cases import FIRST, NAMED
from tests.cases.attention import attend
from tests.emulator import Emulator, emulating
from tests.harness import BF16, as_tuple, assert_same_bits, function
from tests.targets import NEEDS_X86, TARGETS

FOR_ALL_SAMPLES = {"weight", "bias", "q_weight", "k_weight", "alpha", "gamma", "bonus", "phi"}
FOR_ALL_SAMPLES_OF = {"dyt": {"beta"}, "mhc_coeffs": {"b"}}

# The launches of these follow the ratio of the batch to the multiprocessors.
SIZED_BY_THE_CARD = [
    attend("one-part", 1, 300, splits=1, return_lse=True, arch=90),
    attend("three-parts", 1, 300, 128, splits=3, return_lse=True, arch=90),
    NAMED["linear_attention-delta"],
]
LEFT_OUT = {
    "linear": "its exceptions have their own test",
    "linear_fp8": "linear's exceptions",
    "gated_mlp": "linear's exceptions",
    "qkv_projection": "linear's exceptions",
    **dict.fromkeys(
        ("lora_linear", "lora_gated_mlp", "lora_qkv_projection"), "linear's exceptions"
    ),
    "fused_linear_log_probs": "cuBLAS",
    "moe": "its exceptions have their own test",
    "fused_linear_cross_entropy": "cuBLAS",
    "fused_linear_jsd": "cuBLAS",
    "jsd": "one result for the whole batch",
    "kv_cache_append": "only copies",
    "qwen2vl_mrope": "rope's kernel",
    "silu_and_mul_nvfp4": "bit-exact to its specification",
    "dequantize_nvfp4": "bit-exact to its specification",
}
UNREDUCED = {"reduction": "none"}
OTHERS = [
    *(
        case.but("unreduced", options=UNREDUCED)
        if op in ("cross_entropy", "kl_div", "tvd")
        else case
        for op, case in FIRST.items()
        if op not in (*LEFT_OUT, "attention", "linear_attention")
    ),
    *(NAMED[f"attention-{name}"] for name in ("prefill", "hopper")),
    *(NAMED[f"linear_attention-{name}"] for name in ("delta-128", "delta-decode", "mamba", "rwkv")),
    *(NAMED[f"group_norm-{name}"] for name in ("cluster", "split")),
]


def assert_same_in_batches(case, target, batches):
    values = case.values(BF16)
    shared = FOR_ALL_SAMPLES | FOR_ALL_SAMPLES_OF.get(case.op, set())

    def first_sample(batch):
        arrays = {
            name: target.put(v if name in shared or not v.ndim else v[np.arange(batch) % len(v)])
            for name, v in values.items()
        }
        return [target.get(r[:1]) for r in as_tuple(function(case.op)(**arrays, **case.options))]

    alone = first_sample(1)
    for batch in batches:
        assert_same_bits(first_sample(batch), alone)


@NEEDS_X86
@pytest.mark.parametrize("case", SIZED_BY_THE_CARD, ids=str)
def test_on_an_emulated_card_that_nine_samples_fill(case, monkeypatch, forget_programs):
    monkeypatch.setattr(Emulator, "multiprocessors", 16)
    with emulating(case.arch):
        assert_same_in_batches(case, TARGETS["emulator"], [9])


@pytest.mark.parametrize("case", SIZED_BY_THE_CARD + OTHERS, ids=str)
def test_on_the_host(case):
    assert_same_in_batches(case, TARGETS["numpy"], [3])


@pytest.mark.gpu
@pytest.mark.parametrize("case", SIZED_BY_THE_CARD + OTHERS, ids=str)
def test_on_a_gpu(case):
    assert_same_in_batches(case, TARGETS["cupy"], [3, 40, 300])
