"""Causal self-attention with a KV cache."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.rotary import Rotary, original_context
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.projections import Projection
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.state import KVCache
from ggmlc.support.errors import UnsupportedModelError

MAX_HEAD_SIZE = 4096
WINDOW_KEYS = ("attention.sliding_window", "attention.sliding_window_pattern", "*_swa")
_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


class QKNorm(Enum):
    """What the norm of the queries and the keys runs over."""

    PER_HEAD = auto()
    ALL_HEADS = auto()


def sliding_windows(config: Config, period: int | None, default: int | None = None) -> list[int | None]:
    """The window of each layer, or None where a layer attends to the whole text.

    Unless the file lists the layers, the last of every `period` layers has no window. A window of 0 means none.
    """
    keys, pattern_key = config.keys, "attention.sliding_window_pattern"
    keys.ignore(*WINDOW_KEYS)  # a model may have them and no sliding layer
    if not (window := keys.size("attention.sliding_window", default, least=0)):
        return [None] * config.layers
    if isinstance(keys.get(pattern_key), np.ndarray):
        return [window if slides else None for slides in config.per_layer(pattern_key, least=0)]
    period = keys.size(pattern_key, period, least=0)
    return [window if period == 0 or (layer + 1) % period else None for layer in range(config.layers)]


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
    gated: bool = False  # the query projection also gives each head a gate for its output
    keys_may_be_values: bool = False  # a layer without a value projection uses its key projection for both
    cache_of: int | None = None  # an earlier layer, whose KV cache this layer reads instead of having its own

    def __call__(self, scope: Scope, x: Op) -> Op:
        tracer, heads = scope.tracer, self._read_heads(scope)
        to_queries, *fused = self._query_projection(scope, heads, x.width)
        to_gates = None
        if self.gated:
            rows = np.arange(to_queries.weight.rows).reshape(heads.queries, 2, -1)
            to_gates = to_queries.outputs("gate", rows[:, 1].ravel())
            to_queries = to_queries.outputs("q", rows[:, 0].ravel())

        queries = self._positioned(scope, heads, self._pairable(scope, heads, to_queries)(x), "attn_q_norm")
        if self.query_temperature:
            temperature = ops.QueryTemperature(tracer.positions, original_context(scope.config), self.query_temperature)
            queries = ops.Multiply(queries, tracer.once("query temperature", lambda: temperature))
        if self.cache_of is None:
            keys, values = tracer.once(("cache", scope.layer), lambda: self._own_cache(scope, heads, x, fused))
        else:
            keys, values = self._shared_cache(scope, heads)
        mask = tracer.once(("mask", self.window), lambda: ops.CausalMask(tracer.present, tracer.ids, self.window))
        sinks = None
        if self.sinks:
            sinks = ops.Constant(scope.constant("attn_sinks.weight", heads.queries).weight, (1, heads.queries, 1, 1))

        y: Op = ops.Attention(queries, keys, values, mask, self.scale or heads.size**-0.5, self.soft_cap, sinks)
        y = ops.Reshape(ops.Transpose(y, _SWAP_HEADS_AND_TOKENS), 2, (-1,))
        if to_gates:
            y = ops.Multiply(y, ops.Sigmoid(to_gates(x)))
        return scope.dense("attn_output", x.width, y.width)(y)

    def _read_heads(self, scope: Scope) -> _Heads:
        keys, count = scope.keys, scope.size("attention.head_count")
        if count % (cached := scope.size("attention.head_count_kv", count)):
            raise keys.invalid("attention.head_count_kv", "a divisor of the head count")
        size = scope.config.width // max(scope.config.per_layer("attention.head_count", least=0)[0], 1)
        for suffix in ("", "_swa") if self.window else ("",):
            size = keys.size(f"attention.key_length{suffix}", size, most=MAX_HEAD_SIZE)
            if keys.integer(f"attention.value_length{suffix}", size) != size:
                raise UnsupportedModelError("The model's keys and values differ in size, which is not supported.")
        return _Heads(count, cached, size)

    def _query_projection(self, scope: Scope, heads: _Heads, width: int) -> list[Projection]:
        """Followed by the key and value projections, if the file fuses all three."""
        rows, cached_rows = heads.queries * heads.size * (2 if self.gated else 1), heads.cached * heads.size
        if scope.has("attn_qkv.weight"):
            return scope.dense("attn_qkv", rows + 2 * cached_rows, width).split(q=rows, k=cached_rows, v=cached_rows)
        return [scope.dense("attn_q", rows, width)]

    def _own_cache(self, scope: Scope, heads: _Heads, x: Op, fused: list[Projection]) -> tuple[Op, Op]:
        rows = heads.cached * heads.size
        keys = self._pairable(scope, heads, fused[0] if fused else scope.dense("attn_k", rows, x.width))(x)
        if self.keys_may_be_values and not (fused or scope.has("attn_v.weight")):
            values = keys
        else:
            values = (fused[1] if fused else scope.dense("attn_v", rows, x.width))(x)
        values = ops.Reshape(values, 2, (-1, heads.size))
        values = ops.Transpose(RmsNorm(None)(scope, values) if self.value_norm else values, _SWAP_HEADS_AND_TOKENS)
        number = scope.tracer.count(KVCache) // 2  # runtimes expect the caches to be numbered without gaps
        key_cache = KVCache.appending(f"{number}.key", self._positioned(scope, heads, keys, "attn_k_norm"))
        value_cache = KVCache.appending(f"{number}.value", values)
        scope.tracer.states += key_cache, value_cache
        return key_cache.value, value_cache.value

    def _shared_cache(self, scope: Scope, heads: _Heads) -> tuple[Op, Op]:
        scope.tracer.tensors.skip(scope.name(f"attn_{name}.weight") for name in ("k", "v", "k_norm"))
        keys, values = scope.tracer.once["cache", self.cache_of]
        if (keys.size(1), keys.width) != (heads.cached, heads.size):
            raise scope.keys.invalid("attention.head_count_kv", "the same for layers that share a KV cache")
        return keys, values

    def _pairable(self, scope: Scope, heads: _Heads, projection: Projection) -> Projection:
        """Reorders interleaved rotary pairs to lie half a span apart, which is the IR's one form of rotation.

        Queries and keys are reordered alike, so their products do not change.
        """
        if not (self.rotary and self.rotary.interleaved):
            return projection
        if self.qk_norm or self.keys_may_be_values:
            raise NotImplementedError("the reordering does not extend to norm gains or to values")
        span = self.rotary.tables(scope.tracer, heads.size)[0].width
        head = np.r_[0:span:2, 1:span:2, span : heads.size]
        return projection.outputs("halves", (np.arange(0, projection.weight.rows, heads.size)[:, None] + head).ravel())

    def _positioned(self, scope: Scope, heads: _Heads, y: Op, norm: str) -> Op:
        """Queries or keys, normed, split into heads and rotated."""
        if self.qk_norm is QKNorm.ALL_HEADS:
            y = RmsNorm(norm)(scope, y)
        y = ops.Reshape(y, 2, (-1, heads.size))
        if self.qk_norm is QKNorm.PER_HEAD:
            y = RmsNorm(norm)(scope, y)
        y = ops.Transpose(y, _SWAP_HEADS_AND_TOKENS)
        return ops.Rotary(y, *self.rotary.tables(scope.tracer, heads.size)) if self.rotary else y
