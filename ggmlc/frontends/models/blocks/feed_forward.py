"""Feed-forward blocks, with a gate or without."""

from collections.abc import Callable

from msgspec import Struct

from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.weights.form import FLOAT16_MAX

Gating = Callable[[Op, Op], Op]  # joins the outputs of the gate projection and the up projection

_GATE_LIMIT, _GATE_SLOPE = 7.0, 1.702


class Ungated(Struct, frozen=True):
    """In place of a `Gating`, for a block that has no gate projection."""

    activation: Callable[[Op], Op]


def swiglu(gate: Op, up: Op) -> Op:
    return ops.Multiply(ops.Silu(gate), up)


def geglu(gate: Op, up: Op) -> Op:
    return ops.Multiply(ops.Gelu(gate), up)


def exact_geglu(gate: Op, up: Op) -> Op:
    return ops.Multiply(ops.ExactGelu(gate), up)


def clamped_swiglu(gate: Op, up: Op) -> Op:
    gate, up = ops.Clamp(gate, -FLOAT16_MAX, _GATE_LIMIT), ops.Clamp(up, -_GATE_LIMIT, _GATE_LIMIT)
    return ops.Multiply(ops.Multiply(gate, ops.Sigmoid(ops.scaled(gate, _GATE_SLOPE))), ops.Add(up, ops.Scalar(1.0)))


def _squared_relu(x: Op) -> Op:
    positive = ops.Clamp(x, 0.0, FLOAT16_MAX)
    return ops.Multiply(positive, positive)


GELU, SQUARED_RELU = Ungated(ops.Gelu), Ungated(_squared_relu)


class FeedForward(Struct, frozen=True):
    gating: Gating | Ungated = swiglu
    suffix: str = ""  # of its tensors' names

    def __call__(self, scope: Scope, x: Op) -> Op:
        """Its size is that of its tensors, which some files' keys misstate. A file may fuse gate and up."""
        gate_name, up_name, down_name = (f"ffn_{name}{self.suffix}" for name in ("gate", "up", "down"))
        hidden = scope.shape(f"{down_name}.weight")[-1]
        if isinstance(self.gating, Ungated):
            inner = self.gating.activation(scope.dense(up_name, hidden, x.width)(x))
        elif scope.shape(f"{up_name}.weight")[0] == 2 * hidden and not scope.has(f"{gate_name}.weight"):
            gate, up = scope.dense(up_name, 2 * hidden, x.width).split(gate=hidden, up=hidden)
            inner = self.gating(gate(x), up(x))
        else:
            inner = self.gating(*(scope.dense(name, hidden, x.width)(x) for name in (gate_name, up_name)))
        return scope.dense(down_name, x.width, hidden)(inner)
