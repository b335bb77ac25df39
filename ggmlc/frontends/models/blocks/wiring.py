"""Blocks that connect other blocks."""

from dataclasses import dataclass
from functools import reduce

from ggmlc.frontends.models.tracer import Block, Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op


@dataclass(frozen=True, init=False)
class Chain:
    """Runs blocks one after another."""

    blocks: tuple[Block, ...]

    def __init__(self, *blocks: Block) -> None:
        object.__setattr__(self, "blocks", blocks)

    def __call__(self, scope: Scope, x: Op) -> Op:
        return reduce(lambda y, block: block(scope, y), self.blocks, x)


class Residual(Chain):
    """Runs blocks one after another, and adds their output to the residual stream."""

    def __call__(self, scope: Scope, x: Op) -> Op:
        return ops.Add(x, super().__call__(scope, x))


class Parallel(Chain):
    """Gives each block the same input, and adds their outputs."""

    def __call__(self, scope: Scope, x: Op) -> Op:
        return reduce(ops.Add, (block(scope, x) for block in self.blocks))


@dataclass(frozen=True)
class Scale:
    factor: float = 1.0

    def __call__(self, scope: Scope, x: Op) -> Op:
        return ops.scaled(x, self.factor)


@dataclass(frozen=True)
class LearnedScale:
    """Multiplies by the one number in a tensor, if the file has that tensor."""

    tensor: str

    def __call__(self, scope: Scope, x: Op) -> Op:
        name = f"{self.tensor}.weight"
        return ops.Multiply(x, scope.constant(name, 1)) if scope.has(name) else x
