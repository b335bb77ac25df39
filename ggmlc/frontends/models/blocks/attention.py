"""Traces a layer's self-attention."""

import numpy as np

from ggmlc.frontends.models.architectures import QKNorm
from ggmlc.frontends.models.config import LayerConfig
from ggmlc.frontends.models.projections import Projection
from ggmlc.frontends.models.tracer import Tracer
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.types import PAST

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


def trace_attention(tracer: Tracer, layer: LayerConfig, x: Op) -> Op:
    config, architecture, block = tracer.config, tracer.architecture, f"blk.{layer.index}"
    to_queries, to_keys, to_values = _projections(tracer, layer)
    to_gates = None
    if architecture.gated_attention:
        rows = np.arange(to_queries.weight.rows).reshape(layer.heads, 2, -1)
        to_queries, to_gates = (
            to_queries.outputs("q", rows[:, 0].ravel()),
            to_queries.outputs("gate", rows[:, 1].ravel()),
        )
    tables = tracer.rotary_tables(layer)
    rotates = architecture.rotates(config.keys, layer.index)

    def project(projection: Projection) -> Op:
        pairs_neighbours = rotates and architecture.interleaved_rotary
        return (_half_split(projection, layer.head_size, tables[0].width) if pairs_neighbours else projection)(x)

    def positioned_heads(y: Op, norm: str) -> Op:
        if architecture.qk_norm is QKNorm.WHOLE:
            y = tracer.norm(f"{block}.{norm}", y)
        y = ops.Reshape(y, 2, (-1, layer.head_size))
        if architecture.qk_norm is QKNorm.PER_HEAD:
            y = tracer.norm(f"{block}.{norm}", y)
        y = ops.Transpose(y, _SWAP_HEADS_AND_TOKENS)
        return ops.Rotary(y, *tables) if rotates else y

    queries = positioned_heads(project(to_queries), "attn_q_norm")
    if config.scales.query_temperature:
        queries = ops.Multiply(queries, tracer.query_temperature())
    if to_keys:
        raw_keys = project(to_keys)
        values: Op = ops.Reshape(to_values(x) if to_values else raw_keys, 2, (-1, layer.head_size))
        values = ops.Transpose(tracer.norm(None, values) if architecture.value_norm else values, _SWAP_HEADS_AND_TOKENS)
        keys = positioned_heads(raw_keys, "attn_k_norm")
        tracer.caches[layer.index] = _cached(tracer, layer, "key", keys), _cached(tracer, layer, "value", values)

    sinks = None
    if architecture.sinks:
        sinks = tracer.tensors.constant(f"{block}.attn_sinks.weight", layer.heads)
        sinks = ops.Constant(sinks.weight, (1, layer.heads, 1, 1))
    y: Op = ops.Attention(
        queries,
        *tracer.caches[layer.cache_owner],
        tracer.mask(layer.window),
        config.scales.attention or layer.head_size**-0.5,
        config.scales.attention_cap,
        sinks,
    )
    y = ops.Reshape(ops.Transpose(y, _SWAP_HEADS_AND_TOKENS), 2, (-1,))
    if to_gates:
        y = ops.Multiply(y, ops.Sigmoid(to_gates(x)))
    return tracer.projections.dense(f"{block}.attn_output", config.width, y.width)(y)


def _projections(tracer: Tracer, layer: LayerConfig) -> tuple[Projection, Projection | None, Projection | None]:
    """A layer that reuses another's cache has no keys, and one whose keys serve as values has no values."""
    block, width, dense = f"blk.{layer.index}", tracer.config.width, tracer.projections.dense
    query_rows = layer.heads * layer.head_size * (2 if tracer.architecture.gated_attention else 1)
    cached_rows = layer.cached_heads * layer.head_size
    keys: Projection | None
    values: Projection | None
    if f"{block}.attn_qkv.weight" in tracer.tensors:
        fused = dense(f"{block}.attn_qkv", query_rows + 2 * cached_rows, width)
        queries, keys, values = fused.split(q=query_rows, k=cached_rows, v=cached_rows)
    else:
        queries, keys, values = dense(f"{block}.attn_q", query_rows, width), None, None
    if layer.cache_owner != layer.index:
        tracer.tensors.skip(f"{block}.attn_{name}.weight" for name in ("k", "v", "k_norm"))
        return queries, None, None
    keys = keys or dense(f"{block}.attn_k", cached_rows, width)
    if f"{block}.attn_v.weight" in tracer.tensors or not tracer.architecture.shares_layers:
        values = values or dense(f"{block}.attn_v", cached_rows, width)
    return queries, keys, values


def _half_split(projection: Projection, head_size: int, span: int) -> Projection:
    """Reorder each head so that neighbours lie half a span apart, which is the form that runtimes fuse.

    Queries and keys are reordered alike, so their products do not change.
    """
    head = np.r_[0:span:2, 1:span:2, span:head_size]
    return projection.outputs("halves", (np.arange(0, projection.weight.rows, head_size)[:, None] + head).ravel())


def _cached(tracer: Tracer, layer: LayerConfig, role: str, new: Op) -> Op:
    # Runtimes expect the caches to be numbered without gaps.
    name = f"{len(tracer.caches)}.{role}"
    past = tracer.state(f"past_key_values.{name}", layer.cached_heads, PAST, layer.head_size)
    return tracer.carry(past, f"present.{name}", ops.Append(past, new))
