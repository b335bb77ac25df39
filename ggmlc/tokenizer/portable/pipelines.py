"""For each kind of tokenizer, the library's steps that give llama.cpp's ids."""

import re
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.errors import UnsupportedModelError
from ggmlc.tokenizer.character_maps import checked_map, folding_map, replacement
from ggmlc.tokenizer.merges import merge_ids, whole_word_ids
from ggmlc.tokenizer.portable.components import (
    Component,
    added_token,
    byte_level,
    map_characters,
    replace,
    replace_matches,
    split,
)
from ggmlc.tokenizer.portable.scored_merges import has_ties, scored_merges
from ggmlc.tokenizer.specials import longest_of
from ggmlc.tokenizer.spelling import BYTE_NAMES, from_byte_alphabet
from ggmlc.tokenizer.vocabulary import (
    SPACE_MARK,
    BytePairs,
    Kind,
    SentencePiece,
    Unigram,
    Vocabulary,
    WholeWords,
    WordPiece,
)
from ggmlc.tokenizer.word_pieces import WORD_START, dropped_characters

_MARK_SPACES = replace(" ", SPACE_MARK)
_NO_LIMIT = 1 << 30
_POINTS, _FIRST_SURROGATE = range(sys.maxunicode + 1), 0xD800

# How the split rules take long runs of white space in PCRE2, and how the library can: it has no (*SKIP), and its stack
# holds a million steps back. PCRE2 in turn gives up on a long lazy match.
_IDIOMS = {
    r"+(?!\P{White_Space})": r"+?(?=\p{White_Space}\P{White_Space}|\z)",
    r"++(*SKIP)\z": r"+\z",
}

# The library maps a short grapheme as a whole, by its first character, and so would lose the marks after a letter.
# A control character ends a grapheme. One at the very start would crash the releases before 1.0.
_BREAK = "\x01"
_BREAK_GRAPHEMES = replace_matches(r"(?!\A)(?=[^\x00-\x09\x0b-\x7f])", _BREAK)


@dataclass(frozen=True)
class Pipeline:
    model: Component
    normalizers: Sequence[Component] = ()
    splits: Sequence[Component] = ()
    decoders: Sequence[Component] = ()
    added: Sequence[Component] = ()  # beside the special tokens, or in their place
    exact: bool = True


class Pipelines:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.texts = vocabulary.tokens.decoded()

    @cached_property
    def specials(self) -> dict[str, int]:
        return {self.texts[token]: token for token in self._vocabulary.special_tokens.tolist() if self.texts[token]}

    def pipeline(self) -> Pipeline:
        match model := self._vocabulary.model:
            case BytePairs():
                return self._byte_pairs(model) if model.byte_level else self._character_pairs(model)
            case SentencePiece():
                return self._sentence_piece(model)
            case Unigram():
                return self._unigram(model)
            case WordPiece():
                return self._word_piece(model)

    def _byte_pairs(self, model: BytePairs) -> Pipeline:
        spelt = from_byte_alphabet(self._vocabulary.tokens)
        # The library would read a token outside the alphabet as its own bytes, which llama.cpp never does.
        bpe = self._bpe(self._ids(spelt.sizes > 0), merge_ids(self._vocabulary.tokens, model.merges))
        splits = _splits(model)
        if lost := _characters_without_first_byte(set(spelt.array[spelt.begins[spelt.sizes == 1]].tolist())):
            splits.append(split(f"[{lost}]", "MergedWithNext"))  # or the neighbours of a dropped byte would merge
        whole = model.whole_words is WholeWords.ALL
        return Pipeline(bpe | {"ignore_merges": whole}, splits=[*splits, byte_level()], decoders=[byte_level()])

    def _character_pairs(self, model: BytePairs) -> Pipeline:
        ids = self._ids()
        bpe = self._bpe(ids, merge_ids(self._vocabulary.tokens, model.merges)) | _byte_fallback(ids)
        whole = whole_word_ids(self._vocabulary.tokens, model.whole_words).tolist()  # these are runs of line ends
        runs = {self.texts[token]: token for token in whole if self.texts[token] not in self.specials}
        normalizers = [_MARK_SPACES]
        if runs:  # no space is left by now, so one can mark the runs that are tokens, and longer runs do not match
            lengths = "|".join(rf"\n{{{len(run)}}}" for run in runs)
            normalizers.append(replace_matches(rf"(?=\n)(?<!\n)(?=(?:{lengths})(?!\n))", " "))
        added = [added_token(token, text, normalized=True) for text, token in runs.items()]
        return Pipeline(bpe, normalizers, _splits(model), _decoders(prefixed=False), added)

    def _sentence_piece(self, model: SentencePiece) -> Pipeline:
        vocabulary, ids = self._vocabulary, self._ids()
        merges = scored_merges(vocabulary.tokens, model.scores)
        made = vocabulary.kinds[merges[2]]
        bpe = self._bpe(ids, merges[:, made != Kind.BYTE]) | _byte_fallback(ids)
        characters = set("".join(compress(self.texts, (vocabulary.kinds == Kind.TEXT).tolist())))
        exact = characters <= ids.keys() and not has_ties(self.texts, model.scores, merges[:, made == Kind.TEXT])
        normalizers, added = [{"type": "Prepend", "prepend": SPACE_MARK}] if model.space_prefix else [], []
        eaters = {text: token for text, token in self.specials.items() if token in vocabulary.space_eaters}
        if eaters and model.space_prefix:  # the library's `rstrip` would also swallow the white space outside ASCII
            eater, spaces = f"(?>{longest_of(eaters)})", r"[\t-\r ]"
            normalizers = [
                replace_matches(rf"{eater}\K{spaces}*+(?!{eater}|\z)", SPACE_MARK),
                replace_matches(rf"{eater}\K{spaces}+", ""),
                replace_matches(rf"\A(?!{eater}|\z)", SPACE_MARK),
            ]
            added = [
                added_token(token, text, special=bool(vocabulary.kinds[token] == Kind.CONTROL), normalized=True)
                for text, token in eaters.items()
            ]
        return Pipeline(bpe, [*normalizers, _MARK_SPACES], (), _decoders(model.space_prefix), added, exact)

    def _unigram(self, model: Unigram) -> Pipeline:
        """A token's id is its place in the list, so one that no text may produce gets a name with a space in it."""
        ordinary = self._vocabulary.kinds == Kind.TEXT
        ids = self._ids(ordinary)
        names = [text if ids.get(text) == token else f"<unused {token}>" for token, text in enumerate(self.texts)]
        pieces = list(zip(names, np.where(ordinary, model.scores, 0).tolist(), strict=True))
        normalizers = _map_as_sentence_piece(checked_map(model.character_map))
        if model.squeezes_spaces:
            normalizers += [replace_matches(" {2,}", " "), replace_matches(r"\A | \z", "")]
        if model.space_prefix:
            normalizers.append(replace_matches(r"\A(?= *[^ ])", " "))
        # The list has the special tokens too, and mapping characters can make their spelling of an ordinary text.
        spellings = " ".join(ids.keys() - self.specials.keys())
        cuts = "|".join(_cut_inside(text, spellings) for text in self.specials if len(text) > 1)
        return Pipeline(
            {"type": "Unigram", "unk_id": model.unknown, "vocab": pieces, "byte_fallback": False},
            [*normalizers, _MARK_SPACES],
            [split(cuts, "MergedWithPrevious")] if cuts else [],
            _decoders(model.space_prefix),
        )

    def _word_piece(self, model: WordPiece) -> Pipeline:
        """The pieces keep the file's spelling, which marks those that start a word."""
        unknown = self.texts[model.unknown]
        settings = {"unk_token": unknown, "continuing_subword_prefix": "", "max_input_chars_per_word": _NO_LIMIT}
        normalizers = [
            _BREAK_GRAPHEMES,
            map_characters(folding_map(model.lowercases, model.strips_accents)),
            replace_matches(dropped_characters(model), ""),
            replace_matches(WORD_START, f" {SPACE_MARK}"),
        ]
        pieces = {"type": "WordPiece", **settings, "vocab": self._ids() | {unknown: model.unknown}}
        return Pipeline(pieces, normalizers, [{"type": "WhitespaceSplit"}], _decoders(prefixed=True))

    def _ids(self, usable: NDArray[np.bool_] | None = None) -> dict[str, int]:
        """The library takes a special token's id from here, whatever the list of added tokens says."""
        ids = dict(zip(self.texts, range(len(self.texts)), strict=True))
        for token in [] if usable is None else np.flatnonzero(~usable).tolist():
            ids.pop(self.texts[token], None)
        ids.pop("", None)
        return ids | self.specials

    def _bpe(self, ids: dict[str, int], merges: NDArray[np.int32]) -> Component:
        listed = np.fromiter(map(ids.__contains__, self.texts), np.bool_, len(self.texts))
        lefts, rights = np.array(self.texts, object)[merges[:2, listed[merges].all(axis=0)]].tolist()
        return {"type": "BPE", "vocab": ids, "merges": list(zip(lefts, rights, strict=True))}


def _splits(model: BytePairs) -> list[Component]:
    patterns = model.splits
    for idiom, equivalent in _IDIOMS.items():
        patterns = tuple(pattern.replace(idiom, equivalent) for pattern in patterns)
    return list(map(split, patterns))


def _decoders(prefixed: bool) -> list[Component]:
    steps = [replace(SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return [*steps, {"type": "Strip", "content": " ", "start": 1, "stop": 0}] if prefixed else steps


def _byte_fallback(ids: dict[str, int]) -> Component:
    """The library takes a token for every byte, or for none. An ASCII character may stand in for its byte."""
    missing = [value for value, name in enumerate(BYTE_NAMES) if name.decode() not in ids]
    if len(missing) < len(BYTE_NAMES) and any(value >= 0x80 or chr(value) not in ids for value in missing):
        raise UnsupportedModelError(
            "The vocabulary has tokens for only some bytes, which a tokenizer.json cannot say.",
            "Compile the model for cpu, gpu or npu.",
        )
    return {"byte_fallback": len(missing) < len(BYTE_NAMES)}


def _characters_without_first_byte(present: set[int]) -> str:
    """The inside of a character class. UTF-8 keeps the order of characters, so each first byte has a range of them."""

    def first_byte(point: int) -> int:
        return chr(point).encode(errors="surrogatepass")[0]

    ranges = []
    for byte in sorted({*range(0x100)} - present):
        start, stop = (search(_POINTS, byte, key=first_byte) for search in (bisect_left, bisect_right))
        stop = _FIRST_SURROGATE if start < _FIRST_SURROGATE < stop else stop
        ranges += [rf"\x{{{start:X}}}-\x{{{stop - 1:X}}}"] if start < stop else []
    return "".join(ranges)


def _map_as_sentence_piece(table: bytes) -> list[Component]:
    """SentencePiece's usual maps drop control characters, and their keys of several characters are compositions."""
    if replacement(table, _BREAK) != "":
        return [map_characters(table)]
    composes = replacement(table, "e\N{COMBINING ACUTE ACCENT}") is not None
    return [_BREAK_GRAPHEMES, map_characters(table), *([{"type": "NFC"}] if composes else [])]


def _cut_inside(text: str, spellings: str) -> str:
    """A pattern that ends inside `text`, if it can between two characters that no other token has side by side."""
    at = next((at for at in range(1, len(text)) if text[at - 1 : at + 1] not in spellings), 1)
    return f"{re.escape(text[:at])}(?={re.escape(text[at:])})"
