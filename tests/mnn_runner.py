"""Converts an ONNX file of `LlmExporter` nodes and runs it in MNN: `python mnn_runner.py FOLDER`.

FOLDER holds model.onnx and inputs.npz, and gets outputs.npz. This is a program of its own because
MNN can crash on teardown. It uses the native converter: `MNN.tools` and the `mnnconvert` command
install a logging package and send telemetry.
"""

import json
import os
import sys

import _tools
import MNN
import numpy as np

RUNTIME_TYPES = {"FusedAttention": "Attention", "FusedLinearAttention": "LinearAttention"}


def convert(kind, source, *arguments):
    _tools.mnnconvert(["", "-f", kind, "--modelFile", source, *arguments])


def rewrite(op):
    """What MNN's exporter does to a node that its converter left opaque."""
    kind, kept = RUNTIME_TYPES[op["main"]["type"]], {}
    for attribute in op["main"]["attr"]:
        key, value = attribute["key"], attribute.get("s", attribute.get("i", 0))
        if key not in ("name", "output_dim"):
            kept[key] = bool(value) if key in ("kv_cache", "use_qk_l2norm") else value
    op.update(type=kind, main_type=kind + "Param", main=kept)


def main():
    os.chdir(sys.argv[1])
    convert("ONNX", "model.onnx", "--MNNModel", "opaque.mnn", "--allowCustomOp")
    convert("MNN", "opaque.mnn", "--JsonFile", "opaque.json")
    with open("opaque.json") as file:
        graph = json.load(file)
    for op in graph["oplists"]:
        if op["type"] == "Extra":
            rewrite(op)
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
