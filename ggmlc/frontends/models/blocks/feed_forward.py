"""Traces a layer's feed-forward block: gated, dense or a mixture of experts."""

import math

from ggmlc.frontends.models.architectures import Routing
from ggmlc.frontends.models.config import LayerConfig, per_layer, size
from ggmlc.frontends.models.projections import auxiliary
from ggmlc.frontends.models.tracer import Tracer
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.ops import scaled

_GATE_LIMIT = 7.0
_GATE_SLOPE = 1.702
_LOWEST_HALF = -65504.0


def trace_feed_forward(tracer: Tracer, layer: LayerConfig, x: Op, stream: Op) -> Op:
    """`x` is the normed `stream`."""
    block, width, keys = f"blk.{layer.index}", tracer.config.width, tracer.config.keys
    experts = size(keys, "expert_count", 0, least=0)
    router = f"{block}.ffn_gate_inp"
    if not experts or (tracer.architecture.experts_beside_dense and f"{router}.weight" not in tracer.tensors):
        return _dense(tracer, block, "", layer.hidden, x)
    if tracer.architecture.experts_beside_dense:
        gain = tracer.tensors.constant(f"{router}.scale", width)
        routed = scaled(ops.RmsNorm(stream, gain, tracer.config.epsilon), 1 / math.sqrt(width))
        scores = ops.Linear(routed, auxiliary(tracer.tensors.matrix(f"{router}.weight", experts, width)))
        mixed = _mixture(tracer, layer, tracer.norm(f"{block}.pre_ffw_norm_2", stream), scores)
        dense = _dense(tracer, block, "", layer.hidden, x)
        return ops.Add(tracer.norm(f"{block}.post_ffw_norm_1", dense), tracer.norm(f"{block}.post_ffw_norm_2", mixed))
    y = _mixture(tracer, layer, x, tracer.projections.gate(router, experts, width)(x))
    if tracer.architecture.shared_expert:
        hidden = size(keys, "expert_shared_feed_forward_length", 0, least=0) or layer.hidden
        share = ops.Sigmoid(tracer.projections.gate(f"{router}_shexp", 1, width)(x))
        y = ops.Add(y, ops.Multiply(_dense(tracer, block, "_shexp", hidden, x), share))
    return y


def _gated(tracer: Tracer, gate: Op, up: Op) -> Op:
    if not tracer.architecture.clamped_gate:
        return ops.Multiply(tracer.architecture.activation(gate), up)
    gate, up = ops.Clamp(gate, _LOWEST_HALF, _GATE_LIMIT), ops.Clamp(up, -_GATE_LIMIT, _GATE_LIMIT)
    return ops.Multiply(ops.Multiply(gate, ops.Sigmoid(scaled(gate, _GATE_SLOPE))), ops.Add(up, ops.Scalar(1.0)))


def _dense(tracer: Tracer, block: str, suffix: str, hidden: int, x: Op) -> Op:
    dense, gate_name, up_name = tracer.projections.dense, f"{block}.ffn_gate{suffix}", f"{block}.ffn_up{suffix}"
    if tracer.tensors.shape(f"{up_name}.weight")[0] == 2 * hidden and f"{gate_name}.weight" not in tracer.tensors:
        gate, up = dense(up_name, 2 * hidden, x.width).split(gate=hidden, up=hidden)
    else:
        gate, up = dense(gate_name, hidden, x.width), dense(up_name, hidden, x.width)
    return dense(f"{block}.ffn_down{suffix}", x.width, hidden)(_gated(tracer, gate(x), up(x)))


def _mixture(tracer: Tracer, layer: LayerConfig, x: Op, scores: Op) -> Op:
    block, keys, count, layers = f"blk.{layer.index}", tracer.config.keys, scores.width, len(tracer.config.layers)
    if (used := per_layer(keys, "expert_used_count", layers)[layer.index]) > count:
        raise keys.invalid("expert_used_count", "at most the count of experts")
    chosen = ops.TopK(scores, used)
    over_all = tracer.architecture.routing is Routing.ALL
    shares = ops.Take(ops.Softmax(scores), chosen) if over_all else ops.Softmax(ops.Take(scores, chosen))

    # Files differ in which key, if any, gives the experts' size, so the tensor that they all feed tells it.
    down_name = f"{block}.ffn_down.0.weight"
    hidden = tracer.tensors.shape(down_name if down_name in tracer.tensors else f"{block}.ffn_down_exps.weight")[-1]
    experts = tracer.projections.experts
    if f"{block}.ffn_gate_up_exps.weight" in tracer.tensors:
        gate, up = experts(f"{block}.ffn_gate_up_exps", count, 2 * hidden, x.width).split(gate=hidden, up=hidden)
    else:
        gate, up = (experts(f"{block}.ffn_{name}_exps", count, hidden, x.width) for name in ("gate", "up"))
    down = experts(f"{block}.ffn_down_exps", count, x.width, hidden)

    x = ops.Reshape(x, 2, (1, -1))
    y = down(_gated(tracer, gate(x, chosen), up(x, chosen)), chosen)
    return ops.Sum(ops.Multiply(y, ops.Reshape(shares, 3, (1,))), 2)
