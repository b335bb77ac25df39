"""Finds strings among strings by 64-bit fingerprints, many times faster than a dict at the size of a vocabulary."""

from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.strings import Strings
from ggmlc.tokenizer.vocabulary import MAX_TOKEN_SIZE

Fingerprints = NDArray[np.uint64]

_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2**64
_CHUNK_SIZE = 1 << 16


@cache
def _powers(exponent: int) -> Fingerprints:
    """The powers of `BASE ** exponent`, from the first on."""
    factors = np.full(_CHUNK_SIZE + 2 * MAX_TOKEN_SIZE, pow(_BASE, exponent, 1 << 64), np.uint64)
    return np.cumprod(factors, dtype=np.uint64)


def fingerprints(strings: Strings) -> Fingerprints:
    """The sum of `(byte + 1) * BASE ** (position + 1)` for each string. They must be in the order of their buffer."""
    result = np.empty(len(strings), np.uint64)
    cuts = np.searchsorted(strings.begins, np.arange(0, len(strings.data) + 1 + _CHUNK_SIZE, _CHUNK_SIZE))
    for first, last in pairwise(dict.fromkeys(cuts.tolist())):
        chunk = strings.take(slice(first, last))
        start, stop = chunk.begins[0], chunk.ends[-1]
        sums = np.zeros(stop - start + 1, np.uint64)
        np.cumsum((strings.array[start:stop].astype(np.uint64) + 1) * _powers(1)[1 : len(sums)], out=sums[1:])
        begins, ends = chunk.begins - start, chunk.ends - start
        result[first:last] = (sums[ends] - sums[begins]) * _powers(-1)[begins]
    return result


def joined(left: Fingerprints, left_sizes: NDArray[np.int32], right: Fingerprints) -> Fingerprints:
    """The fingerprints of concatenations, from those of their parts. No left part may be empty."""
    return left + right * _powers(1)[left_sizes - 1]


class Index:
    def __init__(self, keys: Fingerprints) -> None:
        order = np.argsort(keys)
        # The entry at the end is there for searches that run past the largest key.
        self._positions = np.append(order, -1).astype(np.int32)
        self._keys = np.append(keys[order], ~np.uint64(0))
        bits = len(keys).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        counts = np.bincount((keys >> self._shift).astype(np.intp), minlength=1 << bits)
        self._starts = (np.cumsum(counts) - counts).astype(np.int32)

    def find(self, keys: Fingerprints) -> NDArray[np.int32]:
        """The position of each key, or -1."""
        # Most keys are the first with their leading bits, and are spared the cache misses of a binary search.
        slots = self._starts[(keys >> self._shift).astype(np.intp)]
        further = np.flatnonzero(self._keys[slots] < keys)
        slots[further] = np.searchsorted(self._keys, keys[further])
        return np.where(self._keys[slots] == keys, self._positions[slots], np.int32(-1))
