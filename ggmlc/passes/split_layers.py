"""Splits a graph between layers, for a runtime that limits the size of a file."""

from collections.abc import Callable, Sequence

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph, weight_of
from ggmlc.ir.node import Op
from ggmlc.support.errors import UnsupportedModelError, quoted
from ggmlc.support.units import byte_size
from ggmlc.weights.weight import Weight


def split_layers(graph: Graph, size_of: Callable[[Weight], int], limit: int) -> list[Graph]:
    """Graphs to run in order, each with at most `limit` bytes of weights.

    Each takes, by name, the inputs of the whole and the outputs of those before it.
    A weight that several of them need is in each.
    """
    if sum(map(size_of, graph.weights)) <= limit:
        return [graph]
    runs: list[list[Op]] = [[]]
    held: set[Weight] = set()
    for stage in _stages(graph):
        weights = _weights(stage)
        if (size := sum(map(size_of, weights))) > limit:
            largest = max(sorted(weights, key=lambda weight: weight.name), key=size_of)
            raise UnsupportedModelError(
                f"The layer that holds {quoted(largest.name)} takes {byte_size(size)}, "
                f"and a file of this target holds {byte_size(limit)}.",
                "Choose a smaller quantisation of the model, or add --weights int8 or int4.",
            )
        if sum(map(size_of, held | weights)) > limit:
            runs.append([])
            held = set()
        runs[-1] += stage
        held |= weights
    return _connected(graph, runs)


def _stages(graph: Graph) -> list[list[Op]]:
    """The ops that have operands, in runs that stay together: each table's lookup, each layer, and what follows."""
    lookups = [node for node in graph.nodes if isinstance(node, ops.Embedding)]
    ends = {*lookups, *graph.layers}
    stages: list[list[Op]] = [[]]
    for node in Graph(graph.outputs, layers=(*lookups, *graph.layers)).nodes:
        if node.operands:
            stages[-1].append(node)
        if node in ends:
            stages.append([])
    return stages


def _weights(stage: Sequence[Op]) -> set[Weight]:
    leaves = [operand for node in stage for operand in node.operands.values() if not operand.operands]
    return {weight for node in (*stage, *leaves) if (weight := weight_of(node))}


def _connected(graph: Graph, runs: Sequence[Sequence[Op]]) -> list[Graph]:
    """Inputs and constants are repeated wherever they are needed. Any other value is handed on."""
    home = {node: index for index, run in enumerate(runs) for node in run}
    outputs = dict(graph.outputs)
    names = {node: name for name, node in outputs.items()}
    copies: list[dict[Op, Op]] = []
    for index, run in enumerate(runs):
        copy: dict[Op, Op] = {}
        for node in run:
            for operand in node.operands.values():
                if operand in copy:
                    continue
                if home.get(operand, index) == index:
                    copy[operand] = operand
                else:
                    name = names.setdefault(operand, f"between.{len(names) - len(graph.outputs)}")
                    outputs[name], copy[operand] = operand, ops.Input(name, operand.type)
            copy[node] = node.with_operands(copy.__getitem__)
        copies.append(copy)
    return [
        Graph({name: copy[node] for name, node in outputs.items() if home[node] == index})
        for index, copy in enumerate(copies)
    ]
