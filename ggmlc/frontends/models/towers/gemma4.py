"""Gemma 4's towers. They take a list of patches with their places, which keeps a picture's proportions."""

import math

import numpy as np
from numpy.typing import NDArray

from ggmlc.frontends.models.blocks.attention import Attention, QKNorm
from ggmlc.frontends.models.blocks.feed_forward import FeedForward, geglu
from ggmlc.frontends.models.blocks.norms import LayerNorm, RmsNorm, rms_epsilon
from ggmlc.frontends.models.blocks.rotary import tables_over_axes
from ggmlc.frontends.models.blocks.wiring import Chain, LearnedScale, Residual
from ggmlc.frontends.models.towers.tracer import (
    PATCH_COUNT,
    GivenRotary,
    Tower,
    TowerTracer,
    head_size,
    optional,
)
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.types import Kind, TensorType
from ggmlc.ir.vision import FEATURES, PATCH_PLACES, PIXELS, TOWER

_TOKENS = 280  # of a picture, as Google's processor has it
_ROTARY_BASE = 100.0
_CAUSAL_WIDTHS = (1536, 2560)  # files do not say that E2B and E4B read pictures causally. llama.cpp knows them by this.
_PATCH_NORM_EPSILON = 1e-5


class _ByHalves(GivenRotary, frozen=True):
    """The first half of a head turns with the column, and the second with the row. Each pairs its own two halves."""

    def head_order(self, span: int, size: int) -> NDArray[np.intp]:
        return np.arange(size).reshape(4, -1)[[0, 2, 1, 3]].ravel()


def layered(tracer: TowerTracer) -> Tower:
    scope, width, merge = Scope(tracer), tracer.config.width, _merge(tracer)
    x, places = _patches(tracer.patch)
    x = scope.dense("patch_embd", width, x.width)(ops.Subtract(ops.scaled(x, 2), ops.Scalar(1.0)))
    x, axes = _placed(tracer, x, places, merge)
    pairs = head_size(tracer.config) // 4
    frequencies = np.tile(_ROTARY_BASE ** (np.arange(pairs) / -pairs), 2)
    rotary = _ByHalves(given=tables_over_axes(axes, np.arange(2).repeat(pairs), frequencies, 1.0))
    attention = Attention(rotary, qk_norm=QKNorm.PER_HEAD, value_norm=True, scale=1.0)
    layer = Chain(
        Residual(RmsNorm("ln1"), attention, optional(RmsNorm, "attn_post_norm")),
        Residual(RmsNorm("ln2"), FeedForward(geglu), optional(RmsNorm, "ffn_post_norm")),
        LearnedScale("out_scale"),
    )
    layers = tracer.layers([layer] * tracer.config.layers, x)

    # The model multiplies these by the root of the width, which overflows float16. The norm cancels that factor.
    x = ops.SquareMeans((x, *layers)[-1], places, merge)
    if scope.has("std_bias"):
        x = ops.Subtract(x, ops.scaled(scope.constant("std_bias", width), 1 / math.sqrt(width)))
        x = ops.Multiply(x, scope.constant("std_scale", width))
    return _tower(tracer, RmsNorm(None, rms_epsilon(scope.keys) / width)(scope, x), layers, "gemma4", merge)


def unified(tracer: TowerTracer) -> Tower:
    """It has no layers, and each of its patches is a token."""
    scope = Scope(tracer)
    first, second, third = (LayerNorm(f"patch_norm.{number}", _PATCH_NORM_EPSILON) for number in (1, 2, 3))
    tracer.patch *= _merge(tracer)
    x, places = _patches(tracer.patch)
    x = second(scope, scope.dense("patch_embd", tracer.config.width, x.width)(first(scope, x)))
    x = third(scope, _placed(tracer, x, places, 1)[0])
    return _tower(tracer, RmsNorm(None)(scope, x), (), "gemma4_unified", 1)


def _merge(tracer: TowerTracer) -> int:
    return tracer.config.keys.size("projector.scale_factor", 3, most=8)


def _patches(side: int) -> tuple[Op, Op]:
    """The pixels of each patch, colour by colour as the kernel has them, and its place."""
    pixels = ops.Input(PIXELS, TensorType((1, PATCH_COUNT, 3 * side * side)))
    places = ops.Input(PATCH_PLACES, TensorType((1, PATCH_COUNT, 2), Kind.INT))
    by_colour = ops.swapped(ops.Reshape(ops.Unpadded(pixels, places), 2, (-1, 3)), 2, 3)
    return ops.Reshape(by_colour, 2, (-1,)), ops.Unpadded(places, places)


def _placed(tracer: TowerTracer, x: Op, places: Op, merge: int) -> tuple[Op, list[Op]]:
    """Adds a learned vector for each patch's column, and one for its row. Also returns those two numbers."""
    name, axes = "position_embd.weight", list[Op]()
    rows = (1, *tracer.tensors.shape(name))[-2]
    tables = tracer.tensors.matrix(name, 2, rows, x.width)
    tracer.context = max(min(tracer.context, rows // merge), 1)  # the narrowest picture must lie within the tables
    for axis in range(2):
        axes.append(ops.Reshape(ops.Slice(places, axis, axis + 1), 2, ()))
        x = ops.Add(x, ops.Embedding(axes[-1], tables.selected(f"{name}.{axis}", axis * rows + np.arange(rows))))
    return x, axes


def _tower(tracer: TowerTracer, x: Op, layers: tuple[Op, ...], interface: str, merge: int) -> Tower:
    x = Scope(tracer).projected("mm.input_projection", x)
    texts = {"before": "<|image>", "marker": "<|image|>", "after": "<image|>"}
    sizes = {"merge": merge, "least_tokens": 1, "most_tokens": min(_TOKENS, tracer.context)}
    two_way = not layers or x.width not in _CAUSAL_WIDTHS
    vision = tracer.vision(interface=interface, two_way=two_way, **texts, **sizes)
    return Tower({TOWER: Graph({FEATURES: x}, layers=layers)}, vision, x.width, spare_tokens=("<|video|>",))
