"""The whole jobs' batches and scores, and when a stored result goes stale."""

import itertools
import os
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import corekernels as ck
from bench import fingerprint
from bench.benchmark import OURS
from bench.jobs import job as jobs
from bench.jobs.contenders import COMPILED, DEFAULTS, LIGER, STOCK, UNSLOTH, Stock, Unsloth
from bench.jobs.trainee import Trainee, kind_of
from bench.jobs.workloads import ragged
from bench.suites import BENCHMARKS
from corekernels.runtime.plan import Plan


def lengths_of(name, steps=200):
    return [n for _, n in itertools.islice(BENCHMARKS[name].workload.batches(), steps)]


def test_packed_rows_are_full_of_documents_of_the_stated_lengths():
    assert all(sum(n) == 8192 and min(n) >= 128 and max(n) <= 2048 for n in lengths_of("packed"))


def test_padded_batches_change_width_and_are_62_percent_real():
    lengths = lengths_of("padded")
    assert len({max(n) for n in lengths[:11]}) >= 10
    assert sum(map(sum, lengths)) / sum(8 * max(n) for n in lengths) == pytest.approx(
        0.62, abs=0.02
    )


SIZES = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 50}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def test_unsloth_starts_from_the_stock_models_weights_and_factors(monkeypatch):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))

    def with_other_factors(model, rank, lora_alpha, **_):
        torch.manual_seed(5)
        config = peft.LoraConfig(r=rank, lora_alpha=lora_alpha, target_modules="all-linear")
        return peft.get_peft_model(model, config)

    def load(folder, dtype, **_):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), None

    loader = SimpleNamespace(from_pretrained=load, get_peft_model=with_other_factors)
    monkeypatch.setitem(sys.modules, "unsloth", SimpleNamespace(FastLanguageModel=loader))
    workload = replace(BENCHMARKS["small_lora"].workload, sizes=SIZES)
    with mock.patch.dict(os.environ):
        models = [kind(workload).build(workload, "cpu")[1] for kind in (Unsloth, Stock)]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_ours_and_the_stock_model_train_on_the_same_weights_and_batches():
    workload = replace(BENCHMARKS["padded"].workload, sizes=SIZES, lengths=ragged(3, 8, 12, 0.8))
    ours, stock = (Trainee(workload, name, "cpu").train() for name in (OURS, STOCK))
    np.testing.assert_allclose(ours["losses"], stock["losses"], rtol=jobs.LOSS_TOLERANCE)
    assert len(ours["losses"]) == 11 and ours["operations"] == stock["operations"] > 0


def run(ms, loss=2.0):
    kernels = {"nvjet_tst": ms / 2, "cudnn_generated_sdpa": ms / 8, "ck_rms_norm": ms / 8}
    sizes = {"tokens": 1000, "operations": 989.4e9, "GiB": ms / 10, "seconds": 1}
    return {"ms": ms, "losses": [2.0, loss], "gradient norm": 1, "kernels": kernels, **sizes}


def test_unsloth_has_a_goal_of_its_own_and_is_no_baseline():
    runs = {OURS: run(100), LIGER: run(200), UNSLOTH: run(125)}
    goals = BENCHMARKS["lora"].score(runs, {}, "NVIDIA H200").goals
    found = {goal["what"]: goal["value"] for goal in goals}
    assert (found["time vs Liger"], found["vs Unsloth"]) == (0.5, 0.8)


def test_only_a_peer_can_be_the_best_one():
    assert (
        jobs.best_peer({OURS: 1, DEFAULTS: 2, "an old label": 2, COMPILED: 3, LIGER: 4}) == COMPILED
    )


def test_a_job_is_scored_against_the_fastest_peer_that_agrees_with_the_stock_model():
    runs = {OURS: run(100), LIGER: run(125), COMPILED: run(50, np.nan), STOCK: run(200)}
    result = BENCHMARKS["dense"].score(runs, {}, "NVIDIA H200")
    assert list(result.failed) == [COMPILED]
    assert result.goals[0] == {"what": "time vs Liger", "value": 0.8, "limit": 1 / 1.12}
    ours = {quantity: values[OURS] for quantity, values in result.figures.items()}
    assert (ours[jobs.TOKENS], ours[jobs.SHARE]) == pytest.approx((10000, 1))
    assert (ours["products, ms"], ours["attention, ms"], ours["idle, ms"]) == (50, 12.5, 25)
    assert kind_of("multi_tensor_apply_kernel<FusedAdamMathFunctor>") == "optimizer"


def test_a_job_whose_loss_is_off_has_no_score():
    with pytest.raises(ArithmeticError, match="off stock's loss"):
        BENCHMARKS["dense"].score({OURS: run(100, 2.01), STOCK: run(200)}, {}, "")


@pytest.mark.compiles
def test_a_result_goes_stale_with_its_machine_code_or_geometry_alone(tmp_path, monkeypatch):
    with fingerprint.recording() as calls:
        ck.swiglu(*np.ones((2, 4, 64), "float32"))
    before, launch = fingerprint.of(calls), Plan.launch

    def after(name, edit=lambda text: text, more_blocks=0):
        def changed(plan, kernel, blocks, *rest, **arguments):
            path = shutil.copy(kernel.path, tmp_path / name)
            path.write_text(edit(path.read_text()))
            return launch(
                plan, replace(kernel, path=path), blocks + more_blocks, *rest, **arguments
            )

        monkeypatch.setattr(Plan, "launch", changed)
        return fingerprint.of(calls)

    assert after("renamed.cu", lambda text: "// A comment.\n" + text) == before
    assert after("named.cu", lambda text: text + "constexpr int UNUSED = 3;") == before
    assert after("wider.cu", more_blocks=1) != before
    assert after("other.cu", lambda text: text.replace(".value", ".slope")) != before
