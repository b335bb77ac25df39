"""Mixtures of experts: a router chooses a few feed-forward blocks for each token."""

import math
from collections.abc import Callable

from msgspec import Struct

from ggmlc.frontends.models.blocks.feed_forward import Gating, gated_mlp, swiglu
from ggmlc.frontends.models.blocks.norms import rms_epsilon
from ggmlc.frontends.models.projections import auxiliary
from ggmlc.frontends.models.tracer import Block, Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.support.errors import UnsupportedModelError

Weighting = Callable[[Op, Op], Op]  # from all experts' scores and the chosen indices, the weight of each chosen expert

# Files differ in which of these gives the experts' size, so it is taken from their tensors.
_SIZE_KEYS = ("expert_feed_forward_length", "expert_shared_feed_forward_length")


def softmax_of_chosen(scores: Op, chosen: Op) -> Op:
    return ops.Softmax(ops.Take(scores, chosen))


def softmax_of_all(scores: Op, chosen: Op) -> Op:
    return ops.Take(ops.Softmax(scores), chosen)


def linear_router(scope: Scope, x: Op) -> Op:
    return scope.gate("ffn_gate_inp", scope.keys.size("expert_count"), x.width)(x)


def normed_router(scope: Scope, x: Op) -> Op:
    """A router with its own norm, which reads the residual stream itself."""
    normed = ops.RmsNorm(x, scope.constant("ffn_gate_inp.scale", x.width), rms_epsilon(scope.keys))
    weight = scope.tracer.tensors.matrix(scope.name("ffn_gate_inp.weight"), scope.keys.size("expert_count"), x.width)
    return ops.Linear(ops.scaled(normed, 1 / math.sqrt(x.width)), auxiliary(weight))


class Experts(Struct, frozen=True):
    gating: Gating = swiglu
    router: Block = linear_router
    weighting: Weighting = softmax_of_chosen
    input_norm: Block | None = None  # for the experts, and not for the router

    def __call__(self, scope: Scope, x: Op) -> Op:
        keys, scores = scope.keys, self.router(scope, x)
        keys.ignore(*_SIZE_KEYS, "feed_forward_length", "expert_group_used_count")
        if keys.integer("expert_group_count", 0) > 1:
            raise UnsupportedModelError("The model routes tokens to groups of experts, which is not supported.")
        if (used := scope.size("expert_used_count")) > scores.width:
            raise keys.invalid("expert_used_count", "at most the count of experts")
        chosen = ops.TopK(scores, used)
        outputs = self._run(scope, self.input_norm(scope, x) if self.input_norm else x, chosen, scores.width)
        return ops.Sum(ops.Multiply(outputs, ops.Reshape(self.weighting(scores, chosen), 3, (1,))), 2)

    def _run(self, scope: Scope, x: Op, chosen: Op, count: int) -> Op:
        hidden = scope.shape("ffn_down.0.weight" if scope.has("ffn_down.0.weight") else "ffn_down_exps.weight")[-1]
        if scope.has("ffn_gate_up_exps.weight"):
            gate, up = scope.experts("ffn_gate_up_exps", count, 2 * hidden, x.width).split(gate=hidden, up=hidden)
        else:
            gate, up = (scope.experts(f"ffn_{name}_exps", count, hidden, x.width) for name in ("gate", "up"))
        down = scope.experts("ffn_down_exps", count, x.width, hidden)
        x = ops.Reshape(x, 2, (1, -1))
        return down(self.gating(gate(x, chosen), up(x, chosen)), chosen)


def shared_expert(scope: Scope, x: Op) -> Op:
    """An expert that every token passes through. A sigmoid gate weights its output."""
    hidden = scope.keys.size("expert_shared_feed_forward_length", 0, least=0) or scope.size("feed_forward_length")
    weight = ops.Sigmoid(scope.gate("ffn_gate_inp_shexp", 1, x.width)(x))
    return ops.Multiply(gated_mlp(scope, x, hidden, swiglu, "_shexp"), weight)
