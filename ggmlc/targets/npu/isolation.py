"""Keeps one text from seeing the last one's.

The pipeline takes a prompt of one token for a step of decoding. It rewinds its cache by the position, but leaves the
last text's slots unmasked and its recurrent state in place. In a server, that text is another client's.
"""

from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, POSITIONS, PRESENT, Graph
from ggmlc.targets.openvino.builder import Builder


def forget_last_text(net: Builder, graph: Graph) -> None:
    """Make the inputs agree with the positions, which say how many tokens came before."""
    mask = graph.inputs[PRESENT]
    present, ids = net[mask], net[graph.inputs[IDS]]
    position = net.op("ReduceMax", 1, net.input(POSITIONS), net.ints([1]), keep_dims=True)

    ranks = net.running_sum(present, 1)
    slots = net.indices(present, 1)
    new = net.compare("GreaterEqual", slots, net.binary("Subtract", net.length(present, [1]), net.length(ids, [1])))
    own = net.compare("LogicalOr", net.unsqueeze(new, 0), net.compare("LessEqual", ranks, position))
    net.ports[mask] = net.binary("Multiply", present, net.convert(own, "i64"))

    continues = net.convert(net.compare("Greater", position, net.ints(0)), "f32")
    for name, following in graph.carried.items():
        if not isinstance(graph.outputs[following], ops.Append):
            state = graph.inputs[name]
            factor = net.unsqueeze(continues, list(range(2, state.rank)))
            net.ports[state] = net.binary("Multiply", net[state], factor)
