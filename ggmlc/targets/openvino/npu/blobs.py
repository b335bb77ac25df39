"""Which blob belongs to an artefact on this machine: its own, or one that an earlier load left in the user's cache.

The plugin loads a blob over changed weights without complaint, so each has a stamp of all that it was built from.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec
from xxhash import xxh3_128_hexdigest

from ggmlc.artifact.folder import Artifact
from ggmlc.checksums import Checksum
from ggmlc.errors import GgmlcError
from ggmlc.targets.openvino.caches import user_cache
from ggmlc.targets.openvino.npu.machine import Machine
from ggmlc.targets.openvino.npu.pipeline import CONFIG_FILE, read_properties
from ggmlc.targets.openvino.writer import MODEL, WEIGHTS_FILE, xml_name

BLOB_FILE = "openvino_model.blob"
MODEL_FILE = xml_name(MODEL)
INPUT_FILES = (MODEL_FILE, WEIGHTS_FILE, CONFIG_FILE)
UNFIT_FOR = "unfit_for_platform"  # among the manifest's details


def stamp(files: Mapping[str, Checksum], platform: str, machine: Machine) -> dict[str, str]:
    return {
        "blob_platform": platform,
        "blob_openvino": machine.openvino,
        "blob_inputs": xxh3_128_hexdigest(msgspec.json.encode([files.get(name) for name in INPUT_FILES])),
    }


def own_blob(artifact: Artifact, platform: str, machine: Machine) -> Path | None:
    """The artefact's blob, unless it has none or a stale one."""
    manifest = artifact.manifest
    fresh = all(manifest.details.get(key) == value for key, value in stamp(manifest.files, platform, machine).items())
    return artifact.file(BLOB_FILE) if fresh and BLOB_FILE in manifest.files else None


def require_fit(artifact: Artifact, platform: str) -> None:
    if artifact.manifest.details.get(UNFIT_FOR) == platform:
        raise GgmlcError(
            f"The artefact's tied embedding has 4-bit codes, which the NPU {platform} cannot look up.",
            f"Compile its GGUF file with --platform {platform}, or on this machine, which widens them exactly.",
        )


class CachedBlob:
    """Outside the artefact, which may be read-only or in use, and whose files stay as its manifest lists them."""

    def __init__(self, artifact: Artifact, platform: str, machine: Machine) -> None:
        self._artifact, self._platform, self._machine = artifact, platform, machine
        key = xxh3_128_hexdigest(msgspec.json.encode(stamp(artifact.manifest.files, platform, machine)))
        self.folder = user_cache() / "npu" / key

    def find(self) -> Path | None:
        """A blob is named by its checksum."""
        return next((blob for blob in self.folder.glob("*.blob") if blob.stem == Checksum.of_file(blob).xxh3), None)

    def build(self) -> Path:
        require_fit(self._artifact, self._platform)
        model, properties = self._artifact.file(MODEL_FILE), read_properties(self._artifact)
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as work:
            blob = Path(work) / BLOB_FILE
            self._machine.build(model, properties, self._platform, blob)
            for old in self.folder.glob("*.blob"):
                old.unlink(missing_ok=True)
            return blob.replace(self.folder / f"{Checksum.of_file(blob).xxh3}.blob")
