"""Every type of model that Liger patches, one that nobody knows, and Liger's ways in."""

import copy
import importlib.util
import inspect
import sys

import pytest
import torch
import transformers
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3_moe import modeling_qwen3_moe

from bench.suites import BENCHMARKS
from corekernels.adapters import liger
from corekernels.adapters.transformers import patch
from corekernels.adapters.transformers._patcher import PARTS
from tests.families import PAGE, TYPES, row, tiny, tiny_twins
from tests.models import batch, build, compare, recorded_ops, scrambled, step, twins

MOE = {"moe_backward", "moe_route_backward"}
HYBRID = {"linear_attention_backward", "causal_conv_backward", "gated_rms_norm_backward"}
WHOLLY_FUSED = dict.fromkeys(("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3"), MOE)
WHOLLY_FUSED |= {"qwen3_next": MOE | HYBRID, "qwen3_5_text": HYBRID, "qwen3_5_moe": MOE | HYBRID}


@pytest.mark.parametrize(
    ("kind", "device"),
    [(kind, "cpu") for kind in TYPES]
    + [pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in WHOLLY_FUSED],
)
def test_loss_and_gradients_are_the_stock_models(kind, device):
    patched, stock, report = tiny_twins(kind, device)
    inputs, left = batch(device), set(report.left)
    if device == "cpu":
        assert row(kind, patched, report) in PAGE.read_text(), "run python -m tests.families"
    ran = set(compare(patched, stock, inputs))
    if kind in WHOLLY_FUSED:
        assert left <= {"vision tower"}
        assert set(report.left) <= {"padding", "vision tower"}  # a hybrid's cache keeps it
        ran |= set(compare(patched, stock, inputs | {"attention_mask": None}))
        assert ran >= WHOLLY_FUSED[kind] | {"attention_backward", "fused_linear_cross_entropy"}


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "qwen3_next"])
def test_the_balancing_loss_checkpointing_and_generate(kind):
    *models, _ = tiny_twins(kind, output_router_logits=True, router_aux_loss_coef=0.5)
    for model in models:
        model.gradient_checkpointing_enable()
    assert compare(*models, batch()).count("moe") == 4
    options = {"max_new_tokens": 4, "do_sample": False, "output_router_logits": False}
    assert torch.equal(*(m.eval().generate(batch()["input_ids"], **options) for m in models))


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_text"])
def test_the_new_ops_compile(kind):
    patched, stock, _ = tiny_twins(kind, use_cache=False)
    patched.compile(backend="aot_eager")
    assert set(compare(patched, stock, batch())) >= {"fused_linear_cross_entropy"}


@pytest.mark.parametrize(
    ("kind", "settings", "fused"),
    [
        ("qwen3_moe", {"num_experts": 128, "norm_topk_prob": False}, True),
        ("qwen3_moe", {"num_experts": 128, "norm_topk_prob": True}, True),
        ("deepseek_v2", {"n_routed_experts": 64, "routed_scaling_factor": 16.0}, True),
        ("deepseek_v2", {"n_routed_experts": 64, "topk_method": "group_limited_greedy"}, False),
        ("deepseek_v3", {"n_routed_experts": 256}, True),
    ],
)
def test_a_router_of_real_size_gives_the_stock_weights(kind, settings, fused):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 1, "num_experts_per_tok": 8}
    *models, report = tiny_twins(kind, n_group=8, topk_group=7, **sizes, **settings)
    x = torch.randn(1, 500, 1024) / 4
    routed = (model.model.layers[1].mlp.gate(x) for model in models)
    spread = [torch.zeros_like(logits).scatter(1, ids, w) for logits, w, ids in routed]
    torch.testing.assert_close(*spread, rtol=1e-4, atol=1e-5)
    assert ("routers" in report.fused) == fused


def test_a_tuple_keeps_its_balancing_loss():
    patched, stock, _ = tiny_twins("qwen3_moe")
    inputs = batch() | {"output_router_logits": True, "return_dict": False}
    found, expected = patched(**inputs), stock(**inputs)
    torch.testing.assert_close(found[:2], expected[:2])
    assert found[2] is None and len(found) == len(expected)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_shared_expert_may_have_no_width():
    patched, stock, _ = tiny_twins("deepseek_v3", n_shared_experts=0)
    found, expected = step(patched, batch()), step(stock, batch())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_a_routers_setting_that_changes_later():
    *models, _ = tiny_twins("qwen3_moe")
    for model in models:
        model.model.layers[0].mlp.gate.top_k = 3
    assert compare(*models, batch()).count("moe_route") == 1


def novel(folder, monkeypatch, changes, family=modeling_qwen3):
    """A copy of a family's module, with some of its source replaced."""
    source = inspect.getsource(family).replace("from ...", "from transformers.")
    source = source.replace("transformers. import", "transformers import")
    source = source.replace("from .conf", f"from {family.__package__}.conf")
    for old, new in changes.items():
        assert old in source
        source = source.replace(old, new)
    (path := folder / "novel.py").write_text(source)
    home = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location("novel", path)
    )
    monkeypatch.setitem(sys.modules, "novel", home)
    spec.loader.exec_module(home)
    return home


def test_a_family_that_transformers_does_not_have(tmp_path, monkeypatch):
    changes = {"gate_proj": "w1", "up_proj": "w3", "variance_epsilon": "tiny"}
    home = novel(tmp_path, monkeypatch, changes)
    stock = scrambled(home.Qwen3ForCausalLM(build("qwen3").config))
    assert not patch(patched := copy.deepcopy(stock)).left
    assert compare(patched, stock, batch()).count("block") == 2


ROTATION = "= apply_rotary_pos_emb(query_states, key_states, cos, sin)\n"
LOSS = "            loss = self.loss_function("
DEVIATIONS = {
    "a scale by layer": {"scaling=self.scaling,": "scaling=self.scaling / (self.layer_idx + 1),"},
    "a stopped gradient": {"rsqrt(variance +": "rsqrt(variance.detach() +"},
    "a long sequence": {
        ROTATION: ROTATION + "        if input_shape[1] > 4: key_states = 2 * key_states\n"
    },
    "a keyword": {ROTATION: ROTATION + "        if kwargs.get('mute'): value_states *= 0\n"},
    "fewer logits": {LOSS: "            logits[..., 50:] = -9.0\n" + LOSS},
    "labels by id": {
        LOSS: "            labels = labels.masked_fill(input_ids > 50, -100)\n" + LOSS
    },
    "a clamped rotation": {"return q_embed, k_embed": "return q_embed.clamp(-2, 2), k_embed"},
}


@pytest.mark.parametrize("name", DEVIATIONS)
def test_what_a_small_trial_would_miss_is_followed_or_left(name, tmp_path, monkeypatch):
    home = novel(tmp_path, monkeypatch, DEVIATIONS[name])
    stock = scrambled(home.Qwen3ForCausalLM(build("qwen3").config))
    patch(patched := copy.deepcopy(stock))
    assert compare(patched, stock, batch() | {"mute": True})


def test_a_loss_over_some_of_the_logits_is_left(tmp_path, monkeypatch):
    cut = "            logits = logits[..., :90] if logits_to_keep == 0 else logits\n"
    home = novel(tmp_path, monkeypatch, {LOSS: cut + LOSS})
    report = patch(home.Qwen3ForCausalLM(build("qwen3").config))
    assert "only some of the logits" in report.left["loss"][""]


def test_an_activation_with_a_distant_clamp_is_left(tmp_path, monkeypatch):
    clamped = (
        "class Clamped(nn.Module):\n    def forward(self, x): return x.clamp(max=7) * x.sigmoid()\n"
    )
    changes = {
        "class Qwen3MLP(": clamped + "class Qwen3MLP(",
        "ACT2FN[config.hidden_act]": "Clamped()",
    }
    model = novel(tmp_path, monkeypatch, changes).Qwen3ForCausalLM(build("qwen3").config)
    assert "not plain SiLU" in str(patch(model))


def test_a_copied_mixture_of_experts_is_fused(tmp_path, monkeypatch):
    home = novel(tmp_path, monkeypatch, {}, modeling_qwen3_moe)
    assert not patch(home.Qwen3MoeForCausalLM(tiny("qwen3_moe").config)).left


def test_a_router_that_stops_autocast_keeps_float32_logits(tmp_path, monkeypatch):
    product = "router_logits = F.linear(hidden_states, self.weight)"
    exact = f"with torch.autocast('cpu', enabled=False): {product}"
    home = novel(tmp_path, monkeypatch, {product: exact}, modeling_qwen3_moe)
    stock = scrambled(home.Qwen3MoeTopKRouter(tiny("qwen3_moe").config))
    patched = copy.deepcopy(stock)
    assert "routers" in patch(patched).fused
    with torch.autocast("cpu", torch.bfloat16):
        x = torch.randn(5, 32)
        torch.testing.assert_close(patched(x), stock(x))


def test_a_family_that_rotates_the_end_of_each_head(tmp_path, monkeypatch):
    rotation = "({0} * cos) + (rotate_half({0}) * sin)"
    kept, turned = "{0}[..., : -cos.shape[-1]]", rotation.format("{0}[..., -cos.shape[-1] :]")
    changes = {rotation.format(x): f"torch.cat([{kept}, {turned}], -1)".format(x) for x in "qk"}
    stock = novel(tmp_path, monkeypatch, changes).Qwen3ForCausalLM(build("qwen3").config)
    stock.model.rotary_emb.inv_freq = stock.model.rotary_emb.inv_freq[:2]
    patched = copy.deepcopy(scrambled(stock))
    assert "RoPE" in patch(patched).fused
    compare(patched, stock, batch())


@pytest.mark.parametrize(
    ("part", "op"),
    [
        ("norms", "rms_norm"),
        ("RoPE", "rope"),
        ("MLP", "swiglu"),
        ("attention", "attention"),
        ("loss", "fused_linear_cross_entropy"),
        ("experts", "moe"),
        ("routers", "moe_route"),
        ("linear attention", "linear_attention"),
    ],
)
def test_each_part_can_be_skipped(part, op):
    patched, stock, _ = tiny_twins("qwen3_next")
    assert op in compare(patched, stock, batch())
    assert part not in patch(patched, skip=[part]).fused
    assert op not in compare(patched, stock, batch())


def test_skipping_everything_or_something_unknown():
    patched, stock = twins("qwen3")
    with pytest.warns(UserWarning, match="fused nothing"):
        patch(patched, skip=PARTS)
    assert not compare(patched, stock, batch())
    with pytest.raises(ValueError, match=r"patch: skip must name parts among .* got 'mlp'"):
        patch(patched, skip=["mlp"])


def test_ligers_ways_in(tmp_path, monkeypatch):
    def ops(model):
        with recorded_ops() as ran:
            step(model.train(), batch())
        return set(ran)

    build("qwen3").save_pretrained(tmp_path)
    model = liger.AutoLigerKernelForCausalLM.from_pretrained(tmp_path, swiglu=False)
    assert "fused_linear_cross_entropy" in ops(model) and not {"swiglu", "gated_mlp"} & ops(model)
    assert model.eval()(**batch()).logits is not None
    switches = {"cross_entropy": True, "fused_linear_cross_entropy": False, "unknown": 1}
    liger._apply_liger_kernel_to_instance(model, **switches)
    assert {"cross_entropy", "gated_mlp"} <= ops(model)
    with pytest.raises(ValueError, match="cannot both be True"):
        liger.apply_liger_kernel_to_qwen3(cross_entropy=True, model=model)

    monkeypatch.setattr(
        modeling_qwen3.Qwen3PreTrainedModel, "post_init", transformers.PreTrainedModel.post_init
    )
    liger.apply_liger_kernel_to_qwen3()
    later = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert {"block", "fused_linear_cross_entropy"} <= ops(later)
    assert not ops(build("llama"))


@pytest.mark.parametrize("name", ["dense", "lora", "small_lora", "moe", "hybrid"])
def test_the_probes_hold_at_real_sizes(name):
    with torch.device("meta"):
        model = BENCHMARKS[name].workload.cut().model()
    assert not patch(model).left
