"""The pipeline that every target with static graphs shares."""

from collections.abc import Sequence
from functools import partial

from ggmlc.artifact.manifest import CacheEntry, HostCache, Limits, RecurrentEntry
from ggmlc.artifact.options import Options
from ggmlc.ir import ops
from ggmlc.ir.graph import POSITIONS, Graph
from ggmlc.ir.state import KVCache
from ggmlc.ir.types import BATCH, PAST
from ggmlc.passes import Pass
from ggmlc.passes.padding import skip_padding
from ggmlc.passes.recurrence import advance_at_once
from ggmlc.passes.static import (
    bind_lengths,
    feed_masks,
    fix_token_counts,
    mask_name,
    return_new_rows,
    tabulate_positions,
)
from ggmlc.targets.base import Job, Target
from ggmlc.weights.form import Element


class StaticTarget(Target):
    """Its graphs take one text at a time, and the host keeps their state."""

    weight_passes: Sequence[Pass] = ()  # they come first, so that prefill and decode share the weights that they make
    expert_passes: Sequence[Pass] = ()  # they see how many tokens a step has
    has_loops = False
    position_tables = Element.F32

    def passes(self, options: Options, limits: Limits) -> Sequence[Pass]:
        assert limits.prefill_chunk
        return [
            self.table.require_supported,
            *self.weight_passes,
            skip_padding,
            partial(tabulate_positions, length=limits.context, element=self.position_tables),
            feed_masks,
            return_new_rows,
            *self.shape_passes(options, limits),
            *([] if self.has_loops else [partial(advance_at_once, longest=limits.prefill_chunk)]),
            *self.expert_passes,
            self.table.legalize,
        ]

    def shape_passes(self, options: Options, limits: Limits) -> Sequence[Pass]:
        assert limits.prefill_chunk
        return [
            partial(bind_lengths, lengths={BATCH: 1, PAST: limits.context}),
            partial(fix_token_counts, chunk=limits.prefill_chunk),
        ]


def first_graph(job: Job) -> Graph:
    """The graph whose inputs and outputs the manifest describes: for a model with state, the one for prefill."""
    return next(iter(job.legal.graphs.values()))


def describe_host_cache(job: Job) -> HostCache:
    graph, length = first_graph(job), None
    caches, recurrent = [], []
    for state in graph.states:
        past = graph.inputs[state.input]
        if isinstance(state, KVCache):
            caches.append(CacheEntry(state.input, state.output, past.size(1), past.width, dict(state.parts)))
            length = past.shape[2] if isinstance(past.shape[2], int) else None
        else:
            recurrent.append(RecurrentEntry(state.input, state.output, list(map(past.size, range(1, past.rank)))))
    masks = [node for node in job.traced.nodes if isinstance(node, ops.CausalMask | ops.TwoWayMask)]
    return HostCache(
        length,
        caches,
        {mask_name(mask.window): mask.window for mask in masks},
        POSITIONS in graph.inputs,
        recurrent,
        two_way=any(isinstance(mask, ops.TwoWayMask) for mask in masks),
        pooling=next((node.pooling.value for node in job.traced.nodes if isinstance(node, ops.PoolingWeights)), None),
    )
