"""What the towers share: their tracer, and the parts that most of them have."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.blocks.feed_forward import FeedForward, Ungated
from ggmlc.frontends.models.blocks.rotary import Rotary
from ggmlc.frontends.models.blocks.wiring import Chain, IfPresent, Residual
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.layers import Norm
from ggmlc.frontends.models.projections import Projection, Projections
from ggmlc.frontends.models.tracer import Block, Scope, Tracer
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.types import Symbolic
from ggmlc.ir.vision import Vision
from ggmlc.weights.form import Element, Floats
from ggmlc.weights.views import Dense
from ggmlc.weights.weight import Weight

PATCH_COUNT = Symbolic(("patches",))
MOST_PIXELS_ON_A_SIDE = 4096
_QUICK_GELU_SLOPE = 1.702
_NO_LIMIT = float(np.finfo(np.float32).max)


class Tower(NamedTuple):
    graphs: Mapping[str, Graph]  # the last gives the tokens' vectors
    vision: Vision
    width: int  # of the language model
    deepstack: int = 0  # the further vectors that follow each token's own, one for each of that model's first layers
    spare_tokens: tuple[str, ...] = ()  # GenAI looks them up


class TowerTracer(Tracer):
    def __init__(self, config: Config, tensors: Tensors, kind: str, most_tokens: int) -> None:
        super().__init__(config, tensors, None, most_tokens)
        self.projections = _ClampedProjections(tensors, None)
        self.patch = config.keys.size("patch_size", most=256)
        self.masks: dict[int | None, Op] = {None: ops.Scalar(0.0)}  # by window
        self._kind = kind

    def mask(self, window: int | None) -> Op:
        return self.masks[window]

    def vision(self, **facts: Any) -> Vision:
        mean, deviation = map(self._colour, ("image_mean", "image_std"))
        if min(deviation) <= 0:
            raise self.config.keys.invalid("image_std", "positive")
        return Vision(projector=self._kind, patch=self.patch, mean=mean, deviation=deviation, **facts)

    def layers(self, blocks: Iterable[Block], x: Op) -> tuple[Op, ...]:
        return tuple(x := block(Scope(self, index), x) for index, block in enumerate(blocks))

    def feed_forward(self) -> Block:
        gelu, silu = (self.tensors.file.metadata.flag(f"clip.use_{name}", False) for name in ("gelu", "silu"))
        activation: Callable[[Op], Op] = ops.Gelu if gelu else ops.Silu if silu else _quick_gelu
        gated = FeedForward(lambda gate, up: ops.Multiply(activation(gate), up))
        return IfPresent("ffn_gate.weight", gated, FeedForward(Ungated(activation)))

    def _colour(self, key: str) -> tuple[float, float, float]:
        values = self.config.keys.array(key)
        if len(values) < 3 or not np.isfinite(values).all():
            raise self.config.keys.invalid(key, "three numbers")
        red, green, blue = map(float, values[:3])
        return red, green, blue


class GivenRotary(Rotary, frozen=True):
    """With tables that the tower has made."""

    given: tuple[Op, ...] = ()

    def tables(self, tracer: Tracer, head_size: int) -> tuple[Op, Op]:
        cos, sin = self.given
        return cos, sin


def head_size(config: Config) -> int:
    """For a tower that rotates a quarter of each head's pairs by the row, and so on."""
    size, rest = divmod(config.width, config.keys.size("attention.head_count"))
    if rest or size % 4:
        raise config.keys.invalid("attention.head_count", "a count that gives heads a multiple of four elements")
    return size


def layer(attention: Block, feed_forward: Block, norm: Norm) -> Block:
    return Chain(Residual(norm("ln1"), attention), Residual(norm("ln2"), feed_forward))


def optional(norm: Norm, name: str) -> Block:
    return IfPresent(f"{name}.weight", norm(name))


def perceptron(scope: Scope, first: str, second: str, x: Op) -> Op:
    return scope.projected(second, ops.Gelu(scope.projected(first, x)))


def transposed(weight: Weight) -> Weight:
    @cache
    def whole() -> Floats:
        return weight.floats(0, weight.rows).T

    element = Element.F16 if weight.label == Element.F16.label else Element.F32
    return Dense(weight.name, weight.columns, weight.rows, lambda start, stop: whole()[start:stop], element)


def _quick_gelu(x: Op) -> Op:
    return ops.Multiply(x, ops.Sigmoid(ops.scaled(x, _QUICK_GELU_SLOPE)))


@dataclass(frozen=True)
class _Clamped(Projection):
    limits: tuple[float, ...] = ()  # the least and the greatest input, then output

    def __call__(self, x: Op, chosen: Op | None = None) -> Op:
        return ops.Clamp(super().__call__(ops.Clamp(x, *self.limits[:2]), chosen), *self.limits[2:])


class _ClampedProjections(Projections):
    """Gemma 4's smaller towers limit what goes into each matrix, and what comes out."""

    def dense(self, name: str, rows: int, columns: int) -> Projection:
        plain, tensors = super().dense(name, rows, columns), self._tensors
        ends = {f"{name}.{side}_{end}": sign for side in ("input", "output") for end, sign in (("min", -1), ("max", 1))}
        if not any(end in tensors for end in ends):
            return plain
        limits = (
            tensors.constant(end, 1).array().item() if end in tensors else sign * _NO_LIMIT
            for end, sign in ends.items()
        )
        return _Clamped(**vars(plain), limits=tuple(limits))
