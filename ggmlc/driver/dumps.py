"""`--dump-ir`: the program as text after each pass."""

from itertools import count
from pathlib import Path

from ggmlc.ir.printing import program_text
from ggmlc.ir.program import Program
from ggmlc.passes import Observer
from ggmlc.support.errors import GgmlcError, quoted


def dump_into(folder: Path) -> Observer:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise GgmlcError(f"{quoted(str(folder), 300)} is not empty.", "Give --dump-ir a new folder.")
    numbers = count()

    def dump(name: str, program: Program) -> None:
        (folder / f"{next(numbers):02}-{name}.txt").write_bytes(program_text(program).encode())

    return dump
