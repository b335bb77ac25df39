"""Finds the values of a graph that share a basis, so that a pass can change that basis by changing only weights."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.weights.weight import Weight

Product = ops.Linear | ops.ExpertLinear
Table = ops.Embedding | ops.Constant
# The operands whose change of basis gives an op's value the same change. None if there are none such.
Sources = Callable[[Op], list[Op] | None]


@dataclass
class Space:
    values: set[Op] = field(default_factory=set)
    writers: list[Product] = field(default_factory=list)  # a vector of the space is a column of their weights
    tables: list[Table] = field(default_factory=list)  # it is a row of theirs
    readers: list[Product] = field(default_factory=list)
    norms: list[ops.RmsNorm] = field(default_factory=list)  # they read the space, and their results are not in it


def linear_sources(node: Op, size: int) -> list[Op] | None:
    """For any linear map of each run of `size` elements along the last axis."""
    match node:
        case ops.Add(left=left, right=right) if left.shape[-1:] == right.shape[-1:]:
            return [left, right]
        case ops.Multiply(left=left, right=right) if right.shape[-1:] in ((), (1,)):
            return [left]
        case ops.Sum(x=x, axis=axis) if axis < x.rank - 1:
            return [x]
        case ops.Transpose(x=x, order=order) if order[-1] == x.rank - 1:
            return [x]
        case ops.Reshape(x=x) if all(isinstance(n, int) and n % size == 0 for n in (x.shape[-1], node.shape[-1])):
            return [x]
        case ops.Attention(values=values):
            return [values]
        case ops.Append(past=past, new=new):
            return [past, new]
    return None


class Reweighting:
    """Collects changes to the weights of a graph's nodes. A node's weight may be changed several times."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._weights: dict[Op, Weight] = {}

    @cached_property
    def users(self) -> dict[Op, list[Op]]:
        users = defaultdict(list)
        for node in self.graph.nodes:
            for operand in dict.fromkeys(node.operands.values()):
                users[operand].append(node)
        return users

    def space(self, seed: Op, sources: Sources) -> Space | None:
        """All that must change with `seed`. None if some op that makes or uses those values would notice."""
        space, waiting = Space(), [seed]
        caches = {self.graph.inputs[state.input] for state in self.graph.states}
        while waiting:
            if (node := waiting.pop()) in space.values:
                continue
            space.values.add(node)
            if isinstance(node, Product):
                space.writers.append(node)
            elif isinstance(node, Table) and node.weight.columns == node.width:
                space.tables.append(node)
            elif (operands := [] if node in caches else sources(node)) is None:
                return None
            else:
                waiting += operands
            for user in self.users[node]:
                if isinstance(user, Product):
                    space.readers.append(user)
                elif isinstance(user, ops.RmsNorm) and node is user.x:
                    space.norms.append(user)
                elif (sources(user) or []).count(node) == list(user.operands.values()).count(node):
                    waiting.append(user)
                else:
                    return None
        return space if space.values.isdisjoint(self.graph.results.values()) else None

    def change(self, node: Product | Table, view: Callable[[Weight], Weight]) -> None:
        self._weights[node] = view(self._weights.get(node, node.weight))

    def applied(self) -> Graph:
        new: dict[Op, Op] = {}
        for node in self.graph.nodes:
            new[node] = same = node.with_operands(new.__getitem__)
            if isinstance(same, Product | Table) and node in self._weights:
                new[node] = replace(same, weight=self._weights[node])
        return self.graph.mapped(new.__getitem__) if self._weights else self.graph
