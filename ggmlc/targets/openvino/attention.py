"""Rotary embedding, masks and attention, in the forms that the plugins, GenAI and NPUW expect."""

from collections.abc import Callable

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.targets.openvino.builder import Builder


def rotary_table(net: Builder, op: ops.RotaryTable) -> Port:
    def angles() -> Port:
        positions = net.convert(net.unsqueeze(net[op.positions], 1), "f32")
        frequencies = net.constant([[[frequency] for frequency in op.frequencies]], "f4")
        batch_shape = net.concat(0, net.length(net[op.positions], [0]), net.ints([1]), net.ints([1]))
        products = net.product(net.broadcast(frequencies, batch_shape), positions, transposed=False)
        half = net.transpose(products, [0, 2, 1])
        return net.concat(-1, half, half)

    table = net.op("Sin" if op.sine else "Cos", 1, net.once(op.frequencies, angles))
    return net.unsqueeze(table if op.gain == 1 else net.binary("Multiply", table, net.floats(op.gain, 3)), 1)


def query_temperature(net: Builder, op: ops.QueryTemperature) -> Port:
    periods = net.binary("Divide", net.unsqueeze(net[op.positions], [1, 3]), net.ints(op.period))
    logarithm = net.op("Log", 1, net.binary("Add", net.convert(periods, "f32"), net.floats(1)))
    return net.binary("Add", net.binary("Multiply", logarithm, net.floats(op.strength)), net.floats(1))


def _turned(net: Builder, x: Port, span: int) -> Port:
    negated = net.binary("Multiply", net.slice(x, 3, span // 2), net.floats(-1, 4))
    return net.concat(-1, negated, net.slice(x, 3, 0, span // 2))


def rotary(net: Builder, op: ops.Rotary, turn: Callable[[Builder, Port, int], Port] = _turned) -> Port:
    span = op.cos.width
    x = net[op.x] if span == op.width else net.slice(net[op.x], 3, 0, span)
    turned = turn(net, x, span)
    rotated = net.binary("Add", net.binary("Multiply", x, net[op.cos]), net.binary("Multiply", turned, net[op.sin]))
    return rotated if span == op.width else net.concat(-1, rotated, net.slice(net[op.x], 3, span))


def causal_mask(net: Builder, op: ops.CausalMask) -> Port:
    """Computed from shapes and `attention_mask`. Positions would not do, because NPUW pads its inputs."""
    present = net[op.present]

    def as_keys_and_queries(per_slot: Port) -> tuple[Port, Port]:
        return net.unsqueeze(per_slot, [1, 2]), net.unsqueeze(net.for_new_tokens(per_slot, net[op.ids]), [1, 3])

    slots = net.indices(present, 1)
    causal = net.compare("LessEqual", *as_keys_and_queries(net.unsqueeze(slots, 0)))
    real = net.unsqueeze(present, [1, 2])
    if op.window is None:
        allowed = net.binary("Multiply", net.convert(causal, "f32"), net.convert(real, "f32"))
        return net.additive_mask(allowed)

    # Paged attention throws the mask away, and keeps the window only if it finds it in exactly this chain of ops.
    def both(left: Port, right: Port) -> Port:
        return net.op("BitwiseAnd", 13, left, right, auto_broadcast="numpy")

    ranks = net.running_sum(present, 1)
    key_ranks, query_ranks = as_keys_and_queries(ranks)
    near = net.compare("Greater", key_ranks, net.binary("Add", query_ranks, net.ints(-op.window)))
    always = net.constant(True)
    allowed = both(both(always, both(both(always, near), causal)), net.convert(real, "boolean"))
    allowed = net.broadcast(allowed, net.shape(causal))
    return net.op("Select", 1, allowed, net.floats(0), net.floats(ops.MASKED), element="f32", auto_broadcast="numpy")


def for_each_query_head(net: Builder, op: ops.Attention, cached: Op) -> Port:
    if op.group == 1:
        return net[cached]
    repeated = net.broadcast(net.unsqueeze(net[cached], 2), net.ints([1, 1, op.group, 1, 1]))
    return net.reshape(repeated, [0, op.queries.size(1), -1, op.width])


def attention(net: Builder, op: ops.Attention) -> Port:
    inputs = [
        net[op.queries],
        for_each_query_head(net, op, op.keys),
        for_each_query_head(net, op, op.values),
        net[op.mask],
        net.floats(op.scale),
    ]
    return net.op("ScaledDotProductAttention", 13, *inputs, *([net[op.sinks]] if op.sinks else []), causal=False)
