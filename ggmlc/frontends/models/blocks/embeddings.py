"""Learned vectors that are added to each token's embedding."""

from ggmlc.frontends.models.projections import auxiliary
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.weights.views import Dense


def learned_positions(scope: Scope, x: Op) -> Op:
    table = scope.tracer.tensors.matrix("position_embd.weight", scope.config.trained_context, x.width)
    return ops.Add(x, ops.Embedding(scope.tracer.positions, auxiliary(table)))


def first_token_type(scope: Scope, x: Op) -> Op:
    """As in llama.cpp, every token is of the first type, even those of a pair's second text."""
    if not scope.has(name := "token_types.weight"):
        return x
    table = scope.tracer.tensors.matrix(name, (1, *scope.shape(name))[-2], x.width)
    return ops.Add(x, ops.Constant(Dense(name, 1, x.width, table.floats), (x.width,)))
