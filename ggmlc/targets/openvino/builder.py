"""An OpenVINO network under construction from an IR graph, with helpers for the lowerings."""

from collections.abc import Sequence

import numpy as np

from ggmlc.artifact.datafile import DataFile
from ggmlc.formats.openvino_ir import Network, Port
from ggmlc.ir.ops import MASKED
from ggmlc.ir.types import Shape
from ggmlc.support.once import Once
from ggmlc.targets.table import Lowering
from ggmlc.weights.form import Element, Part
from ggmlc.weights.weight import Weight

END = np.iinfo(np.int64).max


def dimensions(shape: Shape) -> list[int | None]:
    return [length if isinstance(length, int) else None for length in shape]


class Builder(Network, Lowering[Port]):
    def __init__(self, name: str, data: DataFile) -> None:
        Network.__init__(self, name, data)
        Lowering.__init__(self)
        self.once = Once()

    def ints(self, value: int | Sequence[int]) -> Port:
        return self.constant(value, np.int64)

    def floats(self, value: float | Sequence[float], rank: int = 0) -> Port:
        return self.constant(np.array(value, np.float32, ndmin=rank))

    def binary(self, kind: str, left: Port, right: Port) -> Port:
        return self.op(kind, 1, left, right, auto_broadcast="numpy")

    def compare(self, kind: str, left: Port, right: Port) -> Port:
        return self.op(kind, 1, left, right, element="boolean", auto_broadcast="numpy")

    def reshape(self, x: Port, pattern: Sequence[int] | Port) -> Port:
        return self.op("Reshape", 1, x, pattern if isinstance(pattern, Port) else self.ints(pattern), special_zero=True)

    def unsqueeze(self, x: Port, axes: int | Sequence[int]) -> Port:
        return self.op("Unsqueeze", 1, x, self.ints(axes))

    def transpose(self, x: Port, order: Sequence[int]) -> Port:
        return self.op("Transpose", 1, x, self.ints(order))

    def gather(self, x: Port, indices: Port, axis: int = 0) -> Port:
        return self.op("Gather", 8, x, indices, self.ints(axis), batch_dims=0)

    def slice(self, x: Port, axis: int, start: int | Port, stop: int = END) -> Port:
        first = start if isinstance(start, Port) else self.ints([start])
        return self.op("Slice", 8, x, first, self.ints([stop]), self.ints([1]), self.ints([axis]))

    def for_new_tokens(self, per_slot: Port, ids: Port) -> Port:
        """The last slots of [batch, slots], as many as there are ids."""
        return self.slice(per_slot, 1, self.once(("new", ids), lambda: self.op("Negative", 1, self.length(ids, [1]))))

    def sum(self, x: Port, axis: int, keep: bool = False) -> Port:
        return self.op("ReduceSum", 1, x, self.ints([axis]), keep_dims=keep)

    def shape(self, x: Port) -> Port:
        return self.once(("shape", x), lambda: self.op("ShapeOf", 3, x, element="i64", output_type="i64"))

    def length(self, x: Port, axes: int | Sequence[int]) -> Port:
        return self.gather(self.shape(x), self.ints(axes))

    def indices(self, x: Port, axis: int) -> Port:
        return self.op("Range", 4, self.ints(0), self.length(x, axis), self.ints(1), output_type="i64")

    def running_sum(self, x: Port, axis: int) -> Port:
        return self.op("CumSum", 3, x, self.ints(axis), exclusive=False, reverse=False)

    def token_positions(self, present: Port) -> Port:
        before = self.binary("Subtract", self.running_sum(present, 1), self.ints(1))
        return self.binary("Maximum", before, self.ints(0))

    def broadcast(self, x: Port, shape: Port) -> Port:
        return self.op("Broadcast", 3, x, shape, mode="bidirectional")

    def additive_mask(self, allowed: Port) -> Port:
        """From floats that are 1 where attention is allowed, and 0 elsewhere."""
        return self.binary("Multiply", self.binary("Subtract", self.floats(1), allowed), self.floats(MASKED))

    def product(self, left: Port, right: Port, transposed: bool = True) -> Port:
        return self.op("MatMul", 1, left, right, transpose_a=False, transpose_b=transposed)

    def top_k(self, x: Port, count: Port, mode: str) -> Port:
        """The indices."""
        return self._top_k(x, count, mode)[1]

    def top_k_values(self, x: Port, count: Port) -> Port:
        return self._top_k(x, count, "max")[0]

    def _top_k(self, x: Port, count: Port, mode: str) -> list[Port]:
        attributes = {"axis": "-1", "mode": mode, "sort": "value", "index_element_type": "i32", "stable": "true"}
        return self.layer("TopK", "opset11", [x, count], [x.element, "i32"], attributes)

    def weight(self, weight: Weight, shape: Sequence[int] = ()) -> Port:
        """A weight as float32, behind the decompression that plugins recognise and do not fold."""
        shape = tuple(shape) or (weight.rows, weight.columns)
        return self.once((weight, shape), lambda: self._decompressed(weight, shape))

    def plane(self, weight: Weight, part: Part, shape: Sequence[int], element: str = "") -> Port:
        extent = self.data.place(weight.plane(part))
        return self.stored(extent, element or weight.form.element(part).label, shape, f"{weight.name}/{part.value}")

    def _decompressed(self, weight: Weight, shape: tuple[int, ...]) -> Port:
        form = weight.form
        if not form.group:
            plain = self.plane(weight, Part.CODES, shape)
            return plain if form.code is Element.F32 else self.marked(self.convert(plain, "f32"), "decompression")
        groups = shape[:-1] if form.group == weight.columns else (*shape[:-1], weight.columns // form.group)
        element = "f16" if form.scale is Element.F16 else "f32"
        values = self.convert(self.plane(weight, Part.CODES, (*groups, form.group)), element)
        if form.code is Element.U2:
            values = self.binary("Subtract", values, self.constant(np.ones([1] * (len(groups) + 1), np.float16)))
        values = self.binary("Multiply", values, self.convert(self.plane(weight, Part.SCALES, (*groups, 1)), element))
        if len(groups) == len(shape):
            values = self.op("Reshape", 1, values, self.ints(shape), special_zero=False)
        return self.convert(values, "f32")
