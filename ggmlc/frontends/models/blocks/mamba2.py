"""Mamba 2, a recurrent block whose state decays by a rate that each token chooses."""

from ggmlc.frontends.models.blocks.convolution import causal_convolution
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.state import RecurrentState


def mamba2(scope: Scope, x: Op) -> Op:
    tracer, keys = scope.tracer, scope.keys
    inner, heads, groups = keys.size("ssm.inner_size"), keys.size("ssm.time_step_rank"), keys.size("ssm.group_count")
    if inner % heads or heads % groups:
        raise keys.invalid("ssm.time_step_rank", "a divisor of the inner size, and a multiple of the group count")
    size = keys.size("ssm.state_size")
    channels, real = inner + 2 * groups * size, ops.Multiply(x, tracer.real)
    fused = scope.dense("ssm_in", inner + channels + heads, x.width)
    to_gate, to_mixed, to_step = fused.split(gate=inner, mixed=channels, step=heads)
    mixed = ops.Silu(causal_convolution(scope, to_mixed(real), "ssm_conv1d", keys.size("ssm.conv_kernel")))

    def part(start: int, count: int, width: int) -> Op:
        return ops.Reshape(ops.Slice(mixed, start, start + count * width), 2, (count, width))

    # With a step of zero, padding neither decays the state nor adds to it.
    step = ops.Multiply(ops.Softplus(ops.Add(to_step(real), scope.constant("ssm_dt.bias", heads))), tracer.real)
    values, state = part(0, heads, inner // heads), tracer.recurrent_input("ssm", heads, inner // heads, size)
    y, next_state = ops.SelectiveScan(
        state,
        queries=part(inner + groups * size, groups, size),
        keys=part(inner, groups, size),
        values=ops.Multiply(values, ops.Unsqueeze(step, 3)),
        log_decay=ops.Multiply(step, ops.Constant(scope.constant("ssm_a", heads, 1).weight, (heads,))),
    ).results()
    tracer.states.append(RecurrentState.replacing(state, next_state))
    skipped = ops.Add(y, ops.Multiply(values, scope.constant("ssm_d", heads, 1)))
    gated: Op = ops.Multiply(ops.Silu(to_gate(real)), ops.Reshape(skipped, 2, (inner,)))
    if scope.has("ssm_norm.weight"):
        normed = ops.Reshape(RmsNorm(None)(scope, ops.Reshape(gated, 2, (groups, -1))), 2, (inner,))
        gains = scope.constant("ssm_norm.weight", groups, inner // groups)
        gated = ops.Multiply(normed, ops.Constant(gains.weight, (inner,)))
    return scope.dense("ssm_out", x.width, inner)(gated)
