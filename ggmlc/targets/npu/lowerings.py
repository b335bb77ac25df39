"""The ops that the NPU needs in another form than the CPU and the GPU do."""

from functools import partial

import numpy as np

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.targets.npu import isolation, mixtures
from ggmlc.targets.npu.weights import PairedCodes
from ggmlc.targets.openvino import attention, lowerings
from ggmlc.targets.openvino.builder import Builder
from ggmlc.targets.table import NO_SINKS, Condition, OpTable
from ggmlc.weights.form import Part

TABLE: OpTable[Builder] = OpTable("npu")


def _turned_by_matrix(net: Builder, x: Port, span: int) -> Port:
    """Slower than the usual slices, on which Intel's compiler fails for the NPU 3720 when there are two heads."""
    swap = np.eye(span, k=span // 2) - np.eye(span, k=-span // 2)
    return net.product(x, net.constant(swap, np.float32), transposed=False)


def _embedding_from_bytes(net: Builder, op: ops.Embedding) -> Port:
    weight, kept = op.weight, [0] * op.ids.rank
    ids = net.convert(net[op.ids], "i32")

    def rows(part: Part, width: int, element: str = "") -> Port:
        table = net.plane(weight, part, (weight.rows, width), element)
        return net.unsqueeze(net.convert(net.gather(table, ids), "f32"), -1)

    def floored(x: Port, divisor: int) -> Port:
        return net.op("Floor", 1, net.binary("Multiply", x, net.floats(1 / divisor)))

    def less_sixteen(x: Port, times: Port) -> Port:
        return net.binary("Subtract", x, net.binary("Multiply", times, net.floats(16)))

    pairs = rows(Part.CODES, weight.columns // 2, "i8")
    high = floored(pairs, 16)
    unsigned_low = less_sixteen(pairs, high)
    codes = net.concat(-1, less_sixteen(unsigned_low, floored(unsigned_low, 8)), high)
    scales = rows(Part.SCALES, weight.columns // weight.form.group)
    values = net.binary("Multiply", net.reshape(codes, [*kept, -1, weight.form.group]), scales)
    return net.reshape(values, [*kept, weight.columns])


def _capped_attention(net: Builder, op: ops.Attention) -> Port:
    """Uses at most four axes, as the NPU 3720 needs. Scaling the queries first keeps the scores within float16."""
    assert op.soft_cap
    queries = net.binary("Multiply", net[op.queries], net.floats(op.scale / op.soft_cap))
    scores = net.product(queries, attention.for_each_query_head(net, op, op.keys))
    capped = net.binary("Multiply", net.op("Tanh", 1, scores), net.floats(op.soft_cap))
    shares = net.op("Softmax", 8, net.binary("Add", capped, net[op.mask]), axis="-1")
    return net.product(shares, attention.for_each_query_head(net, op, op.values), transposed=False)


_PAIRED: Condition[ops.Embedding] = Condition("4-bit codes", lambda op: isinstance(op.weight, PairedCodes))
TABLE.native(ops.Embedding, "Gather, Floor", _PAIRED)(_embedding_from_bytes)
TABLE.entries[ops.Embedding] += lowerings.TABLE.entries[ops.Embedding]
_TWO_HEADS: Condition[ops.Rotary] = Condition("two heads", lambda op: op.x.size(1) == 2)
TABLE.native(ops.Rotary, "MatMul, Multiply, Add", _TWO_HEADS)(partial(attention.rotary, turn=_turned_by_matrix))
TABLE.native(ops.Rotary, "Slice, Multiply, Add")(attention.rotary)
TABLE.native(ops.Attention, "ScaledDotProductAttention", Condition("no soft cap", lambda op: not op.soft_cap))(
    attention.attention
)
TABLE.native(ops.Attention, "MatMul, Tanh, Softmax", NO_SINKS)(_capped_attention)
TABLE.native(isolation.OwnSlots, "CumSum, Multiply")(isolation.lower_own_slots)
TABLE.native(isolation.Continues, "Greater")(isolation.lower_continues)
TABLE.native(ops.TopK, "TopK")(mixtures.lower_top_k)
TABLE.native(mixtures.GatedMixture, "Tile, MatMul (routed by NPUW)")(mixtures.lower_gated)
TABLE.native(mixtures.ClampedMixture, "Tile, MatMul (routed by NPUW)")(mixtures.lower_clamped)
TABLE.removed([ops.ExpertLinear], "MatMul by the chosen experts, or by all")
TABLE.removed([ops.RotaryTable, ops.QueryTemperature], "Gather from a table")
TABLE.entries = lowerings.TABLE.entries | TABLE.entries
