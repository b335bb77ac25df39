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
        weights = {weight for node in stage if (weight := weight_of(node))}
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
    """The ops in runs that stay together: each large table's lookup, each layer, and what follows.

    Inputs, constants and what comes of them and of small tables alone are in every run that needs them.
    Qualcomm's compiler crashes on a part that hands its rotary tables on.
    """
    repeated: set[Op] = set()
    for node in graph.nodes:
        is_small = not (weight := weight_of(node)) or weight.auxiliary or not node.operands
        if is_small and repeated.issuperset(node.operands.values()):
            repeated.add(node)
    repeated -= set(graph.outputs.values())

    def with_repeated(node: Op) -> list[Op]:
        return [
            *(each for operand in node.operands.values() if operand in repeated for each in with_repeated(operand)),
            node,
        ]

    # A lookup by chosen experts belongs to its layer.
    lookups = [node for node in graph.nodes if isinstance(node, ops.Embedding) and node.ids in repeated]
    ends = [node for node in (*lookups, *graph.layers) if node not in repeated]
    stages: list[list[Op]] = [[]]
    for node in Graph(graph.outputs, layers=tuple(ends)).nodes:
        if node not in repeated:
            stages[-1] += with_repeated(node)
        if node in ends:
            stages.append([])
    return stages


def _connected(graph: Graph, runs: Sequence[Sequence[Op]]) -> list[Graph]:
    """A value that a run needs, and does not compute, is handed on from an earlier one."""
    outputs = dict(graph.outputs)
    names = {node: name for name, node in outputs.items()}
    copies: list[dict[Op, Op]] = []
    for run in runs:
        copy: dict[Op, Op] = {}
        for node in dict.fromkeys(run):
            for operand in node.operands.values():
                if operand not in copy:
                    name = names.setdefault(operand, f"between.{len(names) - len(graph.outputs)}")
                    outputs[name], copy[operand] = operand, ops.Input(name, operand.type)
            copy[node] = node.with_operands(copy.__getitem__)
        copies.append(copy)
    return [
        Graph({name: copy[node] for name, node in outputs.items() if node in computed})
        for copy, computed in zip(copies, map(set, runs), strict=True)
    ]
