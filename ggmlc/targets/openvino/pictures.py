"""Writes a program that reads pictures, as the several networks that GenAI's `VLMPipeline` loads."""

from dataclasses import replace
from functools import partial

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.ir.program import Program
from ggmlc.passes import Pass, run_passes
from ggmlc.passes.cut import cut_at_embedding
from ggmlc.passes.float16 import STREAM_DIVISOR, shrink_stream
from ggmlc.passes.weights import split_offsets
from ggmlc.targets.openvino.builder import Builder
from ggmlc.targets.openvino.positions import tabulate_rotary_digits
from ggmlc.targets.table import OpTable


def in_networks(program: Program, table: OpTable[Builder], float16: bool) -> Program:
    """The language model comes first. `float16` says that the device of the towers computes in that."""
    if not program.vision:
        return program
    shrink: list[Pass] = [partial(shrink_stream, divisor=STREAM_DIVISOR)] if float16 else []
    passes = [*shrink, tabulate_rotary_digits, split_offsets, table.legalize]
    towers = run_passes(replace(program, graphs=program.towers), passes).graphs
    return replace(program, graphs={**cut_at_embedding(program.main), **towers}, towers={})


def slots(net: Builder, op: ops.Slots) -> Port:
    return net.broadcast(net.ints(0), net.length(net[op.vectors], [0, 1]))


def counted_positions(net: Builder, op: ops.CountedPositions) -> Port:
    return net.for_new_tokens(net.token_positions(net[op.present]), net[op.ids])


def within_pictures(net: Builder, op: ops.WithinPictures) -> Port:
    def later_in_its_picture() -> Port:
        types = net[op.types]
        runs, places = net.running_sum(net.binary("Subtract", net.ints(1), types), 1), net.indices(types, 1)
        same = net.compare("Equal", net.unsqueeze(runs, [1, 2]), net.unsqueeze(runs, [1, 3]))
        later = net.compare("Greater", places, net.unsqueeze(places, 1))
        both = net.convert(net.compare("LogicalAnd", same, later), "f32")
        allowed = net.binary("Multiply", both, net.convert(net.unsqueeze(types, [1, 3]), "f32"))
        past = net.binary("Subtract", net.length(net[op.mask], [3]), net.length(types, [1]))
        before = net.concat(0, net.ints([0, 0, 0]), past)
        return net.additive_mask(net.op("Pad", 12, allowed, before, net.ints([0] * 4), pad_mode="constant"))

    return net.binary("Maximum", net[op.mask], net.once(("pictures", op.types), later_in_its_picture))


def unpadded(net: Builder, op: ops.Unpadded) -> Port:
    real = net.compare("GreaterEqual", net.gather(net[op.places], net.ints(0), 2), net.ints(0))
    count = net.sum(net.convert(real, "i64"), 1)
    return net.op("Slice", 8, net[op.x], net.ints([0]), count, net.ints([1]), net.ints([1]))


def square_means(net: Builder, op: ops.SquareMeans) -> Port:
    last = net.op("ReduceMax", 1, net.gather(net[op.places], net.ints(0), 2), net.ints([1]), keep_dims=False)
    across = net.binary("Divide", net.binary("Add", last, net.ints(1)), net.ints(op.side))
    grid = net.reshape(net[op.x], net.concat(0, net.ints([-1, op.side]), across, net.ints([op.side, op.width])))
    return net.reshape(net.op("ReduceMean", 1, grid, net.ints([1, 3]), keep_dims=False), [1, -1, op.width])


def reordered(net: Builder, op: ops.Reordered) -> Port:
    order = net[op.order]
    order = net.top_k(order, net.length(order, 0), "min") if op.back else order
    return net.reshape(net.gather(net.reshape(net[op.x], [-1, op.count, op.width]), order), [1, -1, op.width])
