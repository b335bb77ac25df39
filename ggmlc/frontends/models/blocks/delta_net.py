"""The gated delta network, a recurrent block that takes the place of attention in hybrid models."""

from ggmlc.frontends.models.blocks.norms import RmsNorm, rms_epsilon
from ggmlc.frontends.models.projections import Projection
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.state import RecurrentState

_SWAP_TOKENS_AND_CHANNELS = (0, 2, 1)


def gated_delta_net(scope: Scope, x: Op) -> Op:
    tracer, keys = scope.tracer, scope.keys
    head_size, heads = keys.size("ssm.state_size"), keys.size("ssm.time_step_rank")
    key_heads, taps, inner = keys.size("ssm.group_count"), keys.size("ssm.conv_kernel"), keys.size("ssm.inner_size")
    if inner != heads * head_size or heads % key_heads:
        expected = "the inner size over the state size, and a multiple of the group count"
        raise keys.invalid("ssm.time_step_rank", expected)
    key_width = key_heads * head_size
    channels = 2 * key_width + inner
    to_mixed, to_gate, to_rate, to_step = _projections(scope, x.width, channels, inner, heads)

    number = tracer.count(RecurrentState) // 2
    history = RecurrentState.past(f"conv.{number}", channels, taps)
    state = RecurrentState.past(f"ssm.{number}", heads, head_size, head_size)

    x = ops.Multiply(x, tracer.real)  # so that the padding before a text leaves the states at zero
    convolved, next_history = ops.CausalConvolution(
        history,
        ops.Transpose(to_mixed(x), _SWAP_TOKENS_AND_CHANNELS),
        scope.constant("ssm_conv1d.weight", channels, taps),
    ).results()
    mixed = ops.Transpose(ops.Silu(convolved), _SWAP_TOKENS_AND_CHANNELS)

    def all_heads(start: int, width: int) -> Op:
        """Value head h goes with query and key head h modulo their count."""
        own = ops.Slice(mixed, start, start + width)
        return ops.Reshape(own if width == inner else ops.Concat((own,) * (inner // width), 2), 2, (heads, head_size))

    step = ops.Softplus(ops.Add(to_step(x), scope.constant("ssm_dt.bias", heads)))
    y, next_state = ops.DeltaRule(
        state,
        queries=all_heads(0, key_width),
        keys=all_heads(key_width, key_width),
        values=all_heads(2 * key_width, inner),
        log_decay=ops.Multiply(step, scope.constant("ssm_a", heads)),
        rate=ops.Sigmoid(to_rate(x)),
        epsilon=rms_epsilon(keys),
    ).results()
    tracer.states += RecurrentState.replacing(history, next_history), RecurrentState.replacing(state, next_state)
    normed = ops.Reshape(RmsNorm("ssm_norm")(scope, y), 2, (inner,))
    return scope.dense("ssm_out", x.width, inner)(ops.Multiply(normed, ops.Silu(to_gate(x))))


def _projections(scope: Scope, width: int, channels: int, inner: int, heads: int) -> list[Projection]:
    """To the convolution's input, the output gate, the update rate and the time step. A file may fuse each pair."""
    if scope.has("attn_qkv_gate.weight"):
        wide = scope.dense("attn_qkv_gate", channels + inner, width).split(qkv=channels, gate=inner)
    else:
        wide = [scope.dense("attn_qkv", channels, width), scope.dense("attn_gate", inner, width)]
    if scope.has("ssm_beta_alpha.weight"):
        return wide + scope.gate("ssm_beta_alpha", 2 * heads, width).split(beta=heads, alpha=heads)
    return [*wide, scope.gate("ssm_beta", heads, width), scope.gate("ssm_alpha", heads, width)]
