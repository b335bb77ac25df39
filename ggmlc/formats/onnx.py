"""ONNX models whose weights are external data, and the checks that an untrusted model must pass."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto, ValueInfoProto

from ggmlc.support.errors import DamagedArtifactError, quoted

MAX_GRAPH_SIZE = 16 << 20  # without weights; a layer takes about 6 kB


class Location(NamedTuple):
    file: str  # from the folder of the graph
    offset: int
    size: int


def shape_of(value: ValueInfoProto) -> list[int | str]:
    return [length.dim_param or length.dim_value for length in value.type.tensor_type.shape.dim]


def element_of(value: ValueInfoProto) -> str:
    return "int32" if value.type.tensor_type.elem_type == TensorProto.INT32 else "float16"


def located(model: ModelProto, locations: Mapping[str, Location]) -> bytes:
    """The serialised model, with each weight pointing at its bytes."""
    for tensor in external_tensors(model):
        if tensor.name not in locations:
            raise DamagedArtifactError(f"The ONNX graph needs the weight {quoted(tensor.name)}, which is missing.")
        del tensor.external_data[:]
        for key, value in zip(("location", "offset", "length"), locations[tensor.name], strict=True):
            tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString()


def read_model(path: Path, offset: int = 0, size: int | None = None) -> ModelProto:
    size = path.stat().st_size if size is None else size
    if size > MAX_GRAPH_SIZE:
        raise DamagedArtifactError(f"The ONNX graph is over {MAX_GRAPH_SIZE >> 20} MiB, which is the limit.")
    with path.open("rb") as file, suppress(DecodeError):
        file.seek(offset)
        model = ModelProto.FromString(file.read(size))
        if not any(isinstance(item, bytes) for item in _contents(model)):
            return model
    raise DamagedArtifactError(f"{quoted(path.name)} holds no ONNX graph that can be parsed.")


def require_standard(model: ModelProto) -> None:
    """Ops of other domains, and subgraphs and functions that could hide them, may name files to load."""
    for node in model.graph.node:
        if node.domain or any(attribute.HasField("g") or attribute.graphs for attribute in node.attribute):
            raise DamagedArtifactError(f"The ONNX graph has the op {quoted(node.op_type)}, which ggmlc never writes.")
    if model.functions:
        raise DamagedArtifactError("The ONNX graph has functions, which ggmlc never writes.")


def external_tensors(model: ModelProto) -> list[TensorProto]:
    """At any depth: attributes and sparse tensors can point at files too."""
    tensors = (item for item in _contents(model) if isinstance(item, TensorProto))
    return [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL or tensor.external_data]


def _contents(message: Message) -> Iterator[Message | str | bytes]:
    """Every message and text inside a message. A text that is not UTF-8 comes as bytes."""
    for field, value in message.ListFields():
        if field.type in (FieldDescriptor.TYPE_MESSAGE, FieldDescriptor.TYPE_STRING):
            for item in [value] if isinstance(value, Message | str | bytes) else value:
                yield item
                if isinstance(item, Message):
                    yield from _contents(item)
