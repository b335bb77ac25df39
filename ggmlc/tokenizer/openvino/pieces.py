"""The model of OpenVINO's SentencepieceTokenizer op: a serialised `sentencepiece.ModelProto`.

A list of merges cannot stand in for it, because tokens of equal score are joined from left to right.
"""

import numpy as np
from numpy.typing import NDArray

from ggmlc.formats.protobuf import DELIMITED, FIXED32, bytes_field, key, number_field
from ggmlc.support.strings import Strings
from ggmlc.tokenizer.lookup import Index, fingerprints
from ggmlc.tokenizer.spelling import BYTE_NAMES, byte_tokens, space_marks
from ggmlc.tokenizer.vocabulary import SPACE_MARK, Kind, SentencePiece, Unigram, Vocabulary

# Protobuf field numbers and enum values.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_UNKNOWN, _BYTE = 2, 6
_MODEL_TYPE, _BYTE_FALLBACK, _UNIGRAM, _BPE = 3, 35, 1, 2
_SPACE_PREFIX, _SQUEEZE_SPACES = 3, 4

# The library adds scores in float32, and llama.cpp exactly. With these, a word's sum is exact, and ties break alike.
_SCORE_STEP = np.float32(2**-15)
_UNKNOWN_NAME = b"<no token>"  # a piece cannot have a bare space, so this is no other piece
_PIECE_HEAD = np.dtype(
    [("tag", "u1"), ("size", "<u2"), ("score_tag", "u1"), ("score", "<f4"), ("text_tag", "u1"), ("text_size", "<u2")]
)


def piece_model(vocabulary: Vocabulary, model: SentencePiece | Unigram) -> tuple[bytes, NDArray[np.int32]]:
    """The model, and the token id of each of its pieces: the size of the vocabulary where there is none.

    The library insists on an unknown piece, on distinct and non-empty texts, and on 256 byte pieces or none. Files do
    not promise that, so the pieces have numbers of their own.
    """
    tokens, size = vocabulary.tokens.packed(), vocabulary.size
    keys, scores = fingerprints(tokens), model.scores
    usable = (tokens.sizes > 0) & (Index(keys).find(keys) == np.arange(size))
    usable[np.searchsorted(tokens.ends, np.flatnonzero(np.isin(tokens.array, (0, ord(" ")))), side="right")] = False
    if isinstance(model, Unigram):
        usable &= vocabulary.kinds == Kind.TEXT
        scores = np.round(scores / _SCORE_STEP) * _SCORE_STEP
        reserved, trainer = [(_UNKNOWN_NAME, _UNKNOWN, model.unknown)], number_field(_MODEL_TYPE, _UNIGRAM)
    else:
        bytes_ids = byte_tokens(tokens)
        usable[list(bytes_ids.values())] = False
        reserved = [(_UNKNOWN_NAME, _UNKNOWN, size)]
        reserved += [(name, _BYTE, bytes_ids.get(value, size)) for value, name in enumerate(BYTE_NAMES)]
        trainer = number_field(_MODEL_TYPE, _BPE) + number_field(_BYTE_FALLBACK, True)
    proto = (
        *(bytes_field(_PIECES, bytes_field(_TEXT, text) + number_field(_TYPE, kind)) for text, kind, _ in reserved),
        _ordinary_pieces(tokens.take(usable).packed(), scores[usable]),
        bytes_field(_TRAINER, trainer),
        bytes_field(_NORMALIZER, number_field(_SPACE_PREFIX, False) + number_field(_SQUEEZE_SPACES, False)),
    )
    return b"".join(proto), np.r_[[token for _, _, token in reserved], np.flatnonzero(usable)].astype(np.int32)


def harmless_split(tokens: Strings) -> str:
    """A pattern that cuts text only where no token could join it. The op is slower than linear on one long word."""
    tokens = tokens.packed()
    marks = space_marks(tokens)
    joinable = set(tokens.array[marks[~np.isin(marks, tokens.begins)] - 1].tolist())
    apart = "".join(rf"\x{value:02x}" for value in sorted({*range(0x80)} - joinable | {0}))  # no piece has a zero
    return rf"(?s).+?(?:[{apart}](?={SPACE_MARK})|\z)"


def _ordinary_pieces(texts: Strings, scores: NDArray[np.float32]) -> bytes:
    """Serialises all pieces with numpy. Every length is a two-byte varint, so each text has a head of fixed size."""
    heads = np.empty(len(texts), _PIECE_HEAD)
    heads["tag"], heads["score_tag"], heads["text_tag"] = (
        key(_PIECES, DELIMITED),
        key(_SCORE, FIXED32),
        key(_TEXT, DELIMITED),
    )
    heads["score"] = scores
    for name, sizes in (("size", texts.sizes + _PIECE_HEAD.itemsize - 3), ("text_size", texts.sizes)):
        heads[name] = sizes >> 7 << 8 | 0x80 | sizes & 0x7F
    runs = np.column_stack([np.full(len(texts), _PIECE_HEAD.itemsize), texts.sizes]).ravel()
    in_head = np.repeat(np.tile([True, False], len(texts)), runs)
    proto = np.empty(len(in_head), np.uint8)
    proto[in_head], proto[~in_head] = heads.view(np.uint8), texts.array
    return proto.tobytes()
