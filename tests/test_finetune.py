"""`corekernels.models` and `corekernels finetune`, against transformers and PEFT."""

import datetime
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import torch

from corekernels import models
from corekernels.__main__ import main
from corekernels.models import _run, _saving, _training
from corekernels.models._arrays import array_library, on_host
from corekernels.models._data import Data
from tests.test_generate import seeded

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

WORDS = ["?", "<end>", "user", "assistant", *"abcdefghé"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant {% endif %}"
LINES = [json.dumps({"text": " ".join("abcdefgh"[n % 5 : n % 7 + 3] * 3)}) for n in range(40)]
GOLDEN = pathlib.Path(__file__).parent / "golden/finetuned-v1"


def with_tokenizer(folder):
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "?")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<end>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    seeded("llama3", folder := tmp_path_factory.mktemp("base"))
    (folder / "data.jsonl").write_text("\n".join(LINES))
    return with_tokenizer(folder)


def finetune(base, out, *options, data=None, device="cpu"):
    given = [base, data or base / "data.jsonl", "--out", out, "--device", device, *options]
    return main(["finetune", *map(str, given)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def resume_state(folder):
    tensors, state = _saving.read_state(folder)
    return {name: tensor.tobytes() for name, tensor in tensors.items()}, state


@pytest.mark.parametrize(
    ("name", "recompute"), [("llama3", 0), ("qwen3", 1), ("qwen2", 0), ("mistral", 1)]
)
def test_loss_and_accumulated_gradients_are_transformers(name, recompute, tmp_path, device):
    stock, xp = seeded(name, tmp_path), array_library(device)
    model, gradients = models.Model(*models.load(tmp_path), xp, "float32", recompute=recompute), {}
    tokens, offsets, loss = (
        np.random.default_rng(0).integers(0, 9, (2, 25)),
        np.array([0, 9, 25]),
        0,
    )
    for row in tokens:
        targets = np.where(np.isin(np.arange(25), offsets - 1), -100, np.roll(row, -1))
        loss += float(model.loss(models.Batch(row, targets, offsets), gradients, 46))
    documents = [torch.tensor(part)[None] for row in tokens for part in np.split(row, [9])]
    expected = sum(stock(d, labels=d, num_items_in_batch=46).loss for d in documents)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for key, parameter in stock.named_parameters():
        bound = 1e-4 * max(parameter.grad.abs().max().item(), 1e-3)
        np.testing.assert_allclose(on_host(gradients[key]), parameter.grad, 0, bound, err_msg=key)


def test_the_loss_curve_follows_transformers(base):
    config, weights = models.load(base)
    settings = _training.Settings("float32", learning_rate=1e-3, warmup=3, weight_decay=0.1)
    trainer = _training.Trainer(models.Model(config, weights, np, "float32"), settings)
    stock = transformers.AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.AdamW(stock.parameters(), weight_decay=0.1)
    batches = Data(base / "data.jsonl", base, config, 64, 0).batches(64, 0)
    for step, (batch, _) in zip(range(1, 13), batches, strict=False):
        positions = torch.cat([torch.arange(n) for n in np.diff(batch.offsets)])[None]
        logits = stock(
            torch.tensor(batch.tokens)[None], position_ids=positions, use_cache=False
        ).logits
        loss = torch.nn.functional.cross_entropy(logits[0], torch.tensor(batch.targets).long())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = settings.rate(step)
        optimizer.step(), optimizer.zero_grad()
        assert trainer.take_step([batch]) == pytest.approx(loss.item(), rel=1e-3)


def test_a_batch_of_prompts_generates_as_each_alone(base, device):
    decoder = models.Decoder(*models.load(base), array_library(device), "float32", 20, batch=3)
    prompts, sampling = [[5, 6, 7, 8], [9], [4, 4]], models.Sampling(0.8, top_k=20, seed=3)
    together = np.array(list(decoder.generate_batch(prompts, 6, sampling))).T.tolist()
    for n, prompt in enumerate(prompts):
        assert list(decoder.generate(prompt, 6, sampling._replace(seed=3 + n))) == together[n]
    assert list(decoder.generate(prompts[0], 6)) != together[0]


@pytest.mark.parametrize("lora", [(), ("--lora", 2)])
def test_the_folder_loads_elsewhere_and_resumes_to_the_bit(lora, base, tmp_path, device, capsys):
    options = ("--lr", 0.003, "--batch-tokens", 64, "--accumulate", 2, *lora)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert finetune(base, whole, "--steps", 9, *options, device=device) == 0
    before, after = (
        float(line.split("held-out loss ")[1][:6]) for line in capsys.readouterr().out.splitlines()
    )
    assert after < before
    assert finetune(base, broken, "--steps", 4, "--recompute", *options, device=device) == 0
    assert finetune(base, broken, "--steps", 9, "--resume", device=device) == 0
    assert resume_state(broken) == resume_state(whole)

    stock = transformers.AutoModelForCausalLM.from_pretrained(
        base if lora else whole, dtype=torch.float32
    )
    stock = peft.PeftModel.from_pretrained(stock, whole, torch_device="cpu") if lora else stock
    decoder = models.Decoder(*models.load(whole), np, "float32", 9)
    next(decoder.generate([4, 5, 6], 1))
    np.testing.assert_allclose(
        decoder.logits, stock(torch.tensor([[4, 5, 6]])).logits[0, -1].detach(), 1e-4, 1e-4
    )
    assert main(["generate", str(whole), "a b", "--top-p", "0.9", "--max-new-tokens", "3"]) == 0


def test_generate_takes_the_template_of_an_adapter_and_notes_a_penalty(base, tmp_path, capsys):
    base, out = shutil.copytree(base, tmp_path / "base"), tmp_path / "out"
    assert finetune(base, out, "--steps", 1, "--lora", 1) == 0
    (base / "tokenizer_config.json").write_text("{}")
    (out / "generation_config.json").write_text('{"repetition_penalty": 1.1, "num_beams": 1}')
    assert main(["generate", str(out), "a", "--chat", "--max-new-tokens=1", "--device=cpu"]) == 0
    assert "repetition_penalty" in (said := capsys.readouterr().err) and "num_beams" not in said
    (out / "tokenizer_config.json").replace(base / "tokenizer_config.json")
    assert main(["generate", str(out), "a", "--chat", "--max-new-tokens=1", "--device=cpu"]) == 0


def test_a_resume_file_of_version_1_opens(tmp_path):
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    base, run = tmp_path / "base", tmp_path / "run"
    before = _saving.read_state(run)[0]
    assert finetune(base, run, "--steps", 3, "--resume") == 0
    after, state = _saving.read_state(run)
    assert state["step"] == 3 and after.keys() == before.keys()
    assert finetune(base, tmp_path / "whole", "--steps", 3, "--lora", 1, "--batch-tokens", 32) == 0
    for name, expected in _saving.read_state(tmp_path / "whole")[0].items():
        np.testing.assert_allclose(after[name], expected, 1e-2, 1e-3 * abs(expected).max())


def test_ctrl_c_saves_first(base, tmp_path, monkeypatch):
    step = _training.Trainer.take_step

    def interrupted(self, batches):
        if self.step == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return step(self, batches)

    monkeypatch.setattr(_training.Trainer, "take_step", interrupted)
    assert finetune(base, tmp_path, "--steps", 5) == 130
    assert _saving.read_state(tmp_path)[1]["step"] == 2


def test_nothing_spoils_the_last_save(base, tmp_path, monkeypatch, capsys):
    def refused(*options, **more):
        assert finetune(base, out, "--steps", 4, *options, **more) == 1
        assert contents(out) == saved
        return capsys.readouterr().err

    out = tmp_path / "out"
    assert finetune(base, out, "--steps", 1) == 0
    saved, write = contents(out), safetensors.numpy.save_file
    assert "pass --resume" in refused()
    assert "--seed was 0" in refused("--resume", "--seed", 1)
    (other := tmp_path / "other.txt").write_text("a b c d")
    assert "is not what the run to resume" in refused("--resume", data=other)
    assert "NaN or infinite" in refused("--overwrite", "--lr", 1e38, "--warmup", 0)

    def filling(tensors, path, metadata):
        write(tensors, path, metadata)
        if path.name == _saving.RESUME:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(safetensors.numpy, "save_file", filling)
        assert "No space left" in refused("--resume")
    assert finetune(base, out, "--steps", 1, "--overwrite", "--lora", 1) == 0
    assert "model.safetensors" not in contents(out)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_that_also_ends_the_reader_of_the_output_saves(number, base, tmp_path):
    options = [base / "data.jsonl", "--out", tmp_path, "--device=cpu", "--steps=99999"]
    script = "from signal import *; signal(SIGHUP, SIG_DFL)"  # the tests may run under nohup
    script += "; from corekernels.__main__ import main; main()"
    with subprocess.Popen(
        [sys.executable, "-c", script, "finetune", base, *options, "--save-every=99999"],
        cwd=GOLDEN.parents[2],
        env=os.environ | {"TQDM_MININTERVAL": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as run:
        said = b""
        while b"tokens/s" not in said:
            said += run.stdout.read(1) or pytest.fail(said.decode())
        run.stdout.close()
        run.send_signal(number)
    assert _saving.read_state(tmp_path)[1]["step"] > 0


def test_a_save_leaves_the_files_of_the_user(base, tmp_path):
    own = dict.fromkeys(("tokenizer_corpus.jsonl", "model-step2.safetensors"), b"mine")
    edited = dict.fromkeys(("chat_template.jinja", "generation_config.json", "config.json"), b"{}")
    for files, options in ((own, ("--overwrite", "--lora", 1)), (own | edited, ("--resume",))):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        assert finetune(base, tmp_path, "--steps", len(files), *options) == 0
        assert files.items() <= contents(tmp_path).items()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_folder_takes_one_run_at_a_time(base, tmp_path, monkeypatch, capsys):
    def another_starts(self, steps, save_every):
        monkeypatch.undo()
        return finetune(base, self.out, "--steps", 1)

    monkeypatch.setattr(_run.Run, "train", another_starts)
    assert finetune(base, tmp_path / "out") and not contents(tmp_path / "out")
    assert "another run is writing" in capsys.readouterr().err


def test_resuming_keeps_the_first_day_and_refuses_another_config(
    base, tmp_path, monkeypatch, capsys
):
    base, out, data = (
        shutil.copytree(base, tmp_path / "base"),
        tmp_path / "out",
        tmp_path / "c.jsonl",
    )
    (base / "chat_template.jinja").write_text("{{ 'a ' * strftime_now('%d') | int }}" + TEMPLATE)
    turns = [{"role": role, "content": "b"} for role in ("user", "assistant")]
    data.write_text(json.dumps({"messages": turns}))
    assert finetune(base, out, "--steps", 1, "--cosine", 11, data=data) == 0
    tomorrow = datetime.date.today() + datetime.timedelta(1)
    monkeypatch.setattr(_run, "_today", tomorrow.isoformat)
    assert finetune(base, out, "--steps", 12, "--resume", "--lr", 2e-5, data=data) == 0
    assert "later steps learn nothing" in capsys.readouterr().err
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert finetune(base, out, "--steps", 13, "--resume", data=data) == 1
    assert "is not what the run to resume" in capsys.readouterr().err


def test_a_stored_copy_of_a_tied_head_stays_tied(base, tmp_path):
    config, weights = models.load(base)
    both = shutil.copytree(base, tmp_path / "both")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    safetensors.numpy.save_file(weights, both / "model.safetensors")
    assert config.tied and "lm_head.weight" not in models.load(both)[1]
    assert finetune(base, tmp_path / "plain", "--steps", 2) == 0
    for options in (("--steps", 1), ("--steps", 2, "--resume")):
        assert finetune(both, tmp_path / "out", *options) == 0
    assert resume_state(tmp_path / "out")[0] == resume_state(tmp_path / "plain")[0]


@pytest.mark.parametrize(
    "setting",
    [{"init_lora_weights": "pissa"}, {"layer_replication": [[0, 1]]}, {"arrow_config": {"k": 1}}],
)
def test_an_adapter_that_is_more_than_its_factors_is_refused(setting, base, tmp_path):
    assert finetune(base, tmp_path, "--steps", 1, "--lora", 1) == 0
    peft.LoraConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    models.load(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises(models.CheckpointError, match=next(iter(setting))):
        models.load(tmp_path)


def read(base, path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    data = Data(path, base, models.load(base)[0], 64, 0)
    return " ".join(WORDS[t] if t >= 0 else WORDS[~t].upper() for t in data.tokens)


def test_only_answers_count(base, tmp_path):
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate("abcd")]
    for record, expected in (
        ({"text": "a b"}, "a b <end>"),
        ({"prompt": "a b", "completion": " c"}, "A B c <end>"),
        (
            {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]], "tools": None},
            "USER A <END> ASSISTANT B <END> USER C <END> ASSISTANT d <end>",
        ),
        ({"messages": turns}, "USER A <END> ASSISTANT b <end> USER C <END> ASSISTANT d <end>"),
        (
            {"prompt": turns[:3], "completion": turns[3:]},
            "USER A <END> ASSISTANT B <END> USER C <END> ASSISTANT d <end>",
        ),
    ):
        assert read(base, tmp_path / "data.jsonl", json.dumps(record)) == expected


def test_answers_are_found_where_a_template_treats_the_last_turn_apart(base, tmp_path):
    moving = """{% for m in messages if m.role != 'system' %}
    {% if m.role == 'user' and loop.revindex < 3 %}h {% endif %}{{ m.role }} {{ m.content }} g
    {% endfor %}{{ 'assistant' if add_generation_prompt else eos_token }}"""
    base, data = shutil.copytree(base, tmp_path / "base"), tmp_path / "data.jsonl"
    named = [{"name": "rag", "template": ""}, {"name": "default", "template": moving}]
    (base / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<end>"}}))
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate("abcd")]
    found = read(base, data, json.dumps({"messages": turns}))
    assert found == "USER A G ASSISTANT b g H USER C G ASSISTANT d g <end>"
    with pytest.raises(ValueError, match="leaves out the 'system' message"):
        read(base, data, json.dumps({"messages": [{"role": "system", "content": "e"}, *turns]}))


def test_a_start_token_in_the_text_is_not_doubled(base, tmp_path):
    base = shutil.copytree(base, tmp_path / "base")
    made = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    made.post_processor = tokenizers.processors.TemplateProcessing("h $A", None, [("h", 11)])
    made.save(str(base / "tokenizer.json"))
    (base / "special_tokens_map.json").write_text(json.dumps({"bos_token": "h"}))
    for text in ("a b", "h a b"):
        assert read(base, tmp_path / "data.jsonl", json.dumps({"text": text})) == "h a b <end>"


def test_json_lines_under_another_suffix_are_refused(base, tmp_path):
    with pytest.raises(ValueError, match="looks like JSON Lines"):
        read(base, tmp_path / "data.txt", '\n{"id": 1, "text": "a"}\n')


def test_tools_reach_the_template_or_are_refused(base, tmp_path):
    turns = [{"role": "user", "content": "a", "tool_calls": None}]
    turns += [{"role": "assistant", "content": None, "tool_calls": ["b", "c"]}]
    record = {"messages": turns, "tools": ["d"], "chat_template_kwargs": {"mood": "e"}}
    for key, given in (("tools", record), ("tool_calls", {"messages": turns})):
        with pytest.raises(ValueError, match=f'line 1: the chat template has no place for "{key}"'):
            read(base, tmp_path / "data.jsonl", json.dumps(given))
    calling = TEMPLATE.replace("<end>", "{{ m.tool_calls | join(' ') }} <end>")
    knowing = shutil.copytree(base, tmp_path / "knowing")
    (knowing / "chat_template.jinja").write_text("{{ mood }} {{ (tools or []) | join }} " + calling)
    found = read(knowing, tmp_path / "data.jsonl", json.dumps(record))
    assert found == "E D USER A <END> ASSISTANT b c <end>"


def test_an_adapter_loads_by_its_name_on_the_hub(base, tmp_path, monkeypatch):
    def download(name, allow_patterns):
        for path in (path for each in allow_patterns for path in (tmp_path / "out").glob(each)):
            shutil.copy(path, tmp_path)
        return tmp_path

    assert finetune(base, tmp_path / "out", "--steps", 2, "--lora", 1) == 0
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    np.testing.assert_equal(models.load("some/adapter")[1], models.load(tmp_path / "out")[1])


@pytest.mark.parametrize("name", ["data.JSONL", "data.txt"])
def test_files_as_people_save_them(name, base, tmp_path):
    clean = '{"text": "a é"}\n{"text": "b c"}\n' if "JSON" in name else "a é\nb c\n"
    expected = read(base, tmp_path / name, clean)
    for saved in (
        "\ufeff" + clean,
        clean.replace("\n", "\r\n\r\n"),
        clean.rstrip(),
        clean.replace("é", "e\u0301"),
    ):
        assert read(base, tmp_path / name, saved) == expected
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        with pytest.raises(ValueError, match="line 1: this is not UTF-8"):
            read(base, tmp_path / name, clean.encode(encoding))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a"', "one JSON object"),
        ("[1]", "not an array"),
        ("{}", 'it needs "text"'),
        ('{"text": 1}', "must be a string"),
        ('{"completion": "a"}', "two strings"),
        ('{"messages": [{"role": "user", "content": "a"}], "tools": "a"}', "must be a list"),
        ('{"messages": [{"role": "User", "content": "a"}]}', "lower-case word"),
        ('{"messages": [{"role": "user"}]}', "list of messages"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no answer"),
    ],
)
def test_a_bad_line_is_named_before_training(line, cause, base, tmp_path, capsys):
    (data := tmp_path / "bad.jsonl").write_text(f"{LINES[0]}\n\n{line}\n")
    assert finetune(base, tmp_path / "out", data=data) == 1
    assert "bad.jsonl, line 3: " in (said := capsys.readouterr().err) and cause in said
    assert not (tmp_path / "out").exists()
