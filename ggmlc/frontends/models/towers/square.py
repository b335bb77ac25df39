"""Towers that take squares of one size: SigLIP in Gemma 3 and SmolVLM, and CLIP in LLaVA."""

from ggmlc.frontends.models.blocks.attention import Attention
from ggmlc.frontends.models.blocks.norms import LayerNorm, RmsNorm
from ggmlc.frontends.models.towers.tracer import (
    MOST_PIXELS_ON_A_SIDE,
    Tower,
    TowerTracer,
    layer,
    optional,
    perceptron,
    transposed,
)
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.types import TensorType
from ggmlc.ir.vision import FEATURES, PIXELS, TOWER
from ggmlc.support.errors import UnsupportedModelError

_MOST_TOKENS = 4096


def gemma3(tracer: TowerTracer) -> Tower:
    scope, merge = Scope(tracer), tracer.config.keys.size("projector.scale_factor", 4)
    x, layers = _encoded(tracer, _patches(tracer), tracer.config.layers)
    x = RmsNorm("mm.soft_emb_norm")(scope, ops.Sum(ops.scaled(_squares(tracer, x, merge), merge**-2), 2))
    name = "mm.input_projection.weight"
    x = ops.Linear(x, transposed(tracer.tensors.matrix(name, x.width, scope.shape(name)[-1])))
    frame = "\n\n<start_of_image>", "<image_soft_token>", "<end_of_image>\n\n"
    return _tower(tracer, x, layers, "gemma3", frame, merge, two_way=True, bilinear=True)


def idefics3(tracer: TowerTracer) -> Tower:
    """The whole picture is one tile. GenAI lacks this type, and takes it as LLaVA."""
    merge = tracer.config.keys.size("projector.scale_factor")
    x, layers = _encoded(tracer, _patches(tracer), tracer.config.layers)
    x = Scope(tracer).projected("mm.model.fc", ops.Reshape(_squares(tracer, x, merge), 2, (-1,)))
    frame = "<fake_token_around_image><global-img>", "<image>", "<fake_token_around_image>"
    return _tower(tracer, x, layers, "llava", frame, merge)


def llava(tracer: TowerTracer) -> Tower:
    """As in llama.cpp, the file's last layer is not used, and the class token follows the patches."""
    scope, keys, count = Scope(tracer), tracer.config.keys, tracer.config.layers - 1
    if "image_grid_pinpoints" in keys or "feature_layer" in keys:
        raise UnsupportedModelError("The projector cuts pictures into tiles, as in LLaVA 1.6, which is not supported.")
    tracer.tensors.hide(f"blk.{count}.*")
    x = _patches(tracer)
    if has_class := scope.has("class_embd"):
        x = ops.Concat((x, scope.constant("class_embd", 1, 1, x.width)), 1)
    x, layers = _encoded(tracer, x, count)
    if has_class:
        flat = ops.Reshape(x, 1, (-1,))
        x = ops.Reshape(ops.Slice(flat, x.width, flat.width), 1, (-1, x.width))
    return _tower(tracer, perceptron(scope, "mm.0", "mm.2", x), layers, "llava", ("", "<image>", "\n"), 1, crops=True)


def _side(tracer: TowerTracer) -> int:
    return tracer.config.keys.size("image_size", least=tracer.patch, most=MOST_PIXELS_ON_A_SIDE)


def _patches(tracer: TowerTracer) -> Op:
    side, patch = _side(tracer), tracer.patch
    x: Op = ops.Input(PIXELS, TensorType((1, 3, side, side)))
    for _ in range(2 * bool(side % patch)):  # a strided convolution drops the last rows and columns
        x = ops.swapped(ops.Slice(x, 0, side - side % patch), 2, 3)
    grid = ops.Transpose(ops.Reshape(x, 0, (3, side // patch, patch, side // patch, patch)), (1, 3, 0, 2, 4))
    x = ops.Reshape(grid, 0, (1, -1, 3 * patch * patch))
    return Scope(tracer).dense("patch_embd", tracer.config.width, x.width)(x)


def _encoded(tracer: TowerTracer, x: Op, count: int) -> tuple[Op, tuple[Op, ...]]:
    scope = Scope(tracer)
    x = ops.Add(x, scope.constant("position_embd.weight", x.size(1), x.width))
    x = optional(LayerNorm, "pre_ln")(scope, x)
    layers = tracer.layers([layer(Attention(rotary=None), tracer.feed_forward(), LayerNorm)] * count, x)
    return optional(LayerNorm, "post_ln")(scope, (x, *layers)[-1]), layers


def _squares(tracer: TowerTracer, x: Op, merge: int) -> Op:
    """[1, tokens, the patches of a token, width]."""
    across, rest = divmod(_side(tracer) // tracer.patch, merge)
    if rest:
        raise tracer.config.keys.invalid("projector.scale_factor", "a divisor of the patches along a side")
    grid = ops.swapped(ops.Reshape(x, 0, (across, merge, across, merge * x.width)), 1, 2)
    return ops.Reshape(grid, 0, (1, -1, merge * merge, x.width))


def _tower(
    tracer: TowerTracer,
    x: Op,
    layers: tuple[Op, ...],
    interface: str,
    frame: tuple[str, str, str],
    merge: int,
    **facts: bool,
) -> Tower:
    if (tokens := x.size(1)) > _MOST_TOKENS:
        raise UnsupportedModelError(
            f"The projector makes {tokens:,} tokens of a picture. The limit is {_MOST_TOKENS:,}."
        )
    texts = dict(zip(("before", "marker", "after"), frame, strict=True))
    sizes = {"side": _side(tracer), "merge": merge, "least_tokens": tokens, "most_tokens": tokens}
    vision = tracer.vision(interface=interface, **texts, **sizes, **facts)
    return Tower({TOWER: Graph({FEATURES: x}, layers=layers)}, vision, x.width)
