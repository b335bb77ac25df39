"""A text file of any length that a user gives for calibration or for measurement."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ggmlc.support.errors import GgmlcError, quoted

PIECE_SIZE = 4096  # characters


class UserText:
    """Reads the file through once, so that a bad one is refused before any long work."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, quoted(path.name)
        if not path.is_file():
            raise GgmlcError(f"There is no file {quoted(str(path), 300)}.", "Give the path of a text file.")
        self.piece_count = sum(1 for _ in self.pieces())
        if not any(piece.strip() for piece in self.pieces()):
            raise GgmlcError(f"{self.name} is empty.", "Give a file of text like that which the model will read.")

    def pieces(self) -> Iterator[str]:
        not_text = GgmlcError(f"{self.name} is not UTF-8 text.", "Give a plain text file, saved as UTF-8.")
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                for piece in iter(partial(file.read, PIECE_SIZE), ""):
                    if "\0" in piece:
                        raise not_text
                    yield piece
        except UnicodeDecodeError:
            raise not_text from None
