"""Sources of values, and ops that only move elements."""

import math
from collections.abc import Sequence

import numpy as np

from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.types import IRError, Kind, Shape, TensorType, require
from ggmlc.weights.weight import Weight


class Input(Op):
    name: str
    declared: TensorType

    def infer(self) -> TensorType:
        return self.declared

    def evaluate(self, value: Values) -> Array:
        raise IRError(f"no value was fed for {self.name}")


class Scalar(Op):
    number: float

    def infer(self) -> TensorType:
        return TensorType(())

    def evaluate(self, value: Values) -> Array:
        return np.array(self.number, np.float32)


class Constant(Op):
    """A small float32 weight, such as a bias or a norm's gain."""

    weight: Weight
    dimensions: tuple[int, ...]

    def infer(self) -> TensorType:
        require(math.prod(self.dimensions) == self.weight.rows * self.weight.columns, "the weight has another size")
        return TensorType(self.dimensions)

    def evaluate(self, value: Values) -> Array:
        return self.array()

    def array(self) -> Array:
        return self.weight.floats(0, self.weight.rows).reshape(self.dimensions)


class Reshape(Op):
    """Keeps the first `kept` axes, whatever their lengths, and gives the rest the shape `tail`.

    One length of `tail` may be -1, for a fixed length that follows from the others or for one symbolic length.
    """

    x: Op
    kept: int
    tail: tuple[int, ...]

    def infer(self) -> TensorType:
        old = self.x.shape[self.kept :]
        symbolic = [length for length in old if not isinstance(length, int)]
        known = math.prod(length for length in self.tail if length != -1)
        factor, remainder = divmod(math.prod(length for length in old if isinstance(length, int)), known)
        opened = self.tail.count(-1)
        require(not remainder and len(symbolic) <= opened <= 1, "the sizes differ")
        require(factor == 1 or (opened and not symbolic), "the sizes differ")
        inferred = symbolic[0] if symbolic else factor
        tail = tuple(inferred if length == -1 else length for length in self.tail)
        return TensorType(self.x.shape[: self.kept] + tail, self.x.type.kind)

    def evaluate(self, value: Values) -> Array:
        x = value(self.x)
        return x.reshape(x.shape[: self.kept] + self.tail)

    @property
    def pattern(self) -> tuple[int, ...]:
        """The target shape as OpenVINO and ONNX spell it, where 0 keeps an axis."""
        head = tuple(length if isinstance(length, int) else 0 for length in self.shape[: self.kept])
        return head + tuple(length if isinstance(length, int) else -1 for length in self.shape[self.kept :])


class Unsqueeze(Op):
    """Inserts an axis of length one, among any number of symbolic ones."""

    x: Op
    axis: int

    def infer(self) -> TensorType:
        require(0 <= self.axis <= self.x.rank, "the axis is out of bounds")
        return TensorType((*self.x.shape[: self.axis], 1, *self.x.shape[self.axis :]), self.x.type.kind)

    def evaluate(self, value: Values) -> Array:
        return np.expand_dims(value(self.x), self.axis)


class Transpose(Op):
    x: Op
    order: tuple[int, ...]

    def infer(self) -> TensorType:
        require(sorted(self.order) == list(range(self.x.rank)), "the order is no permutation of the axes")
        return TensorType(tuple(self.x.shape[axis] for axis in self.order), self.x.type.kind)

    def evaluate(self, value: Values) -> Array:
        return value(self.x).transpose(self.order)


def swapped(x: Op, first: int, second: int) -> Op:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return Transpose(x, tuple(order))


class Slice(Op):
    """A range of the last axis."""

    x: Op
    start: int
    stop: int

    def infer(self) -> TensorType:
        require(0 <= self.start < self.stop <= self.x.width, "the range is out of bounds")
        return TensorType((*self.x.shape[:-1], self.stop - self.start), self.x.type.kind)

    def evaluate(self, value: Values) -> Array:
        return value(self.x)[..., self.start : self.stop]


def joined(shapes: Sequence[Shape], axis: int) -> Shape:
    first = shapes[0]
    require(0 <= axis < len(first), "the axis is out of bounds")
    require(len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1, "the other axes differ")
    require(all(len(shape) == len(first) for shape in shapes), "the ranks differ")
    return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])


class Concat(Op):
    parts: tuple[Op, ...]
    axis: int

    def infer(self) -> TensorType:
        require(self.parts and all(part.is_float for part in self.parts), "needs floats")
        return TensorType(joined([part.shape for part in self.parts], self.axis))

    def evaluate(self, value: Values) -> Array:
        return np.concatenate(list(map(value, self.parts)), self.axis)


class Take(Op):
    """Picks elements of the last axis, by indices of its own for each row."""

    x: Op
    indices: Op

    def infer(self) -> TensorType:
        require(self.indices.type.kind is Kind.INT and self.x.shape[:-1] == self.indices.shape[:-1], "bad indices")
        return TensorType(self.indices.shape, self.x.type.kind)

    def evaluate(self, value: Values) -> Array:
        return np.take_along_axis(value(self.x), value(self.indices), -1)
