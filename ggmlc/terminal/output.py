"""Plain output. Results go to standard output; notes, progress and errors to standard error."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from typing import TextIO

import typer

# Control characters but the tab and the line end, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def safe(text: str) -> str:
    """Text from a model, with nothing left in it that a terminal would obey."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return safe(text).replace("\n", "\\n")


def _labelled(label: str, colour: str, text: str, stream: TextIO, prose: bool = True) -> None:
    text = safe(text)
    if stream.isatty():
        if prose:  # the terminal itself would break words and options in two
            text = _wrapped(text, indent=len(label) + 1)
        if not os.environ.get("NO_COLOR"):
            label = typer.style(label, fg=colour, bold=True)
    typer.echo(f"{label} {text}", file=stream)


def _wrapped(text: str, indent: int) -> str:
    width = max(shutil.get_terminal_size().columns - indent, 1)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.splitlines())).replace("\n", "\n" + " " * indent)


def result(label: str, text: str, prose: bool = False) -> None:
    _labelled(label, "green", text, sys.stdout, prose)


def note(text: str) -> None:
    _labelled("note:", "yellow", text, sys.stderr)


def error(text: str) -> None:
    _labelled("error:", "red", text, sys.stderr)


def command(*words: str) -> str:
    """A command line that can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
