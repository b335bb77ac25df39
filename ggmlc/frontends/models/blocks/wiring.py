"""Blocks that connect other blocks."""

from functools import reduce

from msgspec import Struct

from ggmlc.frontends.models.tracer import Block, Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op


class Chain:
    """Runs blocks one after another."""

    def __init__(self, *blocks: Block) -> None:
        self.blocks = blocks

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


class IfPresent(Struct, frozen=True):
    """One block where the layer has a tensor, and another where it does not."""

    tensor: str
    block: Block
    otherwise: Block = Chain()

    def __call__(self, scope: Scope, x: Op) -> Op:
        return (self.block if scope.has(self.tensor) else self.otherwise)(scope, x)


class Scale(Struct, frozen=True):
    factor: float = 1.0

    def __call__(self, scope: Scope, x: Op) -> Op:
        return ops.scaled(x, self.factor)


class LearnedScale(Struct, frozen=True):
    """Multiplies by the one number in a tensor, if the file has that tensor."""

    tensor: str

    def __call__(self, scope: Scope, x: Op) -> Op:
        name = f"{self.tensor}.weight"
        return ops.Multiply(x, scope.constant(name, 1)) if scope.has(name) else x
