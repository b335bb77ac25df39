"""The towers of Qwen2.5-VL, Qwen3-VL and Qwen 3.5. The host works out their angles, windows and positions."""

import math
from collections.abc import Mapping

from ggmlc.frontends.models.blocks.attention import Attention
from ggmlc.frontends.models.blocks.norms import LayerNorm, RmsNorm
from ggmlc.frontends.models.towers.tracer import (
    PATCH_COUNT,
    GivenRotary,
    Tower,
    TowerTracer,
    head_size,
    layer,
    optional,
    perceptron,
)
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir import vision as names
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.types import Kind, Symbolic, TensorType

_MERGE = 2
_JOINED = _MERGE**2
_LEAST_TOKENS = 8
_MOST_TOKENS = 1024  # GenAI's masks for so many take 130 MB, and grow with the square
_WINDOW = 112  # in pixels


def qwen2_5(tracer: TowerTracer) -> Tower:
    """Most layers attend within windows. The patches are sorted so that each window is a run of them."""
    scope, keys, cell = Scope(tracer), tracer.config.keys, _MERGE * tracer.patch
    window = keys.size("window_size", _WINDOW, least=cell, most=64 * cell) // cell
    period, order = (
        keys.size("n_wa_pattern"),
        ops.Input(names.WINDOW_ORDER, TensorType((Symbolic(("cells",)),), Kind.INT)),
    )
    x, angles = (ops.Reordered(each, order, _JOINED) for each in _inputs(tracer))
    tracer.masks[window], rotary = _mask(names.WINDOW_MASK), _rotary(angles)
    windows = (window if (index + 1) % period else None for index in range(tracer.config.layers))
    blocks = (layer(Attention(rotary, each), tracer.feed_forward(), RmsNorm) for each in windows)
    layers = tracer.layers(blocks, optional(RmsNorm, "pre_ln")(scope, x))
    y = perceptron(scope, "mm.0", "mm.2", ops.Joined(optional(RmsNorm, "post_ln")(scope, layers[-1]), _JOINED))
    return _tower(
        tracer, [ops.Reordered(y, order, 1, back=True)], layers, "qwen2_5_vl", {}, window=window, position_rows=3
    )


def qwen3(tracer: TowerTracer) -> Tower:
    """Some layers give further vectors, the deepstack. They travel beside each token's own."""
    scope, (x, angles) = Scope(tracer), _inputs(tracer)
    blocks = [layer(Attention(_rotary(angles)), tracer.feed_forward(), LayerNorm)] * tracer.config.layers
    layers = tracer.layers(blocks, optional(LayerNorm, "pre_ln")(scope, x))
    x = ops.Joined(optional(LayerNorm, "post_ln")(scope, layers[-1]), _JOINED)
    parts = [perceptron(scope, "mm.0", "mm.2", x)]
    for index, output in enumerate(layers):
        if scope.has(f"{(name := f'deepstack.{index}')}.fc1.weight"):
            normed = LayerNorm(f"{name}.norm")(scope, ops.Joined(output, _JOINED))
            parts.append(perceptron(scope, f"{name}.fc1", f"{name}.fc2", normed))

    side = math.isqrt(scope.shape("position_embd.weight")[0])
    corners = ops.Input(names.TABLE_ROWS, TensorType((4, PATCH_COUNT), Kind.INT))
    table = ops.Embedding(corners, tracer.tensors.matrix("position_embd.weight", side * side, tracer.config.width))
    graphs = {names.PATCH_POSITIONS: Graph({names.FEATURES: table})}
    return _tower(tracer, parts, layers, "qwen3_5", graphs, table_side=side, position_rows=names.ROWS_WITH_INDEX)


def _inputs(tracer: TowerTracer) -> tuple[Op, Op]:
    """The patches' vectors and their rotary angles. The mask keeps several pictures apart."""
    tracer.masks[None] = _mask(names.PATCH_MASK)
    widths = {names.PATCHES: tracer.config.width, names.ANGLES: head_size(tracer.config) // 2}
    x, angles = (ops.Unsqueeze(ops.Input(name, TensorType((PATCH_COUNT, width))), 0) for name, width in widths.items())
    return x, angles


def _mask(name: str) -> Op:
    return ops.Unsqueeze(ops.Input(name, TensorType((1, PATCH_COUNT, PATCH_COUNT))), 0)


def _rotary(angles: Op) -> GivenRotary:
    both_halves = ops.Unsqueeze(ops.Concat((angles, angles), 2), 1)
    return GivenRotary(given=(ops.Cosine(both_halves), ops.Sine(both_halves)))


def _embedded_patches(tracer: TowerTracer) -> Op:
    """A patch has two frames of a video, colour by colour, and each frame has a kernel. A picture is both frames."""
    area, width = tracer.patch**2, tracer.config.width
    whole = ops.Input(names.PATCHES, TensorType((PATCH_COUNT, 6 * area)))
    if "patch_embd.weight.1" not in tracer.tensors:  # Ollama keeps one kernel for both
        return Scope(tracer).dense("patch_embd", width, whole.width)(whole)
    patches = ops.Reshape(whole, 1, (3, -1))
    first, second = (ops.Reshape(ops.Slice(patches, start, start + area), 1, (-1,)) for start in (0, area))
    later = ops.Linear(second, tracer.tensors.matrix("patch_embd.weight.1", width, 3 * area))
    return ops.Add(Scope(tracer).dense("patch_embd", width, 3 * area)(first), later)


def _tower(
    tracer: TowerTracer,
    parts: list[Op],
    layers: tuple[Op, ...],
    interface: str,
    graphs: Mapping[str, Graph],
    **facts: int,
) -> Tower:
    keys, cell = tracer.config.keys, _JOINED * tracer.patch**2
    if keys.size("spatial_merge_size", _MERGE) != _MERGE:
        raise keys.invalid("spatial_merge_size", str(_MERGE))
    most = max(min(keys.integer("image_max_pixels", _MOST_TOKENS * cell) // cell, _MOST_TOKENS, tracer.context), 1)
    least = max(min(keys.integer("image_min_pixels", _LEAST_TOKENS * cell) // cell, most // 2), 1)
    texts = {"before": "<|vision_start|>", "marker": "<|image_pad|>", "after": "<|vision_end|>"}
    sizes = {"merge": _MERGE, "least_tokens": least, "most_tokens": most, "angles": head_size(tracer.config) // 2}
    x = ops.Concat(tuple(parts), 2) if parts[1:] else parts[0]
    merger = Graph({names.FEATURES: ops.Reshape(x, 0, (-1, x.width))}, layers=layers)
    graphs = {names.TOWER: Graph({names.FEATURES: _embedded_patches(tracer)}), **graphs, names.MERGER: merger}
    vision = tracer.vision(interface=interface, **texts, **sizes, **facts)
    return Tower(graphs, vision, parts[0].width, len(parts) - 1, spare_tokens=("<|video_pad|>",))
