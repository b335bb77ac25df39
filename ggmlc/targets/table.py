"""A target's table of ops: how it lowers each one, and thereby what it can compile."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op, Result
from ggmlc.ir.printing import node_names
from ggmlc.support.errors import UnsupportedModelError

_NODES_NAMED = 4  # for each reason


class Support(StrEnum):
    NATIVE = "native"
    DECOMPOSED = "decomposed"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Condition[Node: Op]:
    text: str  # completes "needs ..."
    holds: Callable[[Node], bool]


NO_SINKS: Condition[ops.Attention] = Condition("no sinks", lambda op: not op.sinks)
# What the host computes for a static graph.
HOST_OPS = (ops.CausalMask, ops.TwoWayMask, ops.Positions, ops.PoolingWeights, ops.RealTokens)
RECURRENT_OPS = (ops.CausalConvolution, ops.DeltaRule, ops.SelectiveScan)
PICTURE_OPS = (ops.Supplied, ops.Slots, ops.Capped, ops.Row, ops.CountedPositions, ops.WithinPictures)
TOWER_OPS = (ops.Cosine, ops.Sine, ops.Unpadded, ops.SquareMeans, ops.Joined, ops.Reordered)


@dataclass(frozen=True)
class Entry:
    support: Support
    how: str  # the vendor's op, what the op turns into, or why it is unsupported
    inputs: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    conditions: Sequence[Condition[Any]] = ()
    function: Callable[..., Any] | None = None


class Lowering[Value]:
    """The base of a target's builder. It maps each op that has been lowered to the target's own value."""

    def __init__(self) -> None:
        self.values: dict[Op, Any] = {}  # a tuple of values for an op with several results

    def __getitem__(self, node: Op) -> Value:
        value: Value = self.values[node.source][node.index] if isinstance(node, Result) else self.values[node]
        return value

    def operands(self, node: Op) -> list[Value]:
        return [self[operand] for operand in node.operands.values()]


class OpTable[Builder: "Lowering[Any]"]:
    """An op may have several entries. The first whose conditions hold applies, so the most general one comes last."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.entries: dict[type[Op], list[Entry]] = {}

    def native[Node: Op, Value](
        self,
        op: type[Node],
        vendor_op: str,
        *conditions: Condition[Node],
        inputs: tuple[str, ...] | None = None,
        parameters: tuple[str, ...] | None = None,
    ) -> Callable[[Callable[[Builder, Node], Value]], Callable[[Builder, Node], Value]]:
        """Declares a lowering. The vendor's inputs and parameters are the op's own, unless named."""
        own = [field for field in fields(op) if field.init]
        operands = tuple(
            field.name for field in own if field.type in (Op, Op | None, tuple[Op, ...]) or field.name == "weight"
        )
        attributes = tuple(field.name for field in own if field.name not in operands)

        def declare(lower: Callable[[Builder, Node], Value]) -> Callable[[Builder, Node], Value]:
            signature = operands if inputs is None else inputs, attributes if parameters is None else parameters
            self._add(op, Entry(Support.NATIVE, vendor_op, *signature, conditions, lower))
            return lower

        return declare

    def decomposed[Node: Op](
        self, op: type[Node], into: str, rule: Callable[[Node], Op], *conditions: Condition[Node]
    ) -> None:
        self._add(op, Entry(Support.DECOMPOSED, into, conditions=conditions, function=rule))

    def removed(self, kinds: Iterable[type[Op]], into: str) -> None:
        """Ops that a pass of the target replaces before the table is consulted."""
        for op in kinds:
            self._add(op, Entry(Support.DECOMPOSED, into))

    def unsupported(self, kinds: Iterable[type[Op]], reason: str) -> None:
        for op in kinds:
            self._add(op, Entry(Support.UNSUPPORTED, reason))

    def entry(self, node: Op) -> Entry:
        entries = self.entries.get(type(node), [])
        for entry in entries:
            if all(condition.holds(node) for condition in entry.conditions):
                return entry
        unmet = [each.text for entry in entries[-1:] for each in entry.conditions if not each.holds(node)]
        return Entry(Support.UNSUPPORTED, f"it needs {' and '.join(unmet)}" if unmet else "it has no lowering")

    def legalize(self, graph: Graph) -> Graph:
        """A pass: decompose what the target lacks, then refuse the graph unless every node has a lowering."""

        def rule(node: Op) -> Op:
            entry = self.entry(node)
            return entry.function(node) if entry.support is Support.DECOMPOSED and entry.function else node

        while (rewritten := graph.rewritten(rule)).outputs != graph.outputs:
            graph = rewritten
        self._validate(graph, Support.NATIVE)
        return graph

    def require_supported(self, graph: Graph) -> Graph:
        """A pass that changes nothing. It refuses a graph early, while its ops are still those that the user knows."""
        self._validate(graph, Support.NATIVE, Support.DECOMPOSED)
        return graph

    def lower(self, builder: Builder, graph: Graph) -> None:
        """Lower a legalized graph, its inputs first. A node that the builder has a value for already is left alone."""
        for node in (*graph.inputs.values(), *graph.nodes):
            if node not in builder.values and not isinstance(node, Result):
                function = self.entry(node).function
                assert function is not None
                builder.values[node] = function(builder, node)

    def _validate(self, graph: Graph, *allowed: Support) -> None:
        faults: dict[tuple[str, str], list[Op]] = {}
        for node in graph.nodes:
            if not isinstance(node, Result) and (entry := self.entry(node)).support not in allowed:
                faults.setdefault((node.kind_name, entry.how), []).append(node)
        if faults:
            names = node_names(graph)
            listed = "; ".join(
                f"{kind} ({', '.join(names[node] for node in nodes[:_NODES_NAMED])}"
                f"{f' and {len(nodes) - _NODES_NAMED} more' if len(nodes) > _NODES_NAMED else ''}), because {reason}"
                for (kind, reason), nodes in faults.items()
            )
            raise UnsupportedModelError(
                f"The {self.target} target cannot compile {listed}.",
                "Choose another target; `ggmlc inspect MODEL --target T` shows what each one supports.",
            )

    def _add(self, op: type[Op], entry: Entry) -> None:
        self.entries.setdefault(op, []).append(entry)
