"""Multi-head latent attention. All heads share one compressed vector for each token, and only that is cached."""

import math

import numpy as np
from msgspec import Struct

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.models.blocks.attention import MAX_HEAD_SIZE, heads_first, with_temperature
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.rotary import Rotary, halves_order
from ggmlc.frontends.models.projections import Projection
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.weights.form import Element
from ggmlc.weights.views import as_floats
from ggmlc.weights.weight import Weight


class LatentRotary(Rotary, frozen=True):
    """These files store a tenth of YaRN's log multiplier. DeepSeek's own applies it to the scores alone."""

    scores_only: bool = True

    def yarn_gain(self, keys: Metadata, growth: float) -> float:
        multiplier = _log_multiplier(keys)
        return 1.0 if self.scores_only and multiplier else (1 + growth) / (1 + growth * multiplier)


class LatentAttention(Struct, frozen=True):
    """Each head's key matrix is applied to its query, and its value matrix to its output."""

    rotary: LatentRotary

    def __call__(self, scope: Scope, x: Op) -> Op:
        keys, heads = scope.keys, scope.size("attention.head_count")
        suffix = "_mla" if keys.integer("attention.key_length_mla", 0) else ""
        key_size = keys.size(f"attention.key_length{suffix}", most=MAX_HEAD_SIZE)
        value_size = keys.size(f"attention.value_length{suffix}", most=MAX_HEAD_SIZE)
        rank, span = keys.size("attention.kv_lora_rank"), keys.size("rope.dimension_count", most=key_size - 1)
        plain, tables = key_size - span, self.rotary.tables(scope.tracer, span)
        key_matrices, value_matrices = _head_matrices(scope, heads, rank, plain, value_size)

        def by_head(projection: Projection, x: Op, size: int) -> Op:
            return heads_first(ops.Reshape(projection(x), 2, (-1, size)))

        source, to_queries = _query_source(scope, x, heads * key_size)
        rows = np.arange(heads * key_size).reshape(heads, key_size)
        unrotated = by_head(to_queries.outputs("plain", rows[:, :plain].ravel()), source, plain)
        rotated = by_head(to_queries.outputs("halves", rows[:, plain + halves_order(span, span)].ravel()), source, span)
        queries: Op = ops.Concat((key_matrices(unrotated), ops.Rotary(rotated, *tables)), 3)
        if strength := keys.number("attention.temperature_scale", 0.0):
            queries = with_temperature(scope, queries, keys.size("attention.temperature_length"), strength)

        to_cache = scope.dense("attn_kv_a_mqa", rank + span, x.width)
        latent = RmsNorm("attn_kv_a_norm")(scope, to_cache.outputs("latent", np.arange(rank))(x))
        position = ops.Rotary(by_head(to_cache.outputs("halves", rank + halves_order(span, span)), x, span), *tables)
        parts = heads_first(ops.Reshape(latent, 2, (1, rank))), position
        # The values are the keys' latent part. Runtimes want a cache of each, of one size, and from different nodes.
        all_keys, all_values = scope.tracer.cached(ops.Concat(parts, 3), ops.Concat(parts[::-1], 3))
        scale = self._score_gain(scope, span) ** 2 / math.sqrt(key_size)
        mixed = ops.Slice(
            ops.Attention(queries, all_keys, all_values, scope.tracer.mask(None), scale), span, span + rank
        )
        y = ops.Reshape(heads_first(value_matrices(mixed)), 2, (-1,))
        return scope.dense("attn_output", x.width, y.width)(y)

    def _score_gain(self, scope: Scope, span: int) -> float:
        _, gain = self.rotary.rotation(scope.tracer, span)
        if scope.keys.text("rope.scaling.type", "") != "yarn":
            return gain
        growth = 0.1 * math.log(max(scope.keys.number("rope.scaling.factor", 0.0), 1.0))
        return gain * (1 + growth * _log_multiplier(scope.keys))


class _PerHead(Struct, frozen=True):
    """A matrix for each head. They are stored as floats, since no target has a fast form of batched blocks."""

    weight: Weight
    heads: int
    transposed: bool = True

    def __call__(self, x: Op) -> Op:
        form = self.weight.form
        stored = as_floats(self.weight, Element.F16 if form.group or form.code is Element.F16 else Element.F32)
        matrices = ops.Constant(stored, (self.heads, self.weight.rows // self.heads, self.weight.columns))
        return ops.MatMul(x, matrices, self.transposed)


def _head_matrices(scope: Scope, heads: int, rank: int, key_size: int, value_size: int) -> tuple[_PerHead, _PerHead]:
    """From a head's query to the latent space, and from there to its output. Older files hold both in one tensor."""
    tensors = scope.tracer.tensors
    if scope.has("attn_k_b.weight"):
        to_latent = tensors.matrix(scope.name("attn_k_b.weight"), heads, rank, key_size)
        from_latent = tensors.matrix(scope.name("attn_v_b.weight"), heads, value_size, rank)
        scope.skip("attn_kv_b.weight")
        return _PerHead(to_latent, heads), _PerHead(from_latent, heads)
    both = tensors.matrix(scope.name("attn_kv_b.weight"), heads * (key_size + value_size), rank)
    rows = np.arange(both.rows).reshape(heads, -1)
    to_keys = both.selected(f"{both.name}.k", rows[:, :key_size].ravel())
    return _PerHead(to_keys, heads, transposed=False), _PerHead(
        both.selected(f"{both.name}.v", rows[:, key_size:].ravel()), heads
    )


def _query_source(scope: Scope, x: Op, rows: int) -> tuple[Op, Projection]:
    """The larger models compress their queries too."""
    if not scope.has("attn_q_a.weight"):
        return x, scope.dense("attn_q", rows, x.width)
    rank = scope.keys.size("attention.q_lora_rank")
    return RmsNorm("attn_q_a_norm")(scope, scope.dense("attn_q_a", rank, x.width)(x)), scope.dense(
        "attn_q_b", rows, rank
    )


def _log_multiplier(keys: Metadata) -> float:
    if (stored := keys.number("rope.scaling.yarn_log_multiplier", 0.0)) < 0:
        raise keys.invalid("rope.scaling.yarn_log_multiplier", "positive")
    return stored / 0.1
