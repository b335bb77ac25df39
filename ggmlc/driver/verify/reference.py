"""The logits that `verify` expects, from the interpreter, and the first layer in which an artefact differs."""

from collections.abc import Mapping, Sequence

import numpy as np

from ggmlc.driver.verify.comparison import relative_error
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.ir.node import Array, Op


class Reference:
    """It keeps the last layer's output and computes logits on demand, since a long text's would take gigabytes."""

    def __init__(self, graph: Graph, tokens: Sequence[int]) -> None:
        last, body = graph.layers[-1], Graph({"hidden": graph.layers[-1]}, layers=graph.layers)
        self.peaks = [0.0] * len(graph.layers)  # the largest activation in each layer

        def observe(node: Op, result: Array) -> None:
            if node.is_float and result.size:
                layer = body.layer_of[node]
                self.peaks[layer] = max(self.peaks[layer], float(result.max()), -float(result.min()))

        self._hidden = interpret(body, first_feeds(graph, np.array([tokens])), observe=observe)["hidden"]
        hidden = ops.Input("hidden", last.type)
        self._head = Graph(graph.results).rewritten(lambda node: hidden if node is last else node)

    def logits(self, positions: Sequence[int]) -> Array:
        (logits,) = interpret(self._head, {"hidden": self._hidden[:, positions]}).values()
        return np.asarray(logits[0])


def first_divergence(graph: Graph, tokens: Sequence[int], probed: Mapping[str, Array], limit: float) -> str | None:
    """Where the inner values that a runtime gave first differ from the interpreter's."""
    if not probed:
        return None
    layers = {f"layer.{index}": node for index, node in enumerate(graph.layers)}
    caches = {state.input: state.value for state in graph.states}
    names = {node: name for name, node in (layers | caches).items() if name in probed}
    expected = interpret(Graph({name: node for node, name in names.items()}), first_feeds(graph, np.array([tokens])))

    def diverges(name: str) -> bool:
        # Token by token, because the first token's huge activations would drown a fault in all the others.
        own, wanted = (np.moveaxis(x[name].astype(np.float32), -2, 0) for x in (probed, expected))
        return not np.mean(list(map(relative_error, wanted, own))) <= limit

    for node, layer in graph.layer_of.items():
        if node in names and diverges(names[node]):
            if node is graph.layers[layer] or not layer:
                return f"layer {layer}"
            return f"layer {layer - 1}, or the keys and values of layer {layer}"
    return "the output layer" if "layer.0" in probed else f"layer {len(graph.layers) - 1}, or the output layer"
