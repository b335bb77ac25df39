"""Traces a gated delta network, the recurrent layer that stands in for attention in hybrid models."""

from functools import reduce

from ggmlc.frontends.models.config import LayerConfig, size
from ggmlc.frontends.models.tracer import Tracer
from ggmlc.ir import ops
from ggmlc.ir.node import Op


def trace_delta_net(tracer: Tracer, layer: LayerConfig, x: Op) -> Op:
    block, keys, tensors = f"blk.{layer.index}", tracer.config.keys, tracer.tensors
    dense, gate = tracer.projections.dense, tracer.projections.gate
    head_size, heads = size(keys, "ssm.state_size"), size(keys, "ssm.time_step_rank")
    key_heads, taps = size(keys, "ssm.group_count"), size(keys, "ssm.conv_kernel")
    if (inner := size(keys, "ssm.inner_size")) != heads * head_size or heads % key_heads:
        raise keys.invalid(
            "ssm.time_step_rank", "the inner size over the state size, and a multiple of the group count"
        )
    key_width = key_heads * head_size
    channels = 2 * key_width + inner
    if f"{block}.attn_qkv_gate.weight" in tensors:
        to_mixed, to_gate = dense(f"{block}.attn_qkv_gate", channels + inner, x.width).split(qkv=channels, gate=inner)
    else:
        to_mixed, to_gate = dense(f"{block}.attn_qkv", channels, x.width), dense(f"{block}.attn_gate", inner, x.width)
    if f"{block}.ssm_beta_alpha.weight" in tensors:
        to_rate, to_step = gate(f"{block}.ssm_beta_alpha", 2 * heads, x.width).split(beta=heads, alpha=heads)
    else:
        to_rate, to_step = gate(f"{block}.ssm_beta", heads, x.width), gate(f"{block}.ssm_alpha", heads, x.width)

    number = sum(earlier.recurrent for earlier in tracer.config.layers[: layer.index])
    x = ops.ZeroPadding(x, tracer.present)
    history = tracer.state(f"cache_params.past.conv.{number}", channels, taps)
    window = (
        history,
        ops.Transpose(to_mixed(x), (0, 2, 1)),
        tensors.constant(f"{block}.ssm_conv1d.weight", channels, taps),
    )
    tracer.carry(history, f"cache_params.present.conv.{number}", ops.ConvolutionHistory(*window))
    mixed = ops.Transpose(ops.Silu(ops.CausalConvolution(*window)), (0, 2, 1))

    def all_heads(start: int, width: int) -> Op:
        """Head h of the values goes with head h modulo their count of the queries and keys."""
        copies: list[Op] = [ops.Slice(mixed, start, start + width)] * (inner // width)
        repeated = reduce(lambda first, second: ops.Concat(first, second, 2), copies)
        return ops.Reshape(repeated, 2, (heads, head_size))

    step = ops.Softplus(ops.Add(to_step(x), tensors.constant(f"{block}.ssm_dt.bias", heads)))
    state = tracer.state(f"cache_params.past.ssm.{number}", heads, head_size, head_size)
    scan = (
        state,
        all_heads(0, key_width),
        all_heads(key_width, key_width),
        all_heads(2 * key_width, inner),
        ops.Multiply(step, tensors.constant(f"{block}.ssm_a", heads)),
        ops.Sigmoid(to_rate(x)),
        tracer.config.epsilon,
    )
    tracer.carry(state, f"cache_params.present.ssm.{number}", ops.DeltaState(*scan))
    y = ops.Reshape(tracer.norm(f"{block}.ssm_norm", ops.DeltaRule(*scan)), 2, (inner,))
    return dense(f"{block}.ssm_out", x.width, inner)(ops.Multiply(y, ops.Silu(to_gate(x))))
