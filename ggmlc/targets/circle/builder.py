"""A Circle subgraph under construction from an IR graph, with helpers for the lowerings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ggmlc.formats.circle.container import Container
from ggmlc.formats.circle.schema import Type, circle, table
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.targets.circle.blocks import block_format
from ggmlc.targets.table import Lowering
from ggmlc.weights.weight import Weight

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    number: int
    shape: Shape
    type: int


ABSENT = Tensor(-1, (), Type.FLOAT32)  # for an optional input


def shape_of(node: Op) -> Shape:
    return tuple(map(node.size, range(node.rank)))


class Builder(Lowering[Tensor]):
    def __init__(self, container: Container) -> None:
        super().__init__()
        self._container = container
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._constants: dict[tuple[Weight | bytes, Shape, int], Tensor] = {}

    def tensor(self, shape: Shape, type: int, name: str = "", buffer: int = 0) -> Tensor:
        number = len(self._tensors)
        tensor = table("Tensor", shape=shape, type=type, name=name or str(number), buffer=buffer)
        if type == Type.UINT8:  # onert gathers bytes only as quantised numbers
            tensor.quantization = table("QuantizationParameters", scale=[1.0], zeroPoint=[0])
        self._tensors.append(tensor)
        return Tensor(number, shape, type)

    def constant(self, content: Weight | bytes, shape: Shape, type: int) -> Tensor:
        if (key := (content, shape, type)) not in self._constants:
            name = "" if isinstance(content, bytes) else content.name
            self._constants[key] = self.tensor(shape, type, name, self._container.buffer(content))
        return self._constants[key]

    def ints(self, *values: int) -> Tensor:
        return self.constant(np.array(values, np.int32).tobytes(), (len(values),), Type.INT32)

    def floats(self, values: ArrayLike) -> Tensor:
        array = np.array(values, np.float32, ndmin=1)
        return self.constant(array.tobytes(), array.shape, Type.FLOAT32)

    def matrix(self, weight: Weight) -> Tensor:
        format = block_format(weight)
        type = getattr(Type, f"GGML_{format.name}") if format else Type.FLOAT32
        return self.constant(weight, (weight.rows, weight.columns), type)

    def op(
        self,
        name: str,
        inputs: Sequence[Tensor],
        shape: Shape,
        options: str | None = None,
        /,
        type: int | None = None,
        **fields: object,
    ) -> Tensor:
        """`fields` are those of the table `options`. The result has the first input's type unless given another."""
        result = self.tensor(shape, inputs[0].type if type is None else type)
        operator = table(
            "Operator",
            opcodeIndex=self._container.operator(name),
            inputs=[tensor.number for tensor in inputs],
            outputs=[result.number],
        )
        if options:
            operator.builtinOptionsType = getattr(circle.BuiltinOptions.BuiltinOptions, options)
            operator.builtinOptions = table(options, **fields)
        self._operators.append(operator)
        return result

    def binary(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        options = "MaximumMinimumOptions" if name in ("MAXIMUM", "MINIMUM") else f"{name.title()}Options"
        return self.op(name, [left, right], np.broadcast_shapes(left.shape, right.shape), options)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.op("RESHAPE", [x, self.ints(*shape)], shape)

    def slice(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A range of the last axis."""
        shape = (*x.shape[:-1], stop - start)
        return self.op("SLICE", [x, self.ints(*[0] * (len(shape) - 1), start), self.ints(*shape)], shape)

    def gather(self, rows: Tensor, indices: Tensor, type: int = Type.FLOAT32) -> Tensor:
        return self.op("GATHER", [rows, indices], indices.shape + rows.shape[1:], "GatherOptions", type, axis=0)

    def subgraph(self, name: str, graph: Graph) -> Any:
        """Call this after the graph has been lowered."""
        for output, node in graph.outputs.items():
            self._tensors[self[node].number].name = output
        return table(
            "SubGraph",
            name=name,
            tensors=self._tensors,
            operators=self._operators,
            inputs=[self[node].number for node in graph.inputs.values()],
            outputs=[self[node].number for node in graph.outputs.values()],
        )
