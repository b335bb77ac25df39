"""Passes that rotate activations, and leave the graph's results unchanged (QuaRot, Ashkboos et al. 2024).

A few large weights in a row force a coarse scale on all the others. A rotation mixes them, and leaves none large.
"""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.passes.spaces import Reweighting, Space, linear_sources
from ggmlc.weights.form import Element, Floats
from ggmlc.weights.rotation import Rotation
from ggmlc.weights.views import Dense, Derived, as_floats
from ggmlc.weights.weight import Weight


def rotate_stream(graph: Graph) -> Graph:
    """Rotate the residual stream. An RMS norm commutes with that, once its gain has moved into what follows it.

    A gain that goes into the stream cannot move, so a model that norms its blocks' outputs stays as it is.
    """
    if not graph.layers:
        return graph
    size = graph.layers[-1].width
    edit, sources = Reweighting(_with_products_before_tied_heads(graph)), partial(linear_sources, size=size)
    if not (stream := edit.space(edit.graph.layers[-1], sources)):
        return graph
    spaces = [stream]
    for norm in stream.norms:
        normed = edit.space(norm, lambda node, norm=norm: [] if node is norm else sources(node))  # type: ignore[misc]
        gain = norm.gain
        if not normed or normed.writers or normed.tables or normed.norms or not isinstance(gain, ops.Constant):
            return graph
        if not set(edit.users[gain]) <= set(stream.norms):
            return graph
        for reader in normed.readers:
            edit.change(reader, partial(_with_gain, gain=gain))
        edit.change(gain, _ones)
        spaces.append(normed)
    tied = {table.weight for table in stream.tables}
    heads = [node for node in edit.graph.nodes if isinstance(node, ops.Linear) and node.weight in tied]
    _rotate(edit, size, [*spaces, *filter(None, (edit.space(head.x, sources) for head in heads))])
    for head in heads:
        assert isinstance(head.x, ops.Linear)
        edit.change(head.x, partial(as_floats, element=Element.F16))
    return edit.applied()


def rotate_values(graph: Graph) -> Graph:
    """Rotate each head of attention's values, where nothing but projections reads what attention makes of them."""
    edit, spaces = Reweighting(graph), dict[int, list[Space]]()
    for node in graph.nodes:
        if isinstance(node, ops.Attention):
            alike = spaces.setdefault(node.width, [])
            if not any(node in space.values for space in alike):  # layers may share a KV cache
                space = edit.space(node, partial(linear_sources, size=node.width))
                alike += [space] if space and not space.norms else []
    for size, alike in spaces.items():
        _rotate(edit, size, alike)
    return edit.applied()


def _rotate(edit: Reweighting, size: int, spaces: list[Space]) -> None:
    rotation = Rotation(size)

    @cache  # so that a tied table stays tied
    def by_rows(weight: Weight) -> Weight:
        return Derived(weight, lambda matrix, start: rotation.of_rows(matrix))

    def by_columns(weight: Weight) -> Weight:
        return Derived(weight, lambda matrix, start: rotation.of_columns(matrix), rows_together=size)

    for space in spaces:
        for node in [*space.tables, *space.readers]:
            edit.change(node, by_rows)
        for writer in space.writers:
            edit.change(writer, by_columns)


def _with_products_before_tied_heads(graph: Graph) -> Graph:
    """An output layer that is also the embedding cannot take the final norm's gain. An identity matrix takes it.

    That matrix is auxiliary. With 8 bits it would add more error than all the others together.
    """
    tables = {node.weight for node in graph.nodes if isinstance(node, ops.Embedding)}

    def rule(node: Op) -> Op:
        if not (isinstance(node, ops.Linear) and node.weight in tables):
            return node
        size = node.x.width
        identity = Dense("final_gain", size, size, lambda start, stop: np.eye(stop - start, size, start, np.float32))
        return replace(node, x=ops.Linear(node.x, identity))

    return graph.rewritten(rule)


def _with_gain(weight: Weight, gain: ops.Constant) -> Weight:
    factors = cache(gain.array)

    def multiplied(matrix: Floats, start: int) -> Floats:
        return np.asarray(matrix * factors())

    return Derived(weight, multiplied)


def _ones(gain: Weight) -> Weight:
    return Derived(gain, lambda matrix, start: np.ones_like(matrix))
