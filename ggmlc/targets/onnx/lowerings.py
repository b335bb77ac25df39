"""How each op is written in standard ONNX."""

import math

import numpy as np
from onnx import TensorProto

from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.passes import decompose
from ggmlc.passes.made_ops import Exp, ExpertMatrices, Leading
from ggmlc.targets.onnx.builder import Builder
from ggmlc.targets.onnx.stacking import Split
from ggmlc.targets.table import HOST_OPS, PICTURE_OPS, RECURRENT_OPS, TOWER_OPS, Condition, OpTable

Table = OpTable[Builder]
Lookup = ops.Embedding | ExpertMatrices

OPSET = 14  # ATC documents 11 to 18, and language models are known to pass through it at 13 and 14
_HALF = np.finfo(np.float16)
_ELEMENTWISE: dict[type[Op], str] = {
    ops.Add: "Add",
    ops.Subtract: "Sub",
    ops.Multiply: "Mul",
    ops.Divide: "Div",
    Exp: "Exp",
    ops.Tanh: "Tanh",
    ops.Sigmoid: "Sigmoid",
}


def common_table(target: str) -> Table:
    """Every op but the norm and those on large weights, which each target lowers in its own way."""
    table: Table = OpTable(target)
    for op, kind in _ELEMENTWISE.items():
        table.native(op, kind)(_elementwise)
    table.native(ops.Input, "graph input")(lambda net, op: op.name)
    table.native(ops.Scalar, "initializer", Condition("a value within float16", _fits_half))(
        lambda net, op: net.half(op.number)
    )
    table.native(ops.Constant, "initializer")(lambda net, op: net.weight(op.weight, op.dimensions))
    table.native(ops.Reshape, "Reshape")(lambda net, op: net.reshape(net[op.x], op.pattern))
    table.native(ops.Unsqueeze, "Unsqueeze")(lambda net, op: net.op("Unsqueeze", net[op.x], net.ints(op.axis)))
    table.native(ops.Transpose, "Transpose")(lambda net, op: net.op("Transpose", net[op.x], perm=op.order))
    table.native(ops.Slice, "Slice")(
        lambda net, op: net.op("Slice", net[op.x], *map(net.ints, (op.start, op.stop, op.rank - 1)))
    )
    table.native(ops.Concat, "Concat")(lambda net, op: net.op("Concat", *net.operands(op), axis=op.axis))
    table.native(ops.Clamp, "Clip")(lambda net, op: net.op("Clip", net[op.x], net.half(op.low), net.half(op.high)))
    table.native(ops.Sum, "ReduceSum")(lambda net, op: net.op("ReduceSum", net[op.x], net.ints(op.axis), keepdims=0))
    table.native(ops.Softmax, "Softmax")(lambda net, op: net.op("Softmax", net[op.x], axis=op.rank - 1))
    table.native(ops.MatMul, "MatMul")(_matmul)
    table.native(ops.TopK, "TopK")(_top_k)
    table.native(ops.Take, "GatherElements")(
        lambda net, op: net.op("GatherElements", *net.operands(op), axis=op.rank - 1)
    )

    table.decomposed(ops.Append, "Concat", decompose.append)
    table.decomposed(ops.SoftCap, "Mul, Tanh", decompose.soft_cap)
    table.decomposed(ops.Silu, "Sigmoid, Mul", decompose.silu)
    table.decomposed(ops.Gelu, "Sigmoid, Mul, Add", decompose.gelu)  # Hexagon's own Gelu is markedly less exact
    table.decomposed(ops.ExactGelu, "Clip, Sigmoid, Mul, Add", decompose.exact_gelu)
    table.decomposed(ops.LayerNorm, "ReduceSum, Sub and the RMS norm", decompose.layer_norm)
    table.decomposed(ops.Rotary, "Slice, Concat, Mul, Add", decompose.rotary)
    table.decomposed(ops.Attention, "MatMul, Softmax", decompose.attention)
    table.decomposed(ops.Softplus, "Clip, Exp, Div, Mul, Add", decompose.softplus)  # Hexagon's own is out by up to 6%
    table.removed([ops.RotaryTable, ops.QueryTemperature], "Gather from a table of positions")
    table.removed(HOST_OPS, "a graph input")
    table.removed(RECURRENT_OPS, "MatMul over all tokens of a step")
    table.removed([ops.ExpertLinear], "Gather of the chosen experts, MatMul")
    table.unsupported(PICTURE_OPS + TOWER_OPS, "pictures need an OpenVINO target")
    return table


def standard_table(target: str) -> Table:
    table = common_table(target)
    table.native(Split, "Split")(
        lambda net, op: net.multiple("Split", len(op.sizes), net[op.x], net.ints(*op.sizes), axis=op.axis)
    )
    table.native(Leading, "Shape, Slice")(_leading)
    table.native(ops.Embedding, "Gather")(lookup)
    table.native(ExpertMatrices, "Gather")(lookup)
    table.native(ops.Linear, "MatMul")(linear)
    table.native(ops.RmsNorm, "ReduceMax, ReduceMean, Sqrt, Div")(_rms_norm)
    return table


def table_shape(op: Lookup) -> tuple[int, ...]:
    """The weight's shape, with what the ids choose from as its first axis."""
    return (op.weight.rows, op.width) if isinstance(op, ops.Embedding) else (op.experts, op.size(1), op.width)


def lookup(net: Builder, op: Lookup) -> str:
    return net.op("Gather", net.weight(op.weight, table_shape(op)), net[op.ids], axis=0)


def linear(net: Builder, op: ops.Linear) -> str:
    return net.op("MatMul", net[op.x], net.op("Transpose", net.weight(op.weight), perm=(1, 0)))


def _fits_half(op: ops.Scalar) -> bool:
    return abs(op.number) <= float(_HALF.max)


def _elementwise(net: Builder, op: Op) -> str:
    return net.op(_ELEMENTWISE[type(op)], *net.operands(op))


def _matmul(net: Builder, op: ops.MatMul) -> str:
    *stacked, rows, columns = range(op.right.rank)
    right = net.op("Transpose", net[op.right], perm=(*stacked, columns, rows)) if op.transposed else net[op.right]
    return net.op("MatMul", net[op.left], right)


def _top_k(net: Builder, op: ops.TopK) -> str:
    _, indices = net.multiple("TopK", 2, net[op.x], net.ints(op.count), axis=op.rank - 1)
    return net.op("Cast", indices, to=TensorProto.INT32)


def _leading(net: Builder, op: Leading) -> str:
    """It has one more axis while it is cut, because ATC slices no vector."""
    ends = net.op("Concat", *[net.op("Shape", net.reshape(net[op.counted], [-1]))] * op.rank, axis=0)
    starts, axes = net.ints(*[0] * op.rank), net.ints(*range(1, op.rank + 1))
    return net.op(
        "Squeeze", net.op("Slice", net.op("Unsqueeze", net[op.x], net.ints(0)), starts, ends, axes), net.ints(0)
    )


def _rms_norm(net: Builder, op: ops.RmsNorm) -> str:
    """The vector and the root of epsilon are divided by the largest of them first, so no square is above one."""
    last, root_of_epsilon = [op.rank - 1], math.sqrt(op.epsilon)
    largest = net.op("ReduceMax", net.op("Abs", net[op.x]), axes=last)
    largest = net.op("Max", largest, net.half(max(root_of_epsilon, float(_HALF.smallest_normal))))
    x, floor = net.op("Div", net[op.x], largest), net.op("Div", net.half(root_of_epsilon), largest)
    mean = net.op("ReduceMean", net.op("Mul", x, x), axes=last)
    root = net.op("Sqrt", net.op("Add", mean, net.op("Mul", floor, floor)))
    return net.op("Mul", net.op("Div", x, root), net[op.gain])
