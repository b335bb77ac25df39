"""Prints text that arrives in pieces."""

import os
import re
import shutil
from typing import TextIO

import typer

from ggmlc.terminal import output

# Chinese and Japanese may break after any character.
_UNITS = re.compile(r"\n|[^\S\n]+|[\u2e80-\u9fff\uff00-\uffef]|[^\s\u2e80-\u9fff\uff00-\uffef]+")
_WORD_AT_END = re.compile(r"(?<![^\s\u2e80-\u9fff\uff00-\uffef])[^\s\u2e80-\u9fff\uff00-\uffef]*+\Z")
_TAB_STOP = 8


class Printer:
    """In a terminal it breaks lines between words. Into a pipe, the text goes as it is."""

    def __init__(self, stream: TextIO, *, wraps: bool = True, dim: bool = False) -> None:
        self._stream, self._wraps = stream, wraps and stream.isatty()
        self._dim = dim and stream.isatty() and not os.environ.get("NO_COLOR")
        self._word, self._space, self._column = "", "", 0
        self.used = False

    def write(self, piece: str) -> None:
        self.used, text = True, output.safe(piece)
        if self._wraps:
            text = self._word + text
            unfinished = _WORD_AT_END.search(text)
            self._word = unfinished[0] if unfinished and len(unfinished[0]) < shutil.get_terminal_size().columns else ""
            text = self._wrapped(text.removesuffix(self._word))
        self._show(text)

    def end_line(self) -> None:
        self._show(self._wrapped(self._word))
        self._word, self._space, self._column, self.used = "", "", 0, False
        print(file=self._stream, flush=True)

    def _wrapped(self, text: str) -> str:
        return "".join(map(self._placed, _UNITS.findall(text)))

    def _placed(self, unit: str) -> str:
        from rich.cells import cell_len

        if unit == "\n":
            self._space, self._column = "", 0
            return unit
        if unit.isspace():
            self._space += unit
            return ""
        space, self._space, width = self._space, "", shutil.get_terminal_size().columns
        start = len((" " * self._column + space).expandtabs(_TAB_STOP))
        if self._column and start + cell_len(unit) > width and cell_len(unit) < width:
            space, start = "\n", 0
        self._column = (start + cell_len(unit) - 1) % width + 1
        return space + unit

    def _show(self, text: str) -> None:
        if text:
            typer.echo(typer.style(text, dim=True) if self._dim else text, file=self._stream, nl=False)
