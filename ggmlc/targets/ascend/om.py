"""The header of an OM file: the model that ATC compiles."""

import struct
from pathlib import Path

from ggmlc.support.errors import GgmlcError, quoted

# Magic, the header's size, the body's length in 32 bits, and in the 64 bits that take precedence.
_HEADER = struct.Struct("<4sI68xI104xQ64x")
_MAGIC = b"IMOD"


def om_fault(path: Path, offset: int, size: int) -> str | None:
    """Why these bytes are not an OM, or None if they are. CANN's graph engine makes the same test."""
    with path.open("rb") as file:
        file.seek(offset)
        header = file.read(min(size, _HEADER.size))
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        return "it does not begin with an OM header"
    _, header_size, short_length, length = _HEADER.unpack(header)
    declared, actual = length or short_length, size - _HEADER.size
    if header_size != _HEADER.size:
        return f"its header gives its own size as {header_size:,} bytes"
    if declared != actual or not actual:
        return f"its header declares a model of {declared:,} bytes, and {actual:,} follow"
    return None


def require_om(path: Path) -> None:
    next_step = "Give the whole .om file that ATC wrote."
    if not path.is_file():
        raise GgmlcError(f"There is no file {quoted(str(path), 300)}.", next_step)
    if fault := om_fault(path, 0, path.stat().st_size):
        raise GgmlcError(f"{quoted(path.name)} is not an OM: {fault}.", next_step)
