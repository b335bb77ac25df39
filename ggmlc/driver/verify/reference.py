"""What `verify` expects of an artefact, from the interpreter, and the first layer in which the artefact differs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ggmlc.driver.verify.comparison import relative_error
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.ir.node import Array, Op

_LIKELIEST = 32  # the tokens whose logits are kept at each position, where not all are
_SKETCH_SIZE, _SKETCHED_START, _SKETCHED_TAIL = 8, 16, 8


@dataclass(frozen=True)
class Expected:
    """A model's results at some positions of a text."""

    positions: Array  # rising
    tokens: Array  # [positions, tokens]: whose logits these are
    logits: Array
    sketched: Array  # the positions of the sketches
    sketches: Mapping[str, Array]  # of each layer's output and each KV cache, by the names that sessions probe
    peaks: Array  # the largest activation in each layer

    def beside(self, positions: Array, actual: Array) -> tuple[Array, Array]:
        """The expected logits at these positions, and those of `actual` for the same tokens."""
        rows = np.searchsorted(self.positions, positions)
        return self.logits[rows], np.take_along_axis(actual, self.tokens[rows], 1)

    def shortfalls(self, positions: Sequence[int], choices: Sequence[int]) -> Array:
        """How far each chosen token's logit is below the largest. For one that was not kept, it is at least this."""
        rows = np.searchsorted(self.positions, positions)
        logits = self.logits[rows]
        chosen = np.where(self.tokens[rows] == np.array(choices)[:, None], logits, logits.min(1, keepdims=True))
        return np.asarray(logits.max(1) - chosen.max(1))

    def abridged(self) -> Expected:
        """With only the likeliest tokens, which makes it small enough to store."""
        count = min(_LIKELIEST, self.logits.shape[1])
        kept = np.sort([np.argpartition(row, -count)[-count:].copy() for row in self.logits])
        tokens, logits = (np.take_along_axis(each, kept, 1) for each in (self.tokens, self.logits))
        return replace(self, tokens=tokens.astype(np.int32), logits=logits)


class Reading:
    """A graph's run over a text. It computes logits on demand, since a long text's would take gigabytes."""

    def __init__(self, graph: Graph, tokens: Sequence[int], feeds: Mapping[str, Array] = {}) -> None:
        last, body = graph.layers[-1], Graph({"hidden": graph.layers[-1]}, layers=graph.layers)
        names = _probe_names(graph)
        self.peaks = [0.0] * len(graph.layers)
        self._sketches: dict[str, Array] = {}

        def observe(node: Op, result: Array) -> None:
            layer = body.layer_of[node]
            self.peaks[layer] = max(self.peaks[layer], peak_of(node, result))
            if node in names:
                self._sketches[names[node]] = sketch(result)

        self._hidden = interpret(body, {**first_feeds(graph, np.array([tokens])), **feeds}, observe=observe)["hidden"]
        hidden = ops.Input("hidden", last.type)
        self._head = Graph(graph.results).rewritten(lambda node: hidden if node is last else node)

    def logits(self, positions: Sequence[int]) -> Array:
        (logits,) = interpret(self._head, {"hidden": self._hidden[:, positions]}).values()
        return np.asarray(logits[0])

    def expected(self, positions: Sequence[int]) -> Expected:
        logits, sketched = (
            self.logits(positions),
            np.unique([*positions[:_SKETCHED_START], *positions[-_SKETCHED_TAIL:]]),
        )
        tokens = np.broadcast_to(np.arange(logits.shape[1], dtype=np.int32), logits.shape)
        sketches = {name: rows[sketched] for name, rows in self._sketches.items()}
        return Expected(np.array(positions), tokens, logits, sketched, sketches, np.array(self.peaks))


def peak_of(node: Op, value: Array) -> float:
    """The largest magnitude of an activation. Other values count as zero."""
    is_activation = node.is_float and value.size and not isinstance(node, ops.Mask)
    return max(float(value.max()), -float(value.min())) if is_activation else 0.0


def sketch(value: Array) -> Array:
    """A few random projections of each token's part of a value. They differ about as much as the whole does."""
    by_token = np.moveaxis(value.astype(np.float32, copy=False), -2, 0).reshape(value.shape[-2], -1)
    return np.asarray(by_token @ _projection(by_token.shape[1]))


def first_divergence(graph: Graph, expected: Expected, sketches: Mapping[str, Array], limit: float) -> str | None:
    """Where other sketches first differ from the expected ones. They have a row for each of the first `sketched`."""

    def diverges(name: str) -> bool:
        # Token by token, because the first token's huge activations would drown a fault in all the others.
        return not np.mean(list(map(relative_error, expected.sketches[name], sketches[name], strict=False))) <= limit

    if not sketches:
        return None
    names = {node: name for node, name in _probe_names(graph).items() if name in sketches and name in expected.sketches}
    for node, layer in graph.layer_of.items():
        if node in names and diverges(names[node]):
            if node is graph.layers[layer] or not layer or "layer.0" in sketches:
                return f"layer {layer}"
            return f"layer {layer - 1}, or the keys and values of layer {layer}"
    return "the output layer" if "layer.0" in sketches else f"layer {len(graph.layers) - 1}, or the output layer"


def _probe_names(graph: Graph) -> dict[Op, str]:
    caches = {state.value: state.input for state in graph.states if isinstance(state.value, ops.Append)}
    return caches | {node: f"layer.{index}" for index, node in enumerate(graph.layers)}


@cache
def _projection(width: int) -> Array:
    return np.random.RandomState(width).standard_normal((width, _SKETCH_SIZE)).astype(np.float32)
