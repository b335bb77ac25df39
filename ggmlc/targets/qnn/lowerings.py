"""The ops that Qualcomm's compiler needs in another form than standard ONNX has."""

from dataclasses import replace
from typing import Any

from onnx import TensorProto

from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.passes import decompose
from ggmlc.targets.onnx.builder import Builder
from ggmlc.targets.onnx.lowerings import common_table, embedding, linear
from ggmlc.targets.qnn import blocks
from ggmlc.targets.table import Condition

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


@TABLE.native(ops.Embedding, "Gather, Mul", _BLOCKED, inputs=("ids", "codes", "scales"))
def _blocked_embedding(net: Builder, op: ops.Embedding) -> str:
    weight, group = op.weight, op.weight.form.group
    groups = weight.columns // group
    codes = net.external((weight, "half codes"), lambda: blocks.half_codes(weight), (weight.rows, weight.columns))
    scales = net.external((weight, "group scales"), lambda: blocks.half_scales(weight, group), (weight.rows, groups))
    rows = (net.reshape(net.op("Gather", table, net[op.ids]), (0, 0, groups, -1)) for table in (codes, scales))
    return net.reshape(net.op("Mul", *rows), (0, 0, weight.columns))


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
TABLE.native(ops.Embedding, "Gather", _PLAIN)(embedding)
