"""Runs a graph in numpy. Weights are read as each op needs them, and values are dropped after their last use."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from ggmlc.ir.graph import IDS, POSITIONS, PRESENT, Graph
from ggmlc.ir.node import Array, Op
from ggmlc.ir.types import BATCH, PAST, bind
from ggmlc.ir.vision import TOKEN_TYPES


def interpret(
    graph: Graph,
    feeds: Mapping[str, Array],
    *,
    precision: DTypeLike = np.float32,
    observe: Callable[[Op, Array], object] = lambda node, result: None,
) -> dict[str, Array]:
    """The graph's outputs. Each op computes in float32, as fused kernels do, and rounds its result to `precision`."""
    values: dict[Op, Array] = {node: feeds[name] for name, node in graph.inputs.items()}
    last_user = {operand: node for node in graph.nodes for operand in node.operands.values()}
    outputs = set(graph.outputs.values())
    for node in graph.nodes:
        result = values[node] if node in values else node.evaluate(values.__getitem__)
        if node.is_float:
            with np.errstate(over="ignore"):
                result = result.astype(precision, copy=False).astype(np.float32, copy=False)
        values[node] = result
        observe(node, result)
        for operand in set(node.operands.values()) - outputs:
            if last_user[operand] is node:
                del values[operand]
    return {name: values[node] for name, node in graph.outputs.items()}


def first_feeds(graph: Graph, ids: Array) -> dict[str, Array]:
    """What a traced graph takes for [batch, tokens] ids at the start of a text."""
    rows = (given.size(0),) if (given := graph.inputs.get(POSITIONS)) and given.rank > ids.ndim else ()
    positions = np.broadcast_to(np.arange(ids.shape[1]), rows + ids.shape)
    feeds = {IDS: ids, PRESENT: np.ones_like(ids), POSITIONS: positions, TOKEN_TYPES: np.zeros_like(ids)}
    for state in graph.states:
        shape = bind(graph.inputs[state.input].shape, {BATCH: len(ids), PAST: 0})
        feeds[state.input] = np.zeros([length for length in shape if isinstance(length, int)], np.float32)
    return feeds
