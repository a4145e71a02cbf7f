"""examples/generate.py against transformers."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from examples.checkpoint import CheckpointError, Config, locate, read_json, read_weights
from examples.decoder import Decoder
from examples.generate import array_library, as_chat, main, text_stream

transformers = pytest.importorskip("transformers")

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1100,  # two whole groups of logits and a ragged one
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "llama3": {"model_type": "llama", "rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True},
    "biased": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "qwen2": {"model_type": "qwen2"},
    "mistral": {"model_type": "mistral", "sliding_window": 6},
    "ministral": {
        "model_type": "mistral",
        "head_dim": 16,
        "sliding_window": 6,
        "layer_types": ["full_attention"] * 2,
    },
}


def seeded(name, folder, dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(SIZES | MODELS[name])))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float("norm" in key), 0.15)
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, max_shard_size="200KB")
    return model.float()


def load(folder, xp=np, dtype="float32", capacity=48):
    config = Config.parse(read_json(folder / "config.json"))
    return Decoder(config, read_weights(folder, config), xp, dtype, capacity)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        *((name, "float32", 1e-4) for name in MODELS),
        ("qwen3", "bfloat16", 0.15),
        ("biased", "float16", 0.02),
        ("mistral", "float16", 0.02),
    ],
)
def test_every_step_has_the_logits_of_transformers(name, dtype, tolerance, device, tmp_path):
    seeded(name, tmp_path, getattr(torch, dtype))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    decoder = load(tmp_path, array_library(device), dtype)

    for prompt in (list(range(5, 1100, 50)), [7]):  # the second replays the first one's graph
        tokens, logits = [], []
        for token in decoder.generate(prompt, 12):
            tokens.append(token)
            logits.append(
                (decoder.logits.get() if device == "cuda" else decoder.logits).astype("f")
            )

        with torch.no_grad():
            expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -12:]
        np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)
        assert tokens == np.argmax(logits, -1).tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2"}, "model_type = 'gemma2' is not supported"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type = 'yarn' is not supported"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "low_freq_factor must be"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"use_sliding_window": True}, "use_sliding_window = True is not supported"),
        ({"layer_types": ["sliding_attention"]}, "layer_types = 'sliding_attention' is not"),
        ({"quantization_config": {"bits": 4}}, "quantization_config = .* is not supported"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings = 'false' is not supported"),
        ({"hidden_size": "64"}, "hidden_size must be a positive integer, got '64'"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide 4"),
        ({"head_dim": 512}, "head_dim must be even and at most 256"),
        ({"intermediate_size": 64}, r"mlp.\w+.weight must have shape"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"model_type": "llama"}, "holds model.layers.0.self_attn.k_norm.weight"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(change, message, tmp_path):
    seeded("qwen3", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(read_json(tmp_path / "config.json") | change))
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_read(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES, indent=1), encoding, newline="\r\n")
    assert read_json(tmp_path / "config.json") == SIZES


@pytest.mark.parametrize("weight_map", [None, [], ["a"], {}, {"lm_head.weight": 1}])
def test_a_bad_index_is_refused(weight_map, tmp_path):
    seeded("qwen3", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CheckpointError, match="weight_map must map"):
        load(tmp_path)


def test_of_a_tensor_in_several_shards_the_index_decides(tmp_path):
    from safetensors.torch import load_file, save_file

    expected, name = seeded("qwen3", tmp_path).model.norm.weight.detach(), "model.norm.weight"
    for shard in list(tmp_path.glob("*.safetensors")):
        save_file({name: 0 * expected} | load_file(shard), shard.with_suffix(".new"))
        shard.with_suffix(".new").replace(shard)
    config = Config.parse(read_json(tmp_path / "config.json"))
    np.testing.assert_array_equal(read_weights(tmp_path, config)[name], expected)


@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        ("model.layers.0.mlp.up_proj.weight", np.nan, "float32"),
        ("lm_head.weight", np.nan, "bfloat16"),
        ("model.norm.weight", 6e4, "float16"),
    ],
)
def test_logits_that_are_not_finite_stop_generation(name, value, dtype, device, tmp_path):
    seeded("qwen3", tmp_path)
    config = Config.parse(read_json(tmp_path / "config.json"))
    weights = read_weights(tmp_path, config)
    weights[name] = weights.get(name, weights["model.embed_tokens.weight"]).copy()
    weights[name].flat[-1 if np.isnan(value) else slice(None)] = value
    decoder = Decoder(replace(config, tied=False), weights, array_library(device), dtype, 8)
    with pytest.raises(ValueError, match="logits of new token 1 are not finite"):
        next(decoder.generate([1, 2], 2))


def test_a_chat_template_may_mark_the_assistant_but_not_be_cut_short(tmp_path):
    template = "{{ messages[0].content }}\n{%- generation %}!{% endgeneration -%}\n ?"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    assert as_chat(tmp_path, "Hi") == "Hi!?"
    (tmp_path / "chat_template.jinja").write_text(template[:-12])
    with pytest.raises(CheckpointError, match="chat template is damaged"):
        as_chat(tmp_path, "Hi")


def test_bytes_that_are_no_text_do_not_end_the_stream():
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    pieces = map(text_stream(tokenizer, [256]), [10, 0xF0, 0x9F, 256, 0xC3, 0xA9])
    assert "".join(filter(None, pieces)) == "\n\ufffdaé"


def test_a_generation_that_another_has_replaced_raises(tmp_path):
    seeded("qwen3", tmp_path)
    decoder = load(tmp_path)
    first, second = decoder.generate([1], 3), decoder.generate([2], 3)
    next(first), next(second)
    with pytest.raises(RuntimeError, match="a later generation"):
        next(first)


def test_damaged_files_and_bad_prompts_are_refused(tmp_path):
    seeded("qwen3", tmp_path)
    for prompt, count in [([], 1), ([1100], 1), ([1], 48)]:
        with pytest.raises(ValueError, match=r"the prompt must|exceed the capacity"):
            next(load(tmp_path).generate(prompt, count))
    with pytest.raises(SystemExit, match=r"can't read .*tokenizer\.json"):
        main([str(tmp_path), "Hello"])
    shard = next(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=f"can't read .*{shard.name}"):
        load(tmp_path)


def test_a_pretrained_model_says_what_transformers_says_without_torch(device):
    from huggingface_hub import constants, try_to_load_from_cache

    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"
    if constants.HF_HUB_OFFLINE and not try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip("needs the Hugging Face hub")
    try:
        folder = locate(name)
    except CheckpointError as error:
        pytest.skip(str(error))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    prompt = inputs["input_ids"][0].tolist()
    expected = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, len(prompt) :]

    decoder = load(folder, array_library(device), capacity=len(prompt) + 16)
    assert list(decoder.generate(prompt, 16)) == expected.tolist()

    script = "import sys; sys.modules['torch'] = None; import examples.generate as g; g.main()"
    options = ["--chat", "--max-new-tokens=4", "--dtype=float32", f"--device={device}"]
    printed = subprocess.check_output(
        [sys.executable, "-c", script, folder, question, *options], cwd=Path(__file__).parents[1]
    )
    assert printed.decode().strip() == tokenizer.decode(expected[:4])
