"""The gated feed-forward block."""

from collections.abc import Callable

from msgspec import Struct

from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op

Gating = Callable[[Op, Op], Op]  # joins the outputs of the gate projection and the up projection

_GATE_LIMIT, _GATE_SLOPE = 7.0, 1.702
_LOWEST_FLOAT16 = -65504.0


def swiglu(gate: Op, up: Op) -> Op:
    return ops.Multiply(ops.Silu(gate), up)


def geglu(gate: Op, up: Op) -> Op:
    return ops.Multiply(ops.Gelu(gate), up)


def clamped_swiglu(gate: Op, up: Op) -> Op:
    gate, up = ops.Clamp(gate, _LOWEST_FLOAT16, _GATE_LIMIT), ops.Clamp(up, -_GATE_LIMIT, _GATE_LIMIT)
    return ops.Multiply(ops.Multiply(gate, ops.Sigmoid(ops.scaled(gate, _GATE_SLOPE))), ops.Add(up, ops.Scalar(1.0)))


class FeedForward(Struct, frozen=True):
    gating: Gating = swiglu

    def __call__(self, scope: Scope, x: Op) -> Op:
        return gated_mlp(scope, x, scope.size("feed_forward_length"), self.gating)


def gated_mlp(scope: Scope, x: Op, hidden: int, gating: Gating, suffix: str = "") -> Op:
    """A file may hold the gate and up projections in one tensor."""
    gate_name, up_name = f"ffn_gate{suffix}", f"ffn_up{suffix}"
    if scope.shape(f"{up_name}.weight")[0] == 2 * hidden and not scope.has(f"{gate_name}.weight"):
        gate, up = scope.dense(up_name, 2 * hidden, x.width).split(gate=hidden, up=hidden)
    else:
        gate, up = scope.dense(gate_name, hidden, x.width), scope.dense(up_name, hidden, x.width)
    return scope.dense(f"ffn_down{suffix}", x.width, hidden)(gating(gate(x), up(x)))
