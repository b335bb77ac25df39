"""The gated delta network, a recurrent block that takes the place of attention in hybrid models."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ggmlc.frontends.models.blocks.convolution import causal_convolution
from ggmlc.frontends.models.blocks.norms import RmsNorm, rms_epsilon
from ggmlc.frontends.models.projections import Projection
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.state import RecurrentState


class _Sizes(NamedTuple):
    heads: int  # of the values
    key_heads: int  # and of the queries
    size: int  # of each head


class GatedDeltaNet(Struct, frozen=True):
    # Value head h goes with key head h modulo their count. Otherwise neighbouring value heads share a key head.
    cycling_heads: bool = True

    def __call__(self, scope: Scope, x: Op) -> Op:
        tracer, keys = scope.tracer, scope.keys
        heads, key_heads, size = sizes = _Sizes(
            *map(keys.size, ("ssm.time_step_rank", "ssm.group_count", "ssm.state_size"))
        )
        if (inner := keys.size("ssm.inner_size")) != heads * size or heads % key_heads:
            expected = "the inner size over the state size, and a multiple of the group count"
            raise keys.invalid("ssm.time_step_rank", expected)
        to_mixed, to_gate = _wide_projections(scope, x.width, sizes)
        to_rate, to_step = _gate_projections(scope, x.width, sizes)
        x = ops.Multiply(x, tracer.real)  # so that the padding before a text leaves the states at zero
        mixed = ops.Silu(causal_convolution(scope, to_mixed(x), "ssm_conv1d", keys.size("ssm.conv_kernel")))

        def all_heads(start: int, count: int) -> Op:
            own: Op = ops.Slice(mixed, start * size, (start + count) * size)
            if count < heads:
                own = own if self.cycling_heads else ops.Reshape(own, 2, (count, size))
                own = ops.Concat((own,) * (heads // count), own.rank - 1)
            return ops.Reshape(own, 2, (heads, size))

        state = tracer.recurrent_input("ssm", heads, size, size)
        step = ops.Softplus(ops.Add(to_step(x), scope.constant("ssm_dt.bias", heads)))
        y, next_state = ops.DeltaRule(
            state,
            queries=all_heads(0, key_heads),
            keys=all_heads(key_heads, key_heads),
            values=all_heads(2 * key_heads, heads),
            log_decay=ops.Multiply(step, scope.constant("ssm_a", heads)),
            rate=ops.Sigmoid(to_rate(x)),
            epsilon=rms_epsilon(keys),
        ).results()
        tracer.states.append(RecurrentState.replacing(state, next_state))
        normed = ops.Reshape(RmsNorm("ssm_norm")(scope, y), 2, (inner,))
        return scope.dense("ssm_out", x.width, inner)(ops.Multiply(normed, ops.Silu(to_gate(x))))


def _wide_projections(scope: Scope, width: int, sizes: _Sizes) -> list[Projection]:
    """To the convolution's input, and to the output gate. A file may fuse them, end to end or key head by key head."""
    inner, key_width = sizes.heads * sizes.size, sizes.key_heads * sizes.size
    channels = 2 * key_width + inner
    if scope.has("attn_qkv_gate.weight"):
        return scope.dense("attn_qkv_gate", channels + inner, width).split(qkv=channels, gate=inner)
    if scope.has("attn_qkv.weight") or not scope.has("ssm_in.weight"):
        scope.skip("ssm_in.weight")
        return [scope.dense("attn_qkv", channels, width), scope.dense("attn_gate", inner, width)]
    fused, rows = (
        scope.dense("ssm_in", channels + inner, width),
        np.arange(channels + inner).reshape(sizes.key_heads, -1),
    )
    *mixed, gate = (
        part.ravel() for part in np.hsplit(rows, np.cumsum([sizes.size, sizes.size, inner // sizes.key_heads]))
    )
    return [fused.outputs("qkv", np.concatenate(mixed)), fused.outputs("gate", gate)]


def _gate_projections(scope: Scope, width: int, sizes: _Sizes) -> list[Projection]:
    """To the update rate, and to the time step. A file may fuse these too."""
    heads = sizes.heads
    if scope.has("ssm_beta_alpha.weight"):
        return scope.gate("ssm_beta_alpha", 2 * heads, width).split(beta=heads, alpha=heads)
    if scope.has("ssm_ba.weight"):
        fused, rows = scope.gate("ssm_ba", 2 * heads, width), np.arange(2 * heads).reshape(sizes.key_heads, 2, -1)
        return [fused.outputs("beta", rows[:, 0].ravel()), fused.outputs("alpha", rows[:, 1].ravel())]
    return [scope.gate("ssm_beta", heads, width), scope.gate("ssm_alpha", heads, width)]
