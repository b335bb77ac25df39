"""Output is made in a hidden folder beside its destination, and renamed into place when it is whole.

The hidden folder holds the output as `new`, and a `lock` that lasts as long as its process. For an instant it also
holds `old`, the artefact that is being replaced.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ggmlc.artifact.folder import is_unchanged, read_manifest
from ggmlc.artifact.manifest import MANIFEST
from ggmlc.support.errors import GgmlcError, quoted
from ggmlc.support.units import byte_size

_SUFFIX_DIGITS = 8
_EDITABLE = (".json", ".jinja", ".pbtxt")  # a change in one of these is someone's work, not damage
_SPARE_ROOM = 32 << 20  # for the tokenizer and the graph


@contextmanager
def staged(destination: Path, require_replaceable: Callable[[Path], None], size: int = 0) -> Iterator[Path]:
    """Yields the path to create. If the destination exists, `require_replaceable` checks it before and after."""
    destination = destination.resolve()
    absent_parents = [parent for parent in destination.parents if not parent.exists()]
    work = destination.with_name(_prefix(destination) + os.urandom(_SUFFIX_DIGITS // 2).hex())
    try:
        work.mkdir(parents=True)
    except OSError as error:
        raise GgmlcError(
            f"Nothing can be written in {quoted(str(destination.parent), 300)}: {error.strerror}.",
            "Choose another --output.",
        ) from error
    try:
        with FileLock(work / "lock"):
            if not _clear_leftovers(destination, keep=work):
                raise GgmlcError(
                    f"Another ggmlc is writing {quoted(str(destination), 300)}.",
                    "Wait for it, or choose another --output.",
                )
            if destination.exists():
                require_replaceable(destination)
            _require_room(destination.parent, size)
            yield work / "new"
            try:
                if destination.exists():
                    require_replaceable(destination)
                    destination.rename(work / "old")
                (work / "new").rename(destination)
            finally:
                _restore(work, destination)
    finally:
        if destination.exists() or not (work / "old").exists():
            shutil.rmtree(work, ignore_errors=True)
        with suppress(OSError):  # they are not empty, unless the work failed
            for parent in absent_parents:
                parent.rmdir()


def _clear_leftovers(destination: Path, keep: Path | None = None) -> bool:
    """Clean up after killed processes. Returns False if a live process is writing to this destination."""
    prefix, alone = _prefix(destination), True
    for work in destination.parent.iterdir():
        if work != keep and work.name[:-_SUFFIX_DIGITS] == prefix:
            try:
                with suppress(FileNotFoundError), FileLock(work / "lock", timeout=0):
                    _restore(work, destination)
            except Timeout:
                alone = False
            else:
                shutil.rmtree(work, ignore_errors=True)
    return alone


def recover(path: Path) -> None:
    """Bring back an artefact whose replacement was killed between its two renames."""
    path = path.resolve()
    if not path.exists() and path.parent.is_dir():
        _clear_leftovers(path)


def require_own_artifact(folder: Path, force: bool) -> None:
    name, elsewhere = quoted(str(folder), 300), "Choose another --output."
    move_out = "Move it out, or choose another --output."
    if folder.is_dir() and not any(folder.iterdir()):
        if folder == Path.cwd():
            raise GgmlcError("The current folder cannot be replaced.", "Name a folder inside it as --output.")
        return
    try:
        files = read_manifest(folder).files
    except GgmlcError:
        raise GgmlcError(f"{name} exists, and is not an artefact that this ggmlc made.", elsewhere) from None
    own = {MANIFEST, *files, *(str(Path(file).parent) for file in files)}
    if foreign := sorted({path.relative_to(folder).as_posix() for path in folder.rglob("*")} - own):
        raise GgmlcError(f"{name} holds {quoted(foreign[0])}, which ggmlc did not put there.", move_out)
    with ThreadPoolExecutor(1) as pool:
        for file, checksum in files.items():
            if (
                file.endswith(_EDITABLE)
                and (folder / file).is_file()
                and not is_unchanged(folder / file, checksum, pool)
            ):
                raise GgmlcError(f"{name} holds {quoted(file)}, which has been edited.", move_out)
    if not force:
        raise GgmlcError(f"{name} exists already.", "Add --force to replace it, or choose another --output.")


def _prefix(destination: Path) -> str:
    return f".{destination.name}.ggmlc-"


def _restore(work: Path, destination: Path) -> None:
    """Put the earlier artefact back if the work stopped between its two renames."""
    if (work / "old").exists() and (work / "new").exists() and not destination.exists():
        (work / "old").rename(destination)


def _require_room(folder: Path, size: int) -> None:
    if size and (free := shutil.disk_usage(folder).free) < size + _SPARE_ROOM:
        raise GgmlcError(
            f"The output needs about {byte_size(size + _SPARE_ROOM)}, and its disk has {byte_size(free)} free.",
            "Free some space, or choose an --output on another disk.",
        )
