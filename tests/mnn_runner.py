"""Converts an ONNX file of `LlmExporter` nodes and runs it in MNN: `python mnn_runner.py FOLDER`.

FOLDER holds model.onnx and inputs.npz, and gets outputs.npz. If the model has a `FakeLinear`, it
also holds weights.npz, with "NAME.weight" and any "NAME.bias" for the layer's `name`.

This is a program of its own because MNN can crash on teardown. It uses the native converter:
`MNN.tools` and the `mnnconvert` command install a logging package and send telemetry.
"""

import json
import os
import sys

import _tools
import MNN
import numpy as np


def convert(kind, source, *arguments):
    _tools.mnnconvert(["", "-f", kind, "--modelFile", source, *arguments])


class Rewriter:
    """Replaces the nodes that MNN's converter left opaque by MNN's own ops."""

    def __init__(self, graph, weights):
        self.graph, self.weights, self.ops = graph, weights, []
        for op in graph["oplists"]:
            if op["type"] != "Extra":
                self.ops.append(op)
                continue
            kind = op["main"]["type"]
            if kind not in REWRITES:
                sys.exit(f"can't run a {kind} node, only {', '.join(REWRITES)}")
            # The JSON leaves out a value of 0.
            a = {x["key"]: x.get("s", x.get("i") or x.get("f") or 0) for x in op["main"]["attr"]}
            REWRITES[kind](self, a, op["inputIndexes"], op["outputIndexes"])
        graph.update(oplists=self.ops, tensorNumber=len(graph["tensorName"]))

    def add(self, kind, main_type, main, inputs=(), outputs=None):
        """Append an op, and return the index of its first output, which by default is new."""
        names = self.graph["tensorName"]
        if outputs is None:
            outputs = [len(names)]
            names.append(f"rewritten_{len(names)}")
        op = {"name": names[outputs[0]], "type": kind, "main_type": main_type, "main": main}
        self.ops.append(op | {"inputIndexes": list(inputs), "outputIndexes": outputs})
        return outputs[0]

    def weight(self, key, *shape):
        if key not in self.weights or self.weights[key].shape != shape:
            sys.exit(f"weights.npz must hold {key!r}, of shape {shape}")
        values = self.weights[key].astype("float32").ravel().tolist()
        blob = {"dims": shape, "dataFormat": "NCHW", "dataType": "DT_FLOAT", "float32s": values}
        return self.add("Const", "Blob", blob)

    def linear(self, a, inputs, outputs):
        weight = self.weight(a["name"] + ".weight", a["out_features"], a["in_features"])
        product = ("MatMul", "MatMul", {"transposeB": True}, [*inputs, weight])
        if not a["has_bias"]:
            return self.add(*product, outputs)
        terms = self.add(*product), self.weight(a["name"] + ".bias", a["out_features"])
        return self.add("BinaryOp", "BinaryOp", {"opType": "ADD"}, terms, outputs)

    def attention(self, a, inputs, outputs):
        if a.get("softcap"):
            sys.exit("MNN 3.6.1 has no softcap")
        main = {key: a[key] for key in ("layer_index", "kv_shared_layer_index")}
        main["kv_cache"] = bool(a["kv_cache"])
        self.add("Attention", "AttentionParam", main, inputs, outputs)

    def linear_attention(self, a, inputs, outputs):
        if a.get("gate_fold"):
            sys.exit("MNN 3.6.1 has no gate_fold")
        kept = ("attn_type", "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim")
        main = {key: a[key] for key in kept} | {"use_qk_l2norm": bool(a["use_qk_l2norm"])}
        self.add("LinearAttention", "LinearAttentionParam", main, inputs, outputs)

    def rope(self, a, inputs, outputs):
        sizes = ("rope_cut_head_dim", "num_head", "kv_num_head", "head_dim")
        if not all(key in a for key in sizes):
            sys.exit("FusedRoPE must be made with num_head, kv_num_head and head_dim")
        main, packed = {key: a[key] for key in sizes}, []
        for at, (norm, heads) in enumerate([("q_norm", "num_head"), ("k_norm", "kv_num_head")]):
            rows = {"dims": [-1, a[heads] * a["head_dim"], 1, 1], "dimType": "NCHW"}
            x = self.add("Reshape", "Reshape", rows, [inputs[at]])
            layouts = {"source": "NCHW", "dest": "NC4HW4"}
            packed.append(self.add("ConvertTensor", "TensorConvertInfo", layouts, [x]))
            if a[norm]:
                weight = next(op for op in self.ops if op["outputIndexes"] == [inputs[4 + at]])
                main[norm] = {"axis": [-1], "epsilon": a[norm + "_eps"], "useRMSNorm": True}
                main[norm]["gamma"] = weight["main"]["float32s"]
        self.add("RoPE", "RoPEParam", main, [*packed, *inputs[2:4]], outputs)


REWRITES = {
    "FakeLinear": Rewriter.linear,
    "FusedAttention": Rewriter.attention,
    "FusedLinearAttention": Rewriter.linear_attention,
    "FusedRoPE": Rewriter.rope,
}


def main():
    os.chdir(sys.argv[1])
    convert("ONNX", "model.onnx", "--MNNModel", "opaque.mnn", "--allowCustomOp")
    convert("MNN", "opaque.mnn", "--JsonFile", "opaque.json")
    with open("opaque.json") as file:
        graph = json.load(file)
    Rewriter(graph, dict(np.load("weights.npz")) if os.path.exists("weights.npz") else {})
    with open("model.json", "w") as file:
        json.dump(graph, file)
    convert("JSON", "model.json", "--MNNModel", "model.mnn")

    inputs, names = dict(np.load("inputs.npz")), graph["outputName"]
    module = MNN.nn.load_module_from_file(
        "model.mnn", list(inputs), names, rearrange=True, precision_mode=MNN.expr.PrecisionMode.High
    )
    found = module.forward([MNN.expr.const(x, list(x.shape)) for x in inputs.values()])
    np.savez("outputs.npz", **{name: y.read().copy() for name, y in zip(names, found, strict=True)})
    os._exit(0)


if __name__ == "__main__":
    main()
