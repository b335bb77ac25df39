"""Recurrent layers for targets that have no loop: all tokens of a step advance at once, by matrix products.

A step has few tokens. Constant matrices of zeros and ones, with a row and a column for each token, order them.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, Graph
from ggmlc.ir.node import Array, Op, Result
from ggmlc.passes.made_ops import Exp, Leading
from ggmlc.weights.views import Dense

Relation = Callable[[Array, Array], Array]  # between a row's token and a column's


def advance_at_once(graph: Graph, longest: int) -> Graph:
    """For a batch of one, and steps of up to `longest` tokens. Any padding must come before the tokens."""
    if not graph.is_recurrent:
        return graph
    step = _Step(graph.inputs[IDS], longest)

    @cache
    def results(op: Op) -> tuple[Op, Op] | None:
        match op:
            case ops.CausalConvolution():
                return _convolution(op, step)
            case ops.DeltaRule():
                return _delta_rule(op, step)
            case ops.SelectiveScan():
                return _selective_scan(op, step)
        return None

    def rule(node: Op) -> Op:
        return pair[node.index] if isinstance(node, Result) and (pair := results(node.source)) else node

    return graph.rewritten(rule)


class _Step:
    """The matrices that all layers share."""

    def __init__(self, ids: Op, longest: int) -> None:
        self._ids, tokens = ids, ids.shape[1]
        self._longest = tokens if isinstance(tokens, int) else longest
        self.same = self._matrix("same", np.equal)
        self.up_to = self._matrix("up_to", np.greater_equal)
        self.before = self._matrix("before", np.greater)
        self.after = self._matrix("after", np.less)
        self.previous = self._matrix("previous", lambda row, column: row == column + 1)
        self.last = ops.Unsqueeze(ops.Subtract(ops.Scalar(1), ops.Sum(self.previous, 0)), 0)  # [1, tokens]
        # In each diagonal block of 2, 4, 8 and more tokens: the quarter below the diagonal.
        self.quarters = [
            self._matrix(f"quarters_{level}", _lower_quarters(level))
            for level in range((self._longest - 1).bit_length())
        ]

    def _matrix(self, name: str, holds: Relation) -> Op:
        size, tokens = self._longest, self._ids.shape[1]
        values = Dense(name, size, size, lambda start, stop: holds(np.arange(start, stop)[:, None], np.arange(size)))
        whole = ops.Constant(values, (size, size))
        return whole if isinstance(tokens, int) else Leading(whole, self._ids, tokens)


def _lower_quarters(level: int) -> Relation:
    return lambda row, column: (row > column) & ((row ^ column) >> level == 1)


class _Decays(NamedTuple):
    """The share of a state that is left over each stretch of a step."""

    between: Op  # [..., tokens, tokens]: from a column's token to a row's, and 0 where that is earlier
    since_start: Op  # [..., tokens, 1], as is until_end
    until_end: Op
    whole: Op  # [..., 1, 1]

    @classmethod
    def of(cls, logarithms: Op, step: _Step) -> _Decays:
        """Each stretch is summed by itself. Differences of one running sum would lose all their digits in float16."""
        stretches = ops.MatMul(step.up_to, ops.Multiply(logarithms, step.before))
        return cls(
            ops.Multiply(Exp(stretches), step.up_to),
            Exp(ops.MatMul(step.up_to, logarithms)),
            Exp(ops.MatMul(step.after, logarithms)),
            Exp(ops.Unsqueeze(ops.Sum(logarithms, 2), 2)),
        )

    def outputs(self, recalled: Op, queries: Op, keys: Op, values: Op) -> Op:
        """`recalled` is what the queries find in the state as it was before the step."""
        scores = ops.Multiply(ops.MatMul(queries, keys, transposed=True), self.between)
        return ops.Add(ops.Multiply(recalled, self.since_start), ops.MatMul(scores, values))

    def next_state(self, state: Op, rows: Op, columns: Op) -> Op:
        """Each token adds the outer product of its two vectors."""
        written = ops.MatMul(ops.swapped(ops.Multiply(rows, self.until_end), 2, 3), columns)
        return ops.Add(ops.Multiply(state, self.whole), written)


def _selective_scan(op: ops.SelectiveScan, step: _Step) -> tuple[Op, Op]:
    def by_group(x: Op) -> Op:
        """[groups, heads of a group or 1, rows, width], from [1, heads or groups, rows, width]."""
        groups = op.keys.size(2)
        return ops.Reshape(x, 0, (groups, x.size(1) // groups, -1, x.width))

    def by_head(x: Op) -> Op:
        return ops.Reshape(x, 0, (1, op.values.size(2), -1, x.width))

    queries, keys, values, logarithms = (
        by_group(ops.swapped(x, 1, 2)) for x in (op.queries, op.keys, op.values, ops.Unsqueeze(op.log_decay, 3))
    )
    state, decays = by_group(op.state), _Decays.of(logarithms, step)
    outputs = decays.outputs(ops.MatMul(queries, state, transposed=True), queries, keys, values)
    return ops.swapped(by_head(outputs), 1, 2), by_head(decays.next_state(state, values, keys))


def _delta_rule(op: ops.DeltaRule, step: _Step) -> tuple[Op, Op]:
    """What a token writes depends on what those before it wrote. That is a triangular system of equations."""
    size = op.values.width

    def with_length(x: Op, length: float) -> Op:
        """The norm is of a multiple of x, because a fraction of epsilon would vanish in float16."""
        gains = Dense.holding("length", np.full((1, size), length * size**-0.5))
        return ops.RmsNorm(ops.scaled(x, size**0.5), ops.Constant(gains, (size,)), op.epsilon)

    vectors = with_length(op.queries, size**-0.5), with_length(op.keys, 1), op.values
    gates = ops.Unsqueeze(op.rate, 3), ops.Unsqueeze(op.log_decay, 3)
    queries, keys, values, rates, logarithms = (ops.swapped(x, 1, 2) for x in (*vectors, *gates))
    decays = _Decays.of(logarithms, step)
    written: Op = ops.Multiply(
        ops.Subtract(values, ops.Multiply(ops.MatMul(keys, op.state), decays.since_start)), rates
    )
    if step.quarters:
        overlaps = ops.Multiply(ops.MatMul(ops.Multiply(keys, rates), keys, transposed=True), decays.between)
        written = ops.MatMul(_triangular_inverse(overlaps, step), written)
    outputs = decays.outputs(ops.MatMul(queries, op.state), queries, keys, written)
    return ops.swapped(outputs, 1, 2), decays.next_state(op.state, keys, written)


def _triangular_inverse(matrix: Op, step: _Step) -> Op:
    """Of the identity plus what lies below the diagonal, by blocks that double. A power series would overflow."""
    smallest, *larger = step.quarters
    inverse = ops.Subtract(step.same, ops.Multiply(matrix, smallest))
    for quarters in larger:
        inverse = ops.Subtract(inverse, ops.MatMul(ops.MatMul(inverse, ops.Multiply(matrix, quarters)), inverse))
    return inverse


def _convolution(op: ops.CausalConvolution, step: _Step) -> tuple[Op, Op]:
    """Each tap sees the inputs one token later than the last did. The history moves in at the first real token."""
    assert op.real
    first = ops.Subtract(op.real, ops.MatMul(step.previous, op.real))

    def column(x: Op, tap: int) -> Op:
        return ops.Reshape(ops.Slice(x, tap, tap + 1), 0, (1, 1, -1))

    taps = op.kernel.width
    inputs: Op = ops.swapped(op.x, 1, 2)
    outputs: Op = ops.Multiply(inputs, column(op.kernel, taps - 1))
    history = [ops.MatMul(step.last, inputs)]
    for tap in reversed(range(taps - 1)):
        inputs = ops.Add(ops.MatMul(step.previous, inputs), ops.Multiply(first, column(op.history, tap + 1)))
        outputs = ops.Add(outputs, ops.Multiply(inputs, column(op.kernel, tap)))
        history.insert(0, ops.MatMul(step.last, inputs))
    return (
        ops.swapped(outputs, 1, 2),
        ops.swapped(ops.Concat(tuple(history), 1), 1, 2),
    )
