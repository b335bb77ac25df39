"""ONNX models on disk: their weights as external data, and the checks that an untrusted one must pass."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.datafile import DataFile
from ggmlc.artifact.folder import Artifact
from ggmlc.support.errors import DamagedArtifactError, quoted
from ggmlc.targets.base import Progress
from ggmlc.targets.onnx.builder import Models

MODEL = "model"
MAX_GRAPH_SIZE = 16 << 20  # without weights; a layer takes about 6 kB
_WEIGHTS_FOLDER = "weights"


class Location(NamedTuple):
    file: str  # from the folder of the graph
    offset: int
    size: int


def onnx_name(graph_name: str) -> str:
    return f"{graph_name}.onnx"


def located(model: ModelProto, locations: Mapping[str, Location]) -> bytes:
    """The serialised model, with each weight pointing at its bytes."""
    for tensor in external_tensors(model):
        if tensor.name not in locations:
            raise DamagedArtifactError(f"The ONNX graph needs the weight {quoted(tensor.name)}, which is missing.")
        del tensor.external_data[:]
        for key, value in zip(("location", "offset", "length"), locations[tensor.name], strict=True):
            tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString()


def resolve_locations(model: ModelProto, artifact: Artifact) -> Path:
    """Point the weights at where their files really lie, from the folder that is returned.

    Each must be a file of the artefact. ONNX Runtime follows no link out of a folder, as in huggingface_hub's cache.
    """
    entries = [entry for tensor in external_tensors(model) for entry in tensor.external_data if entry.key == "location"]
    paths = [artifact.file(entry.value).resolve() for entry in entries]
    folder = Path(os.path.commonpath([path.parent for path in paths] or [artifact.path]))
    for entry, path in zip(entries, paths, strict=True):
        entry.value = path.relative_to(folder).as_posix()
    return folder


def save(models: Models, folder: Path, progress: Progress) -> dict[str, Checksum]:
    """Each weight has a file to itself, because ATC reads an offset as a count of pages, and others as bytes."""
    locations = {
        name: Location(f"{_WEIGHTS_FOLDER}/{index}.bin", 0, plane.size)
        for index, (name, plane) in enumerate(models.planes.items())
    }
    for name, model in models.by_name.items():
        (folder / onnx_name(name)).write_bytes(located(model, locations))

    def write(name: str) -> tuple[str, Checksum]:
        data = DataFile(alignment=1)
        data.place(models.planes[name])
        return locations[name].file, data.write(folder / locations[name].file, progress.advance)

    (folder / _WEIGHTS_FOLDER).mkdir()
    progress.stage("Writing weights", models.size)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(pool.map(write, locations))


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
