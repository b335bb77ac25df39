"""Keeps a request from seeing the previous one.

NPUW treats a one-token prompt as a decoding step, and would attend to the previous request's KV cache. It also keeps
that request's recurrent state. The graph therefore masks every cache slot past the token's position, and clears the
recurrent state at position zero.
"""

from functools import cache

import numpy as np

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, POSITIONS, PRESENT, Graph
from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.state import RecurrentState
from ggmlc.ir.types import TensorType
from ggmlc.ir.vision import ROWS_WITH_INDEX
from ggmlc.targets.openvino.builder import Builder


class OwnSlots(Op):
    """The attention mask, limited to as many cached tokens as the last position has before it."""

    present: Op
    positions: Op

    def infer(self) -> TensorType:
        return self.present.type

    def evaluate(self, value: Values) -> Array:
        present, positions = value(self.present), value(self.positions)
        new = np.arange(present.shape[1]) >= present.shape[1] - positions.shape[1]
        return np.asarray(present * (new | (present.cumsum(1) <= positions.max(1, keepdims=True))))


class Continues(Op):
    """For each text, 0 if this step is its first token alone, and 1 if not. It has `axes` axes, to broadcast."""

    positions: Op
    axes: int

    def infer(self) -> TensorType:
        return TensorType((self.positions.shape[0], *[1] * (self.axes - 1)))

    def evaluate(self, value: Values) -> Array:
        return np.asarray(value(self.positions).max(1) > 0, np.float32).reshape(-1, *[1] * (self.axes - 1))


def forget_last_request(graph: Graph) -> Graph:
    if not graph.states:
        return graph
    positions: Op = graph.inputs.get(POSITIONS) or ops.Input(POSITIONS, graph.inputs[IDS].type)
    if positions.rank == 3:
        if positions.size(0) != ROWS_WITH_INDEX:  # nothing then counts the tokens, so the session pads a lone token
            return graph
        positions = ops.Row(positions, 0)
    recurrent = {graph.inputs[state.input] for state in graph.states if isinstance(state, RecurrentState)}
    continues = cache(Continues)

    def rule(node: Op) -> Op:
        if node is graph.inputs[PRESENT]:
            return OwnSlots(node, positions)
        return ops.Multiply(node, continues(positions, node.rank)) if node in recurrent else node

    return graph.rewritten(rule)


def lower_own_slots(net: Builder, op: OwnSlots) -> Port:
    present, positions = net[op.present], net[op.positions]
    cached = net.binary("Subtract", net.length(present, [1]), net.length(positions, [1]))
    new = net.unsqueeze(net.compare("GreaterEqual", net.indices(present, 1), cached), 0)
    accounted_for = net.compare("LessEqual", net.running_sum(present, 1), _last(net, positions))
    return net.binary("Multiply", present, net.convert(net.compare("LogicalOr", new, accounted_for), "i64"))


def lower_continues(net: Builder, op: Continues) -> Port:
    continues = net.convert(net.compare("Greater", _last(net, net[op.positions]), net.ints(0)), "f32")
    return net.unsqueeze(continues, list(range(2, op.axes)))


def _last(net: Builder, positions: Port) -> Port:
    return net.once(("last", positions), lambda: net.op("ReduceMax", 1, positions, net.ints([1]), keep_dims=True))
