"""Stands in for ATC, and holds its arguments to ATC's documentation. Its "OM" is the gears and the ONNX model."""

import argparse
import json
import struct
import sys
from pathlib import Path

import onnx

# From Huawei's list of supported ONNX operators, those that a language model might use. Loop and Scan are not in it.
LISTED = """Abs Add Cast Clip Concat Constant Conv CumSum Div Einsum Equal Erf Exp Expand Gather GatherElements Gemm
Identity If Log MatMul Max Min Mul Neg Pad Pow Range Reciprocal ReduceMax ReduceMean ReduceSum Relu Reshape
ScatterND Shape Sigmoid Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Trilu Unsqueeze Where"""

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("model", "output", "soc_version", "input_shape", "dynamic_dims"):
    parser.add_argument(f"--{flag}", required=True)
parser.add_argument("--framework", required=True, choices=["5"])
parser.add_argument("--input_format", required=True, choices=["ND"])
parser.add_argument("--precision_mode_v2", choices=["fp16", "origin", "mixed_float16"])
flags = parser.parse_args()

print("ATC start working now, please wait for a moment.")
Path("fusion_result.json").write_text("{}")
if flags.soc_version not in ("Ascend310P3", "Ascend910B4"):
    sys.exit(f"E10055: \x1b[31mThe operation is not supported. Reason: soc_version {flags.soc_version} is invalid")

for tensor in onnx.load(flags.model, load_external_data=False).graph.initializer:
    assert all(entry.value == "0" for entry in tensor.external_data if entry.key == "offset"), "it counts pages"
model = onnx.load(flags.model)
assert 11 <= model.opset_import[0].version <= 16, "Clip and ReduceMean are listed only for these"
assert {node.op_type for node in model.graph.node} <= set(LISTED.split())
inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
vectors = {value.name for value in inferred if len(value.type.tensor_type.shape.dim) == 1}
assert not vectors & {node.input[0] for node in model.graph.node if node.op_type == "Slice"}, "it slices no vector"
shapes = {name: json.loads(f"[{shape}]") for name, shape in (item.split(":") for item in flags.input_shape.split(";"))}
assert list(shapes) == [value.name for value in model.graph.input]
assert all(len(shape) <= 4 for shape in shapes.values()), "the format ND has at most four axes"
gears = []
for gear in flags.dynamic_dims.split(";"):
    lengths = map(int, gear.split(","))
    gears.append([[next(lengths) if length == -1 else length for length in shape] for shape in shapes.values()])
    assert next(lengths, None) is None
assert 2 <= len(gears) == len(set(map(str, gears))) <= 100

body = json.dumps(gears).encode() + b"\n" + model.SerializeToString()
Path(f"{flags.output}_linux_x86_64.om").write_bytes(struct.pack("<4sI176xQ64x", b"IMOD", 256, len(body)) + body)
