"""A Circle subgraph under construction from an IR graph, with helpers for the lowerings."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ggmlc.formats.circle.container import Container
from ggmlc.formats.circle.schema import Type, circle, table
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.support.once import Once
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
        self.once = Once()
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
        return self.indices(values)

    def indices(self, values: ArrayLike) -> Tensor:
        array = np.array(values, np.int32)
        return self.constant(array.tobytes(), array.shape, Type.INT32)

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
        self.operator(name, inputs, [result], options, **fields)
        return result

    def operator(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        options: str | None = None,
        /,
        **fields: object,
    ) -> None:
        operator = table(
            "Operator", opcodeIndex=self._container.operator(name), inputs=_numbers(inputs), outputs=_numbers(outputs)
        )
        if options:
            operator.builtinOptionsType = getattr(circle.BuiltinOptions.BuiltinOptions, options)
            operator.builtinOptions = table(options, **fields)
        self._operators.append(operator)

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

    def sum(self, x: Tensor, *axes: int) -> Tensor:
        shape = tuple(length for axis, length in enumerate(x.shape) if axis not in axes)
        return self.op("SUM", [x, self.ints(*axes)], shape, "ReducerOptions")

    def product(self, vectors: Tensor, weight: Weight) -> Tensor:
        inputs = [vectors, self.matrix(weight), ABSENT]
        return self.op("FULLY_CONNECTED", inputs, (vectors.shape[0], weight.rows), "FullyConnectedOptions")

    def unstack(self, x: Tensor) -> list[Tensor]:
        """The parts along the first axis."""
        parts = [self.tensor(x.shape[1:], x.type) for _ in range(x.shape[0])]
        self.operator("UNPACK", [x], parts, "UnpackOptions", num=len(parts), axis=0)
        return parts

    def branch(self, key: Hashable, shape: Shape, lower: Callable[[Builder, Tensor], Tensor]) -> int:
        """The index of a subgraph from one tensor of floats to another. It is made once for each key and shape."""

        def make() -> int:
            net = Builder(self._container)
            x = net.tensor(shape, Type.FLOAT32)
            return self._container.branch(net._subgraph("branch", [x], [lower(net, x)]))

        return self.once(("branch", key, shape), make)

    def subgraph(self, name: str, graph: Graph) -> Any:
        """Call this after the graph has been lowered."""
        for output, node in graph.outputs.items():
            self._tensors[self[node].number].name = output
        inputs, outputs = ([self[node] for node in nodes.values()] for nodes in (graph.inputs, graph.outputs))
        return self._subgraph(name, inputs, outputs)

    def _subgraph(self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
        return table(
            "SubGraph",
            name=name,
            tensors=self._tensors,
            operators=self._operators,
            inputs=_numbers(inputs),
            outputs=_numbers(outputs),
        )


def _numbers(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.number for tensor in tensors]
