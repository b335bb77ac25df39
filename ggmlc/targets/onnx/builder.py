"""Lowers graphs to ONNX models. The models refer to their weights by name, and do not contain them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ggmlc import __version__
from ggmlc.artifact.manifest import Interface, Port
from ggmlc.formats.onnx import element_of, shape_of
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.targets.table import Lowering, OpTable
from ggmlc.weights.form import Element, Part
from ggmlc.weights.views import as_floats
from ggmlc.weights.weight import Plane, Weight

Stored = dict[Hashable, tuple[str, Plane]]  # the name and the bytes of each tensor, for all the graphs of a model


class Builder(Lowering[str]):
    """A value is its name in the ONNX graph."""

    def __init__(self, stored: Stored) -> None:
        super().__init__()
        self.nodes: list[NodeProto] = []
        self.initializers: dict[Hashable, TensorProto] = {}
        self._stored = stored

    def op(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output or name], name, **attributes))
        return output or name

    def multiple(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        """An op with `count` results."""
        name = f"{kind}_{len(self.nodes)}"
        outputs = [f"{name}_{index}" for index in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs

    def ints(self, *values: int) -> str:
        return self._literal(values, np.int64)

    def half(self, value: float) -> str:
        return self._literal(value, np.float16)

    def byte(self, value: int) -> str:
        return self._literal(value, np.uint8)

    def reshape(self, x: str, pattern: Sequence[int]) -> str:
        return self.op("Reshape", x, self.ints(*pattern))

    def weight(self, weight: Weight, shape: Sequence[int] = ()) -> str:
        shape = tuple(shape) or (weight.rows, weight.columns)
        return self.external((weight, shape), lambda: as_floats(weight, Element.F16), shape)

    def external(
        self, key: Hashable, make: Callable[[], Weight], shape: Sequence[int], element: int = TensorProto.FLOAT16
    ) -> str:
        """A tensor whose bytes are the codes of a weight. The weight is made once for each key."""
        if key not in self._stored:
            weight = make()
            self._stored[key] = f"{weight.name}.{len(self._stored)}", weight.plane(Part.CODES)
        name, _ = self._stored[key]
        self.initializers[key] = TensorProto(
            name=name, data_type=element, dims=shape, data_location=TensorProto.EXTERNAL
        )
        return name

    def _literal(self, value: Hashable, dtype: type) -> str:
        tensor = numpy_helper.from_array(np.array(value, dtype), f"constant_{len(self.initializers)}")
        return self.initializers.setdefault((dtype, value), tensor).name


@dataclass(frozen=True)
class Models:
    by_name: Mapping[str, ModelProto]
    planes: Mapping[str, Plane]  # by the name of the initializer

    @classmethod
    def build(cls, graphs: Mapping[str, Graph], table: OpTable[Builder], opset: int) -> Models:
        stored: Stored = {}
        models = {name: _model(name, graph, Builder(stored), table, opset) for name, graph in graphs.items()}
        return cls(models, dict(stored.values()))

    @property
    def size(self) -> int:
        return sum(plane.size for plane in self.planes.values())

    @property
    def unshared_size(self) -> int:
        """If each model has its own copy of its weights."""
        tensors = (tensor for model in self.by_name.values() for tensor in model.graph.initializer)
        return sum(self.planes[tensor.name].size for tensor in tensors if tensor.name in self.planes)


def _model(name: str, graph: Graph, net: Builder, table: OpTable[Builder], opset: int) -> ModelProto:
    table.lower(net, graph)
    for output, node in graph.outputs.items():
        net.op("Identity", net[node], output=output)
    body = helper.make_graph(
        net.nodes, name, value_infos(graph.inputs), value_infos(graph.outputs), list(net.initializers.values())
    )
    standard = [helper.make_opsetid("", opset)]
    extensions = [helper.make_opsetid(domain, 1) for domain in sorted({node.domain for node in net.nodes} - {""})]
    return helper.make_model(
        body,
        opset_imports=standard + extensions,
        ir_version=helper.find_min_ir_version_for(standard),
        producer_name="ggmlc",
        producer_version=__version__,
    )


def value_infos(nodes: Mapping[str, Op]) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            name,
            TensorProto.FLOAT16 if node.is_float else TensorProto.INT32,
            [length if isinstance(length, int) else str(length) for length in node.shape],
        )
        for name, node in nodes.items()
    ]


def interface_of_graph(graph: Graph) -> Interface:
    def ports(nodes: Mapping[str, Op]) -> list[Port]:
        values = value_infos(nodes)
        return [Port(value.name, f"{element_of(value)}[{', '.join(map(str, shape_of(value)))}]") for value in values]

    return Interface(ports(graph.inputs), ports(graph.outputs), [])
