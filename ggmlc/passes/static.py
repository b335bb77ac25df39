"""Passes that make static graphs: graphs of fixed shapes, whose state the host keeps.

A static graph takes the whole KV cache and an attention mask, and returns only the new keys and values.
It needs no scatter, no comparison and no trigonometry, which accelerators lack or do poorly in float16.
"""

from dataclasses import replace

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import POSITIONS, Graph
from ggmlc.ir.node import Array, Op
from ggmlc.ir.state import KVCache
from ggmlc.ir.types import TOKENS, Symbolic, bind
from ggmlc.weights.form import Element
from ggmlc.weights.views import Dense

PREFILL, DECODE = "prefill", "decode"
REAL_TOKENS, POOLING_WEIGHTS = "real_tokens", "pooling_weights"


def tabulate_positions(graph: Graph, length: int, element: Element = Element.F32) -> Graph:
    """Look functions of position up in tables. In float16, an angle of 1,000 is already wrong by a quarter radian."""

    def rule(node: Op) -> Op:
        if not isinstance(node, ops.PositionFunction):
            return node

        def rows(start: int, stop: int) -> Array:
            return node.at(np.arange(start, stop, dtype=np.float32)[:, None])

        table = Dense(node.kind_name, length, node.width, rows, element)
        return ops.Reshape(ops.Embedding(node.positions, table), 1, (1, -1, node.width))

    return graph.rewritten(rule)


def mask_name(window: int | None) -> str:
    return "mask" if window is None else f"mask_window_{window}"


def feed_masks(graph: Graph) -> Graph:
    """The host computes the attention masks, and all else that depends on which tokens are padding."""

    def rule(node: Op) -> Op:
        match node:
            case ops.CausalMask() | ops.TwoWayMask():
                return ops.Input(mask_name(node.window), node.type)
            case ops.RealTokens():
                return ops.Input(REAL_TOKENS, node.type)
            case ops.Positions():
                return ops.Input(POSITIONS, node.type)
            case ops.PoolingWeights():
                return ops.Input(POOLING_WEIGHTS, node.type)
        return node

    return graph.rewritten(rule)


def return_new_rows(graph: Graph) -> Graph:
    """The host appends them to its KV cache."""
    states = (replace(state, value=state.new_rows) if isinstance(state, KVCache) else state for state in graph.states)
    return replace(graph, states=tuple(states))


def bind_lengths(graph: Graph, lengths: dict[Symbolic, int]) -> Graph:
    """Fix the inputs' lengths. Every other op infers its shape anew."""

    def rule(node: Op) -> Op:
        return (
            replace(node, declared=replace(node.type, shape=bind(node.shape, lengths)))
            if isinstance(node, ops.Input)
            else node
        )

    return graph.rewritten(rule)


def fix_token_counts(graph: Graph, chunk: int) -> Graph | dict[str, Graph]:
    """A graph with state becomes two over the same weights: one for a chunk of a prompt, and one for a single token."""
    prefill = bind_lengths(graph, {TOKENS: chunk})
    return {PREFILL: prefill, DECODE: bind_lengths(graph, {TOKENS: 1})} if graph.states else prefill
