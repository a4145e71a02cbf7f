"""Both routes of torch.onnx.export write MNN's nodes, and MNN runs them."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from corekernels.adapters import mnn
from corekernels.runtime import execute

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
both_routes = pytest.mark.parametrize("dynamo", [False, True], ids=["legacy", "dynamo"])


def export(model, inputs, outputs, dynamo, folder):
    """Export with a dynamic length, which is each input's second axis if that has size 5."""
    axes = {name: {1: "tokens"} if x.shape[1:2] == (5,) else {} for name, x in inputs.items()}
    dynamic = {"dynamic_axes": axes | {name: {1: "tokens"} for name in outputs}}
    torch.onnx.export(
        model.eval(),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=outputs,
        dynamo=dynamo,
        verbose=False,
        **({"dynamic_shapes": tuple(axes.values())} if dynamo else dynamic | {"opset_version": 15}),
    )
    return onnx.load(folder / "model.onnx")


class Block(torch.nn.Module):
    """All five modules, with one cache shared and only one of two weights bound."""

    def __init__(self):
        super().__init__()
        self.project = mnn.FakeLinear(24, 32, True, "/q").bind(torch.randn(32, 24), torch.randn(32))
        self.norm, self.rope = torch.nn.RMSNorm(8, 0.25), mnn.FusedRoPE(4, "/rope")
        self.owner = mnn.FusedAttention(32, True, "/owner", 0, -1, 8, 2.5)
        self.sharer = mnn.FusedAttention(32, True, "/sharer", 1, 0)
        self.experts = mnn.MoE(6, 2, 3)
        fold = True, torch.tensor([-1.0, -0.5]), [0, 2]
        self.mixer = mnn.FusedLinearAttention(
            "/mixer", "gated_delta_rule", 1, 2, 4, 12, True, *fold
        )

    def forward(self, x, key, cos, sin, mask, weights, ids, gate, beta, taps):
        q, k = self.rope(self.project(x).view(1, -1, 4, 8), key, cos, sin, self.norm)
        first, second = self.owner(q, k, key, mask), self.sharer(q, k, key, None)
        routed = self.experts(first, weights, ids)
        return routed, self.mixer(second.transpose(1, 2), gate, beta, taps)


def block_inputs():
    shapes = {"x": (24,), "key": (2, 8), "cos": (1, 4), "sin": (1, 4), "mask": None}
    shapes |= {"weights": (2,), "ids": (2,), "gate": (2,), "beta": (2,)}
    inputs = {n: torch.rand(1, 5, *s) if s else torch.zeros(()) for n, s in shapes.items()}
    return inputs | {"ids": inputs["ids"].long(), "taps": torch.randn(32, 1, 3)}


def attention_node(name, index, shared, **later):
    attributes = {"output_dim": 32, "kv_cache": 1, "name": name, "layer_index": index, **later}
    return "FusedAttention", attributes | {"kv_shared_layer_index": shared}, [[1, None, 32]]


NODES = [
    (
        "FakeLinear",
        {"in_features": 24, "out_features": 32, "has_bias": 1, "name": b"/q"},
        [[1, None, 32]],
    ),
    (
        "FusedRoPE",
        {"rope_cut_head_dim": 4, "q_norm_eps": 0.25, "k_norm_eps": 0.0}
        | {"q_norm": 1, "k_norm": 0, "name": b"/rope"},
        [[1, None, 4, 8], [1, None, 2, 8]],
    ),
    attention_node(b"/owner", 0, -1, head_dim=8, softcap=2.5),
    attention_node(b"/sharer", 1, 0),
    ("MoE", {"num_experts": 6, "top_k": 2, "layer_id": 3}, [[1, None, 32]]),
    (
        "FusedLinearAttention",
        {"name": b"/mixer", "attn_type": b"gated_delta_rule", "num_k_heads": 1, "num_v_heads": 2}
        | {"head_k_dim": 4, "head_v_dim": 12, "use_qk_l2norm": 1}
        | {"gate_fold": 1, "gate_coef": [-1.0, -0.5], "gate_bias": [0.0, 2.0]},
        [[1, None, 2, 12]],
    ),
]


@both_routes
def test_every_node_is_exact_and_nothing_runs(dynamo, tmp_path, monkeypatch, forget_programs):
    block, inputs = Block(), block_inputs()
    block.owner(torch.randn(1, 3, 4, 8), *torch.randn(2, 1, 3, 2, 8), None)
    forget_programs()
    monkeypatch.setattr(execute, "_new_program", None)  # any op that ran would fail

    model = export(block, inputs, ["routed", "mixed"], dynamo, tmp_path)

    graph = model.graph
    onnx.checker.check_model(model)
    assert {entry.domain: entry.version for entry in model.opset_import}["LlmExporter"] == 1
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    nodes = [node for node in graph.node if node.domain == "LlmExporter"]
    for node, (kind, attributes, shapes) in zip(nodes, NODES, strict=True):
        found = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        assert (node.op_type, found) == (kind, attributes)
        assert all(type(found[name]) is type(attributes[name]) for name in found)
        for name, shape in zip(node.output, shapes, strict=True):
            assert types[name].elem_type == onnx.TensorProto.FLOAT
            batch, *rest = (size.dim_value or None for size in types[name].shape.dim)
            assert [batch or 1, *rest] == shape, kind  # the legacy route loses it in a view

    constants = {t.name: t for t in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    constants = {name: onnx.numpy_helper.to_array(t) for name, t in constants.items()}
    project, rope, owner, sharer, experts, mixer = nodes
    assert project.input == ["x"] and rope.input[1:4] == ["key", "cos", "sin"]
    assert [constants[name].tolist() for name in rope.input[4:]] == [[1] * 8, []]
    assert owner.input == [*rope.output, "key", "mask"]
    assert sharer.input[:3] == owner.input[:3] and constants[sharer.input[3]].tolist() == 0
    assert experts.input == [*owner.output, "weights", "ids"]
    assert mixer.input[1:] == ["gate", "beta", "taps"]
    assert max(value.size for value in constants.values()) == 8, "a bound weight was exported"
    assert block.owner.cache.lengths.tolist() == [3] and block.mixer.conv_state is None


class Mixer(torch.nn.Module):
    """Calls the class of the node, without a module."""

    def __init__(self, attn_type):
        super().__init__()
        self.attributes = "/mixer", attn_type, 1, 1, 4, 4, False

    def forward(self, qkv, gate, taps):
        return mnn.FusedLinearAttentionOp.apply(
            qkv.transpose(1, 2), gate, gate, taps, *self.attributes
        )


MIXER_INPUTS = {
    "qkv": torch.ones(1, 5, 12),
    "gate": torch.ones(1, 5, 1),
    "taps": torch.ones(12, 1, 2),
}


@both_routes
def test_a_recurrence_that_mnn_lacks_exports_with_a_warning(dynamo, tmp_path):
    with pytest.warns(UserWarning, match="MNN's runtime has no attn_type 'gla'"):
        model = export(Mixer("gla"), MIXER_INPUTS, ["y"], dynamo, tmp_path)
    assert model.graph.node[-1].op_type == "FusedLinearAttention"


@pytest.mark.parametrize(
    ("dynamo", "attn_type", "changed", "message"),
    [  # the routes share their checks
        (False, "lstm", {}, "attn_type must be"),
        (False, "gla", {"gate": torch.ones(1, 5, 1, 4)}, "to be exported, gate must have shape"),
        (True, "short_conv", {}, r"conv_weight must have shape \(4, 1, taps\)"),
    ],
)
def test_what_the_node_cannot_hold_is_refused(dynamo, tmp_path, attn_type, changed, message):
    with pytest.raises((ValueError, torch.onnx.OnnxExporterError), match=message):
        export(Mixer(attn_type), MIXER_INPUTS | changed, ["y"], dynamo, tmp_path)


class Hybrid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = {"/q.weight": torch.randn(64, 24) / 5, "/q.bias": torch.randn(64)}
        self.weights["/v.weight"] = torch.randn(32, 24) / 5
        self.q = mnn.FakeLinear(24, 64, True, "/q").bind(*list(self.weights.values())[:2])
        self.v = mnn.FakeLinear(24, 32, False, "/v").bind(self.weights["/v.weight"])
        self.norm, self.rope = torch.nn.RMSNorm(16, 0.25), mnn.FusedRoPE(8, 4, 2, 16, "/rope")
        torch.nn.init.uniform_(self.norm.weight)
        self.attention = mnn.FusedAttention(64, False, "/attention", head_dim=16)
        self.mixer = mnn.FusedLinearAttention("/mixer", "gated_delta_rule", 1, 2, 16, 16, True)
        self.taps = torch.nn.Parameter(torch.randn(64, 1, 4))

    def forward(self, x, key, cos, sin, gate, beta):
        query, key = self.rope(self.q(x).view(1, -1, 4, 16), key, cos, sin, self.norm)
        attended = self.attention(query, key, self.v(x).view(1, -1, 2, 16), None)
        return attended, self.mixer(attended.transpose(1, 2), -gate, beta, self.taps)


@both_routes
@pytest.mark.skipif(importlib.util.find_spec("MNN") is None, reason="needs the package mnn")
def test_mnn_computes_what_the_modules_do_at_another_length(dynamo, tmp_path):
    def inputs(tokens):
        shapes = {"x": (24,), "key": (2, 16), "cos": (1, 8), "sin": (1, 8)}
        shapes |= {"gate": (2,), "beta": (2,)}
        return {name: torch.rand(1, tokens, *shape) for name, shape in shapes.items()}

    torch.manual_seed(0)
    model, longer, names = Hybrid(), inputs(9), ["attended", "mixed"]
    export(model, inputs(5), names, dynamo, tmp_path)
    np.savez(tmp_path / "inputs.npz", **longer)
    np.savez(tmp_path / "weights.npz", **model.weights)

    runner = Path(__file__).with_name("mnn_runner.py")
    subprocess.run([sys.executable, runner, tmp_path], check=True)

    found = np.load(tmp_path / "outputs.npz")
    for name, ours in zip(names, model(**longer), strict=True):
        np.testing.assert_allclose(found[name], ours.detach(), rtol=1e-5, atol=1e-5)
