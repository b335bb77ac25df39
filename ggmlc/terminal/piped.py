"""The text that is piped to `run`."""

import io
import sys
from threading import Timer

from ggmlc.runtime.tokenizer import MAX_PROMPT_SIZE
from ggmlc.support.errors import GgmlcError
from ggmlc.terminal import output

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


def _read() -> str:
    reminder = Timer(_PATIENCE, output.note, [_WAITING])
    reminder.start()
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(MAX_PROMPT_SIZE + 1)
    except UnicodeDecodeError:
        raise _not_text() from None
    finally:
        reminder.cancel()
    if "\0" in text:  # as in UTF-16 without a byte order mark
        raise _not_text()
    if len(text) > MAX_PROMPT_SIZE:
        raise GgmlcError(f"The piped prompt has over {MAX_PROMPT_SIZE:,} characters, the limit.", "Shorten it.")
    return text


def _not_text() -> GgmlcError:
    return GgmlcError("The piped prompt is not UTF-8 text.", "Save it as UTF-8.")
