"""Streams answers to the terminal, and holds a conversation."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, Protocol

from ggmlc.runtime.chat.calls import ToolCall
from ggmlc.runtime.generation import Generation
from ggmlc.support.errors import GgmlcError, quoted
from ggmlc.terminal import output
from ggmlc.terminal.streaming import Printer


class Generate(Protocol):
    def __call__(self, prompt: str | Sequence[dict[str, Any]], **options: Any) -> Generation: ...


_COMMAND = re.compile(r"/[\w?-]+(\s|$)")  # but not a path, such as /etc/hosts
_HELP = (
    "Type or paste a message. /system TEXT sets the system prompt, /new starts afresh, /exit or Ctrl-D leaves, "
    "and Ctrl-C stops an answer."
)


def show(generation: Generation, max_tokens: int, wraps: bool = True) -> None:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""
    printers = {"reasoning": Printer(sys.stderr, dim=True), "answer": Printer(sys.stdout, wraps=wraps)}
    with closing(generation):
        for part in generation.parts():
            for kind, printer in printers.items():
                if printer.used and (isinstance(part, ToolCall) or kind != part.kind):
                    printer.end_line()
            if isinstance(part, ToolCall):
                print(json.dumps({"name": part.name, "arguments": part.arguments}))
            else:
                printers[part.kind].write(part.text)
    if printers["reasoning"].used:
        printers["reasoning"].end_line()
    if printers["answer"].used or not generation.tool_calls:
        printers["answer"].end_line()
    if generation.finish_reason == "length":
        count = len(generation.tokens)
        reason = "at --max-tokens" if count == max_tokens else "because the context is full"
        output.note(f"Stopped after {count:,} tokens, {reason}.")


def as_report(generation: Generation) -> dict[str, object]:
    with closing(generation):
        return {
            "text": str(generation),
            "reasoning": generation.reasoning,
            "tool_calls": generation.tool_calls,
            "finish_reason": generation.finish_reason,
            "prompt_tokens": generation.prompt_tokens,
            "answer_tokens": len(generation.tokens),
            "tokens_per_second": generation.tokens_per_second,
        }


def typed_messages() -> Iterator[str]:
    """A paste of several lines is one message. Ctrl-C drops what has been typed."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession("> ", output=create_output(sys.stderr))
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()


class Conversation:
    """Without a chat template it remembers nothing, and each line is a text of its own to continue."""

    def __init__(
        self, generate: Generate, max_tokens: int, remembers: bool, system: str | None, pictures: Sequence[object]
    ) -> None:
        self._generate, self._max_tokens, self._remembers = generate, max_tokens, remembers
        self._system, self._pictures = system, pictures
        self._messages: list[dict[str, Any]] = []

    def hold(self, lines: Iterable[str]) -> None:
        output.note(_HELP)
        for line in filter(None, map(str.strip, lines)):
            if line.lower() in ("/exit", "/quit", "/bye"):
                return
            try:
                self._take(line)
            except KeyboardInterrupt:
                print()
            except GgmlcError as error:
                output.error(str(error))

    def _take(self, line: str) -> None:
        match line.lower().split(maxsplit=1):
            case ["/new"]:
                self._messages = []
            case ["/help" | "/?"]:
                output.note(_HELP)
            case ["/system", *_] if not self._remembers:
                output.error("A system prompt needs a chat template, and this text is continued without one.")
            case ["/system", *_]:
                self._system = line[len("/system") :].strip()
                output.note("The system prompt is set." if self._system else "Your system prompt is removed.")
            case _ if _COMMAND.match(line):
                output.error(
                    f"{quoted(line, 40)} is not a command, and was not sent. The commands are /system, /new, /help and "
                    "/exit. To send it as a message, start it with two slashes."
                )
            case _:
                self._ask(line[1:] if line.startswith("/") and _COMMAND.match(line[1:]) else line)

    def _ask(self, text: str) -> None:
        if not self._remembers:
            show(self._generate(text, system=self._system, images=self._pictures), self._max_tokens)
            return
        asked = [*self._messages, {"role": "user", "content": text, "images": () if self._messages else self._pictures}]
        generation = self._generate(asked, system=self._system, truncate=True)
        if dropped := generation.dropped_messages:
            output.note(f"The context is full, so the model has forgotten the {dropped} oldest messages.")
        show(generation, self._max_tokens)
        self._messages = [*asked[dropped:], generation.message]
