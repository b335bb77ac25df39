"""A program is what a front end makes of a model: named graphs, and the task that they perform together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.vision import Vision

MAIN = "model"  # the name of the graph that reads the text


class Task(StrEnum):
    """Passes and targets compile graphs, and do not look at the task. The driver and the runtime do."""

    GENERATE = "generate"
    EMBED = "embed"
    RANK = "rank"


@dataclass(frozen=True)
class Program:
    task: Task
    graphs: Mapping[str, Graph]
    vision: Vision | None = None
    # They turn pictures into tokens. Their weights stay exact, so the passes over `graphs` leave them alone.
    towers: Mapping[str, Graph] = field(default_factory=dict)

    @property
    def main(self) -> Graph:
        return self.graphs[MAIN]

    @property
    def nodes(self) -> Iterator[Op]:
        return (node for graph in self.graphs.values() for node in graph.nodes)
