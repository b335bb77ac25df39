"""A GGUF model as users have it: one file, or the parts of a split one."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from ggmlc.frontends.gguf.header import Header, TensorInfo, read_header
from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.support.errors import DamagedModelError, GgmlcError, quoted

_PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)
_SAMPLE_SIZE = 4096


class Bundle(NamedTuple):
    """What a store of models keeps beside a GGUF file."""

    name: str
    adapter: Path | None
    system_prompt: str
    template: str  # in Go's template language
    has_renderer: bool  # Ollama formats its chats in code, and not by the template
    sampling: Mapping[str, float]  # by the names that generation_config.json has
    stop_texts: Sequence[str]
    context: int | None


@dataclass(frozen=True)
class ModelFile:
    paths: tuple[Path, ...]
    version: int
    metadata: Metadata
    tensors: dict[str, TensorInfo]
    _header_digests: tuple[str, ...]
    _stamps: tuple[tuple[int, int, int], ...]
    bundle: Bundle | None = None
    projector: str | Path | None = None  # the vision projector that its repository or its store has, for `open_file`

    @property
    def label(self) -> str:
        """Its name in its store, or else that of its first file."""
        return self.bundle.name if self.bundle else self.paths[0].name

    @property
    def name(self) -> str:
        return quoted(self.label)

    @property
    def size(self) -> int:
        return sum(size for size, _, _ in self._stamps)

    def identity(self) -> str:
        """A digest of the headers and of the start of every tensor, which tells fine-tunes of one model apart."""
        digest = xxh3_128("".join(self._header_digests).encode())
        for path in self.paths:
            with path.open("rb", buffering=0) as file:
                for tensor in self.tensors.values():
                    if tensor.path == path:
                        file.seek(tensor.offset)
                        digest.update(file.read(min(tensor.size, _SAMPLE_SIZE)))
        return digest.hexdigest()

    def require_unchanged(self) -> None:
        if tuple(map(_stamp, self.paths)) != self._stamps:
            raise GgmlcError(f"{self.name} changed while it was read.", "Let whatever writes it finish, and try again.")


def open_model(path: Path) -> ModelFile:
    if path.is_dir():
        raise GgmlcError(f"{quoted(str(path))} is a folder.", "Give the path of a GGUF file.")
    if not path.is_file():
        raise GgmlcError(f"There is no file {quoted(str(path), 300)}.", "Check the path.")
    stamps = {path: _stamp(path)}
    headers = {path: read_header(path)}
    paths = _part_paths(path, headers[path])
    for part in paths:
        if part not in headers:
            stamps[part], headers[part] = _stamp(part), read_header(part)
    parts = [headers[part] for part in paths]
    if len(parts) > 1:
        _check_parts(paths, parts)
    tensors = [tensor for part in parts for tensor in part.tensors]
    for name, count in Counter(tensor.name for tensor in tensors).most_common(1):
        if count > 1:
            raise DamagedModelError(f"{quoted(path.name)} has the tensor {quoted(name)} twice.")
    return ModelFile(
        tuple(paths),
        parts[0].version,
        parts[0].metadata,
        {tensor.name: tensor for tensor in tensors},
        tuple(part.digest for part in parts),
        tuple(stamps[part] for part in paths),
    )


def part_names(name: str) -> list[str]:
    """The names of all parts of the file that has this name, in llama.cpp's scheme."""
    if not (match := _PART_NAME.fullmatch(name)):
        return [name]
    return [f"{match['stem']}-{index + 1:05}-of-{match['count']}.gguf" for index in range(int(match["count"]))]


def model_stem(name: str) -> str:
    """A file's name without its suffix, or the number of its part."""
    match = _PART_NAME.fullmatch(name)
    return match["stem"] if match else re.sub(r"(?i)\.gguf$", "", name)


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


def _part_paths(path: Path, header: Header) -> list[Path]:
    count = header.metadata.integer("split.count", 1)
    if count <= 1:
        return [path]
    with path.open("rb") as file:
        file.seek(header.end)
        if b"GGUF" in file.read(_SAMPLE_SIZE):
            raise GgmlcError(
                f"{quoted(path.name)} is the {count} parts of a model joined end to end, which is not a GGUF file.",
                "Give the first of the separate parts, or merge them with `llama-gguf-split --merge`.",
            )
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count or path not in paths:
        raise GgmlcError(
            f"{quoted(path.name)} is one of {count} parts, but its name does not say so.",
            f"Give the parts their first names back, which end like -00001-of-{count:05}.gguf.",
        )
    for part in paths:
        if not part.is_file():
            raise GgmlcError(f"The part {quoted(part.name)} is missing.", f"Put all {count} parts in one folder.")
    return paths


def _check_parts(paths: list[Path], parts: list[Header]) -> None:
    next_step = "Download all parts again, from one source."
    total = parts[0].metadata.integer("split.tensors.count")
    for index, (path, part) in enumerate(zip(paths, parts, strict=True)):
        claimed = [part.metadata.integer(f"split.{key}", -1) for key in ("no", "count", "tensors.count")]
        if claimed != [index, len(parts), total]:
            raise DamagedModelError(f"{quoted(path.name)} is not part {index + 1} of this model.", next_step)
    if (found := sum(len(part.tensors) for part in parts)) != total:
        raise DamagedModelError(f"The parts hold {found} tensors, not {total}: one is of another model.", next_step)
