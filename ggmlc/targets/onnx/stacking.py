"""Joins the layers' states into a few inputs, because Ascend's runtime takes at most 128 axes over all inputs."""

from dataclasses import replace

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Array, MultiOp, Op, Values
from ggmlc.ir.state import KVCache, RecurrentState, State
from ggmlc.ir.types import Shape, TensorType, require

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


class _RecurrentStack(RecurrentState):
    """Its names have no dots, as those of a stacked KV cache have none."""

    @property
    def input(self) -> str:
        return f"past_states{self.suffix}"

    @property
    def output(self) -> str:
        return f"next_states{self.suffix}"


def stack_states(graph: Graph) -> Graph:
    """A pass, for states that the host keeps. Those of one kind and one size of head are stacked along their heads."""
    caches: dict[int, list[State]] = {}
    recurrent: dict[Shape, list[State]] = {}
    for state in graph.states:
        if isinstance(state, KVCache):
            caches.setdefault(state.value.width, []).append(state)
        else:
            recurrent.setdefault(state.value.shape[_HEADS_AXIS + 1 :], []).append(state)

    def heads(states: list[State]) -> dict[str, int]:
        return {state.input: state.value.size(_HEADS_AXIS) for state in states}

    def joined(states: list[State]) -> Op:
        return ops.Concat(tuple(state.value for state in states), _HEADS_AXIS)

    stacks: list[tuple[State, list[State]]] = []
    for size, states in caches.items():
        stacks.append((KVCache(f"_{size}" * (len(caches) > 1), rows := joined(states), rows, heads(states)), states))
    for shape, states in recurrent.items():
        stacks.append((_RecurrentStack("".join(f"_{length}" for length in shape), joined(states)), states))
    pieces: dict[Op, Op] = {}
    for stack, states in stacks:
        pasts = tuple(graph.inputs[state.input] for state in states)
        stacked = ops.Input(stack.input, ops.Concat(pasts, _HEADS_AXIS).type)
        pieces.update(zip(pasts, Split(stacked, _HEADS_AXIS, tuple(heads(states).values())).results(), strict=True))
    return replace(graph, states=tuple(stack for stack, _ in stacks)).rewritten(lambda node: pieces.get(node, node))
