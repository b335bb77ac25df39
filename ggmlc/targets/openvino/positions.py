"""Rotary angles for a device that computes in float16, at any position.

Float16 cannot hold a large angle, so cosines and sines come from tables. Nothing limits the length of a text in
OpenVINO GenAI, and a lookup past the end of a table gives no error. A position is therefore split into two digits,
each with its own table, and the angle-addition formulas join the two.
"""

from functools import cache

import numpy as np

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.types import TensorType
from ggmlc.targets.openvino.builder import Builder
from ggmlc.weights.form import Element
from ggmlc.weights.views import Dense

_BASE = 4096  # two digits reach the longest context that a model may have


class Digit(Op):
    """The digit of each position that counts multiples of `place`."""

    positions: Op
    place: int

    def infer(self) -> TensorType:
        return self.positions.type

    def evaluate(self, value: Values) -> Array:
        return np.asarray(value(self.positions) // self.place % _BASE)


def tabulate_rotary_digits(graph: Graph) -> Graph:
    digit = cache(Digit)

    @cache
    def cosines_and_sines(positions: Op, frequencies: tuple[float, ...], place: int) -> list[Op]:
        def table(function: np.ufunc) -> Dense:
            def rows(start: int, stop: int) -> Array:
                return np.asarray(function(np.outer(np.arange(start, stop) * place, frequencies)))

            return Dense(f"{function.__name__}_{place}", _BASE, len(frequencies), rows, Element.F16)

        return [ops.Embedding(digit(positions, place), table(function)) for function in (np.cos, np.sin)]

    def rule(node: Op) -> Op:
        if not isinstance(node, ops.RotaryTable):
            return node
        cos_low, sin_low = cosines_and_sines(node.positions, node.frequencies, 1)
        cos_high, sin_high = cosines_and_sines(node.positions, node.frequencies, _BASE)
        if node.sine:
            half: Op = ops.Add(ops.Multiply(sin_low, cos_high), ops.Multiply(cos_low, sin_high))
        else:
            half = ops.Subtract(ops.Multiply(cos_low, cos_high), ops.Multiply(sin_low, sin_high))
        half = ops.Reshape(ops.scaled(half, node.gain), 1, (1, -1, half.width))
        return ops.Concat((half, half), 3)

    return graph.rewritten(rule)


def lower_digit(net: Builder, op: Digit) -> Port:
    multiples = net[op.positions] if op.place == 1 else net.binary("Divide", net[op.positions], net.ints(op.place))
    return net.binary("FloorMod", multiples, net.ints(_BASE))
