"""An artefact: a folder, and the manifest that vouches for its files."""

import os
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.manifest import MANIFEST, SERVER_GRAPH, Manifest, parse_manifest
from ggmlc.artifact.migrations import migrated
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted

MAX_MANIFEST_SIZE = 32 << 20
_TEXT_SUFFIXES = (".json", ".jinja", ".pbtxt", ".xml")


@dataclass(frozen=True)
class Artifact:
    path: Path
    manifest: Manifest
    notes: tuple[str, ...] = ()  # what to tell the user about an artefact that has just been compiled

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @classmethod
    def open(cls, path: Path) -> Artifact:
        return cls(path, migrated(read_manifest(path)))

    @property
    def size(self) -> int:
        return sum(checksum.size for checksum in self.manifest.files.values())

    @property
    def sealed_files(self) -> dict[str, Checksum]:
        """The files that must stay as they were written."""
        return {name: checksum for name, checksum in self.manifest.files.items() if name != SERVER_GRAPH}

    def file(self, name: str) -> Path:
        """The path of a file that the checksums cover."""
        if name not in self.manifest.files:
            raise DamagedArtifactError(f"{MANIFEST} does not list {quoted(name)}.")
        return self.path / name

    def details[T](self, kind: type[T]) -> T:
        """The target's own facts, checked against the type that the target gives them."""
        try:
            return msgspec.convert(self.manifest.details, kind)
        except msgspec.ValidationError:
            raise DamagedArtifactError(f"{MANIFEST} has damaged details.") from None

    def require_intact(self) -> None:
        for name in self.sealed_files:
            if not (self.path / name).is_file():
                raise DamagedArtifactError(f"The artefact lacks {quoted(name)}.")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for name, checksum in self.sealed_files.items():
                if not is_unchanged(self.path / name, checksum, pool):
                    raise DamagedArtifactError(f"{quoted(name)} has changed since it was compiled.")


def read_manifest(folder: Path) -> Manifest:
    """The manifest as it was written, without migration."""
    file, name = folder / MANIFEST, quoted(str(folder), 300)
    if folder.is_file():
        is_model = folder.suffix.lower() == ".gguf"
        next_step = "Run `ggmlc compile` on it first." if is_model else "Give the folder, unpacked."
        raise GgmlcError(f"{name} is a file, not an artefact's folder.", next_step)
    if not folder.is_dir():
        raise GgmlcError(f"There is no folder {name}.", "Check the path.")
    if not file.is_file():
        raise GgmlcError(f"{name} has no {MANIFEST}.", "Give a whole folder that `ggmlc compile` wrote.")
    _require_own_links(folder)
    if file.stat().st_size > MAX_MANIFEST_SIZE:
        raise DamagedArtifactError(f"{MANIFEST} is over {MAX_MANIFEST_SIZE >> 20} MiB, which is the limit.")
    return parse_manifest(file.read_bytes())


def is_unchanged(path: Path, checksum: Checksum, pool: Executor) -> bool:
    """A Git checkout with `core.autocrlf` gives text files Windows line ends, which does not count as a change."""
    if path.suffix in _TEXT_SUFFIXES and checksum.size < path.stat().st_size <= 2 * checksum.size:
        return Checksum.of_bytes(path.read_bytes().replace(b"\r\n", b"\n")) == checksum
    return checksum.matches(path, pool)


def _require_own_links(folder: Path) -> None:
    """A link may not bring in a file from elsewhere on the machine.

    In huggingface_hub's cache, every file is a link into one store. So a link may lead where the manifest's own does.
    """

    def store(link: Path) -> Path:
        return Path(os.path.realpath((link.parent / link.readlink()).parent))

    manifest = folder / MANIFEST
    own_store = store(manifest) if manifest.is_symlink() else None
    for link in filter(Path.is_symlink, folder.rglob("*")):
        if store(link) != own_store and not Path(os.path.realpath(link)).is_relative_to(folder.resolve()):
            raise DamagedArtifactError(
                f"{quoted(link.name)} is a link that leaves the artefact.", "Copy the folder with its links resolved."
            )
