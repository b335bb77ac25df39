"""Passes that fit a graph to Intel's NPU pipeline, whose shapes are static and whose prompts are padded."""

from dataclasses import replace
from functools import cache

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import PRESENT, Graph
from ggmlc.ir.node import Op
from ggmlc.weights.views import Dense

_EXPERTS_FIRST = (0, 2, 1, 3)


def run_all_experts(graph: Graph) -> Graph:
    """Multiply by every expert and keep the chosen ones' results, as no static shape holds an expert's own tokens."""

    @cache
    def one_hot(chosen: Op, count: int) -> Op:
        identity = Dense("one_hot", count, count, lambda start, stop: np.eye(count, dtype=np.float32)[start:stop])
        return ops.Embedding(chosen, identity)

    def rule(op: Op) -> Op:
        if not isinstance(op, ops.ExpertLinear):
            return op
        choices = one_hot(op.chosen, op.experts)  # [batch, tokens, choices, experts]
        if op.x.size(2) == 1:
            side_by_side = ops.Linear(ops.Reshape(op.x, 2, (-1,)), op.weight)
            return ops.MatMul(choices, ops.Reshape(side_by_side, 2, (op.experts, op.width)))
        dealt = ops.MatMul(ops.Transpose(choices, (0, 1, 3, 2)), op.x)  # zeros for an expert that was not chosen
        matrices = ops.Constant(op.weight, (op.experts, op.width, op.weight.columns))
        products = ops.MatMul(ops.Transpose(dealt, _EXPERTS_FIRST), matrices, transposed=True)
        return ops.MatMul(choices, ops.Transpose(products, _EXPERTS_FIRST))

    return graph.rewritten(rule)


def hold_state_over_padding(graph: Graph) -> Graph:
    """Padding can come in the middle of a prompt, where it must neither decay a recurrent state nor write to it."""

    @cache
    def idle(gate: Op) -> Op:
        return ops.ZeroPadding(gate, graph.inputs[PRESENT])

    def rule(op: Op) -> Op:
        return replace(op, log_decay=idle(op.log_decay), rate=idle(op.rate)) if isinstance(op, ops.DeltaStep) else op

    return graph.rewritten(rule)


def unshare_gains(graph: Graph) -> Graph:
    """Where it folds like blocks into one function, the pipeline needs a constant shared by all of them or by none."""
    taken: set[Op] = set()

    def rule(op: Op) -> Op:
        if not isinstance(op, ops.RmsNorm) or not isinstance(gain := op.gain, ops.Constant):
            return op
        if gain not in taken:
            taken.add(gain)
            return op
        shared = gain.weight
        return replace(op, gain=replace(gain, weight=Dense(shared.name, shared.rows, shared.columns, shared.floats)))

    return graph.rewritten(rule)
