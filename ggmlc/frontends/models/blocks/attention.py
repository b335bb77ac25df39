"""Self-attention. The tracer decides what a token attends to, and whether there is a KV cache."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ggmlc.frontends.models.blocks.norms import LayerNorm, RmsNorm, rms_epsilon
from ggmlc.frontends.models.blocks.rotary import Rotary, original_context
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.projections import Projection, columns_of
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.support.errors import UnsupportedModelError

MAX_HEAD_SIZE = 4096


class QKNorm(Enum):
    """How the queries and the keys are normed."""

    PER_HEAD = auto()
    PER_HEAD_AFTER_ROTARY = auto()
    ALL_HEADS = auto()
    LAYER_NORM_PER_HEAD = auto()  # each head has gains of its own


class OutputGate(Enum):
    """What gives the sigmoid gate on attention's output."""

    QUERY_PROJECTION = auto()
    PER_ELEMENT = auto()
    PER_HEAD = auto()


def sliding_windows(
    config: Config, period: int | None, default: int | None = None, full_first: bool = False
) -> list[int | None]:
    """The window of each layer, or None where a layer attends to the whole text.

    Unless the file lists the layers, the last or the first of every `period` layers has no window. 0 means no window.
    """
    keys, pattern_key = config.keys, "attention.sliding_window_pattern"
    if not (window := keys.size("attention.sliding_window", default, least=0)):
        return [None] * config.layers
    if isinstance(keys.get(pattern_key), np.ndarray):
        return [window if slides else None for slides in config.per_layer(pattern_key, least=0)]
    period = keys.size(pattern_key, period, least=0)
    return [window if period == 0 or (layer + (not full_first)) % period else None for layer in range(config.layers)]


def heads_first(x: Op) -> Op:
    """Swaps the axes of tokens and heads, in either direction."""
    return ops.swapped(x, 1, 2)


def with_temperature(scope: Scope, queries: Op, period: int, strength: float) -> Op:
    temperature = ops.QueryTemperature(scope.tracer.positions, period, strength)
    return ops.Multiply(queries, scope.tracer.once("query temperature", lambda: temperature))


class _Heads(NamedTuple):
    queries: int
    cached: int  # of the keys, and of the values
    size: int


class Attention(Struct, frozen=True):
    rotary: Rotary | None = Rotary()
    window: int | None = None
    qk_norm: QKNorm | None = None
    value_norm: bool = False
    scale: float | None = None  # of the scores; by default one over the root of the head size
    soft_cap: float | None = None
    query_temperature: float = 0.0
    sinks: bool = False
    gate: OutputGate | None = None
    optional_qk_norm: bool = False  # only some of the architecture's models have one
    keys_may_be_values: bool = False  # a layer without a value projection uses its key projection for both
    cache_of: int | None = None  # an earlier layer, whose KV cache this layer reads instead of having its own

    def __call__(self, scope: Scope, x: Op) -> Op:
        heads = self._read_heads(scope)
        to_queries, *fused = self._query_projection(scope, heads, x.width)
        to_queries, to_gates = self._gate_projection(scope, heads, to_queries)

        queries = self._positioned(scope, heads, self._pairable(scope, heads, to_queries)(x), "attn_q_norm")
        if self.query_temperature:
            queries = with_temperature(scope, queries, original_context(scope.config), self.query_temperature)
        if self.cache_of is None:
            keys, values = scope.tracer.once(("cache", scope.layer), lambda: self._own_cache(scope, heads, x, fused))
        else:
            keys, values = self._shared_cache(scope, heads)
        sinks = None
        if self.sinks:
            sinks = ops.Constant(scope.constant("attn_sinks.weight", heads.queries).weight, (1, heads.queries, 1, 1))

        mask, scale = scope.tracer.mask(self.window), self.scale or heads.size**-0.5
        y = heads_first(ops.Attention(queries, keys, values, mask, scale, self.soft_cap, sinks))
        if to_gates and self.gate is OutputGate.PER_HEAD:
            y = ops.Multiply(y, ops.Unsqueeze(ops.Sigmoid(to_gates(x)), 3))
        y = ops.Reshape(y, 2, (-1,))
        if to_gates and self.gate is not OutputGate.PER_HEAD:
            y = ops.Multiply(y, ops.Sigmoid(to_gates(x)))
        return scope.dense("attn_output", x.width, y.width)(y)

    def _read_heads(self, scope: Scope) -> _Heads:
        keys, count = scope.keys, scope.size("attention.head_count")
        if count % (shared := scope.size("attention.head_count_kv", count)):
            raise keys.invalid("attention.head_count_kv", "a divisor of the head count")
        size = scope.config.width // (scope.config.per_layer("attention.head_count", least=0)[0] or count)
        for suffix in ("", "_swa") if self.window else ("",):
            size = keys.size(f"attention.key_length{suffix}", size, most=MAX_HEAD_SIZE)
            if keys.integer(f"attention.value_length{suffix}", size) != size:
                raise UnsupportedModelError("The model's keys and values differ in size, which is not supported.")
        return _Heads(count, shared, size)

    def _query_projection(self, scope: Scope, heads: _Heads, width: int) -> list[Projection]:
        """Followed by the key and value projections, if the file fuses all three."""
        rows = heads.queries * heads.size * (2 if self.gate is OutputGate.QUERY_PROJECTION else 1)
        cached_rows = heads.cached * heads.size
        if scope.has("attn_qkv.weight"):
            return scope.dense("attn_qkv", rows + 2 * cached_rows, width).split(q=rows, k=cached_rows, v=cached_rows)
        return [scope.dense("attn_q", rows, width)]

    def _gate_projection(
        self, scope: Scope, heads: _Heads, to_queries: Projection
    ) -> tuple[Projection, Projection | None]:
        """The projection to the queries alone, and that to the output gate."""
        width = to_queries.weight.columns
        match self.gate:
            case OutputGate.QUERY_PROJECTION:
                rows = np.arange(to_queries.weight.rows).reshape(heads.queries, 2, -1)
                return to_queries.outputs("q", rows[:, 0].ravel()), to_queries.outputs("gate", rows[:, 1].ravel())
            case OutputGate.PER_ELEMENT:
                return to_queries, scope.dense("attn_gate", heads.queries * heads.size, width)
            case OutputGate.PER_HEAD:
                return to_queries, scope.gate("attn_gate", heads.queries, width)
        return to_queries, None

    def _own_cache(self, scope: Scope, heads: _Heads, x: Op, fused: list[Projection]) -> tuple[Op, Op]:
        rows = heads.cached * heads.size
        keys = self._pairable(scope, heads, fused[0] if fused else scope.dense("attn_k", rows, x.width))(x)
        if self.keys_may_be_values and not (fused or scope.has("attn_v.weight")):
            values = keys
        else:
            values = (fused[1] if fused else scope.dense("attn_v", rows, x.width))(x)
        values = ops.Reshape(values, 2, (-1, heads.size))
        values = heads_first(RmsNorm(None)(scope, values) if self.value_norm else values)
        return scope.tracer.cached(self._positioned(scope, heads, keys, "attn_k_norm"), values)

    def _shared_cache(self, scope: Scope, heads: _Heads) -> tuple[Op, Op]:
        scope.skip("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
        keys, values = scope.tracer.once["cache", self.cache_of]
        if (keys.size(1), keys.width) != (heads.cached, heads.size):
            raise scope.keys.invalid("attention.head_count_kv", "the same for layers that share a KV cache")
        return keys, values

    def _head_order(self, scope: Scope, heads: _Heads) -> np.ndarray | None:
        """Rotary pairs are reordered to lie half a span apart, which is the IR's one form of rotation.

        Queries and keys are reordered alike, so their products do not change.
        """
        if not self.rotary:
            return None
        order = self.rotary.head_order(self.rotary.tables(scope.tracer, heads.size)[0].width, heads.size)
        assert order is None or not (self.keys_may_be_values or self.qk_norm is QKNorm.ALL_HEADS)
        return order

    def _pairable(self, scope: Scope, heads: _Heads, projection: Projection) -> Projection:
        if (order := self._head_order(scope, heads)) is None:
            return projection
        return projection.outputs("halves", (np.arange(0, projection.weight.rows, heads.size)[:, None] + order).ravel())

    def _positioned(self, scope: Scope, heads: _Heads, y: Op, tensor: str) -> Op:
        """Queries or keys, normed, split into heads and rotated."""
        norm = None if self.optional_qk_norm and not scope.has(f"{tensor}.weight") else self.qk_norm

        def gains(*shape: int) -> Op:
            stored, order = scope.constant(f"{tensor}.weight", *shape), self._head_order(scope, heads)
            return stored if order is None else ops.Constant(columns_of(stored.weight, order), shape)

        if norm is QKNorm.ALL_HEADS:
            y = RmsNorm(tensor)(scope, y)
        y = ops.Reshape(y, 2, (-1, heads.size))
        if norm is QKNorm.PER_HEAD:
            y = ops.RmsNorm(y, gains(heads.size), rms_epsilon(scope.keys))
        if norm is QKNorm.LAYER_NORM_PER_HEAD:
            y = ops.Multiply(LayerNorm(None)(scope, y), gains(y.size(2), heads.size))
        y = heads_first(y)
        if self.rotary:
            y = ops.Rotary(y, *self.rotary.tables(scope.tracer, heads.size))
        if norm is QKNorm.PER_HEAD_AFTER_ROTARY:
            y = ops.RmsNorm(y, gains(heads.size), rms_epsilon(scope.keys))
        return y
