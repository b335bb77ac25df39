"""What a language model of dynamic shapes is given for each step of a text, which may have pictures in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from ggmlc.ir.graph import IDS, POSITIONS, PRESENT
from ggmlc.ir.node import Array
from ggmlc.ir.vision import TEXT_EMBEDDINGS, TOKEN_TYPES, VECTORS, Vision

Execute = Callable[[str, Mapping[str, Array]], Array]  # runs a graph of one result, by its name
Feeds = Callable[[Sequence[int], Sequence[int]], Mapping[str, Array]]  # is given a step's tokens, and the earlier ones


class PictureToken(int):
    """The marker's id, with the vector that takes its place. It equals only itself, so no cache confuses pictures."""

    vector: Array
    place: tuple[int, int]  # its row and column in the picture
    advance: int  # how far the text's position moves after it, where positions have several axes

    def __new__(cls, marker: int, vector: Array, place: tuple[int, int], advance: int) -> Self:
        token = super().__new__(cls, marker)
        token.vector, token.place, token.advance = vector, place, advance
        return token

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__


def text_feeds(tokens: Sequence[int], earlier: Sequence[int]) -> dict[str, Array]:
    """For `tokens`, which follow the `earlier` ones."""
    end = len(earlier) + len(tokens)
    positions = np.arange(len(earlier), end, dtype=np.int64)[None]
    return {IDS: np.array([tokens], np.int64), PRESENT: np.ones((1, end), np.int64), POSITIONS: positions}


def seeing_feeds(vision: Vision, execute: Execute, tokens: Sequence[int], earlier: Sequence[int]) -> dict[str, Array]:
    feeds = text_feeds(tokens, earlier)
    vectors = np.array(execute(TEXT_EMBEDDINGS, {IDS: feeds.pop(IDS)}))
    types, places = np.zeros((1, len(tokens)), np.int64), np.zeros((3, 1, len(tokens)), np.int64)
    for index, token in enumerate(tokens):
        if isinstance(token, PictureToken):
            vectors[0, index], types[0, index], places[1:, 0, index] = token.vector, 1, token.place
    if rows := vision.position_rows:
        starts = np.cumsum([sum(map(_advance, earlier)), *map(_advance, tokens[:-1])])
        feeds[POSITIONS] = np.concatenate([feeds[POSITIONS][None], starts + places])[-rows:]
    return feeds | {VECTORS: vectors, TOKEN_TYPES: types}


def _advance(token: int) -> int:
    return token.advance if isinstance(token, PictureToken) else 1
