"""The calibration text as tokens, in windows of one length."""

import tomllib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from itertools import cycle, islice

import numpy as np

from ggmlc.driver.user_text import UserText
from ggmlc.ir.node import Array
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.errors import GgmlcError

MOST_TOKENS = 8192  # both time and memory grow with it
_WINDOW = 256
_MOST_PIECES = 32  # of a user's text, which hold several times the tokens that are needed
_ROLES = ("user", "assistant")


def default_documents(tokenizer: Tokenizer, template_runs: bool) -> list[list[int]]:
    texts = tomllib.loads(files(__package__).joinpath("default.toml").read_text(encoding="utf-8"))
    chats = [_chat(tokenizer, turns, template_runs) for turns in texts["chats"]]
    return [*map(tokenizer.encode, texts["texts"]), *chats]


def user_documents(tokenizer: Tokenizer, text: UserText) -> list[list[int]]:
    """Passages from all over a long file."""
    return list(map(tokenizer.encode, islice(text.pieces(), 0, None, -(-text.piece_count // _MOST_PIECES))))


def windows(documents: Iterable[Sequence[int]], context: int, most_tokens: int) -> Array:
    """[windows, tokens], spread evenly over the documents if those are too long.

    Each window starts with the first token of its document, such as BOS. Models keep huge activations there, on which
    all later attention depends.
    """
    documents = list(filter(None, documents))
    tokens = np.concatenate(documents)
    firsts = np.concatenate([np.full(len(document), document[0]) for document in documents])
    length = min(_WINDOW, context, len(tokens))
    count = max(min(len(tokens), most_tokens) // length, 1)
    starts = np.linspace(0, len(tokens) - length, count, dtype=int)
    chosen = tokens[starts[:, None] + np.arange(length)]
    chosen[:, 0] = firsts[starts]
    return chosen


def _chat(tokenizer: Tokenizer, turns: Sequence[str], template_runs: bool) -> list[int]:
    messages = [{"role": role, "content": turn} for role, turn in zip(cycle(_ROLES), turns, strict=False)]
    if template_runs and tokenizer.has_chat_template:
        try:
            return tokenizer.encode_chat(messages)
        except GgmlcError:  # a template may refuse a chat that ends with the assistant
            pass
    return tokenizer.encode("\n\n".join(f"{message['role'].title()}: {message['content']}" for message in messages))
