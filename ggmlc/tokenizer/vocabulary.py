"""Everything that decides how text becomes token ids and back, apart from any file format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.strings import Strings

MAX_TOKEN_SIZE = 4096  # in bytes
SPACE_MARK = "▁"
QUERY_FIELD, DOCUMENT_FIELD = "{query}", "{document}"


class Kind(IntEnum):
    TEXT = 0
    BYTE = 1  # spelt `<0xAB>`
    CONTROL = 2  # matched whole before anything else, and hidden in decoded text
    MARKER = 3  # matched whole before anything else, and shown
    UNUSED = 4  # decodes to nothing


class WholeWords(Enum):
    """The words that are looked up as they are, and merged only if that fails."""

    NONE = auto()
    ALL = auto()
    LINE_ENDS = auto()


@dataclass(frozen=True, eq=False)
class BytePairs:
    """Cuts text into words, then joins the neighbours in a word in the order of `merges`."""

    merges: Strings  # `LEFT RIGHT`, in the order of their buffer
    splits: tuple[str, ...]  # PCRE2 patterns; each in turn cuts every word before and after each match
    whole_words: WholeWords
    byte_level: bool  # tokens spell bytes in GPT-2's alphabet; otherwise they spell characters, as SentencePiece's do


@dataclass(frozen=True, eq=False)
class SentencePiece:
    """Joins the neighbours that make the token of highest score. A character without a token becomes its bytes."""

    scores: NDArray[np.float32]
    space_prefix: bool  # a space goes before the text, and after each special token that text follows


@dataclass(frozen=True, eq=False)
class Unigram:
    """Normalises the text, then takes the tokens whose scores have the largest sum."""

    scores: NDArray[np.float32]
    unknown: int
    space_prefix: bool
    squeezes_spaces: bool  # drops those at the ends of a text, and leaves one of each run
    character_map: bytes  # as SentencePiece compiles it


@dataclass(frozen=True, eq=False)
class WordPiece:
    """Cuts text at spaces and around punctuation, then takes the longest token at each place of a word."""

    unknown: int
    lowercases: bool
    strips_accents: bool


TokenModel = BytePairs | SentencePiece | Unigram | WordPiece


@dataclass(frozen=True, eq=False)
class Vocabulary:
    description: str
    tokens: Strings  # in the order of their buffer
    kinds: NDArray[np.uint8]
    model: TokenModel
    bos: int | None
    eos: int | None
    padding: int
    adds_bos: bool
    adds_eos: bool
    stop_tokens: tuple[int, ...]
    space_eaters: frozenset[int]  # the special tokens that swallow the white space after them
    chat_template: str | None
    generation: Mapping[str, object] = field(default_factory=dict)  # defaults for generation_config.json
    separators: tuple[int, ...] = ()  # what comes between the texts of a pair
    rank_template: str | None = None  # the prompt in which a decoder ranks. It has both fields above.
    text_limit: int | None = None  # the most tokens of a text, for a model that reads whole texts

    @property
    def opening(self) -> tuple[int, ...]:
        """What is put before a text."""
        return (self.bos,) if self.adds_bos and self.bos is not None else ()

    @property
    def closing(self) -> tuple[int, ...]:
        return (self.eos,) if self.adds_eos and self.eos is not None else ()

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def special_tokens(self) -> NDArray[np.intp]:
        """The ids of the tokens that are matched whole."""
        return np.flatnonzero(np.isin(self.kinds, (Kind.CONTROL, Kind.MARKER)) & (self.tokens.sizes > 0))
