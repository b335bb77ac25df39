"""The ops that Qualcomm's compiler needs in another form than standard ONNX has."""

from dataclasses import replace
from typing import Any

from onnx import TensorProto

from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.passes import decompose
from ggmlc.passes.made_ops import ExpertMatrices
from ggmlc.targets.onnx.builder import Builder
from ggmlc.targets.onnx.lowerings import Lookup, common_table, linear, lookup, table_shape
from ggmlc.targets.qnn import blocks
from ggmlc.targets.table import Condition
from ggmlc.weights.form import Element

OPSET = 23  # the first with RMSNormalization
TABLE = common_table("QNN")
_BLOCKED: Condition[Any] = Condition(
    f"a weight in blocks of a multiple of {blocks.SMALLEST_BLOCK}", lambda op: blocks.is_blocked(op.weight)
)
_RANK_3: Condition[Any] = Condition("an input of rank 3", lambda op: op.rank == 3)
_PLAIN: Condition[Any] = Condition("a weight without such blocks", lambda op: not blocks.is_blocked(op.weight))


@TABLE.native(
    ops.Linear,
    "MatMulNBits",
    _BLOCKED,
    _RANK_3,
    inputs=("x", "codes", "scales"),
    parameters=("K", "N", "bits", "block_size"),
)
def _blocked_linear(net: Builder, op: ops.Linear) -> str:
    weight, block, code = op.weight, blocks.block_size(op.weight), op.weight.form.code
    shape = weight.rows, weight.columns // block
    codes = net.external(
        (weight, "unsigned codes"), lambda: blocks.unsigned_codes(weight), (*shape, code.size(block)), TensorProto.UINT8
    )
    scales = net.external((weight, "scales"), lambda: blocks.half_scales(weight, block), shape)
    sizes: dict[str, Any] = {"K": weight.columns, "N": weight.rows, "bits": code.bits, "block_size": block}
    return net.op("MatMulNBits", net[op.x], codes, scales, domain="com.microsoft", **sizes)


def _blocked_lookup(net: Builder, op: Lookup) -> str:
    """Hexagon gathers bytes only as quantised numbers. With a step of 1/16, a byte's low half becomes a fraction."""
    weight, (*rows, columns) = op.weight, table_shape(op)
    groups, in_pairs = columns // weight.form.group, weight.form.code is Element.I4
    table = net.external(
        (weight, "bytes"),
        lambda: blocks.table_bytes(weight),
        (*rows, weight.form.code.size(columns)),
        TensorProto.UINT8,
    )
    quantisation = net.half(1 / 16 if in_pairs else 1), net.byte(128)
    gathered = net.op("Gather", net.op("DequantizeLinear", table, *quantisation), net[op.ids])
    codes = net.op("DequantizeLinear", net.op("QuantizeLinear", gathered, *quantisation), *quantisation)
    if in_pairs:
        high = net.op("Floor", codes)
        low = net.op("Sub", net.op("Mul", net.op("Sub", codes, high), net.half(16)), net.half(8))
        codes = net.op("Concat", low, high, axis=-1)
    scales = net.external(
        (weight, "group scales"), lambda: blocks.half_scales(weight, weight.form.group), (*rows, groups)
    )
    kept = [0] * (op.rank - 1)
    factors = (net.reshape(x, (*kept, groups, -1)) for x in (codes, net.op("Gather", scales, net[op.ids])))
    return net.reshape(net.op("Mul", *factors), (*kept, columns))


@TABLE.native(ops.RmsNorm, "RMSNormalization", _RANK_3)
def _rms_norm(net: Builder, op: ops.RmsNorm) -> str:
    """Only the fused op keeps its squares from overflowing float16."""
    return net.op("RMSNormalization", net[op.x], net[op.gain], axis=-1, epsilon=op.epsilon)


def _norm_of_rows(op: ops.RmsNorm) -> Op:
    """The compiler takes a norm of rank 4, but silently gives wrong results for it."""
    normed = replace(op, x=ops.Reshape(op.x, 0, (1, -1, op.width)))
    return ops.Reshape(normed, 0, tuple(map(op.size, range(op.rank))))


TABLE.decomposed(ops.RmsNorm, "Reshape, RMSNormalization", _norm_of_rows)
del TABLE.entries[ops.Sigmoid]  # in a gate, Hexagon's own has three times the error that float16 explains
TABLE.decomposed(ops.Sigmoid, "Tanh, Mul, Add", decompose.sigmoid)
TABLE.native(ops.Linear, "MatMul", _PLAIN)(linear)
for _op in (ops.Embedding, ExpertMatrices):
    TABLE.native(_op, "Gather of bytes, Mul", _BLOCKED, inputs=("ids", "codes", "scales"))(_blocked_lookup)
    TABLE.native(_op, "Gather", _PLAIN)(lookup)
