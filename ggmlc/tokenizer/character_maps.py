"""SentencePiece's compiled map from characters to their replacements, which both saved tokenizers apply.

It is the size of a trie, the trie as 32-bit units, and the replacements, each ended by a zero. A node's unit has the
byte that leads to it, a flag if a key ends there, and its place XOR its base. Its children lie at that base XOR their
bytes. Where a key ends, the unit at the base holds the offset of the replacement.
"""

import unicodedata
from collections.abc import Mapping
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.errors import DamagedModelError

_BLOCK = 256  # units
_ENDS_KEY, _LONG_OFFSET, _IS_VALUE = 1 << 8, 1 << 9, 1 << 31
_OFFSET_SHIFT = 10
_LAST_CHANGING = 0x2FA1D  # no later character has a decomposition or a lower case


@cache
def folding_map(lowercases: bool, strips_accents: bool) -> bytes:
    """As llama.cpp folds text for WordPiece. A character becomes the first of its decomposition, even in Hangul."""
    originals = folded = [chr(point) for point in range(1, _LAST_CHANGING + 1)]
    if strips_accents:
        folded = [unicodedata.normalize("NFD", character)[0] for character in folded]
    if lowercases:
        folded = [character.lower()[0] for character in folded]
    return compiled_map({old: new for old, new in zip(originals, folded, strict=True) if old != new})


def compiled_map(replacements: Mapping[str, str]) -> bytes:
    """For keys of one character, so that none begins another. Each inner node gets a block of its own."""
    keys = {old.encode(): new.encode() + b"\0" for old, new in replacements.items()}
    stems = sorted({b"", *(key[:size] for key in keys for size in range(len(key)))})
    bases = {stem: _BLOCK * (1 + index) for index, stem in enumerate(stems)}
    texts = sorted({b"\0", *keys.values()})
    first_value = _BLOCK * (1 + len(stems))
    values = {text: first_value + index for index, text in enumerate(texts)}

    units = np.full(first_value + len(texts) + -len(texts) % _BLOCK, _IS_VALUE, "<u4")  # which matches no byte
    units[0] = bases[b""] << _OFFSET_SHIFT
    units[first_value : first_value + len(texts)] |= np.cumsum([0, *map(len, texts[:-1])], dtype="<u4")
    for node in [*stems[1:], *keys]:
        place = bases[node[:-1]] ^ node[-1]
        base, flag = (values[keys[node]], _ENDS_KEY) if node in keys else (bases[node], 0)
        units[place] = (place ^ base) << _OFFSET_SHIFT | flag | node[-1]
    return units.nbytes.to_bytes(4, "little") + units.tobytes() + b"".join(texts)


def replacement(table: bytes, key: str) -> str | None:
    """What a sound map puts in place of exactly this text."""
    size = int.from_bytes(table[:4], "little")
    units = np.frombuffer(table, "<u4", size // 4, 4).astype(np.int64)
    place = 0
    for byte in key.encode():
        place ^= int(_offsets(units[place])) ^ byte
        if units[place] & (_IS_VALUE | 0xFF) != byte:
            return None
    if not units[place] & _ENDS_KEY:
        return None
    start = 4 + size + units[place ^ _offsets(units[place])] % _IS_VALUE
    return table[start : table.index(0, start)].decode(errors="replace")


def _offsets(units: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(units >> _OFFSET_SHIFT << np.where(units & _LONG_OFFSET, 8, 0))


def checked_map(data: bytes) -> bytes:
    """A file's own map, or one that changes nothing. SentencePiece would follow a bad one out of its memory."""
    if not data:
        return compiled_map({})
    size = int.from_bytes(data[:4], "little")
    if size and size % (4 * _BLOCK) == 0 and 4 + size < len(data) and data.endswith(b"\0"):
        units = np.frombuffer(data, "<u4", size // 4, 4).astype(np.int64)
        nodes = np.union1d(np.flatnonzero(units < _IS_VALUE), 0)
        if (bases := nodes ^ _offsets(units[nodes])).max() < len(units):
            values = units[bases[units[nodes] & _ENDS_KEY > 0]] % _IS_VALUE
            if (values < len(data) - 4 - size).all():
                return data
    raise DamagedModelError("The tokenizer's map of characters is damaged.")
