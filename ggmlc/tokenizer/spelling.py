"""From the way a vocabulary spells its tokens to the bytes that they stand for."""

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.strings import Strings
from ggmlc.tokenizer.vocabulary import SPACE_MARK, BytePairs, Kind, Vocabulary

BYTE_NAMES = [b"<0x%02X>" % value for value in range(256)]


def _byte_values() -> NDArray[np.int16]:
    """The byte that each code point stands for in GPT-2's alphabet. Printable bytes stand for themselves."""
    visible = np.r_[0x21:0x7F, 0xA1:0xAD, 0xAE:0x100]
    values = np.full(0x800, -1, np.int16)
    values[visible] = visible
    values[256 : 512 - len(visible)] = np.flatnonzero(values[:256] < 0)
    return values


def from_byte_alphabet(tokens: Strings) -> Strings:
    """A token with a character outside the alphabet, which no text can produce, becomes empty."""
    tokens = tokens.packed()
    data = tokens.array
    leads = np.flatnonzero((data[:-1] >> 5 == 0b110) & (data[1:] >> 6 == 0b10))
    points = np.where(data < 0x80, data, 0).astype(np.int16)
    points[leads] = (data[leads] & 0x1F).astype(np.int16) << 6 | data[leads + 1] & 0x3F
    values = _byte_values()[points]
    values[leads + 1] = 0
    foreign = np.searchsorted(tokens.ends, np.flatnonzero(values < 0), side="right")
    result = _without(tokens, values.astype(np.uint8), leads + 1)
    result.ends[foreign] = result.begins[foreign]
    return result


def space_marks(tokens: Strings) -> NDArray[np.intp]:
    """Where in the buffer the mark for a space begins."""
    data, (first, second, third) = tokens.array, SPACE_MARK.encode()
    return np.flatnonzero((data[:-2] == first) & (data[1:-1] == second) & (data[2:] == third))


def _with_spaces(tokens: Strings) -> Strings:
    tokens = tokens.packed()
    data = tokens.array.copy()
    marks = space_marks(tokens)
    data[marks] = ord(" ")
    return _without(tokens, data, np.column_stack([marks + 1, marks + 2]).ravel())


def _without(layout: Strings, data: NDArray[np.uint8], dropped: NDArray[np.intp]) -> Strings:
    """The strings that `layout` marks out in `data`, less the bytes at the ascending positions `dropped`."""
    begins, ends = (edges - np.searchsorted(dropped, edges).astype(np.int32) for edges in (layout.begins, layout.ends))
    return Strings(np.delete(data, dropped).tobytes(), begins, ends)


def byte_tokens(tokens: Strings) -> dict[int, int]:
    """For each byte, the id of its token, such as `<0xAB>`."""
    ids = np.flatnonzero(tokens.sizes == len(BYTE_NAMES[0]))
    ids = ids[tokens.array[tokens.begins[ids]] == ord("<")]
    found = dict(zip(tokens.take(ids), ids.tolist(), strict=True))
    return {value: found[name] for value, name in enumerate(BYTE_NAMES) if name in found}


def with_bytes(texts: Strings, ids: dict[int, int]) -> Strings:
    """`texts`, with each byte token replaced by the byte itself."""
    return texts.replace(np.array(list(ids.values()), np.intp), Strings.of(bytes([value]) for value in ids))


def decoded_texts(vocabulary: Vocabulary) -> Strings:
    """What each token adds to decoded text."""
    tokens, model, kinds = vocabulary.tokens, vocabulary.model, vocabulary.kinds
    texts = from_byte_alphabet(tokens) if isinstance(model, BytePairs) and model.byte_level else _with_spaces(tokens)
    texts = with_bytes(texts, {value: at for value, at in byte_tokens(tokens).items() if kinds[at] == Kind.BYTE})
    literal = texts.sizes == 0
    literal[vocabulary.special_tokens] = True
    texts = texts.replace(literal, tokens.take(literal).packed())
    return Strings(texts.data, texts.begins, np.where(kinds == Kind.UNUSED, texts.begins, texts.ends))
