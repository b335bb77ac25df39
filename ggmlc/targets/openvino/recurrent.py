"""The gated delta network, spelled so that the plugins replace its loop by one kernel."""

from collections.abc import Callable

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.targets.openvino.builder import Builder

_HEADS_FIRST = (0, 2, 1, 3)
_Inputs = Callable[[Builder, ops.ConvolutionStep], Port]


def zero_padding(net: Builder, op: ops.ZeroPadding) -> Port:
    new = net.slice(net[op.present], 1, net.op("Negative", 1, net.length(net[op.x], [1])))
    return net.binary("Multiply", net[op.x], net.convert(net.unsqueeze(new, 2), "f32"))


def history_and_inputs(net: Builder, op: ops.ConvolutionStep) -> Port:
    return net.once((op.history, op.x), lambda: net.concat(-1, net[op.history], net[op.x]))


def convolution(net: Builder, op: ops.CausalConvolution, inputs: _Inputs = history_and_inputs) -> Port:
    kernel = net.reshape(net[op.kernel], [op.kernel.size(0), 1, 1, op.kernel.width])
    one, none = [1], [0]
    outputs = net.op(
        "GroupConvolution",
        1,
        inputs(net, op),
        kernel,
        strides=one,
        dilations=one,
        pads_begin=none,
        pads_end=none,
        auto_pad="explicit",
    )
    return net.slice(outputs, 2, 1)


def convolution_history(net: Builder, op: ops.ConvolutionHistory, inputs: _Inputs = history_and_inputs) -> Port:
    return net.slice(inputs(net, op), 2, -op.kernel.width)


def delta_scan(net: Builder, op: ops.DeltaStep) -> tuple[Port, Port]:
    """The outputs and the final state."""
    return net.once(("scan", op.state), lambda: _scan(net, op))


def _scan(net: Builder, op: ops.DeltaStep) -> tuple[Port, Port]:
    def unit(x: Port) -> Port:
        squares = net.binary("Add", net.sum(net.binary("Multiply", x, x), -1, keep=True), net.floats(op.epsilon))
        return net.binary("Multiply", x, net.binary("Divide", net.floats(1), net.op("Sqrt", 1, squares)))

    heads, size = op.values.size(2), op.values.width
    queries, keys, values = (
        net.transpose(x, _HEADS_FIRST) for x in (unit(net[op.queries]), unit(net[op.keys]), net[op.values])
    )
    root = net.binary("Power", net.convert(net.length(keys, 3), "f32"), net.floats(0.5))
    stepped = [
        net.binary("Divide", queries, root),
        keys,
        values,
        *(net.transpose(net[x], (0, 2, 1)) for x in (op.log_decay, op.rate)),
    ]
    carried = [net[op.state], net.broadcast(net.floats(0), net.shape(values))]

    body = Builder("delta_step", net.data)
    step = body.parameter("step", "i64", [])
    query, key, value = (body.parameter(name, "f32", [None, heads, 1, size]) for name in ("query", "key", "value"))
    log_decay, rate = (body.parameter(name, "f32", [None, heads, 1]) for name in ("log_decay", "rate"))
    state = body.parameter("state", "f32", [None, heads, size, size])
    outputs = body.parameter("outputs", "f32", [None, heads, None, size])

    def vector(x: Port) -> Port:
        return body.op("Squeeze", 1, x, body.ints([2]))

    column = body.unsqueeze(vector(key), [-1])
    decayed = body.binary("Multiply", state, body.unsqueeze(body.op("Exp", 1, log_decay), [-1]))
    error = body.binary("Subtract", vector(value), body.sum(body.binary("Multiply", decayed, column), -2))
    correction = body.binary("Multiply", column, body.unsqueeze(body.binary("Multiply", error, rate), [-2]))
    updated = body.binary("Add", decayed, correction)
    answer = body.sum(body.binary("Multiply", updated, body.unsqueeze(vector(query), [-1])), -2, keep=True)
    body.result("go_on", body.constant(True))
    body.result("next_state", updated)
    body.result("next_outputs", body.op("ScatterUpdate", 3, outputs, body.unsqueeze(step, 0), answer, body.ints(2)))

    inputs: list[tuple[Port, Port, int | None]] = [
        *zip(stepped, (query, key, value, log_decay, rate), [2] * 5, strict=True),
        *zip(carried, (state, outputs), [None] * 2, strict=True),
    ]
    answers, final_state = net.loop(net.length(values, 2), body, inputs, back=(state, outputs))
    return net.transpose(answers, _HEADS_FIRST), final_state
