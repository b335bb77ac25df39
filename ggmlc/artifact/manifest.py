"""ggmlc.json, which says what an artefact is, and the artefact that it describes."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ggmlc.checksums import Checksum
from ggmlc.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.options import Options

MANIFEST = "ggmlc.json"
SERVER_GRAPH = "graph.pbtxt"  # the settings of OpenVINO Model Server, which are the user's to change
FORMAT = 1
MAX_MANIFEST_SIZE = 32 << 20

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
# Plain names only, so that a manifest cannot point outside its folder.
_FILE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Source(Struct, frozen=True):
    name: str
    path: str  # from the artefact's folder
    size: int
    identity: str


class Model(Struct, frozen=True):
    name: str
    architecture: str
    parameters: int
    vocabulary: Size
    layers: Size
    trained_context: Size


class Limits(Struct, frozen=True):
    context: Size  # the tokens of a prompt and its answer together
    prompt: Size
    prefill_chunk: Size | None = None


class Weights(Struct, frozen=True):
    exact: bool
    summary: str
    relative_error: float = 0.0  # root mean square, over the weights that were changed


class Port(Struct, frozen=True):
    name: str
    type: str


class Interface(Struct, frozen=True):
    inputs: list[Port]
    outputs: list[Port]
    state: list[Port]


class CacheEntry(Struct, frozen=True, omit_defaults=True):
    """An input of keys or values, [1, heads, length, size], and the output that has its new rows."""

    input: str
    output: str
    heads: Size
    size: Size
    parts: dict[str, Size] = {}  # where it stacks several layers' caches: the name and the heads of each


class HostCache(Struct, frozen=True):
    """How to feed a graph whose cache the host keeps."""

    length: Size | None  # None where the graph takes a cache of any length
    entries: list[CacheEntry]
    masks: dict[str, Size | None]  # the window of each mask input
    takes_positions: bool


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    ggmlc: str
    target: str
    source: Source
    lora: Source | None
    model: Model
    options: Options
    limits: Limits
    weights: Weights
    interface: Interface
    host_cache: HostCache | None
    template_runs: bool  # the chat template was tried, and neither failed nor ran away
    details: dict[str, Any]  # the target's own
    checked: list[str]
    not_checked: list[str]
    files: dict[str, Checksum]

    def save(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


class _Version(Struct):
    format: int


def parse_manifest(data: bytes) -> Manifest:
    try:
        if (version := msgspec.json.decode(data, type=_Version).format) > FORMAT:
            raise GgmlcError(f"The artefact has format {version}; this ggmlc reads up to {FORMAT}.", "Upgrade ggmlc.")
        manifest = msgspec.json.decode(data, type=Manifest)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DamagedArtifactError(f"{MANIFEST} is damaged: {quoted(str(error), 200)}.") from None
    for name in manifest.files:
        if not _FILE_NAME.fullmatch(name):
            raise DamagedArtifactError(f"{MANIFEST} lists {quoted(name)}, which is no file of an artefact.")
    return manifest


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: Manifest
    notes: tuple[str, ...] = ()  # what its maker had to say, when it has just been made

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @classmethod
    def open(cls, path: Path) -> "Artifact":
        file, name = path / MANIFEST, quoted(str(path), 300)
        if path.is_file():
            next_step = (
                "Run `ggmlc compile` on it first." if path.suffix.lower() == ".gguf" else "Give the folder, unpacked."
            )
            raise GgmlcError(f"{name} is a file, not an artefact's folder.", next_step)
        if not path.is_dir():
            raise GgmlcError(f"There is no folder {name}.", "Check the path.")
        if not file.is_file():
            raise GgmlcError(f"{name} has no {MANIFEST}.", "Give a whole folder that `ggmlc compile` wrote.")
        for entry in path.rglob("*"):
            if entry.is_symlink() and not Path(os.path.realpath(entry)).is_relative_to(path.resolve()):
                raise DamagedArtifactError(
                    f"{quoted(entry.name)} is a link that leaves the artefact.",
                    "Copy the folder with its links resolved.",
                )
        if file.stat().st_size > MAX_MANIFEST_SIZE:
            raise DamagedArtifactError(f"{MANIFEST} is over {MAX_MANIFEST_SIZE >> 20} MiB, which is the limit.")
        return cls(path, parse_manifest(file.read_bytes()))

    @property
    def size(self) -> int:
        return sum(checksum.size for checksum in self.manifest.files.values())

    @property
    def sealed_files(self) -> dict[str, Checksum]:
        """Those that must stay as they were written."""
        return {name: checksum for name, checksum in self.manifest.files.items() if name != SERVER_GRAPH}

    def file(self, name: str) -> Path:
        """The path of a file that the checksums cover."""
        if name not in self.manifest.files:
            raise DamagedArtifactError(f"{MANIFEST} does not list {quoted(name)}.")
        return self.path / name

    def require_intact(self) -> None:
        for name in self.sealed_files:
            if not (self.path / name).is_file():
                raise DamagedArtifactError(f"The artefact lacks {quoted(name)}.")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for name, checksum in self.sealed_files.items():
                if not checksum.matches(self.path / name, pool):
                    raise DamagedArtifactError(f"{quoted(name)} has changed since it was compiled.")
