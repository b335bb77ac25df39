"""From the traced graph to graphs over a cache of fixed length, which the host keeps.

Such a graph takes the whole cache and a mask for each window, and returns only the new keys and values.
It needs no scatter, no comparison and no trigonometry, which accelerators lack or do poorly in float16.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Array, Op
from ggmlc.ir.types import BATCH, PAST, TOKENS, Symbolic, bind
from ggmlc.passes import run_passes
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.weights.form import Element
from ggmlc.weights.views import Dense

PREFILL, DECODE = "prefill", "decode"


def tabulate_positions(graph: Graph, length: int, element: Element = Element.F32, compact: bool = False) -> Graph:
    """Look functions of position up in tables. In float16, an angle of 1,000 is already wrong by a quarter radian.

    `compact` stores only one of a rotary table's equal halves, which matters at a model's whole trained length.
    """

    def rule(node: Op) -> Op:
        if not isinstance(node, ops.PositionFunction):
            return node
        width = node.width // 2 if compact and isinstance(node, ops.RotaryTable) else node.width

        def rows(start: int, stop: int) -> Array:
            return node.at(np.arange(start, stop, dtype=np.float32)[:, None])[:, :width]

        table = Dense(node.kind_name, length, width, rows, element)
        found = ops.Reshape(ops.Embedding(node.positions, table), 1, (1, -1, width))
        return found if width == node.width else ops.Concat(found, found, 3)

    return graph.rewritten(rule)


def mask_name(window: int | None) -> str:
    return "mask" if window is None else f"mask_window_{window}"


def feed_masks(graph: Graph) -> Graph:
    def rule(node: Op) -> Op:
        return ops.Input(mask_name(node.window), node.type) if isinstance(node, ops.CausalMask) else node

    return graph.rewritten(rule)


def return_new_rows(graph: Graph) -> Graph:
    def renamed(name: str) -> str:
        return name.replace("present.", "new_key_values.") if isinstance(graph.outputs[name], ops.Append) else name

    outputs = {
        renamed(name): node.new if isinstance(node, ops.Append) else node for name, node in graph.outputs.items()
    }
    return replace(graph, outputs=outputs, carried={past: renamed(name) for past, name in graph.carried.items()})


def bind_lengths(graph: Graph, lengths: dict[Symbolic, int]) -> Graph:
    """Fix the inputs' lengths. Every other op infers its shape anew."""

    def rule(node: Op) -> Op:
        return (
            replace(node, declared=replace(node.type, shape=bind(node.shape, lengths)))
            if isinstance(node, ops.Input)
            else node
        )

    return graph.rewritten(rule)


def host_cache_graph(graph: Graph, positions: int, past: int | None, tables: Element = Element.F32) -> Graph:
    """The graph for one text at a time. Its count of tokens stays open, as does its cache if `past` is None."""
    if any(isinstance(node, ops.DeltaStep) for node in graph.nodes):
        raise UnsupportedModelError(
            "The model has recurrent layers, whose state the padding of a static graph would spoil.",
            "Compile it for cpu or gpu.",
        )
    return run_passes(
        graph,
        partial(tabulate_positions, length=positions, element=tables),
        feed_masks,
        return_new_rows,
        partial(bind_lengths, lengths={BATCH: 1} if past is None else {BATCH: 1, PAST: past}),
    )


def static_graphs(graph: Graph, context: int, chunk: int, tables: Element = Element.F32) -> dict[str, Graph]:
    """A graph for `chunk` tokens and one for a single token, without any open length and over the same weights."""
    open_tokens = host_cache_graph(graph, context, context, tables)
    return {
        name: run_passes(open_tokens, partial(bind_lengths, lengths={TOKENS: tokens}))
        for name, tokens in ((PREFILL, chunk), (DECODE, 1))
    }
