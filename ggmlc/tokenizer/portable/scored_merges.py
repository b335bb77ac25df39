"""SentencePiece's scores as a list of merges, since the library's BPE has no scores.

Among pairs of equal score, llama.cpp joins the leftmost. A list can say that only for runs of one character.
Nor can it join a character that is no token.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.errors import UnsupportedModelError
from ggmlc.support.strings import Strings
from ggmlc.tokenizer.lookup import Index, fingerprints

_MAX_SIZE = 1 << 27  # bytes of all the merges: thirty times Gemma's


def scored_merges(tokens: Strings, scores: NDArray[np.float32]) -> NDArray[np.int32]:
    """Rows of left, right and merged ids, for each way to cut a token into two tokens, the best first."""
    tokens = tokens.packed()
    owners = np.repeat(np.arange(len(tokens), dtype=np.int32), tokens.sizes)
    cuts = np.flatnonzero(tokens.array >> 6 != 0b10).astype(np.int32)
    cuts = cuts[cuts > tokens.begins[owners[cuts]]]
    index = Index(fingerprints(tokens))
    rights = index.find(fingerprints(Strings(tokens.data, cuts, tokens.ends[owners[cuts]])))
    cuts, rights = cuts[rights >= 0], rights[rights >= 0]
    lefts = index.find(fingerprints(Strings(tokens.data, tokens.begins[owners[cuts]], cuts)))
    lefts, rights, results = merges = np.stack([lefts, rights, owners[cuts]])[:, lefts >= 0]
    if tokens.sizes[results].sum() > _MAX_SIZE:
        raise UnsupportedModelError(
            "The vocabulary's tokens can be joined in too many ways for a tokenizer.json.",
            "Compile the model for cpu, gpu or npu.",
        )
    # A run grows from its left end if the longest left part goes first.
    return merges[:, np.lexsort((-tokens.sizes[lefts], -scores[results]))]


def has_ties(texts: Sequence[str], scores: NDArray[np.float32], merges: NDArray[np.int32]) -> bool:
    """Whether merges make two tokens of one score, other than runs of one character."""
    made = np.flatnonzero(np.bincount(merges[2]))
    _, levels, counts = np.unique(scores[made], return_inverse=True, return_counts=True)
    return any(len(set(texts[token])) > 1 for token in made[counts[levels] > 1].tolist())
