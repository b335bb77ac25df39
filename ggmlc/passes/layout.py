"""Chooses how each large weight is stored. A target offers the layouts that it can run, and this pass picks one."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Self

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.program import Program
from ggmlc.passes.weights import WEIGHTED, convert_weights
from ggmlc.weights.weight import Weight

# The weights may grow this much over their compact layouts, where that makes the model faster.
GROWTH_SHARE, GROWTH_BYTES = 0.4, 1_500_000_000


class Use(Flag):
    LOOKUP = auto()
    PRODUCT = auto()


@dataclass(frozen=True)
class Layout:
    weight: Weight  # what the target's passes are given in place of the model's weight
    form: str  # its name in reports
    size: int  # in bytes
    cost: float = 0.0  # the estimated milliseconds that it adds to a token
    lossy: bool = False
    scratch: int = 0  # the bytes that the runtime holds beside it

    @classmethod
    def of(cls, weight: Weight, *, lossy: bool = False) -> Self:
        """For a target that stores the weight's own planes."""
        return cls(weight, weight.label, weight.size, lossy=lossy)


Offer = Callable[[Weight, Use], Sequence[Layout]]  # the compact layout first; any others have the same values
Layouts = Mapping[Weight, Layout]


def choose_layouts(program: Program, offer: Offer) -> dict[Weight, Layout]:
    """Start from the compact layouts, and take faster ones while there is room, the most time saved per byte first."""
    offers = {weight: offer(weight, use) for weight, use in _uses(program).items()}
    chosen = {weight: layouts[0] for weight, layouts in offers.items()}
    room = min(GROWTH_SHARE * sum(layout.size for layout in chosen.values()), GROWTH_BYTES)

    def growth(change: Layouts) -> int:
        return sum(layout.size - chosen[weight].size for weight, layout in change.items())

    def saving_per_byte(change: Layouts) -> float:
        return sum(chosen[weight].cost - layout.cost for weight, layout in change.items()) / max(growth(change), 1)

    fastest = {weight: min(layouts, key=lambda layout: layout.cost) for weight, layouts in offers.items()}
    changes = [
        {weight: fastest[weight] for weight in alike}
        for graph in program.graphs.values()
        for alike in _counterparts(graph)
    ]
    for change in sorted(changes, key=saving_per_byte, reverse=True):
        if growth(change) <= room:
            room -= growth(change)
            chosen |= change
    return chosen


def apply_layouts(graph: Graph, layouts: Layouts) -> Graph:
    return convert_weights(graph, lambda weight: layouts[weight].weight)


def _uses(program: Program) -> dict[Weight, Use]:
    uses: dict[Weight, Use] = {}
    for node in program.nodes:
        if isinstance(node, WEIGHTED):
            use = Use.LOOKUP if isinstance(node, ops.Embedding) else Use.PRODUCT
            uses[node.weight] = uses.get(node.weight, use) | use
    return uses


def _counterparts(graph: Graph) -> list[list[Weight]]:
    """The weights that have one form and one place in their layers.

    They change layout together, so that the layers stay identical and a runtime can compile them only once.
    """
    places: dict[Weight, Hashable] = {}
    seen: Counter[tuple[int, int]] = Counter()
    ends = set(graph.layers)
    for node in graph.nodes:
        if isinstance(node, WEIGHTED) and (weight := node.weight) not in places:
            shape = weight.rows, weight.columns
            places[weight] = weight.form, shape, seen[shape]
            seen[shape] += 1
        if node in ends:
            seen.clear()
    groups: dict[Hashable, list[Weight]] = {}
    for weight, place in places.items():
        groups.setdefault(place, []).append(weight)
    return list(groups.values())
