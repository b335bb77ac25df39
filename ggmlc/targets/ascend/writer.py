"""Writes a bundle as MindIR, streaming its parameters."""

from collections.abc import Sequence
from pathlib import Path

from ggmlc import __version__
from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.datafile import DataFile
from ggmlc.formats.mindir.schema import (
    ELEMENTS,
    REFERENCE,
    AttributeProto,
    AttributeType,
    ModelProto,
    Proto,
    TensorProto,
    Unsigned,
    attribute,
)
from ggmlc.formats.mindir.wire import parameter_head
from ggmlc.formats.onnx import Location
from ggmlc.targets.ascend import bundle as names
from ggmlc.targets.ascend.bundle import Bundle, Tensor
from ggmlc.targets.base import Progress
from ggmlc.weights.weight import Plane

SPLIT_ABOVE = 1 << 30
ALIGNMENT = 64
_DATA_FILE_HEAD = b"\x01".ljust(ALIGNMENT, b"\0")  # says that the data are little endian
_MIND_IR_VERSION = 1  # the one that both MindSpore and every MindSpore Lite load
_PLAIN_PRIMITIVE = 1
_NODE = "custom_0"


class BundleWriter:
    """Parameters are stored first, so that a payload can point at the ref data before it."""

    def __init__(self, graph_name: str, size: int) -> None:
        self._name, self._split = graph_name, size > SPLIT_ABOVE
        self._file = names.DATA_FILE if self._split else names.WHOLE_FILE
        self._data = DataFile(ALIGNMENT if self._split else 1)
        self._model = ModelProto(
            ir_version="0.1.1",
            producer_name="ggmlc",
            model_version=__version__,
            little_endian=True,
            mind_ir_version=_MIND_IR_VERSION,
        )
        if self._split:
            self._data.place_bytes(_DATA_FILE_HEAD)

    def store(self, tensor: Tensor, content: Plane | bytes) -> Location:
        parameter = _described(tensor._replace(name=self._scoped(tensor.name)))
        if not self._split:
            head = parameter_head(parameter, tensor.size)
            self._data.place_bytes(_padding(self._data.size + len(head)) + head)
        offset, size = self._data.place_bytes(content) if isinstance(content, bytes) else self._data.place(content)
        if self._split:
            external = parameter.external_data
            external.location, external.offset, external.length = self._file, offset, size
            self._model.graph.parameter.append(parameter)
        return Location(self._file, offset, size)

    def store_payload(self, name: str, content: Plane | bytes) -> Location:
        return self.store(
            Tensor(name, "uint8", (len(content) if isinstance(content, bytes) else content.size,)), content
        )

    def write(self, bundle: Bundle, folder: Path, progress: Progress) -> dict[str, Checksum]:
        """Write a bundle whose locations came from this writer."""
        self._add_graph(bundle)
        if self._split:
            (folder / names.SPLIT_FILE).write_bytes(self._model.SerializeToString())
            (folder / self._file).parent.mkdir()
        else:
            self._data.place_bytes(self._model.SerializeToString())
        progress.stage("Writing the bundle", self._data.size)
        return {self._file: self._data.write(folder / self._file, progress.advance)}

    def _add_graph(self, bundle: Bundle) -> None:
        graph, results = self._model.graph, bundle.outputs
        graph.name = self._name
        graph.attribute.append(attribute("isOptimized", True))  # or Lite would run its converter when it loads
        for tensor in bundle.inputs:
            graph.input.add(name=self._scoped(tensor.name), denotation="Tensor", tensor=[_described(tensor)])
        operands = [*(tensor.name for tensor in bundle.inputs), *bundle.stored, bundle.payload_name]
        for kind in (names.CUSTOM, *(("TupleGetItem", "MakeTuple") if len(results) > 1 else ())):
            attributes = _custom_attributes(bundle) if kind == names.CUSTOM else []
            self._model.primitives.add(name=kind, op_type=kind, prim_type=_PLAIN_PRIMITIVE, attribute=attributes)
        custom = self._add_node(_NODE, names.CUSTOM, list(map(self._scoped, operands)), results)
        if len(results) == 1:
            graph.output.add(name=custom, denotation="Tensor", tensor=[_described(results[0])])
            return
        items = [
            self._add_node(f"{_NODE}_getitem_{index}", "TupleGetItem", [custom, self._add_index(index)], [result])
            for index, result in enumerate(results)
        ]
        joined = self._add_node("make_tuple", "MakeTuple", items, results)
        graph.output.add(name=joined, denotation="Tuple", attr_info=_abstract(results))

    def _add_node(self, name: str, kind: str, inputs: list[str], results: Sequence[Tensor]) -> str:
        output, shape = self._scoped(name), _abstract(results)
        shape.name = "shape"
        self._model.graph.node.add(
            name=output, output=[output], input=inputs, op_type=REFERENCE + kind, domain=name, attribute=[shape]
        )
        return output

    def _add_index(self, index: int) -> str:
        name = self._scoped(f"index_{index}")
        self._model.graph.node.add(name=name, output=[name], op_type="Constant", attribute=[attribute("value", index)])
        return name

    def _scoped(self, name: str) -> str:
        return f"{self._name}:{name}"


def _custom_attributes(bundle: Bundle) -> list[Proto]:
    values: dict[str, object] = dict(bundle.attributes)
    values["attr"] = [names.OUTPUTS_SHAPE, str(values.pop(names.OUTPUTS_SHAPE)).encode()]
    values[names.REF_DATA] = [tensor.name for tensor, _ in bundle.ref_data]
    values[names.ZERO_REF_DATA] = [
        item
        for tensor, location in bundle.ref_data
        if location is None
        for item in (tensor.name, Unsigned(ELEMENTS[tensor.element].type_id), tensor.shape)
    ]
    if cache := bundle.dynamic_cache:
        texts = (str(int(cache.batch_size_dyn)), str(int(cache.seq_length_dyn)), cache.kv_cache_layout)
        values[names.DYNAMIC_CACHE] = [text for pair in zip(cache._fields, texts, strict=True) for text in pair]
    return [attribute(name, value) for name, value in values.items()]


def _described(tensor: Tensor) -> Proto:
    return TensorProto(name=tensor.name, data_type=ELEMENTS[tensor.element].data_type, dims=tensor.shape)


def _abstract(results: Sequence[Tensor]) -> Proto:
    """MindSpore's description of a node's result: a tensor, or a tuple of them."""
    each = [AttributeProto(type=AttributeType.TENSORS, tensors=[_described(result)]) for result in results]
    return each[0] if len(each) == 1 else AttributeProto(type=AttributeType.TUPLE, values=each)


def _padding(offset: int) -> bytes:
    """Padding that aligns the data which would otherwise lie at `offset`. It is a model with only a blank comment."""
    shortest = ModelProto(doc_string="").ByteSize()
    return bytes(ModelProto(doc_string=" " * (-(offset + shortest) % ALIGNMENT)).SerializeToString())
