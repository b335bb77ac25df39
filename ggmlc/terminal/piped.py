"""The text that is piped to a command."""

import io
import sys
from threading import Timer

from ggmlc.support.errors import GgmlcError
from ggmlc.terminal import output
from ggmlc.tokenizer.limits import MAX_PROMPT_SIZE

_MAX_LINES_SIZE = 200_000_000  # characters
_PATIENCE = 3.0  # seconds
_WAITING = "Waiting for standard input to end. If nothing is to be piped, redirect it from the null device."


def piped_prompt(question: str | None, raw: bool) -> str:
    """The piped document, then the question. With `raw`, they are one text to continue, and nothing comes between."""
    document = _read()
    if not document.strip():
        if question is None:
            raise GgmlcError("Standard input holds no prompt.", "Give one with --prompt, or run in a terminal to chat.")
        return question
    if raw:
        return document + question if question else document.removesuffix("\n")
    return f"{document.strip()}\n\n{question}" if question else document.strip()


def piped_lines() -> list[str]:
    """One text for each line. A blank line would shift every later result, so it is a text, except at the end."""
    if sys.stdin.isatty():
        raise GgmlcError("No text was given.", "Give the texts as arguments, or pipe them in, one on each line.")
    lines = _read("input", _MAX_LINES_SIZE).split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def _read(what: str = "prompt", limit: int = MAX_PROMPT_SIZE) -> str:
    not_text = GgmlcError(f"The piped {what} is not UTF-8 text.", "Save it as UTF-8.")
    reminder = Timer(_PATIENCE, output.note, [_WAITING])
    reminder.start()
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(limit + 1)
    except UnicodeDecodeError:
        raise not_text from None
    finally:
        reminder.cancel()
    if "\0" in text:  # as in UTF-16 without a byte order mark
        raise not_text
    if len(text) > limit:
        raise GgmlcError(f"The piped {what} has over {limit:,} characters, the limit.", "Shorten it.")
    return text
