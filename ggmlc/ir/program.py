"""A program is what a front end makes of a model: named graphs, and the task that they perform together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum

from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op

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

    @property
    def main(self) -> Graph:
        return self.graphs[MAIN]

    @property
    def nodes(self) -> Iterator[Op]:
        return (node for graph in self.graphs.values() for node in graph.nodes)
