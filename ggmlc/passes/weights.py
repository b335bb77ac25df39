"""Passes that change how weights are stored, and not what they are."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.weights.form import Form
from ggmlc.weights.views import Offsets, Stacked, WithoutOffsets
from ggmlc.weights.weight import Weight

WEIGHTED = (ops.Embedding, ops.Linear, ops.ExpertLinear)


def convert_weights(graph: Graph, convert: Callable[[Weight], Weight]) -> Graph:
    """Replace each large weight. A weight that several ops share is converted once, and stays shared."""
    converted = cache(convert)

    def rule(node: Op) -> Op:
        if isinstance(node, WEIGHTED) and (weight := converted(node.weight)) is not node.weight:
            return replace(node, weight=weight)
        return node

    return graph.rewritten(rule)


def merge_projections(graph: Graph, widest: float = math.inf) -> Graph:
    """Merge projections that share an input and a form. Fewer, larger products decode about 5% faster on a CPU.

    A merged projection has at most `widest` times as many outputs as inputs.
    """
    uses = Counter(node.weight for node in graph.nodes if isinstance(node, WEIGHTED))
    siblings: dict[tuple[Op, Form], list[Weight]] = {}
    for node in graph.nodes:
        if isinstance(node, ops.Linear) and uses[node.weight] == 1:
            siblings.setdefault((node.x, node.weight.form), []).append(node.weight)
    stacks = [Stacked(weights) for weights in siblings.values() if len(weights) > 1]
    stacks = [stack for stack in stacks if stack.rows <= widest * stack.columns]
    stack_of = {weight: stack for stack in stacks for weight in stack.stack}
    merged = cache(ops.Linear)

    def rule(node: Op) -> Op:
        if not isinstance(node, ops.Linear) or not (stack := stack_of.get(node.weight)):
            return node
        start = sum(weight.rows for weight in stack.stack[: stack.stack.index(node.weight)])
        return ops.Slice(merged(node.x, stack), start, start + node.width)

    return graph.rewritten(rule)


def split_offsets(graph: Graph) -> Graph:
    """Leave only symmetric weights: x * (codes * scales + offsets) = x * (codes * scales) + group sums * offsets."""

    @cache
    def halves(weight: Weight) -> tuple[Weight, Weight]:
        return WithoutOffsets(weight), Offsets(weight)

    def in_groups(x: Op, group: int) -> Op:
        return ops.Reshape(x, x.rank - 1, (-1, group))

    @cache
    def group_sums(x: Op, group: int) -> Op:
        return ops.Sum(in_groups(x, group), x.rank)

    def rule(node: Op) -> Op:
        if not isinstance(node, WEIGHTED) or not node.weight.form.has_offsets:
            return node
        (symmetric, offsets), group = halves(node.weight), node.weight.form.group
        main = replace(node, weight=symmetric)
        if isinstance(node, ops.Embedding):
            rows = ops.Add(in_groups(main, group), in_groups(replace(node, weight=offsets), 1))
            return ops.Reshape(rows, node.rank - 1, (node.width,))
        return ops.Add(main, replace(node, x=group_sums(node.x, group), weight=offsets))

    return graph.rewritten(rule)
