"""Streams answers to the terminal, and holds a conversation."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, Protocol

from ggmlc.runtime.generation import Generation
from ggmlc.support.errors import GgmlcError, quoted
from ggmlc.terminal import output


class Generate(Protocol):
    def __call__(self, prompt: str | Sequence[dict[str, Any]], **options: Any) -> Generation: ...


_COMMAND = re.compile(r"/[\w?-]+(\s|$)")  # but not a path, such as /etc/hosts
_HELP = "Type or paste a message. /new starts afresh, /exit or Ctrl-D leaves, and Ctrl-C stops an answer."


def with_pictures(generate: Generate, pictures: Sequence[object]) -> Generate:
    """They come before a conversation's first message."""

    def generate_after_them(prompt: str | Sequence[dict[str, Any]], **options: Any) -> Generation:
        if isinstance(prompt, str):
            return generate(prompt, images=pictures, **options)
        return generate([{**prompt[0], "images": pictures}, *prompt[1:]], **options)

    return generate_after_them


def answer(generate: Generate, prompt: str | Sequence[dict[str, Any]], max_tokens: int) -> str:
    with closing(generate(prompt)) as generation:
        for piece in generation:
            print(output.safe(piece), end="", flush=True)
    print()
    if generation.finish_reason == "length":
        count = len(generation.tokens)
        reason = "at --max-tokens" if count == max_tokens else "because the context is full"
        output.note(f"Stopped after {count:,} tokens, {reason}.")
    return str(generation)


def typed_messages() -> Iterator[str]:
    """A paste of several lines is one message. Ctrl-C drops what has been typed."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession("> ", output=create_output(sys.stderr))
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()


def chat(generate: Generate, lines: Iterable[str], max_tokens: int, remembers: bool) -> None:
    """Without a chat template, each line is a text of its own to continue."""
    output.note(_HELP)
    messages: list[dict[str, str]] = []
    for line in filter(None, map(str.strip, lines)):
        if line.lower() in ("/exit", "/quit", "/bye"):
            return
        if line.lower() == "/new":
            messages = []
        elif line.lower() in ("/help", "/?"):
            output.note(_HELP)
        elif _COMMAND.match(line):
            output.error(
                f"{quoted(line, 40)} is not a command, and was not sent. The commands are /new, /help and /exit. "
                "To send it as a message, start it with two slashes."
            )
        else:
            line = line[1:] if line.startswith("/") and _COMMAND.match(line[1:]) else line
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = answer(generate, asked if remembers else line, max_tokens)
                messages = [*asked, {"role": "assistant", "content": reply}]
            except KeyboardInterrupt:
                print()
            except GgmlcError as error:
                output.error(f"{error}{' /new starts afresh.' if messages else ''}")
