"""Which blob belongs to an artefact on this machine: one of its own, or one that an earlier load left in the cache.

The plugin loads a blob over changed weights without complaint, so each blob has a stamp of what it was built from.
"""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_128_hexdigest

from ggmlc.artifact.checksums import Checksum, digest_of_files
from ggmlc.artifact.folder import Artifact
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.npu.machine import Machine
from ggmlc.targets.npu.pipeline import read_properties, text_length
from ggmlc.targets.npu.routing import MOST_UNROUTED
from ggmlc.targets.openvino.caches import user_cache
from ggmlc.targets.openvino.writer import language_name, weights_name, xml_name

BLOB_FILE = "openvino_model.blob"  # the blob that was asked for last


class Blob(Struct, frozen=True):
    file: str
    openvino: str  # the build that compiled it
    inputs: str  # the digest of the graph and the weights


class Details(Struct, frozen=True, omit_defaults=True):
    blobs: dict[Annotated[str, Meta(pattern=r"\A\w{1,20}\Z")], Blob] = {}  # by platform, which also names a file
    unfit_for_platform: str | None = None
    grouped_expert_weights: int = 0  # how many lie in mixtures that only a later OpenVINO than 2026.4 routes


def other_blob_file(platform: str) -> str:
    return f"openvino_model.{platform}.blob"


def model_files(files: Collection[str]) -> tuple[str, str]:
    """The graph that runs on the NPU, and its weights."""
    return xml_name(name := language_name(files)), weights_name(name, files)


def inputs_digest(files: Mapping[str, Checksum]) -> str:
    return digest_of_files(files, model_files(files))


def is_fresh(blob: Blob | None, files: Mapping[str, Checksum], machine: Machine) -> bool:
    return bool(
        blob and blob.file in files and (blob.openvino, blob.inputs) == (machine.openvino, inputs_digest(files))
    )


def own_blob(artifact: Artifact, platform: str, machine: Machine) -> Path | None:
    """The artefact's blob for this platform, unless it has none or a stale one."""
    blob = artifact.details(Details).blobs.get(platform)
    return artifact.file(blob.file) if blob and is_fresh(blob, artifact.manifest.files, machine) else None


def require_fit(details: Details, platform: str, machine: Machine) -> None:
    if details.unfit_for_platform == platform:
        raise GgmlcError(
            f"The artefact's tied embedding has 4-bit codes, which the NPU {platform} cannot look up.",
            f"Compile its GGUF file again, with --platform {platform} or without --platform.",
        )
    if details.grouped_expert_weights > MOST_UNROUTED and machine.openvino.startswith("2026.4"):
        raise GgmlcError(
            "OpenVINO 2026.4 would run every expert for every token, because their rows have several scales each.",
            "Compile the GGUF file with --weights int8 or int4 and without --group-size, or for cpu or gpu.",
        )


class CachedBlob:
    """A blob in the user's cache. Loading never changes the artefact, which may be read-only or in use."""

    def __init__(self, artifact: Artifact, platform: str, machine: Machine) -> None:
        self._artifact, self._platform, self._machine = artifact, platform, machine
        self._properties = read_properties(artifact)
        stamp = platform, machine.openvino, inputs_digest(artifact.manifest.files), self._properties
        self.folder = user_cache() / "npu" / xxh3_128_hexdigest(msgspec.json.encode(stamp))

    def find(self) -> Path | None:
        """A cached blob is named by its checksum, so a damaged one is not found."""
        return next((blob for blob in self.folder.glob("*.blob") if blob.stem == Checksum.of_file(blob).xxh3), None)

    def build(self) -> Path:
        require_fit(self._artifact.details(Details), self._platform, self._machine)
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as work:
            blob = Path(work) / BLOB_FILE
            length = text_length(self._properties, self._artifact.manifest.limits)
            graph = self._artifact.file(model_files(self._artifact.manifest.files)[0])
            self._machine.build(graph, self._properties, self._platform, blob, length)
            for old in self.folder.glob("*.blob"):
                old.unlink(missing_ok=True)
            return blob.replace(self.folder / f"{Checksum.of_file(blob).xxh3}.blob")
