"""Decompositions of ops into simpler ones, for the targets that lack them."""

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.types import require
from ggmlc.passes.made_ops import Exp
from ggmlc.weights.form import FLOAT16_MAX
from ggmlc.weights.views import Dense

_NORMAL_LOGIT, _NORMAL_RANGE = (1.5950158, 0.0740113, -0.00070303), 6.0  # the coefficients of x, x³ and x⁵
_LOGARITHM = (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9)  # of 1 + x, in the odd powers of x / (2 + x); within 2e-6 up to x = 1


def append(op: ops.Append) -> Op:
    return ops.Concat((op.past, op.new), 2)


def sigmoid(op: ops.Sigmoid) -> Op:
    return ops.Add(ops.scaled(ops.Tanh(ops.scaled(op.x, 0.5)), 0.5), ops.Scalar(0.5))


def silu(op: ops.Silu) -> Op:
    return ops.Multiply(op.x, ops.Sigmoid(op.x))


def soft_cap(op: ops.SoftCap) -> Op:
    return ops.scaled(ops.Tanh(ops.scaled(op.x, 1 / op.cap)), op.cap)


def gelu(op: ops.Gelu) -> Op:
    """Half of one plus tanh is a sigmoid. Where the cube overflows float16, the sigmoid still gives 0 or 1."""
    square = ops.Multiply(op.x, op.x)
    slope = ops.Add(ops.Multiply(square, ops.Scalar(2 * op.SLOPE * op.CUBIC)), ops.Scalar(2 * op.SLOPE))
    return ops.Multiply(op.x, ops.Sigmoid(ops.Multiply(op.x, slope)))


def exact_gelu(op: ops.ExactGelu) -> Op:
    """The normal distribution as a sigmoid of an odd polynomial, fitted so that the result is within 0.00003."""
    x = ops.Clamp(op.x, -_NORMAL_RANGE, _NORMAL_RANGE)
    return ops.Multiply(op.x, ops.Sigmoid(_odd_polynomial(x, _NORMAL_LOGIT)))


def softplus(op: ops.Softplus) -> Op:
    """Its small results are the time steps of recurrent layers. Adding one to a power would round them away."""
    positive = ops.Clamp(op.x, 0.0, FLOAT16_MAX)
    power = Exp(ops.Subtract(ops.Subtract(op.x, positive), positive))
    return ops.Add(positive, _odd_polynomial(ops.Divide(power, ops.Add(power, ops.Scalar(2))), _LOGARITHM))


def _odd_polynomial(x: Op, coefficients: tuple[float, ...]) -> Op:
    square, (*lower, highest) = ops.Multiply(x, x), coefficients
    slope: Op = ops.Scalar(highest)
    for coefficient in reversed(lower):
        slope = ops.Add(ops.Multiply(square, slope), ops.Scalar(coefficient))
    return ops.Multiply(x, slope)


def layer_norm(op: ops.LayerNorm) -> Op:
    """The sum is of elements that have been divided by the root of their count, so that it stays within float16."""
    root, last = op.width**-0.5, op.rank - 1
    mean = ops.scaled(ops.Unsqueeze(ops.Sum(ops.scaled(op.x, root), last), last), root)
    return ops.RmsNorm(ops.Subtract(op.x, mean), op.gain, op.epsilon)


def rotary(op: ops.Rotary) -> Op:
    span = op.cos.width
    x = op.x if span == op.width else ops.Slice(op.x, 0, span)
    turned = ops.Concat((ops.scaled(ops.Slice(x, span // 2, span), -1.0), ops.Slice(x, 0, span // 2)), 3)
    rotated = ops.Add(ops.Multiply(x, op.cos), ops.Multiply(turned, op.sin))
    return rotated if span == op.width else ops.Concat((rotated, ops.Slice(op.x, span, op.width)), 3)


def attention(op: ops.Attention) -> Op:
    """Keys and values are broadcast over their query heads, never copied. A batch of one stays within four axes."""
    require(op.sinks is None or op.shape[0] == 1, "sinks need a batch of one")
    kept = 0 if op.shape[0] == 1 else 1
    cached_heads = op.keys.size(1)

    def grouped(x: Op, group: int) -> Op:
        return x if op.group == 1 else ops.Reshape(x, kept, (cached_heads, group, -1, x.width))

    # Scaling the queries first keeps the scores within float16.
    queries = ops.Multiply(op.queries, ops.Scalar(op.scale / (op.soft_cap or 1)))
    scores: Op = ops.MatMul(grouped(queries, op.group), grouped(op.keys, 1), transposed=True)
    if op.soft_cap:
        scores = ops.Multiply(ops.Tanh(scores), ops.Scalar(op.soft_cap))
    mask = ops.Unsqueeze(op.mask, 1) if scores.rank == 5 else op.mask
    scores, values = ops.Add(scores, mask), op.values
    if op.sinks:  # one more slot, whose value is zero
        for_each_query = ops.Add(ops.scaled(ops.Slice(queries, 0, 1), 0), op.sinks)
        scores, values = ops.Concat((scores, grouped(for_each_query, op.group)), 3), _with_zero_row(values)
    mixed = ops.MatMul(ops.Softmax(scores), grouped(values, 1))
    return mixed if op.group == 1 else ops.Reshape(mixed, kept, (*[1] * (1 - kept), op.queries.size(1), -1, op.width))


def _with_zero_row(values: Op) -> Op:
    """It joins the cache and the new rows in the same step, so the cache is copied only once."""
    heads, size = values.size(1), values.width
    zeros = Dense.holding("zeros", np.zeros((heads, size)))
    parts = values.parts if isinstance(values, ops.Concat) and values.axis == 2 else (values,)
    return ops.Concat((*parts, ops.Constant(zeros, (1, heads, 1, size))), 2)
