"""A patched model's attention, on packed and padded batches, against the stock model's."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from corekernels import OutOfBoundsError
from corekernels.adapters.transformers import patch
from tests.families import tiny_twins
from tests.models import assert_same, batch, build, compare, recorded_ops, step, twins

MASKS = {
    "right": ["111111111", "111100000", "110000000"],
    "left": ["111111111", "000011111", "000000001"],
    "holes": ["110011011", "011100110", "100000001"],
    "an empty row": ["111111100", "000000000", "001111111"],
}


def padded(name, device="cpu", live_padding=False):
    inputs = batch(device, rows=3)
    mask = torch.tensor([list(map(int, row)) for row in MASKS[name]], device=device)
    ids = inputs["input_ids"]
    return inputs | {"attention_mask": mask, "labels": ids.where(live_padding | (mask > 0), -100)}


def rows_seen(model, inputs):
    """How many tokens a step keeps for backward."""
    sizes = set()

    def pack(t):
        sizes.add(t.shape[:2].numel() if t.ndim == 4 else 0)
        return t

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        model(**inputs)
    return max(sizes)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi3"])
@pytest.mark.parametrize("mask", MASKS)
def test_any_padding_gives_the_stock_loss_and_gradients(family, mask, device):
    patched, stock = twins(family, device)
    for live_padding in (False, True):
        assert "attention_backward" in compare(patched, stock, padded(mask, device, live_padding))


def test_only_real_tokens_are_run_unless_that_is_switched_off_or_would_show():
    (patched, stock), inputs = twins("qwen3"), padded("right")
    assert rows_seen(patched, inputs) == 15
    assert rows_seen(patched, inputs | {"return_logits": True}) == 27
    assert "unpad is False" in str(patch(patched, unpad=False))
    assert rows_seen(patched, inputs) == 27
    compare(patched, stock, inputs)
    with pytest.raises(TypeError, match="unpad must be True, False or None"):
        patch(patched, unpad="yes")


@pytest.mark.parametrize("mask", ["left", "holes"])
def test_what_is_returned_has_its_shape_back(mask):
    (patched, stock), inputs = twins("qwen3"), padded(mask)
    del inputs["labels"]
    inputs["output_hidden_states"], real = True, inputs["attention_mask"] > 0
    expected = stock(**inputs)
    torch.testing.assert_close(patched(**inputs).logits, expected.logits, rtol=1e-4, atol=1e-4)

    patch(patched, unpad=True)
    found = patched(**inputs)
    assert not found.logits[~real].any()
    caches = (out.past_key_values.layers[1].keys.transpose(1, 2) for out in (found, expected))
    for got, want in [*zip(found.hidden_states, expected.hidden_states, strict=True), caches]:
        torch.testing.assert_close(got[real], want[real], rtol=1e-4, atol=1e-4)


def test_given_positions_and_checkpointing():
    (patched, stock), inputs = twins("llama"), padded("left")
    inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    for model in (patched, stock):
        model.gradient_checkpointing_enable()
    assert compare(patched, stock, inputs).count("attention") == 4


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_documents_see_only_themselves(family, device):
    (patched, stock), ids = twins(family, device), batch(device)["input_ids"]
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 6, 0, 1]]).to(device)
    inputs = {"input_ids": ids, "labels": ids.where(positions > 0, -100), "position_ids": positions}
    assert "attention" in compare(patched, stock, inputs | {"use_cache": False})

    row = {name: x.flatten()[None] for name, x in inputs.items()}
    offsets = torch.tensor([0, 3, 9, 16, 18], dtype=torch.int32, device=device)
    collated = row | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    assert_same(step(patched, collated), step(stock, row | {"use_cache": False}))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_generate_from_padded_prompts(family, cache, device):
    inputs = padded("left", device) | {"max_new_tokens": 4, "do_sample": False}
    inputs |= {"cache_implementation": cache, "disable_compile": True}
    del inputs["labels"]
    patched, stock = twins(family, device)
    with recorded_ops() as ran:
        found = patched.eval().generate(**inputs)
    assert torch.equal(found, stock.eval().generate(**inputs))
    assert cache == "static" or ran.count("attention") == 8


@pytest.mark.parametrize(
    ("reason", "settings", "more"),
    [
        ("attention_dropout", {"attention_dropout": 0.5}, {}),
        ("output_attentions", {"attn_implementation": "eager"}, {"output_attentions": True}),
        ("not (batch, tokens)", {}, {"attention_mask": torch.ones(3, 1, 9, 9, dtype=torch.bool)}),
    ],
)
def test_what_we_cant_express_is_stock_and_reported(reason, settings, more):
    patched, stock = build(**settings), build(**settings)
    report = patch(patched)
    assert "attention" not in compare(patched, stock, padded("right") | more)
    assert reason in report.left["attention"]["model"]


class _MixesTokens(nn.Linear):
    def forward(self, x):
        return super().forward(x + x.roll(1, 1))


@pytest.mark.parametrize("hooked", [False, True])
def test_padding_stays_if_something_would_miss_it(hooked):
    models = twins("qwen3")
    for model in models:
        linear = model.model.layers[0].self_attn.o_proj
        if hooked:
            linear.register_forward_hook(lambda module, args, y: y - y.mean(1, keepdim=True))
        else:
            linear.__class__ = _MixesTokens
    compare(*models, padded("holes"))
    assert "padding" in patch(models[0]).left


@pytest.mark.parametrize("unpad", [None, True])
@pytest.mark.parametrize("kind", ["qwen2_vl", "llava"])
def test_a_multimodal_models_labels_reach_its_text_model(kind, unpad):
    patched, stock, _ = tiny_twins(kind)
    patch(patched, unpad=unpad)
    compare(patched, stock, padded("left"))
    compare(patched, stock, padded("holes", live_padding=True))


@pytest.mark.parametrize("how", ["skipped", "its own", "positional", "hooked"])
def test_a_loss_that_tells_the_stack_nothing_gets_every_position(how):
    models, inputs = twins("qwen3"), padded("left")
    report = patch(models[0], unpad=True, skip=["loss"] * (how == "skipped"))
    assert ("padding" in report.left) == (how == "skipped")
    for model in models:
        if how == "its own":
            model.loss_function = lambda logits, **_: logits.square().mean()
        if how == "hooked":
            model.model.register_forward_hook(lambda *_: None)
    args = [inputs.pop(name) for name in ("input_ids", "attention_mask") if how == "positional"]
    torch.testing.assert_close(*(model(*args, **inputs).loss for model in models))


@pytest.mark.parametrize("again", [False, True])
def test_padding_stays_under_a_mask_with_an_overlay(again):
    models = twins("gemma3_text")
    for model in models:
        model.config.use_bidirectional_attention = True
    if again:
        patch(models[0])
    compare(*models, padded("left"))


def test_a_stack_that_is_checkpointed_whole_runs_alike_twice():
    models = twins("qwen3", use_cache=False)
    for model in models:
        model.model = checkpoint_wrapper(model.model)
    compare(*models, padded("right"))


def test_padding_stays_in_a_dtype_that_the_ops_do_not_take():
    models = twins("qwen3")
    patch(models[0], unpad=True)
    assert not compare(*(model.double() for model in models), padded("holes"))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next"])
@pytest.mark.parametrize(("mask", "rows"), [("right", 15), ("left", 27), ("holes", 27)])
def test_a_hybrid_loses_the_padding_on_its_right(kind, mask, rows, device):
    patched, stock, report = tiny_twins(kind, device, use_cache=False)
    assert rows_seen(patched, padded(mask, device)) == rows
    assert ("padding" in report.left) == (mask != "right")
    for live_padding in (False, True):
        compare(patched, stock, padded(mask, device, live_padding))


def test_a_hybrid_keeps_its_padding_for_a_cache():
    (patched, stock, report), inputs = tiny_twins("qwen3_5_text"), padded("right")
    states = (m(**inputs).past_key_values.layers[0].recurrent_states[0] for m in (patched, stock))
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-5)
    assert "use_cache" in report.left["padding"]["model"]


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next"])
def test_a_hybrids_documents_are_kept_apart_by_their_offsets(kind, device):
    patched, stock, _ = tiny_twins(kind, device, use_cache=False)
    ids, positions = batch(device, rows=1)["input_ids"], torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]])
    packed = {"input_ids": ids, "position_ids": positions.to(device)}
    offsets = torch.tensor([0, 3, 9, 9], dtype=torch.int32, device=device)  # TRL adds empty ones
    apart = torch.cat([stock(input_ids=each).logits for each in ids.split([3, 6], 1)], 1)
    found = patched(**packed, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    torch.testing.assert_close(found, apart, rtol=1e-4, atol=1e-4)
    with pytest.warns(UserWarning, match="also pass cu_seq_lens_q"):
        compare(patched, stock, packed | {"labels": ids})


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_each_call_of_one_row_finds_its_own_documents(family, device):
    (patched, stock), ids = twins(family, device, use_cache=False), batch(device, 1)["input_ids"]
    for lengths, sizes in (([3, 6], {5}), ([1] * 9, {10}), ([9], set()), ([4, 1, 4], {5})):
        positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
        inputs = {"input_ids": ids, "position_ids": positions}
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t):
            logits = patched(**inputs).logits
        offsets = {len(t) for t in saved if t.ndim == 1 and t.dtype == torch.int64}
        assert offsets == sizes
        torch.testing.assert_close(logits, stock(**inputs).logits, rtol=1e-4, atol=1e-4)
        if max(lengths) > 1:  # or the gradients of q and k are 0, and give the bound no scale
            compare(patched, stock, inputs | {"labels": ids})


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
def test_a_packed_row_may_be_padded_beyond_its_offsets(kind):
    patched, ids = tiny_twins(kind, "cpu")[0], batch(rows=1)["input_ids"]
    inputs = {"input_ids": ids, "cu_seq_lens_q": torch.tensor([0, 2, 6]), "use_cache": False}
    inputs["position_ids"] = torch.tensor([[0, 1, 0, 1, 2, 3, 0, 0, 0]])
    alone = patched(ids[:, 2:6]).logits
    torch.testing.assert_close(patched(**inputs).logits[:, 2:6], alone, rtol=1e-4, atol=1e-4)
    with pytest.warns(UserWarning, match="ignores cu_seq_lens_q"):
        patched(**inputs, attention_mask=torch.arange(9)[None] < 6)
    with pytest.raises(OutOfBoundsError, match="got 25"):
        patched(**inputs | {"cu_seq_lens_q": torch.tensor([0, 2, 25])})


def test_logits_to_keep_may_pair_labels_with_other_positions():
    compare(*twins("qwen3"), batch() | {"logits_to_keep": torch.arange(9).flip(0)})


def test_the_mask_may_be_reused_before_backward():
    patched, inputs = twins("qwen3")[0], batch()
    mask = inputs["attention_mask"] = inputs["attention_mask"].bool()
    expected = step(patched, inputs := inputs | {"return_logits": True})["lm_head.weight"]
    loss = patched(**inputs).loss
    mask.fill_(True)
    found = torch.autograd.grad(0.5 * loss, [*patched.parameters()])[-1]
    torch.testing.assert_close(found, expected)


def test_a_hybrid_continues_the_cache_of_a_call_with_offsets():
    (patched, stock, _), ids = tiny_twins("qwen3_5_text"), batch(rows=1)["input_ids"]
    with torch.no_grad():
        first = patched(ids[:, :8], cu_seq_lens_q=torch.tensor([0, 8]), use_cache=True)
        found = patched(ids[:, 8:], past_key_values=first.past_key_values).logits
        torch.testing.assert_close(found, stock(ids).logits[:, 8:], rtol=1e-4, atol=1e-4)
