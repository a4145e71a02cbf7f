"""A patched Hugging Face model against the same model unpatched."""

import copy
import gc
import inspect
import io
import pydoc_data.topics

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama as llama

from corekernels.adapters.torch.optim import AdamW
from corekernels.adapters.transformers import patch, unpatch
from tests.models import (
    FAMILIES,
    IMAGE_TOKEN,
    assert_same,
    batch,
    build,
    compare,
    recorded_ops,
    step,
    twins,
)

every_family = pytest.mark.parametrize("family", [*FAMILIES, "gemma3"])
every_family_and_some_on_a_gpu = pytest.mark.parametrize(
    ("family", "device"),
    [(family, "cpu") for family in [*FAMILIES, "gemma3"]]
    + [pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in ("qwen3", "gemma2")],
)
PARTS = {"norms", "RoPE", "MLP", "residual adds", "masks", "loss", "recomputed inputs"}
PARTS |= {"attention", "padding"}
FUSED_LOSS = "fused_linear_cross_entropy"


@every_family
def test_every_part_is_fused_and_changes_no_gradient(family, device):
    model, inputs = build(family, device), batch(device)
    expected = step(model, inputs)
    report = patch(model)
    assert set(report.fused) == PARTS
    assert set(report.left) <= {"vision tower"}

    with recorded_ops() as ran:
        assert_same(step(model, inputs), expected)

    # One weight for q, k and v, or biases in the MLP, take the row kernels.
    heads = ("rope", "rope_backward") if family == "phi3" else ("qkv_projection",)
    mlp = ("swiglu", "_gated_replay") if family in ("phi3", "llama") else ("gated_mlp",)
    for op in (*heads, *mlp):
        assert ran.count(op) == 2, op
    assert ran.count("block_backward") == {"phi3": 0, "gemma3": 4}.get(family, 2)
    assert ran.count(FUSED_LOSS) == 1
    assert ran.count("attention_backward") == 2 * (family != "gemma3")  # which makes its own masks


@every_family_and_some_on_a_gpu
@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
def test_in_16_bits_it_is_as_near_float32_as_the_stock_model(family, precision, device):
    (patched, stock), inputs = twins(family, device), batch(device)
    autocast = torch.bfloat16 if precision == "autocast" else None
    if autocast is None:
        patched.bfloat16(), stock.bfloat16()
    exact = step(copy.deepcopy(stock).float(), inputs)
    found, expected = step(patched, inputs, autocast), step(stock, inputs, autocast)

    assert {n: t.dtype for n, t in found.items()} == {n: t.dtype for n, t in expected.items()}
    for name, want in exact.items():
        ours, theirs = ((t[name] - want).norm() for t in (found, expected))
        assert ours <= 2.5 * theirs + 2**-8 * want.norm(), name


@pytest.mark.parametrize("family", ["qwen2_vl", "gemma3"])
def test_images_train_the_vision_tower_as_before(family):
    inputs = batch(rows=1)
    inputs["input_ids"][0, 1:5] = IMAGE_TOKEN
    kinds = (inputs["input_ids"] == IMAGE_TOKEN).int()
    if family == "gemma3":
        inputs |= {"pixel_values": torch.randn(1, 3, 8, 8), "token_type_ids": kinds}
    else:
        inputs |= {"pixel_values": torch.randn(16, 24), "mm_token_type_ids": kinds}
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    assert {"qkv_projection", FUSED_LOSS} <= set(compare(*twins(family), inputs))


def test_packed_sequences_and_shifted_labels(device):
    ids = batch(device, rows=1)["input_ids"]
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=device)
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    inputs["labels"] = ids.masked_fill(positions == 0, -100)
    patched, stock = twins("llama", device)
    compare(patched, stock, inputs)
    compare(patched, stock, inputs | {"shift_labels": ids.flip(1), "ignore_index": int(ids[0, 2])})
    compare(patched, stock, inputs | {"labels": ids[:, :4], "logits_to_keep": 4})


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_step_without_mask_or_positions_reads_nothing_on_the_host(family, device):
    (patched, stock), ids = twins(family, device), batch(device)["input_ids"]
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    compare(patched, stock, inputs)

    def reads(model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            model(**inputs)
        return sum(event.name == "aten::is_nonzero" for event in profile.events())

    assert reads(patched) == 0 < reads(stock)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_still_runs_each_layer_twice(reentrant, device):
    patched, stock = twins("phi3", device, resid_pdrop=0.2)
    for model in (patched, stock):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert compare(patched, stock, batch(device)).count("rope") == 4


def test_backward_keeps_neither_norm_outputs_nor_the_gated_product():
    def kept_bytes(model):
        storages = {}

        def pack(t):
            storages[t.untyped_storage().data_ptr()] = t.untyped_storage()
            return t.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
            model(input_ids=ids, labels=ids)
        return sum(storage.nbytes() for storage in storages.values())

    model, ids = twins()[0], torch.randint(10, (8, 16))  # a block pads each array to 512 bytes
    recomputing = kept_bytes(model)
    for module in model.model.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda *_: None)
    layers, tokens, hidden, inner = 2, 128, 32, 48
    assert kept_bytes(model) - recomputing == 4 * layers * tokens * (2 * hidden + inner)


@pytest.mark.parametrize(("tied", "bias"), [(True, False), (True, True), (False, False)])
def test_an_embedding_with_repeated_and_padding_ids(tied, bias, device):
    settings = {"num_key_value_heads": 1, "attention_bias": bias, "tie_word_embeddings": tied}
    patched, stock = twins("llama", device, **settings)
    ids = torch.tensor([[5, 0, 5, 95, 7, 5, 0, 7]], device=device)
    compare(patched, stock, {"input_ids": ids, "labels": ids})
    rows = patched(input_ids=ids, labels=ids, output_hidden_states=True).hidden_states[0]
    assert rows.grad_fn.name() == "_EmbedBackward"

    def unusual_gradient(model):
        output = model(input_ids=ids, labels=ids, output_hidden_states=True)
        output.hidden_states[1].square().sum().backward(retain_graph=True)
        output.loss.backward(retain_graph=True)
        output.loss.backward()
        return {name: p.grad for name, p in model.named_parameters()}

    assert_same(unusual_gradient(patched), unusual_gradient(stock))


def test_some_weights_frozen_and_some_wider_than_the_rest():
    patched, stock = twins("qwen3")
    for model in (patched, stock):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("v_proj" in name or "layers.1.mlp.up" in name)
    compare(patched, stock, batch())
    x = torch.randn(3, 32).bfloat16()
    torch.testing.assert_close(patched.model.norm(x), stock.model.norm(x), rtol=0, atol=0)


def train(model, folder, device, optimizer=None, **settings):
    pytest.importorskip("accelerate")
    rows = batch(rows=8)
    data = [{name: t[i] for name, t in rows.items()} for i in range(8)]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=2,
        optim="sgd",
        learning_rate=0.5,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=device == "cpu",
        **settings,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, optimizer_cls_and_kwargs=optimizer
    )
    losses = {"train": trainer.train().training_loss, "eval": trainer.evaluate()["eval_loss"]}
    return trainer, {**model.state_dict(), **{n: torch.tensor(x) for n, x in losses.items()}}


def test_trainer_with_accumulation_and_checkpointing(tmp_path, device):
    patched, stock = twins("llama", device)
    with recorded_ops() as ran:
        trainer, found = train(patched, tmp_path, device, gradient_checkpointing=True)
    reference, expected = train(stock, tmp_path, device)
    assert_same(found, expected)
    assert ran.count(FUSED_LOSS) == 4 + 1

    patch(patched, logits="eval")
    found, expected = (t.predict(t.eval_dataset).predictions for t in (trainer, reference))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_unpatch_works_inside_the_wrapper_that_mixed_precision_adds(tmp_path, device):
    model = twins("llama", device)[0]
    train(model, tmp_path, device, bf16=True)
    unpatch(model)
    with recorded_ops() as ran:
        assert model(**batch(device)).logits is not None
    assert ran == []
    assert set(patch(model).fused) == PARTS
    assert model(**batch(device)).logits is None


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("head", ["frozen", "lora", "saved"])
def test_lora(head, patch_first, device):
    peft = pytest.importorskip("peft")

    def adapted(model):
        targets = ["q_proj", "v_proj", "up_proj", "down_proj"] + ["lm_head"] * (head == "lora")
        saved = ["lm_head"] if head == "saved" else None
        config = peft.LoraConfig(
            "CAUSAL_LM", r=2, target_modules=targets, modules_to_save=saved, init_lora_weights=False
        )
        torch.manual_seed(0)
        return peft.get_peft_model(model, config)

    patched, stock = build("granite", device), adapted(build("granite", device))
    if patch_first:
        patch(patched)
    patched = adapted(patched)
    if not patch_first:
        patch(patched)
    ran = compare(patched, stock, batch(device))

    assert {"lora_gated_mlp", "cross_entropy" if head == "lora" else FUSED_LOSS} <= set(ran)
    assert ("lm_head is a peft" in str(patch(patched))) == (head == "lora")


def test_compiles_whole_with_our_operators(device):
    torch.compiler.reset()
    patched, stock = twins("gemma2", device)
    patched.compile(fullgraph=True, backend="aot_eager")
    ran = compare(patched, stock, batch(device) | {"use_cache": False})
    assert {"rms_norm", "fused_add_rms_norm", "rope", FUSED_LOSS} <= set(ran)


@every_family_and_some_on_a_gpu
def test_generate_gives_the_same_tokens(family, device):
    prompt = {"input_ids": batch(device)["input_ids"], "max_new_tokens": 4, "do_sample": False}
    found, expected = (model.eval().generate(**prompt) for model in twins(family, device))
    assert torch.equal(found, expected)


def test_logits_and_metrics_come_on_request(device):
    (patched, stock), inputs = twins("gemma2", device), batch(device)
    expected = stock(**inputs, output_hidden_states=True)
    labels = inputs["labels"][:, 1:]
    best = expected.logits[:, :-1].argmax(-1)
    with torch.no_grad(), recorded_ops() as ran:
        found = patched.eval()(**inputs, return_token_accuracy=True, return_predicted_tokens=True)
    assert found.logits is None and FUSED_LOSS in ran
    assert torch.equal(found.predicted_tokens[:, :-1], best.masked_fill(labels < 0, -1))
    torch.testing.assert_close(found.token_accuracy, (best == labels).sum() / (labels >= 0).sum())

    found = patched(**inputs, return_logits=True, output_hidden_states=True)
    for name in ("loss", "logits", "hidden_states"):
        torch.testing.assert_close(found[name], expected[name], rtol=1e-4, atol=1e-4)
    loss, logits, *_ = patched(**inputs, return_dict=False)
    assert logits is None and torch.allclose(loss, expected.loss)
    with pytest.raises(ValueError, match="return_token_accuracy needs labels"):
        patched(inputs["input_ids"], return_token_accuracy=True)

    assert "loss" in patch(patched.train(), logits="always").left
    assert "cross_entropy" in compare(patched, stock, inputs)
    assert patched(**inputs).logits.shape == expected.logits.shape
    with pytest.raises(ValueError, match="patch: logits must be one of"):
        patch(patched, logits=True)


def test_the_loss_keeps_to_the_scratch_that_it_is_given():
    patched, stock = twins()
    patch(patched, max_scratch_bytes=4 * 96 * 5)
    compare(patched, stock, batch())
    patch(patched, max_scratch_bytes=100)
    with pytest.raises(ValueError, match="max_scratch_bytes must be at least 384, one row"):
        patched(**batch())
    for bad, error in ((0, ValueError), ("1 GiB", TypeError), (1.5, TypeError)):
        with pytest.raises(error, match="patch: max_scratch_bytes must be"):
            patch(patched, max_scratch_bytes=bad)


def test_only_that_instance_changes_and_unpatch_restores_it(tmp_path):
    model, other = build(), build()
    shared = [llama, nn.Linear, *{type(m) for m in model.modules()}]
    before = [dict(vars(item)) for item in shared]
    attributes = [set(vars(m)) for m in model.modules()]
    signature, generator = inspect.signature(model.forward), torch.get_rng_state()

    assert str(patch(model)) == str(patch(model))
    assert [dict(vars(item)) for item in shared] == before
    assert inspect.signature(model.forward) == signature
    assert torch.equal(torch.get_rng_state(), generator)
    assert list(model.state_dict()) == list(other.state_dict())

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    unpatch(model)
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert compare(model, other, batch()) == compare(loaded, other, batch()) == []


def test_copies_run_their_own_weights():
    patched, stock = twins()
    stream = io.BytesIO()
    torch.save(patched, stream)
    unpickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    copied = copy.deepcopy(patched)
    replica = patched.model.norm._replicate_for_data_parallel()
    replica.weight = torch.zeros(32)
    assert not replica(torch.ones(32)).any()

    nn.init.zeros_(patched.lm_head.weight)
    assert FUSED_LOSS in compare(copied, stock, batch())
    compare(unpickled, stock, batch())
    assert set(patch(unpickled).fused) == PARTS


@pytest.mark.parametrize(
    "name",
    ["lm_head"]
    + [
        f"model.layers.0.{part}"
        for part in ("input_layernorm", "post_attention_layernorm", "self_attn.k_proj")
    ]
    + [f"model.layers.0.mlp{part}" for part in ("", ".act_fn", ".down_proj")],
)
def test_a_hook_added_later_is_not_bypassed(name):
    models = twins()
    for model in models:
        model.get_submodule(name).register_forward_hook(lambda module, args, y: 2 * y)
    compare(*models, batch())
    assert patch(models[0]).left


def test_trainer_predicts_with_logits_and_takes_our_optimizer(tmp_path):
    (patched, stock), settings = twins(), {"lr": 0.01, "eps": 0.01}
    ours, found = train(patched, tmp_path, "cpu", (AdamW, settings))
    theirs, expected = train(stock, tmp_path, "cpu", (torch.optim.AdamW, settings))
    assert_same(found, expected, 1e-4)
    logits = [trainer.predict(trainer.eval_dataset).predictions for trainer in (ours, theirs)]
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3)
    assert patched(**batch()).logits is None
    assert patched(**batch(), skip_logits=False).logits.shape == (2, 9, 96)


def test_mistral_3_has_its_rope_fused():
    text = build("mistral").config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"model_type": "pixtral", "num_attention_heads": 2, "head_dim": 8, "image_size": 28}
    config = transformers.Mistral3Config(vision_config=vision, text_config=text)
    stock = transformers.Mistral3ForConditionalGeneration(config)
    assert "RoPE" in patch(patched := copy.deepcopy(stock)).fused
    assert "qkv_projection" in compare(patched, stock, batch())


class _Stretched(llama.LlamaRotaryEmbedding):
    def forward(self, *args, **kwargs):
        return [table * torch.linspace(1, 2, 8) for table in super().forward(*args, **kwargs)]


def _own_forward(model):
    model.model.norm.forward = torch.sin


@pytest.mark.parametrize(
    ("part", "reason", "change"),
    [
        ("MLP", "GELU, is not", lambda m: setattr(m.model.layers[0].mlp, "act_fn", nn.GELU())),
        ("RoPE", "_Stretched", lambda m: setattr(m.model, "rotary_emb", _Stretched(m.config))),
        (
            "loss",
            "own loss",
            lambda m: setattr(m, "loss_function", lambda logits, **_: logits.std()),
        ),
        ("norms", "replaced this module's forward", _own_forward),
        ("norms", "float64", nn.Module.double),
    ],
)
def test_what_is_not_stock_is_left_with_a_reason(part, reason, change):
    patched, stock = build(), build()
    change(patched), change(stock)
    assert reason in next(iter(patch(patched).left[part].values()))
    compare(patched, stock, batch())


@pytest.mark.parametrize(
    ("part", "owner", "old", "new"),
    [
        ("norms", "LlamaRMSNorm", "self.weight *", "self.weight.abs() *"),
        ("MLP", "LlamaMLP", "* self.up_proj", "+ self.up_proj"),
        ("residual adds", "LlamaDecoderLayer", "residual +", "residual * self.hidden_size +"),
        ("loss", "LlamaForCausalLM", "logits=logits, labels", "logits=logits.abs(), labels"),
        ("RoPE", "LlamaAttention", "apply_rotary_pos_emb(", "(lambda q, k, *_: (q, k))("),
    ],
)
def test_a_version_that_computes_something_else_is_left(part, owner, old, new, monkeypatch):
    source = inspect.getsource(inspect.unwrap(getattr(llama, owner).forward))
    scope = {}
    exec("if True:\n" + source[source.index("    def ") :].replace(old, new), vars(llama), scope)
    forward = transformers.utils.can_return_tuple if part == "loss" else lambda f: f
    monkeypatch.setattr(getattr(llama, owner), "forward", forward(scope["forward"]))
    patched, stock = build(), build()
    report = patch(patched)
    assert part in report.left and part not in report.fused
    compare(patched, stock, batch())


def test_an_unknown_family_is_left_whole():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8)
    with pytest.warns(UserWarning, match="patch: fused nothing in GPT2LMHeadModel"):
        report = patch(transformers.GPT2LMHeadModel(config))
    assert not report.fused and "found none" in str(report)
    with pytest.raises(TypeError, match=r"patch: model must be a torch\.nn\.Module, got str"):
        patch("meta-llama/Llama-3.2-1B")


def test_a_step_leaves_no_tensor_to_the_cycle_collector():
    model, inputs = twins()[0], batch()
    step(model, inputs)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step(model, inputs)
        gc.collect()
        assert not [item for item in gc.garbage if type(item) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_pretrained_checkpoint_on_real_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{name} can't be downloaded")
    ids = tokenizer(pydoc_data.topics.topics["assert"], return_tensors="pt").input_ids[:, :48]
    inputs, prompt = {"input_ids": ids, "labels": ids}, {"max_new_tokens": 5, "do_sample": False}
    # Over this many classes, torch's float32 loss on the CPU is less exact than the fused one.
    stock_loss = model.loss_function
    model.loss_function = lambda logits, labels, **_: nn.functional.cross_entropy(
        logits[0, :-1].double(), labels[0, 1:]
    ).float()
    expected, tokens = step(model, inputs), model.generate(ids, **prompt)
    model.loss_function = stock_loss

    assert not patch(model).left
    assert_same(step(model, inputs), expected, 5e-4)  # thirty layers of float32 sums
    assert expected["loss"] < 4  # it has learnt English: a guess would cost 10.8
    assert torch.equal(model.generate(ids, **prompt), tokens)
