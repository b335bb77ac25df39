"""Joins the layers' KV caches into one input, because Ascend's runtime takes at most 128 axes over all inputs."""

from dataclasses import replace

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Array, MultiOp, Op, Values
from ggmlc.ir.state import KVCache, State
from ggmlc.ir.types import TensorType, require

_HEADS_AXIS = 1


class Split(MultiOp):
    """Cuts an axis into pieces of the given sizes."""

    x: Op
    axis: int
    sizes: tuple[int, ...]

    def infer_results(self) -> tuple[TensorType, ...]:
        require(0 <= self.axis < self.x.rank and sum(self.sizes) == self.x.shape[self.axis], "the sizes differ")
        before, after = self.x.shape[: self.axis], self.x.shape[self.axis + 1 :]
        return tuple(TensorType((*before, size, *after), self.x.type.kind) for size in self.sizes)

    def evaluate_results(self, value: Values) -> tuple[Array, ...]:
        return tuple(np.split(value(self.x), np.cumsum(self.sizes[:-1], dtype=int), self.axis))


def stack_caches(graph: Graph) -> Graph:
    """A pass, for caches that the host keeps. They are stacked along their heads, with a stack for each head size."""
    by_size: dict[int, list[KVCache]] = {}
    for state in graph.states:
        if isinstance(state, KVCache):
            by_size.setdefault(state.value.width, []).append(state)
    states: list[State] = [state for state in graph.states if not isinstance(state, KVCache)]
    pieces: dict[Op, Op] = {}
    for size, caches in by_size.items():
        pasts = [graph.inputs[cache.input] for cache in caches]
        heads = {past.name: past.size(_HEADS_AXIS) for past in pasts}
        new_rows = ops.Concat(tuple(cache.new_rows for cache in caches), _HEADS_AXIS)
        states.append(stack := KVCache(f"_{size}" if len(by_size) > 1 else "", new_rows, new_rows, heads))
        stacked = ops.Input(stack.input, ops.Concat(tuple(pasts), _HEADS_AXIS).type)
        pieces.update(zip(pasts, Split(stacked, _HEADS_AXIS, tuple(heads.values())).results(), strict=True))
    return replace(graph, states=tuple(states)).rewritten(lambda node: pieces.get(node, node))
