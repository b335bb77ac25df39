"""A vocabulary's merges as ids, and the tables of OpenVINO's BPETokenizer op.

The op starts from the longest tokens that no merge makes, not from single symbols, and throws on a merge with a part
that is no token. So it gets only the single symbols and what the merges can build from them.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.strings import Strings
from ggmlc.tokenizer.lookup import Index, fingerprints, joined
from ggmlc.tokenizer.spelling import byte_tokens, from_byte_alphabet, with_bytes
from ggmlc.tokenizer.vocabulary import BytePairs, WholeWords


class MergeTables(NamedTuple):
    """The strings of all the tables share one buffer."""

    tokens: Strings  # by id, empty where the op must not see one, with one more empty token after the last
    lefts: Strings
    rights: Strings
    words: Strings  # the words that are looked up whole
    word_ids: NDArray[np.intp]


def merge_tables(tokens: Strings, model: BytePairs) -> MergeTables:
    if model.byte_level:
        texts = from_byte_alphabet(tokens)
        symbols = texts.sizes == 1
    else:
        texts, symbols = _characters(tokens)
    lefts, rights, results = merges = merge_ids(tokens, model.merges)
    while True:
        known = symbols.copy()
        known[results] = True
        if (possible := known[lefts] & known[rights]).all():
            break
        lefts, rights, results = merges = merges[:, possible]
    ends = np.where(known, texts.ends, texts.begins)
    table = Strings(texts.data, np.append(texts.begins, np.int32(0)), np.append(ends, np.int32(0)))
    word_ids = whole_word_ids(texts, model.whole_words)
    return MergeTables(table, texts.take(lefts), texts.take(rights), texts.take(word_ids), word_ids)


def _characters(tokens: Strings) -> tuple[Strings, NDArray[np.bool_]]:
    """The tokens, and which are single symbols. Byte tokens become bytes, for byte fallback."""
    tokens = tokens.packed()
    starts = np.append(0, np.cumsum(tokens.array >> 6 != 0b10, dtype=np.int32))
    symbols = starts[tokens.ends] - starts[tokens.begins] == 1
    characters = set(tokens.take(tokens.sizes == 1))
    fallbacks = {value: token for value, token in byte_tokens(tokens).items() if bytes([value]) not in characters}
    symbols[list(fallbacks.values())] = True
    return with_bytes(tokens, fallbacks), symbols


@lru_cache(maxsize=1)  # both forms of a saved tokenizer need them
def merge_ids(tokens: Strings, merges: Strings) -> NDArray[np.int32]:
    """Rows of left, right and merged ids, for the merges in which all three are tokens."""
    spaces = np.append(np.flatnonzero(merges.array == ord(" ")), len(merges.data) + 1).astype(np.int32)
    gaps = spaces[np.searchsorted(spaces, merges.begins + 1)]
    paired = gaps < merges.ends
    merges, gaps = merges.take(paired), gaps[paired]
    left = fingerprints(Strings(merges.data, merges.begins, gaps))
    right = fingerprints(Strings(merges.data, gaps + 1, merges.ends))
    index = Index(fingerprints(tokens))
    ids = np.stack([index.find(keys) for keys in (left, right, joined(left, gaps - merges.begins, right))])
    ids = ids[:, (ids >= 0).all(axis=0)]
    # A merge that is listed twice has its first rank in llama.cpp, and would have its last in the op.
    _, firsts = np.unique(ids[0].astype(np.int64) << 32 | ids[1], return_index=True)
    return ids[:, np.sort(firsts)]


def whole_word_ids(texts: Strings, which: WholeWords) -> NDArray[np.intp]:
    ids = np.flatnonzero(texts.sizes)
    if which is WholeWords.LINE_ENDS:
        ids = ids[texts.array[texts.begins[ids]] == ord("\n")]
        return np.array([token for token in ids if not texts[token].strip(b"\n")], np.intp)
    return ids if which is WholeWords.ALL else ids[:0]
