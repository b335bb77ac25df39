"""Splits a graph between layers, for a runtime that limits the size of a file or a session."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph, weight_of
from ggmlc.ir.node import Op
from ggmlc.support.errors import UnsupportedModelError, quoted
from ggmlc.support.units import byte_size
from ggmlc.weights.weight import Weight


def split_together(
    graphs: Mapping[str, Graph], size_of: Callable[[Weight], int], limit: int, largest_layer: int
) -> list[dict[str, Graph]]:
    """The first part of every graph, then the second, and so on. Graphs with the same weights are cut alike."""
    parts = (split_layers(graph, size_of, limit, largest_layer) for graph in graphs.values())
    return [{name: part for name, part in zip(graphs, each, strict=True) if part} for each in zip_longest(*parts)]


def split_layers(graph: Graph, size_of: Callable[[Weight], int], limit: int, largest_layer: int) -> list[Graph]:
    """Graphs to run in order, each with at most `limit` bytes of weights, or else with only one layer.

    Each takes, by name, the inputs of the whole and the outputs of those before it.
    A weight that several of them need is in each.
    """
    if sum(map(size_of, graph.weights)) <= limit:
        return [graph]
    runs: list[list[Op]] = [[]]
    held: set[Weight] = set()
    for stage in _stages(graph):
        weights = _weights(stage)
        if (size := sum(map(size_of, weights))) > largest_layer:
            largest = max(sorted(weights, key=lambda weight: weight.name), key=size_of)
            raise UnsupportedModelError(
                f"The layer that holds {quoted(largest.name)} takes {byte_size(size)}, "
                f"and a part of this target holds {byte_size(largest_layer)}.",
                "Choose a smaller quantisation of the model, or add --weights int8 or int4.",
            )
        if held and weights and sum(map(size_of, held | weights)) > limit:
            runs.append([])
            held = set()
        runs[-1] += stage
        held |= weights
    return _connected(graph, runs)


def _stages(graph: Graph) -> list[list[Op]]:
    """The ops that have operands, in runs that stay together: each table's lookup, each layer, and what follows."""
    lookups = [node for node in graph.nodes if _is_first_lookup(node)]
    ends = {*lookups, *graph.layers}
    stages: list[list[Op]] = [[]]
    for node in Graph(graph.outputs, layers=(*lookups, *graph.layers)).nodes:
        if node.operands:
            stages[-1].append(node)
        if node in ends:
            stages.append([])
    return stages


def _is_first_lookup(node: Op) -> bool:
    """A lookup by chosen experts belongs to its layer."""
    return isinstance(node, ops.Embedding) and isinstance(node.ids, ops.Input)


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
