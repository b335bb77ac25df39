"""The ops of recurrent layers. The delta rule is a loop in the form that the plugins replace by one kernel."""

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.targets.openvino.builder import Builder

_HEADS_FIRST = (0, 2, 1, 3)


def real_tokens(net: Builder, op: ops.RealTokens) -> Port:
    return net.convert(net.unsqueeze(net.for_new_tokens(net[op.present], net[op.ids]), 2), "f32")


def convolution(net: Builder, op: ops.CausalConvolution) -> tuple[Port, Port]:
    inputs, taps = net.concat(-1, net[op.history], net[op.x]), op.kernel.width
    if op.real:
        inputs = _history_after_padding(net, inputs, net[op.real], taps)
    kernel = net.reshape(net[op.kernel], [op.kernel.size(0), 1, 1, taps])
    one, none = [1], [0]
    outputs = net.op(
        "GroupConvolution",
        1,
        inputs,
        kernel,
        strides=one,
        dilations=one,
        pads_begin=none,
        pads_end=none,
        auto_pad="explicit",
    )
    return net.slice(outputs, 2, 1), net.slice(inputs, 2, -taps)


def _history_after_padding(net: Builder, inputs: Port, real: Port, taps: int) -> Port:
    """Moves the history forward over the padding, so that it lies just before the first real token."""
    # The CPU plugin fuses this wrongly if the sum drops its axis.
    count = net.sum(net.convert(net.reshape(real, [0, -1]), "i64"), 1, keep=True)
    padding = net.binary("Subtract", net.length(real, [1]), count)
    slots = net.indices(inputs, 2)
    moved = net.binary("Maximum", net.binary("Subtract", slots, padding), net.ints(0))
    is_history = net.compare("Less", moved, net.ints(taps))
    order = net.op("Select", 1, is_history, moved, slots, element="i64", auto_broadcast="numpy")
    return net.op("Gather", 8, inputs, order, net.ints(2), batch_dims=1)


def delta_rule(net: Builder, op: ops.DeltaRule) -> tuple[Port, Port]:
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
    _end_step(body, step, updated, outputs, answer, axis=2)

    inputs: list[tuple[Port, Port, int | None]] = [
        *zip(stepped, (query, key, value, log_decay, rate), [2] * 5, strict=True),
        *zip(carried, (state, outputs), [None] * 2, strict=True),
    ]
    answers, final_state = net.loop(net.length(values, 2), body, inputs, back=(state, outputs))
    return net.transpose(answers, _HEADS_FIRST), final_state


def selective_scan(net: Builder, op: ops.SelectiveScan) -> tuple[Port, Port]:
    """The outer product is made inside the loop. For a whole prompt at once, it would take gigabytes."""
    heads, size, groups, key_size = op.values.size(2), op.values.width, op.keys.size(2), op.keys.width

    def for_each_head(x: Op) -> Port:
        return net.gather(net[x], net.ints([head // (heads // groups) for head in range(heads)]), axis=2)

    body = Builder("scan_step", net.data)
    step = body.parameter("step", "i64", [])
    query, key = (body.parameter(name, "f32", [None, 1, heads, key_size]) for name in ("query", "key"))
    value, decay = (
        body.parameter("value", "f32", [None, 1, heads, size]),
        body.parameter("decay", "f32", [None, 1, heads]),
    )
    state = body.parameter("state", "f32", [None, heads, size, key_size])
    outputs = body.parameter("outputs", "f32", [None, None, heads, size])

    def shaped(x: Port, rows: int, columns: int) -> Port:
        return body.reshape(x, [0, heads, rows, columns])

    written = body.binary("Multiply", shaped(value, size, 1), shaped(key, 1, key_size))
    updated = body.binary("Add", body.binary("Multiply", state, shaped(decay, 1, 1)), written)
    answer = body.unsqueeze(body.sum(body.binary("Multiply", updated, shaped(query, 1, key_size)), -1), 1)
    _end_step(body, step, updated, outputs, answer, axis=1)

    values = net[op.values]
    inputs: list[tuple[Port, Port, int | None]] = [
        (for_each_head(op.queries), query, 1),
        (for_each_head(op.keys), key, 1),
        (values, value, 1),
        (net.op("Exp", 1, net[op.log_decay]), decay, 1),
        (net[op.state], state, None),
        (net.broadcast(net.floats(0), net.shape(values)), outputs, None),
    ]
    answers, final_state = net.loop(net.length(values, 1), body, inputs, back=(state, outputs))
    return answers, final_state


def _end_step(body: Builder, step: Port, state: Port, outputs: Port, answer: Port, axis: int) -> None:
    """The results of a loop's body: it goes on with this state, and with the answer among its outputs."""
    body.result("go_on", body.constant(True))
    body.result("next_state", state)
    body.result("next_outputs", body.op("ScatterUpdate", 3, outputs, body.unsqueeze(step, 0), answer, body.ints(axis)))
