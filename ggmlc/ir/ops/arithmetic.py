"""Element-wise functions, reductions and norms."""

import math
from abc import abstractmethod

import numpy as np

from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.ops.tensor import Scalar
from ggmlc.ir.types import Kind, TensorType, broadcast, require


class Binary(Op):
    left: Op
    right: Op

    def infer(self) -> TensorType:
        require(self.left.is_float and self.right.is_float, "needs floats")
        return TensorType(broadcast(self.left.shape, self.right.shape))


class Add(Binary):
    def evaluate(self, value: Values) -> Array:
        return np.asarray(value(self.left) + value(self.right))


class Subtract(Binary):
    def evaluate(self, value: Values) -> Array:
        return np.asarray(value(self.left) - value(self.right))


class Multiply(Binary):
    def evaluate(self, value: Values) -> Array:
        return np.asarray(value(self.left) * value(self.right))


class Divide(Binary):
    def evaluate(self, value: Values) -> Array:
        return np.asarray(value(self.left) / value(self.right))


def scaled(x: Op, factor: float) -> Op:
    return x if factor == 1 else Multiply(x, Scalar(factor))


class Unary(Op):
    x: Op

    def infer(self) -> TensorType:
        require(self.x.is_float, "needs floats")
        return self.x.type

    def evaluate(self, value: Values) -> Array:
        return self.apply(value(self.x))

    @abstractmethod
    def apply(self, x: Array) -> Array: ...


class Tanh(Unary):
    def apply(self, x: Array) -> Array:
        return np.asarray(np.tanh(x))


class SoftCap(Unary):
    """Squashes values smoothly into the range from -cap to cap."""

    cap: float

    def apply(self, x: Array) -> Array:
        return np.asarray(np.tanh(x / np.float32(self.cap)) * np.float32(self.cap))


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


class Sigmoid(Unary):
    def apply(self, x: Array) -> Array:
        return sigmoid(x)


class Silu(Unary):
    def apply(self, x: Array) -> Array:
        return np.asarray(x * sigmoid(x))


class Gelu(Unary):
    """The tanh approximation."""

    CUBIC = 0.044715
    SLOPE = math.sqrt(2 / math.pi)

    def apply(self, x: Array) -> Array:
        return np.asarray(0.5 * x * (1 + np.tanh(self.SLOPE * x * (1 + self.CUBIC * x * x))))


class ExactGelu(Unary):
    def apply(self, x: Array) -> Array:
        from scipy.special import ndtr  # SciPy is slow to load, and compiling does not need it

        return np.asarray(x * ndtr(x))


class Softplus(Unary):
    def apply(self, x: Array) -> Array:
        return np.asarray(np.logaddexp(x, 0))


class Clamp(Unary):
    low: float
    high: float

    def apply(self, x: Array) -> Array:
        return x.clip(self.low, self.high)


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


class Softmax(Unary):
    """Over the last axis."""

    def apply(self, x: Array) -> Array:
        return softmax(x)


class Sum(Op):
    """Removes an axis."""

    x: Op
    axis: int

    def infer(self) -> TensorType:
        require(self.x.is_float and 0 <= self.axis < self.x.rank, "needs floats and one of their axes")
        return TensorType(self.x.shape[: self.axis] + self.x.shape[self.axis + 1 :])

    def evaluate(self, value: Values) -> Array:
        return np.asarray(value(self.x).sum(self.axis))


class TopK(Op):
    """The indices of the largest elements of the last axis, the largest first."""

    x: Op
    count: int

    def infer(self) -> TensorType:
        require(self.x.is_float and 0 < self.count <= self.x.width, "needs that many floats")
        return TensorType((*self.x.shape[:-1], self.count), Kind.INT)

    def evaluate(self, value: Values) -> Array:
        return np.argsort(-value(self.x), kind="stable")[..., : self.count]


class MatMul(Op):
    """Multiplies two computed stacks of matrices, the right one transposed if asked."""

    left: Op
    right: Op
    transposed: bool = False

    def infer(self) -> TensorType:
        require(
            self.left.is_float and self.right.is_float and min(self.left.rank, self.right.rank) > 1, "needs matrices"
        )
        inner, columns = self.right.shape[-2:][:: -1 if self.transposed else 1]
        require(self.left.shape[-1] == inner, "the inner lengths differ")
        return TensorType((*broadcast(self.left.shape[:-2], self.right.shape[:-2]), self.left.shape[-2], columns))

    def evaluate(self, value: Values) -> Array:
        right = value(self.right)
        return np.asarray(value(self.left) @ (right.swapaxes(-1, -2) if self.transposed else right))


class Norm(Op):
    """Over the last axis. It is one op, because its squares would overflow float16 if they were stored."""

    x: Op
    gain: Op
    epsilon: float

    def infer(self) -> TensorType:
        require(self.x.is_float and self.gain.type == TensorType((self.x.width,)), "needs one gain for each element")
        return self.x.type

    def evaluate(self, value: Values) -> Array:
        x = self.centred(value(self.x))
        return np.asarray(x / np.sqrt(np.square(x).mean(-1, keepdims=True) + self.epsilon) * value(self.gain))

    @abstractmethod
    def centred(self, x: Array) -> Array: ...


class RmsNorm(Norm):
    def centred(self, x: Array) -> Array:
        return x


class LayerNorm(Norm):
    """Without a bias."""

    def centred(self, x: Array) -> Array:
        return np.asarray(x - x.mean(-1, keepdims=True))
