"""TRL's trainers, patched and not."""

import pytest
import tokenizers
import torch
import transformers

from corekernels.adapters.transformers import patch, unpatch
from tests.models import VOCABULARY, assert_same, batch, build, recorded_ops, watched_packing

trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))

TIMES = ("runtime", "per_second", "time", "flos")


def words(*numbers):
    return "".join(f" w{3 + 7 * n % 90}" for n in numbers)


def tokenizer():
    vocabulary = {f"w{n}": n for n in range(VOCABULARY)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w1"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, pad_token="w0", eos_token=" w2"
    )


PROMPTS = [words(*range(n, 2 * n + 2)) for n in range(8)]
ANSWERS = [words(*range(20 + n, 22 + n + n % 5)) for n in range(9)]


def trainer_of(kind, folder, lora=False, patched=False, **settings):
    columns, model, more = {"prompt": PROMPTS}, build("qwen3", vocab_size=VOCABULARY + 1), {}
    if kind == "SFT":
        columns["completion"] = ANSWERS[:8]
    elif kind == "DPO":
        columns |= {"chosen": ANSWERS[:8], "rejected": ANSWERS[1:]}
        more["ref_model"] = None if lora else build("qwen3", vocab_size=VOCABULARY + 1)
    else:
        more["reward_funcs"] = lambda completions, **_: [
            float(sum(map(ord, c)) % 7) for c in completions
        ]
        settings |= {"num_generations": 2, "max_completion_length": 5, "temperature": 0.8}
    if lora:
        more["peft_config"] = peft.LoraConfig(
            r=4, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    if patched:
        patch(model)
    settings |= {"max_steps": 3, "per_device_train_batch_size": 4, "logging_steps": 1}
    settings = {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "bf16": False} | settings
    arguments = getattr(trl, kind + "Config")(
        folder, save_strategy="no", disable_tqdm=True, report_to=[], **settings
    )
    data = datasets.Dataset.from_dict(columns)
    return getattr(trl, kind + "Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer(), **more
    )


def trained(trainer):
    trainer.train()
    logs = enumerate(trainer.state.log_history)
    numbers = {f"{at} {n}": v for at, log in logs for n, v in log.items() if not n.endswith(TIMES)}
    return {n: torch.tensor(float(v)) for n, v in numbers.items()}, trainer.model.state_dict()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SFT", {}),
        ("SFT", {"lora": True, "gradient_checkpointing": False}),
        ("SFT", {"packing": True, "max_length": 24}),
        ("SFT", {"padding_free": True, "max_length": None}),
        ("DPO", {}),
        ("DPO", {"lora": True}),
        ("GRPO", {"lora": True, "beta": 0.1}),
    ],
    ids=str,
)
def test_weights_and_logged_metrics_are_the_stock_trainers(kind, settings, tmp_path):
    expected_logs, expected = trained(trainer_of(kind, tmp_path, **settings))
    trainer = trainer_of(kind, tmp_path, **settings)
    report = patch(trainer)
    assert len(report.fused["log-probabilities"]) == 1 + (kind == "DPO" and not settings)
    with recorded_ops() as ran, watched_packing() as pack:
        logs, found = trained(trainer)
    assert pack.called == ("max_length" not in settings)
    assert ran.count("fused_linear_log_probs_backward") == 3 and "attention_backward" in ran
    torch.testing.assert_close(logs, expected_logs, rtol=1e-3, atol=1e-4)
    assert_same(found, expected, 1e-3)


def test_a_model_patched_before_the_trainer_and_unpatched_after(tmp_path):
    expected = trained(trainer_of("SFT", tmp_path))[1]
    trainer = trainer_of("SFT", tmp_path, patched=True)
    assert "log-probabilities" in patch(trainer).fused
    assert_same(trained(trainer)[1], expected, 1e-3)
    unpatch(trainer)
    with recorded_ops() as ran:
        trainer.train()
    assert not ran


def test_in_mixed_precision_the_reference_has_the_policys_head(tmp_path):
    trainer = trainer_of("DPO", tmp_path, bf16=True)
    trainer.evaluate(trainer.train_dataset)  # which wraps the policy's forward too
    assert len(patch(trainer).fused["log-probabilities"]) == 2
    with recorded_ops() as ran:
        first = trained(trainer)[0]
    assert ran.count("fused_linear_log_probs") == 2 * 3
    assert first["0 rewards/chosen"] == first["0 rewards/rejected"] == 0


def test_the_models_of_model_init_are_patched(tmp_path):
    settings = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    data = [{name: t[0] for name, t in batch().items()}]
    trainer = transformers.Trainer(model_init=lambda: build(), args=settings, train_dataset=data)
    for change, fused in ((patch, True), (unpatch, False)):
        change(trainer)
        with recorded_ops() as ran:
            trainer.train()
        assert ("block" in ran) == fused


def test_a_changed_private_function_runs_stock(tmp_path, monkeypatch):
    stock = trl.trainer.utils._ChunkedLogProbFunction

    class Changed:
        def apply(x, *args):
            return stock.apply(2 * x, *args)

    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Changed)
    trainer = trainer_of("SFT", tmp_path)
    assert "has changed" in patch(trainer).left["log-probabilities"][""]
    with recorded_ops() as ran:
        trainer.train()
    assert "block" in ran and "fused_linear_log_probs" not in ran
