"""How each op is written in Circle, within what onert's cpu backend computes correctly."""

import math
from typing import Any

import numpy as np

from ggmlc.formats.circle.schema import Type
from ggmlc.ir import ops
from ggmlc.ir.node import Array, Op
from ggmlc.passes import decompose
from ggmlc.passes.made_ops import Exp
from ggmlc.targets.circle import experts
from ggmlc.targets.circle.blocks import SCALE_SIZE, block_format
from ggmlc.targets.circle.builder import Builder, Tensor, shape_of
from ggmlc.targets.table import HOST_OPS, PICTURE_OPS, RECURRENT_OPS, TOWER_OPS, Condition, OpTable
from ggmlc.weights.linear_formats import q8_0

TABLE: OpTable[Builder] = OpTable("Circle")

_FOUR_AXES: Condition[Any] = Condition("at most four axes", lambda op: op.rank <= 4)
# The runtime's other conditions always hold: a weight is a matrix, its rows are looked up, and integers are int32.
_FIT_INDICES: Condition[ops.Embedding] = Condition(
    "int32 indices of rank below 4, or of rank 4 with a leading 1, on axis 0 of a rank-2 table",
    lambda op: op.ids.rank < 4 or (op.ids.rank == 4 and op.ids.shape[0] == 1),
)


def _direct(op: type[Op], name: str, options: str | None = None, *conditions: Condition[Any], **fields: Any) -> None:
    """An op whose operands are the vendor's inputs, in order."""
    TABLE.native(op, name, *conditions)(
        lambda net, node: net.op(name, net.operands(node), shape_of(node), options, **fields)
    )


_direct(ops.Add, "ADD", "AddOptions", _FOUR_AXES)
_direct(ops.Subtract, "SUB", "SubOptions", _FOUR_AXES)
_direct(ops.Multiply, "MUL", "MulOptions", _FOUR_AXES)
_direct(ops.Divide, "DIV", "DivOptions", _FOUR_AXES)
_direct(Exp, "EXP")
_direct(ops.Tanh, "TANH")
_direct(ops.Sigmoid, "LOGISTIC")
_direct(ops.Gelu, "GELU", "GeluOptions", approximate=True)
_direct(ops.ExactGelu, "GELU", "GeluOptions", approximate=False)
_direct(ops.Softmax, "SOFTMAX", "SoftmaxOptions", _FOUR_AXES, beta=1.0)
_direct(ops.Append, "CONCATENATION", "ConcatenationOptions", axis=2)

TABLE.native(ops.Input, "input")(
    lambda net, op: net.tensor(shape_of(op), Type.FLOAT32 if op.is_float else Type.INT32, op.name)
)
TABLE.native(ops.Scalar, "constant")(lambda net, op: net.floats(op.number))
TABLE.native(ops.Constant, "constant")(lambda net, op: net.constant(op.weight, op.dimensions, Type.FLOAT32))
TABLE.native(ops.Reshape, "RESHAPE")(lambda net, op: net.reshape(net[op.x], shape_of(op)))
TABLE.native(ops.Unsqueeze, "RESHAPE")(lambda net, op: net.reshape(net[op.x], shape_of(op)))
TABLE.native(ops.Slice, "SLICE", _FOUR_AXES)(lambda net, op: net.slice(net[op.x], op.start, op.stop))
TABLE.native(ops.Transpose, "TRANSPOSE", _FOUR_AXES)(
    lambda net, op: net.op("TRANSPOSE", [net[op.x], net.ints(*op.order)], shape_of(op))
)
TABLE.native(ops.Concat, "CONCATENATION")(
    lambda net, op: net.op("CONCATENATION", net.operands(op), shape_of(op), "ConcatenationOptions", axis=op.axis)
)
TABLE.native(ops.Clamp, "MAXIMUM, MINIMUM", _FOUR_AXES)(
    lambda net, op: net.binary("MINIMUM", net.binary("MAXIMUM", net[op.x], net.floats(op.low)), net.floats(op.high))
)
TABLE.native(ops.RmsNorm, "RMS_NORM", Condition("three or four axes", lambda op: op.rank in (3, 4)))(
    lambda net, op: net.op("RMS_NORM", [net[op.x], net[op.gain]], shape_of(op), "RmsNormOptions", epsilon=op.epsilon)
)
TABLE.native(ops.TopK, "TOPK_V2")(experts.top_k)
TABLE.native(ops.Take, "GATHER")(experts.take)
TABLE.native(ops.ExpertLinear, "IF and FULLY_CONNECTED for each expert")(experts.expert_linear)


@TABLE.native(ops.Sum, "SUM")
def _sum(net: Builder, op: ops.Sum) -> Tensor:
    """onert sums any axis of three, but only some of four."""
    shape = shape_of(op.x)
    before, after = math.prod(shape[: op.axis]), math.prod(shape[op.axis + 1 :])
    return net.reshape(net.sum(net.reshape(net[op.x], (before, shape[op.axis], after)), 1), shape_of(op))


@TABLE.native(ops.MatMul, "BATCH_MATMUL", _FOUR_AXES)
def _matmul(net: Builder, op: ops.MatMul) -> Tensor:
    def computed(x: Op) -> Tensor:
        """onert refuses a constant operand, but takes a copy of one."""
        if not isinstance(x, ops.Constant):
            return net[x]
        return net.once(("copy", x), lambda: net.op("RESHAPE", [net[x], net.ints(*x.dimensions)], x.dimensions))

    operands = [computed(op.left), computed(op.right)]
    return net.op("BATCH_MATMUL", operands, shape_of(op), "BatchMatMulOptions", adjointRhs=op.transposed)


@TABLE.native(ops.Linear, "FULLY_CONNECTED")
def _linear(net: Builder, op: ops.Linear) -> Tensor:
    vectors = math.prod(shape_of(op)[:-1])
    return net.reshape(net.product(net.reshape(net[op.x], (vectors, op.x.width)), op.weight), shape_of(op))


@TABLE.native(
    ops.Embedding,
    "GATHER of the blocks' bytes",
    Condition("a table of Q8_0", lambda op: block_format(op.weight) is q8_0),
    _FIT_INDICES,
)
def _q8_0_embedding(net: Builder, op: ops.Embedding) -> Tensor:
    """onert cannot gather Q8_0, but it can gather the same buffer as bytes. Two small tables then decode them."""
    table = net.constant(op.weight, (op.weight.rows, q8_0.row_size(op.width)), Type.UINT8)
    rows = net.gather(table, net[op.ids], Type.UINT8)
    numbers = net.op("DEQUANTIZE", [rows], rows.shape, type=Type.FLOAT32)
    blocks = net.reshape(numbers, (math.prod(rows.shape) // q8_0.block_size, q8_0.block_size))

    def decoded(bits: Tensor, meanings: Array) -> Tensor:
        return net.gather(net.floats(meanings), net.op("CAST", [bits], bits.shape, type=Type.INT32))

    scale_bits = net.binary("ADD", net.slice(blocks, 0, 1), net.binary("MUL", net.slice(blocks, 1, 2), net.floats(256)))
    scales = decoded(scale_bits, np.arange(1 << 16, dtype=np.uint16).view(np.float16))
    codes = decoded(net.slice(blocks, SCALE_SIZE, q8_0.block_size), np.arange(1 << 8, dtype=np.uint8).view(np.int8))
    return net.reshape(net.binary("MUL", codes, scales), shape_of(op))


TABLE.native(ops.Embedding, "GATHER", _FIT_INDICES)(lambda net, op: net.gather(net.matrix(op.weight), net[op.ids]))

TABLE.decomposed(ops.SoftCap, "MUL, TANH", decompose.soft_cap)
TABLE.decomposed(ops.Silu, "LOGISTIC, MUL", decompose.silu)
# onert's ROPE turns every token by the first one's angles.
TABLE.decomposed(ops.Rotary, "SLICE, CONCATENATION, MUL, ADD", decompose.rotary)
TABLE.decomposed(ops.Attention, "BATCH_MATMUL, SOFTMAX", decompose.attention)
TABLE.decomposed(ops.Softplus, "EXP, DIV, MUL, ADD", decompose.softplus)
TABLE.removed([ops.RotaryTable, ops.QueryTemperature], "GATHER from a table of positions")
TABLE.removed(HOST_OPS, "an input that the host fills")

TABLE.decomposed(ops.LayerNorm, "SUM, SUB, RMS_NORM", decompose.layer_norm)
TABLE.removed(RECURRENT_OPS, "BATCH_MATMUL over all tokens of a step")
TABLE.unsupported(PICTURE_OPS + TOWER_OPS, "pictures need an OpenVINO target")
