"""Runs a graph on many batches a few ops at a time, so that its weights can change between the steps."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.ir.node import Array, Op

Feeds = Mapping[str, Array]
Map = Callable[[Callable[[int], None], Iterable[int]], object]  # calls a function for each number, perhaps in parallel
Rule = Callable[[Op], Op]  # gives the op to run in place of one of the graph's


class StepwiseRun:
    """It holds, for each batch, only the values that ops which have not run yet will need."""

    def __init__(self, graph: Graph, batches: Sequence[Feeds], map_batches: Map) -> None:
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._uses_left = Counter(operand for node in graph.nodes for operand in node.operands.values())
        self._done: set[Op] = set(graph.inputs.values())
        self._batches: list[dict[Op, Array]] = [
            {node: feeds[name] for name, node in graph.inputs.items()} for feeds in batches
        ]
        self._map = map_batches

    def pending(self, goal: Op) -> list[Op]:
        """The ops that have to run for `goal`, in order."""
        found, waiting = set[Op](), [goal]
        while waiting:
            if (node := waiting.pop()) not in found and node not in self._done:
                found.add(node)
                waiting += node.operands.values()
        return sorted(found, key=self._places.__getitem__)

    def advance(self, goal: Op, rule: Rule) -> list[Array]:
        """Run up to `goal`, which some later op must use. Returns its value for each batch."""
        steps = self.pending(goal)
        self._done.update(steps)
        self._uses_left.subtract(operand for node in steps for operand in node.operands.values())
        evaluate = partial(self._evaluate, *self._stage(steps, [node for node in steps if self._uses_left[node]], rule))

        def step(index: int) -> None:
            values = self._batches[index] | evaluate(index)
            self._batches[index] = {node: value for node, value in values.items() if self._uses_left[node]}

        self._map(step, range(len(self._batches)))
        return [values[goal] for values in self._batches]

    def peek(self, goal: Op, rule: Rule) -> list[Array]:
        """What `advance` would return, without advancing."""
        stage, results = self._stage(self.pending(goal), [goal], rule), dict[int, Array]()

        def step(index: int) -> None:
            results[index] = self._evaluate(*stage, index)[goal]

        self._map(step, range(len(self._batches)))
        return [results[index] for index in sorted(results)]

    def _stage(self, steps: Sequence[Op], outputs: Sequence[Op], rule: Rule) -> tuple[Graph, dict[str, Op]]:
        """A graph of these ops alone, and the node that each of its inputs and outputs stands for."""
        new: dict[Op, Op] = {}
        for node in steps:
            for operand in node.operands.values():
                new.setdefault(operand, ops.Input(str(self._places[operand]), operand.type))
            new[node] = rule(node.with_operands(new.__getitem__))
        stage = Graph({str(self._places[node]): new[node] for node in outputs})
        return stage, {str(self._places[node]): node for node in new}

    def _evaluate(self, stage: Graph, nodes: Mapping[str, Op], index: int) -> dict[Op, Array]:
        feeds = {name: self._batches[index][nodes[name]] for name in stage.inputs}
        return {nodes[name]: value for name, value in interpret(stage, feeds).items()}
