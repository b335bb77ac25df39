"""How each op is written in OpenVINO. Some forms are chosen because a plugin recognises and fuses them."""

import numpy as np

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.passes import decompose
from ggmlc.targets.openvino import attention, paging, pictures, positions, recurrent, whole_text
from ggmlc.targets.openvino.builder import Builder, dimensions
from ggmlc.targets.table import NO_SINKS, Condition, OpTable

TABLE: OpTable[Builder] = OpTable("OpenVINO")


def _direct(op: type[Op], kind: str, opset: int, **attributes: str) -> None:
    """An op whose operands are the vendor's inputs, in order."""
    TABLE.native(op, kind)(lambda net, node: net.op(kind, opset, *net.operands(node), **attributes))


for _binary in (ops.Add, ops.Subtract, ops.Multiply, ops.Divide):
    _direct(_binary, _binary.__name__, 1, auto_broadcast="numpy")
for _unary in (ops.Tanh, ops.Sigmoid):
    _direct(_unary, _unary.__name__, 1)
_direct(ops.Silu, "Swish", 4)
_direct(ops.Gelu, "Gelu", 7, approximation_mode="TANH")
_direct(ops.ExactGelu, "Gelu", 7, approximation_mode="ERF")
_direct(ops.Softplus, "SoftPlus", 4)
_direct(ops.Softmax, "Softmax", 8, axis="-1")
_direct(ops.Take, "GatherElements", 6, axis="-1")
_direct(ops.Append, "Concat", 1, axis="2")

TABLE.native(ops.Input, "Parameter")(
    lambda net, op: net.parameter(op.name, "f32" if op.is_float else "i64", dimensions(op.shape))
)
TABLE.native(paging.Unpaged, "Reshape")(paging.lower_unpaged)
TABLE.native(positions.Digit, "Divide, FloorMod")(positions.lower_digit)
TABLE.native(ops.Scalar, "Constant")(lambda net, op: net.floats(op.number))
TABLE.native(ops.Constant, "Constant")(lambda net, op: net.weight(op.weight, op.dimensions))
TABLE.native(ops.Reshape, "Reshape")(lambda net, op: net.reshape(net[op.x], op.pattern))
TABLE.native(ops.Unsqueeze, "Unsqueeze")(lambda net, op: net.unsqueeze(net[op.x], op.axis))
TABLE.native(ops.Transpose, "Transpose")(lambda net, op: net.transpose(net[op.x], op.order))
TABLE.native(ops.Slice, "Slice")(lambda net, op: net.slice(net[op.x], op.rank - 1, op.start, op.stop))
TABLE.native(ops.Concat, "Concat")(lambda net, op: net.concat(op.axis, *net.operands(op)))
TABLE.native(ops.Clamp, "Clamp")(lambda net, op: net.op("Clamp", 1, net[op.x], min=op.low, max=op.high))
TABLE.native(ops.Sum, "ReduceSum")(lambda net, op: net.sum(net[op.x], op.axis))
TABLE.native(ops.TopK, "TopK")(lambda net, op: net.top_k(net[op.x], net.ints(op.count), "max"))
TABLE.native(ops.Embedding, "Gather")(
    lambda net, op: net.gather(net.weight(op.weight), net.convert(net[op.ids], "i32"))
)
TABLE.native(ops.Linear, "MatMul")(lambda net, op: net.product(net[op.x], net.weight(op.weight)))
TABLE.native(ops.MatMul, "MatMul")(lambda net, op: net.product(net[op.left], net[op.right], op.transposed))

TABLE.native(ops.RotaryTable, "Cos, Sin")(attention.rotary_table)
TABLE.native(ops.QueryTemperature, "Log")(attention.query_temperature)
TABLE.native(ops.Rotary, "RoPE (fused by the plugin)")(attention.rotary)
TABLE.native(ops.CausalMask, "Select")(attention.causal_mask)
TABLE.native(ops.Attention, "ScaledDotProductAttention", Condition("no soft cap", lambda op: not op.soft_cap))(
    attention.attention
)
TABLE.decomposed(ops.Attention, "MatMul, Tanh, Softmax", decompose.attention, NO_SINKS)

TABLE.native(ops.Positions, "CumSum")(lambda net, op: net.token_positions(net[op.present]))
TABLE.native(ops.TwoWayMask, "Multiply")(whole_text.two_way_mask)
TABLE.native(ops.PoolingWeights, "CumSum, Equal, Divide")(whole_text.pooling_weights)
TABLE.native(whole_text.Repeated, "Broadcast")(whole_text.repeated)

_direct(ops.Cosine, "Cos", 1)
_direct(ops.Sine, "Sin", 1)
TABLE.native(ops.Supplied, "Parameter")(lambda net, op: net[op.x])
TABLE.native(ops.Row, "Gather")(lambda net, op: net.gather(net[op.x], net.ints(op.index)))
TABLE.native(ops.Capped, "Minimum")(lambda net, op: net.binary("Minimum", net[op.x], net.ints(op.most)))
TABLE.native(ops.Joined, "Reshape")(lambda net, op: net.reshape(net[op.x], [1, -1, op.width]))
TABLE.native(ops.Slots, "Broadcast")(pictures.slots)
TABLE.native(ops.CountedPositions, "CumSum")(pictures.counted_positions)
TABLE.native(ops.WithinPictures, "CumSum, Equal, Maximum")(pictures.within_pictures)
TABLE.native(ops.Unpadded, "Slice")(pictures.unpadded)
TABLE.native(ops.SquareMeans, "ReduceMean")(pictures.square_means)
TABLE.native(ops.Reordered, "Gather")(pictures.reordered)

TABLE.native(ops.RealTokens, "Slice")(recurrent.real_tokens)
TABLE.native(ops.CausalConvolution, "GroupConvolution")(recurrent.convolution)
TABLE.native(ops.DeltaRule, "Loop (fused by the plugin)")(recurrent.delta_rule)
TABLE.native(ops.SelectiveScan, "Loop")(recurrent.selective_scan)


@TABLE.native(ops.SoftCap, "Divide, Tanh, Multiply")
def _soft_cap(net: Builder, op: ops.SoftCap) -> Port:
    """GenAI looks for the output layer behind exactly these ops."""
    cap = net.floats(op.cap)
    return net.binary("Multiply", net.op("Tanh", 1, net.binary("Divide", net[op.x], cap)), cap)


@TABLE.native(ops.RmsNorm, "RMS (fused by the plugin)")
def _rms_norm(net: Builder, op: ops.RmsNorm) -> Port:
    x = net[op.x]
    squares = net.binary("Power", x, net.floats(2, op.rank))
    mean = net.op("ReduceMean", 1, squares, net.ints([-1]), keep_dims=True)
    root = net.op("Sqrt", 1, net.binary("Add", mean, net.floats(op.epsilon, op.rank)))
    normed = net.binary("Multiply", x, net.binary("Divide", net.floats(1, op.rank), root))
    return net.binary("Multiply", net[op.gain], normed)


@TABLE.native(ops.LayerNorm, "MVN, Multiply")
def _layer_norm(net: Builder, op: ops.LayerNorm) -> Port:
    normed = net.op(
        "MVN", 6, net[op.x], net.ints([-1]), normalize_variance=True, eps=op.epsilon, eps_mode="INSIDE_SQRT"
    )
    return net.binary("Multiply", normed, net[op.gain])


@TABLE.native(ops.ExpertLinear, "GroupedMatMul")
def _expert_linear(net: Builder, op: ops.ExpertLinear) -> Port:
    """Sort the rows by expert, multiply each expert's run of them, and sort them back."""

    def routes() -> tuple[Port, Port, Port]:
        experts = net.reshape(net[op.chosen], [-1])
        order = net.top_k(experts, net.length(experts, 0), "min")
        up_to = net.compare("LessEqual", experts, net.constant(np.arange(op.experts, dtype=np.int32)[:, None]))
        return order, net.top_k(order, net.length(experts, 0), "min"), net.sum(net.convert(up_to, "i32"), 1)

    def sorted_rows() -> Port:
        choices = net.constant(op.chosen.width // op.x.size(2), np.int32)
        return net.gather(net.reshape(net[op.x], [-1, op.x.width]), net.binary("Divide", order, choices))

    order, inverse, ends = net.once(("routes", op.chosen), routes)
    matrices = net.weight(op.weight, (op.experts, op.width, op.weight.columns))
    products = net.op("GroupedMatMul", 17, net.once(("rows", op.x, op.chosen), sorted_rows), matrices, ends)
    return net.gather(products, net.reshape(inverse, net.shape(net[op.chosen])))
