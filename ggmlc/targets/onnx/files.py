"""The ONNX files of an artefact."""

import os
from pathlib import Path

from onnx import ModelProto

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.datafile import DataFile, write_files
from ggmlc.artifact.folder import Artifact
from ggmlc.formats.onnx import Location, external_tensors, located
from ggmlc.targets.base import Progress
from ggmlc.targets.onnx.builder import Models

_WEIGHTS_FOLDER = "weights"


def onnx_name(graph_name: str) -> str:
    return f"{graph_name}.onnx"


def resolve_locations(model: ModelProto, artifact: Artifact) -> Path:
    """Rewrite each weight's location as a path without links, relative to the folder that is returned.

    ONNX Runtime refuses a link that leaves its folder, and huggingface_hub's cache consists of such links.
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
    files = {folder / location.file: DataFile(alignment=1) for location in locations.values()}
    for data, plane in zip(files.values(), models.planes.values(), strict=True):
        data.place(plane)
    (folder / _WEIGHTS_FOLDER).mkdir()
    progress.stage("Writing weights", models.size)
    written = write_files(files, progress.advance)
    return {location.file: written[folder / location.file] for location in locations.values()}
