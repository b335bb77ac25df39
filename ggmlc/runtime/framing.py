"""The tokens that a model reads to embed a text or to rank it for a query, and the form of its vectors."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ggmlc.artifact.manifest import Pooled
from ggmlc.ir.node import Array
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.errors import GgmlcError
from ggmlc.tokenizer.vocabulary import DOCUMENT_FIELD, QUERY_FIELD

_FIELD = re.compile(f"{re.escape(QUERY_FIELD)}|{re.escape(DOCUMENT_FIELD)}")


class Framed(NamedTuple):
    texts: list[list[int]]
    before: int  # how many tokens of each come before the text itself
    after: int

    def truncated(self, limit: int) -> list[list[int]]:
        """Each text loses its own end, and keeps the tokens around it."""
        kept = limit - self.after
        return [ids if len(ids) <= limit else ids[:kept] + ids[len(ids) - self.after :] for ids in self.texts]


def checked_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes):
        raise GgmlcError("The texts are one string.", "Give a list of texts, even for one.")
    listed = list(texts)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise GgmlcError(f"Text {index} is of the type {type(text).__name__}.", "Give each text as a string.")
    return listed


def framed(tokenizer: Tokenizer, pooled: Pooled, texts: Sequence[str], query: str | None = None) -> Framed:
    if query is not None and pooled.template:
        # A prompt is split into tokens as a whole, because a token may span the edge of a field.
        before, _, after = pooled.template.partition(DOCUMENT_FIELD)
        prompts = [filled(before, query), filled(after, query), *(filled(pooled.template, query, t) for t in texts)]
        head, tail, *whole = tokenizer.encode_each(prompts)
        return Framed(whole, len(head), len(tail))
    head = [*pooled.opening, *([] if query is None else [*tokenizer.encode(query, whole=False), *pooled.separators])]
    whole = [[*head, *ids, *pooled.closing] for ids in tokenizer.encode_each(texts)]
    return Framed(whole, len(head), len(pooled.closing))


def unit_vectors(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny))


def filled(template: str, query: str, text: str = "") -> str:
    """A field's name in the query or the text stays as it is."""
    return _FIELD.sub(lambda field: query if field[0] == QUERY_FIELD else text, template)
