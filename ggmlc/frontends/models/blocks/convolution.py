"""Causal convolutions, alone as a token mixer or as a part of another."""

from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.state import RecurrentState


def causal_convolution(scope: Scope, x: Op, tensor: str, taps: int) -> Op:
    """Each channel by itself. `x` must be zero at padding, so that the padding before a text leaves no history."""
    history = scope.tracer.recurrent_input("conv", x.width, taps)
    kernel = scope.constant(f"{tensor}.weight", x.width, taps)
    y, next_history = ops.CausalConvolution(history, ops.swapped(x, 1, 2), kernel).results()
    scope.tracer.states.append(RecurrentState.replacing(history, next_history))
    by_token = ops.swapped(y, 1, 2)
    return ops.Add(by_token, scope.constant(f"{tensor}.bias", x.width)) if scope.has(f"{tensor}.bias") else by_token


def short_convolution(scope: Scope, x: Op) -> Op:
    """A convolution between two gates."""
    width, real = x.width, ops.Multiply(x, scope.tracer.real)
    before, after, values = scope.dense("shortconv.in_proj", 3 * width, width).split(b=width, c=width, x=width)
    gated = ops.Multiply(before(real), values(real))
    convolved = causal_convolution(scope, gated, "shortconv.conv", scope.keys.size("shortconv.l_cache"))
    return scope.dense("shortconv.out_proj", width, width)(ops.Multiply(convolved, after(real)))
