"""How a manifest records the GGUF files that its artefact was made from, without naming the user's home folder."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ggmlc.artifact.manifest import Source
from ggmlc.frontends.gguf.model_file import ModelFile

_HOME = "~/"


def record_source(file: ModelFile, folder: Path) -> Source:
    identity = file.identity()
    file.require_unchanged()
    path = file.paths[0]
    return Source(_text(file.label), _path_text(path, folder), file.size, identity)


def source_path(source: Source, folder: Path) -> Path:
    return _home() / source.path.removeprefix(_HOME) if source.path.startswith(_HOME) else folder / source.path


def moved_source(source: Source, old_folder: Path, new_folder: Path) -> Source:
    return replace(source, path=_path_text(source_path(source, old_folder), new_folder))


def _path_text(path: Path, folder: Path) -> str:
    """A relative path survives moving both together, but from outside the home folder it would name the user."""
    path, folder, home = path.parent.resolve() / path.name, folder.resolve(), _home()
    if path.is_relative_to(home) and not folder.is_relative_to(home):
        return _text(_HOME + path.relative_to(home).as_posix())
    with suppress(ValueError):  # Windows has no relative path to another drive
        path = Path(os.path.relpath(path, folder))
    return _text(path.as_posix())


def _home() -> Path:
    return Path(os.path.expanduser("~")).resolve()  # noqa: PTH111 (Path.home fails for a user who has no home)


def _text(name: str) -> str:
    """A file name may hold bytes that JSON cannot."""
    return name.encode(errors="replace").decode()
