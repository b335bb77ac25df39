"""Decides for which mixtures NPUW will run only the chosen experts. The others run them all, if they are small."""

from collections import Counter
from collections.abc import Hashable

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.targets.npu.expert_forms import REQUANTISED, Unfit, as_mixture
from ggmlc.targets.npu.mixtures import Mixture
from ggmlc.targets.npu.partitioning import FEWEST_LAYERS, has_skipping_activations

# Of the weights of experts that all run. NPUW itself refuses to run every expert, for the time that takes to compile.
MOST_UNROUTED = 1_500_000_000


class Routing:
    def __init__(self, graph: Graph, chunk: int | None) -> None:
        self._graph, self._chunk = graph, chunk
        self.obstacle: Unfit | None = None  # why some layers run all their experts
        kinds = Counter(map(_kind, filter(None, map(self._mixture, graph.nodes))))
        # NPUW has one program for experts, which all layers call.
        self._kind, self.layers = max(kinds.items(), key=lambda each: each[1], default=(None, 0))
        if len(kinds) > 1:
            self.obstacle = self.obstacle or Unfit("their type differs from layer to layer", REQUANTISED)
        if kinds and (self.layers < FEWEST_LAYERS or not graph.states or has_skipping_activations(graph)):
            self._kind, self.layers = None, 0
            self.obstacle = self.obstacle or Unfit("the model cannot be cut into enough layers that are alike")

    def applied(self) -> Graph:
        def rule(node: Op) -> Op:
            return mixture if (mixture := self._mixture(node)) and _kind(mixture) == self._kind else node

        return self._graph.rewritten(rule) if self.layers else self._graph

    def _mixture(self, node: Op) -> Mixture | None:
        try:
            if mixture := as_mixture(node):
                _require_distinct_lengths(mixture, self._chunk)
        except Unfit as unfit:
            self.obstacle = unfit
            return None
        return mixture


def route_experts(graph: Graph, chunk: int | None) -> Graph:
    """A pass."""
    routed = (routing := Routing(graph, chunk)).applied()
    if (obstacle := routing.obstacle) and (count := _unrouted_weights(routed)) > MOST_UNROUTED:
        raise UnsupportedModelError(
            f"The NPU would run all {count / 1e9:.1f} billion weights of these experts for every token, "
            f"because {obstacle}.",
            f"{f'Give {obstacle.option}, or compile' if obstacle.option else 'Compile'} it for cpu or gpu.",
        )
    return routed


def grouped_weights(graph: Graph) -> int:
    """Of the mixtures with several scales in a row. NPUW routes those only from OpenVINO 2026.5 on."""
    mixtures = ([stack.weight for stack in node.stacks] for node in graph.nodes if isinstance(node, Mixture))
    grouped = (weights for weights in mixtures if any(weight.form.group < weight.columns for weight in weights))
    return sum(weight.rows * weight.columns for weights in grouped for weight in weights)


def _require_distinct_lengths(mixture: Mixture, chunk: int | None) -> None:
    """NPUW of OpenVINO 2026.4 tells axes apart by their lengths, and fails where they coincide."""
    if mixture.chosen.width == 1:
        raise Unfit("a token chooses only one of them")
    if chunk in (mixture.experts, mixture.width):
        raise Unfit(f"the prefill chunk of {chunk:,} equals their count or width", "another --prefill-chunk")


def _unrouted_weights(graph: Graph) -> int:
    return sum(node.weight.rows * node.weight.columns for node in graph.nodes if isinstance(node, ops.ExpertLinear))


def _kind(mixture: Mixture) -> Hashable:
    forms = ((stack.dimensions, stack.weight.form) for stack in mixture.stacks)
    return type(mixture), mixture.chosen.width, *mixture.attributes.values(), *forms
