"""A pass that gives a matrix's columns one magnitude, and leaves the graph's results unchanged.

A row's scale then suits all its columns. What a column is multiplied by, its input is divided by where it is made: in a
norm's gain, or in the rows of another matrix.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph, weight_of
from ggmlc.ir.node import Op
from ggmlc.passes.spaces import Product, Reweighting, Space, linear_sources
from ggmlc.weights.form import Floats
from ggmlc.weights.views import Derived
from ggmlc.weights.weight import Weight

_LARGEST_FACTOR = 4  # so that activations stay within float16


def equalize_columns(graph: Graph) -> Graph:
    edit, uses, seen = Reweighting(graph), Counter(map(weight_of, graph.nodes)), set[Op]()
    for node in graph.nodes:
        if not isinstance(node, Product) or node.weight.auxiliary or node.x in seen:
            continue
        space = edit.space(node.x, partial(_sources, size=node.x.width))
        seen |= space.values if space else {node.x}
        if space and _can_scale(space, node.x.width) and all(uses[each.weight] == 1 for each in space.readers):
            _scale(edit, space)
    return edit.applied()


def _sources(node: Op, size: int) -> list[Op] | None:
    """A factor for each element also passes through a gain and through a gate."""
    match node:
        case ops.Norm(gain=gain):
            return [gain]
        case ops.Multiply(left=left, right=right) if left.shape[-1:] == right.shape[-1:]:
            return [left if isinstance(right, ops.Unary) else right]
    return linear_sources(node, size)


def _can_scale(space: Space, size: int) -> bool:
    """The hidden units of different experts are unrelated, so no one factor would suit a column of them all."""
    by_experts = any(isinstance(writer, ops.ExpertLinear) for writer in space.writers)
    return not (space.norms or by_experts) and all(value.shape[-1] == size for value in space.values)


def _scale(edit: Reweighting, space: Space) -> None:
    factors = cache(partial(_factors, [reader.weight for reader in space.readers if not reader.weight.auxiliary]))

    def multiplied_columns(matrix: Floats, start: int) -> Floats:
        return matrix * factors()

    def divided_columns(matrix: Floats, start: int) -> Floats:
        return matrix / factors()

    def divided_rows(matrix: Floats, start: int) -> Floats:
        return matrix / factors()[start : start + len(matrix), None]

    for reader in space.readers:
        edit.change(reader, partial(Derived, change=multiplied_columns))
    for table in space.tables:
        edit.change(table, partial(Derived, change=divided_columns))
    for writer in space.writers:
        edit.change(writer, partial(Derived, change=divided_rows))


def _factors(weights: Sequence[Weight]) -> Floats:
    """What brings each column to the usual magnitude. Each row counts alike, because each has its own scale."""
    powers = np.zeros(weights[0].columns, np.float32)
    for weight in weights:
        for piece in weight.pieces():
            squares = np.square(weight.floats(*piece).clip(-1e15, 1e15))
            powers += 1 / (squares.mean(1) + np.float32(1e-30)) @ squares
    usual = np.median(powers) or np.float32(1)
    return np.asarray((powers / usual).clip(_LARGEST_FACTOR**-2, _LARGEST_FACTOR**2) ** -0.5, np.float32)
