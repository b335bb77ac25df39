"""Splits the text of a reply, as it arrives, into reasoning, answer and tool calls."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple

from ggmlc.runtime.chat import calls
from ggmlc.runtime.chat.calls import ToolCall, parse_calls
from ggmlc.runtime.chat.messages import Tool
from ggmlc.runtime.chat.scanner import Scanner

# What opens reasoning, and what closes it.
_THOUGHTS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
_CHANNELS_FOLLOW = "<|start|>assistant"  # gpt-oss
_CHANNEL, _BODY, _END = "<|channel|>", "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"\bto=functions\.([\w.-]+)")
# A vocabulary may have these as control tokens, which decoding hides.
REASONING_MARKERS = ("<|channel>", *_THOUGHTS, *_THOUGHTS.values())


class Piece(NamedTuple):
    kind: Literal["reasoning", "answer"]
    text: str


type Part = Piece | ToolCall


def without_reasoning(prompt: str) -> str:
    """The prompt, continued to where the answer itself starts."""
    if prompt.endswith(_CHANNELS_FOLLOW):
        return f"{prompt}{_CHANNEL}final{_BODY}"
    return f"{prompt}\n{_THOUGHTS[opener]}\n\n" if (opener := _open_thought(prompt)) else prompt


def plain_reply(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[Part]:
    return (Piece("answer", text) for text in Scanner(pieces).until(*stops))


def forced_call(pieces: Iterable[str], tools: Sequence[Tool]) -> Iterator[Part]:
    yield from _calls("".join(pieces), tools)


def chat_reply(pieces: Iterable[str], prompt: str, tools: Sequence[Tool], stops: Sequence[str]) -> Iterator[Part]:
    """It ends at a stop string in the answer, with the remaining pieces unread."""
    if prompt.endswith(_CHANNELS_FOLLOW):
        return _channels(Scanner(pieces), tools, stops)
    return _tagged(Scanner(pieces), _open_thought(prompt), tools, stops)


def _open_thought(prompt: str) -> str | None:
    return next(filter(prompt[-100:].rstrip().endswith, _THOUGHTS), None)


def _tagged(reply: Scanner, opener: str | None, tools: Sequence[Tool], stops: Sequence[str]) -> Iterator[Part]:
    space = reply.space()
    if opener := reply.sees(*_THOUGHTS) or opener:
        reply.skip(opener)
        reply.space()
        yield from (Piece("reasoning", text) for text in _trimmed(reply.until(_THOUGHTS[opener])))
        reply.space()
        space = ""
    if tools and reply.sees("{"):  # Llama 3 marks a call in no other way
        parts = list(_calls(reply.rest(), tools))
        if isinstance(first := parts[0], Piece):
            parts = list(plain_reply([space, first.text], stops))
        yield from parts
        return
    answer = Scanner(chain([space], reply.until()))
    text = answer.until(*stops, *(calls.OPENERS if tools else ()))
    yield from (Piece("answer", each) for each in (_trimmed(text) if tools else text))
    if answer.found and answer.found not in stops:
        yield from _calls(answer.found + answer.rest(), tools)


def _channels(reply: Scanner, tools: Sequence[Tool], stops: Sequence[str]) -> Iterator[Part]:
    """Each of gpt-oss's messages has a header, which names its channel and any function that it is for."""
    last = None
    while header := "".join(reply.until(_BODY)) + (reply.found or ""):
        if not reply.found:
            yield from () if _CHANNEL in header or "<|start|>" in header else plain_reply([header], stops)
        elif tools and (recipient := _RECIPIENT.search(header)):
            yield from _calls(f"{recipient[1]}[ARGS]{''.join(reply.until(_END))}", tools)
        else:
            kind: Literal["reasoning", "answer"] = "reasoning" if f"{_CHANNEL}analysis" in header else "answer"
            yield from [Piece(kind, "\n\n")] * (kind == last)
            yield from (Piece(kind, text) for text in reply.until(_END, *(stops if kind == "answer" else ())))
            if reply.found != _END:
                return
            last = kind


def _calls(text: str, tools: Sequence[Tool]) -> Iterator[Part]:
    found, rest = parse_calls(text, tools)
    yield from found
    if rest:
        yield Piece("answer", rest)


def _trimmed(pieces: Iterable[str]) -> Iterator[str]:
    """Without the white space at their end."""
    space = ""
    for piece in pieces:
        if text := piece.rstrip():
            yield space + text
            space = ""
        space += piece[len(text) :]
