"""Decompositions of ops into simpler ones, for the targets that lack them."""

from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.types import require

_NORMAL_LOGIT, _NORMAL_RANGE = (1.5950158, 0.0740113, -0.00070303), 6.0  # the coefficients of x, x³ and x⁵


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
    square, (*lower, highest) = ops.Multiply(x, x), _NORMAL_LOGIT
    slope: Op = ops.Scalar(highest)
    for coefficient in reversed(lower):
        slope = ops.Add(ops.Multiply(square, slope), ops.Scalar(coefficient))
    return ops.Multiply(op.x, ops.Sigmoid(ops.Multiply(x, slope)))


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
    require(op.sinks is None, "attention with sinks has no decomposition")
    kept = 0 if op.shape[0] == 1 else 1
    cached_heads = op.keys.size(1)

    def grouped(x: Op, group: int) -> Op:
        return x if op.group == 1 else ops.Reshape(x, kept, (cached_heads, group, -1, op.width))

    # Scaling the queries first keeps the scores within float16.
    queries = ops.Multiply(op.queries, ops.Scalar(op.scale / (op.soft_cap or 1)))
    scores: Op = ops.MatMul(grouped(queries, op.group), grouped(op.keys, 1), transposed=True)
    if op.soft_cap:
        scores = ops.Multiply(ops.Tanh(scores), ops.Scalar(op.soft_cap))
    mask = ops.Unsqueeze(op.mask, 1) if scores.rank == 5 else op.mask
    mixed = ops.MatMul(ops.Softmax(ops.Add(scores, mask)), grouped(op.values, 1))
    return mixed if op.group == 1 else ops.Reshape(mixed, kept, (*[1] * (1 - kept), op.queries.size(1), -1, op.width))
