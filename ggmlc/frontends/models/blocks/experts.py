"""Mixtures of experts: a router chooses a few feed-forward blocks for each token."""

from msgspec import Struct

from ggmlc.frontends.models.blocks.feed_forward import FeedForward, Gating, Ungated, swiglu
from ggmlc.frontends.models.blocks.routing import Router
from ggmlc.frontends.models.tracer import Block, Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op


class Experts(Struct, frozen=True):
    """A file may add a shared expert, which every token passes through, and may run the others at a narrower width."""

    router: Router = Router()
    gating: Gating | Ungated = swiglu
    input_norm: Block | None = None  # for the experts, and not for the router

    def __call__(self, scope: Scope, x: Op) -> Op:
        chosen, weights = self.router(scope, x)
        own = self.input_norm(scope, x) if self.input_norm else x
        if is_latent := scope.has("ffn_latent_down.weight"):
            own = scope.projected("ffn_latent_down", own)
        y: Op = ops.Sum(ops.Multiply(self._routed(scope, own, chosen), ops.Reshape(weights, 3, (1,))), 2)
        if is_latent:
            y = scope.dense("ffn_latent_up", x.width, own.width)(y)
        return ops.Add(y, self._shared(scope, x)) if scope.has("ffn_down_shexp.weight") else y

    def _routed(self, scope: Scope, x: Op, chosen: Op) -> Op:
        count, rows = scope.config.experts, ops.Reshape(x, 2, (1, -1))
        hidden = scope.shape("ffn_down.0.weight" if scope.has("ffn_down.0.weight") else "ffn_down_exps.weight")[-1]
        if isinstance(self.gating, Ungated):
            inner = self.gating.activation(scope.experts("ffn_up_exps", count, hidden, x.width)(rows, chosen))
        else:
            if scope.has("ffn_gate_up_exps.weight"):
                gate, up = scope.experts("ffn_gate_up_exps", count, 2 * hidden, x.width).split(gate=hidden, up=hidden)
            else:
                gate, up = (scope.experts(f"ffn_{name}_exps", count, hidden, x.width) for name in ("gate", "up"))
            inner = self.gating(gate(rows, chosen), up(rows, chosen))
        return scope.experts("ffn_down_exps", count, x.width, hidden)(inner, chosen)

    def _shared(self, scope: Scope, x: Op) -> Op:
        y = FeedForward(self.gating, "_shexp")(scope, x)
        if not scope.has("ffn_gate_inp_shexp.weight"):
            return y
        return ops.Multiply(y, ops.Sigmoid(scope.gate("ffn_gate_inp_shexp", 1, x.width)(x)))
