"""Mixtures of experts. Each expert lies behind an IF, so only those that a step's tokens have chosen run.

GATHER cannot stand in for that: it expands blocks to floats, which takes 17 times as long as multiplying by them.
"""

import math

import numpy as np

from ggmlc.formats.circle.schema import Type
from ggmlc.ir import ops
from ggmlc.targets.circle.builder import Builder, Tensor, shape_of
from ggmlc.weights.views import RowRange
from ggmlc.weights.weight import Weight


def top_k(net: Builder, op: ops.TopK) -> Tensor:
    values, indices = (net.tensor(shape_of(op), type) for type in (Type.FLOAT32, Type.INT32))
    net.operator("TOPK_V2", [net[op.x], net.indices(op.count)], [values, indices])
    return indices


def take(net: Builder, op: ops.Take) -> Tensor:
    x = net[op.x]
    return net.gather(net.reshape(x, (math.prod(x.shape),)), _flat_places(net, net[op.indices], op.x.width))


def expert_linear(net: Builder, op: ops.ExpertLinear) -> Tensor:
    """An expert that any token has chosen runs for all tokens of the step."""
    chosen, tokens = net[op.chosen], op.size(1)
    wanted = net.once(("wanted", op.chosen), lambda: _wanted(net, chosen, op.experts))
    inputs = net.once(("inputs", op.x, op.chosen), lambda: _inputs(net, net[op.x], chosen, op.experts))
    products = [
        _product_if(net, *each)
        for each in zip(wanted, inputs, RowRange.equal_parts(op.weight, op.experts), strict=True)
    ]
    side_by_side = net.op("CONCATENATION", products, (tokens, op.weight.rows), "ConcatenationOptions", axis=1)
    return net.gather(net.reshape(side_by_side, (tokens * op.experts, op.width)), _flat_places(net, chosen, op.experts))


def _flat_places(net: Builder, indices: Tensor, width: int) -> Tensor:
    """Indices into rows of `width` elements, counted from the start of the first row."""
    rows = indices.shape[:-1]
    return net.binary("ADD", indices, net.indices(np.arange(math.prod(rows)).reshape(*rows, 1) * width))


def _one_hot(net: Builder, chosen: Tensor, experts: int) -> Tensor:
    """[tokens, choices, experts]."""
    return net.gather(net.floats(np.eye(experts)), net.reshape(chosen, chosen.shape[1:]))


def _wanted(net: Builder, chosen: Tensor, experts: int) -> list[Tensor]:
    counts = net.unstack(net.reshape(net.sum(_one_hot(net, chosen, experts), 0, 1), (experts, 1)))
    return [net.op("GREATER", [count, net.floats(0)], (1,), type=Type.BOOL) for count in counts]


def _inputs(net: Builder, x: Tensor, chosen: Tensor, experts: int) -> list[Tensor]:
    """[tokens, width] for each expert. Where a token has not chosen the expert, any vector will do."""
    _, tokens, choices, width = x.shape
    vectors = net.reshape(x, (tokens * choices, width))
    if choices == 1:
        return [vectors] * experts
    numbers = net.floats(np.arange(tokens * choices).reshape(tokens, choices, 1))
    places = net.sum(net.binary("MUL", _one_hot(net, chosen, experts), numbers), 1)
    by_expert = net.op("TRANSPOSE", [places, net.ints(1, 0)], (experts, tokens))
    return net.unstack(net.gather(vectors, net.op("CAST", [by_expert], by_expert.shape, type=Type.INT32)))


def _product_if(net: Builder, condition: Tensor, x: Tensor, weight: Weight) -> Tensor:
    shape = x.shape[0], weight.rows

    def zeros(branch: Builder, _: Tensor) -> Tensor:
        return branch.op("NEG", [branch.floats(np.zeros(shape))], shape)

    return net.op(
        "IF",
        [condition, x],
        shape,
        "IfOptions",
        Type.FLOAT32,
        thenSubgraphIndex=net.branch(weight, x.shape, lambda branch, own: branch.product(own, weight)),
        elseSubgraphIndex=net.branch(shape, x.shape, zeros),
    )
