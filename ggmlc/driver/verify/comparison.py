"""Measures how far one set of logits, vectors or scores is from another."""

import numpy as np
from msgspec import Struct

from ggmlc.ir import ops
from ggmlc.ir.node import Array
from ggmlc.runtime.framing import unit_vectors


class Comparison(Struct):
    positions: int
    kl: float  # the mean divergence of the artefact's next-token distribution from the file's
    kl_limit: float
    relative_error: float  # of the logits, which shows a fault even where the distribution is flat
    top1_agreement: float
    perplexity: float
    source_perplexity: float


class PooledComparison(Struct):
    """For a model that embeds or ranks."""

    texts: int
    relative_error: float  # the largest over the texts
    error_limit: float
    least_cosine: float | None  # between a text's vector and the file's; None for scores


def pooled_errors(expected: Array, actual: Array) -> Array:
    """For each text. Scores are logits, which may be near zero, so their error is relative to their usual size."""
    if expected.shape[1] == 1:
        return np.asarray(abs(actual - expected)[:, 0] / max(np.sqrt(np.square(expected).mean()), 1))
    return np.asarray(np.linalg.norm(unit_vectors(actual) - unit_vectors(expected), axis=1))


class Tally:
    """Adds up a comparison a few positions at a time."""

    def __init__(self) -> None:
        self._positions = self._agreements = self._scored = 0
        self._kl, self._squares, self._surprises = 0.0, np.zeros(2), np.zeros(2)

    def add(self, expected: Array, actual: Array, following: Array) -> None:
        """Both are [positions, vocabulary]. `following` has the text's next token at each position."""
        kept = _unsuppressed(expected)
        self._positions += len(expected)
        self._agreements += int(np.sum(expected.argmax(1) == actual.argmax(1)))
        self._kl += float(divergences(expected, actual).sum())
        self._squares += np.square([np.linalg.norm(each[:, kept]) for each in (actual - expected, expected)])
        for position in np.flatnonzero(kept[following]):
            self._surprises -= [_log_softmax(each[position])[following[position]] for each in (actual, expected)]
            self._scored += 1

    def comparison(self, kl_limit: float) -> Comparison:
        with np.errstate(over="ignore"):
            perplexity, source_perplexity = np.exp(self._surprises / max(self._scored, 1)).tolist()
        error, count = float(np.sqrt(self._squares[0] / (self._squares[1] or 1))), self._positions
        return Comparison(
            count, self._kl / count, kl_limit, error, self._agreements / count, perplexity, source_perplexity
        )


def divergences(expected: Array, actual: Array) -> Array:
    """The KL divergence at each position."""
    pairs = zip(map(_log_softmax, expected), map(_log_softmax, actual), strict=True)
    return np.maximum([np.exp(reference) @ (reference - own) for reference, own in pairs], 0)


def logit_error(expected: Array, actual: Array) -> float:
    kept = _unsuppressed(expected)
    return relative_error(expected[:, kept], actual[:, kept])


def relative_error(expected: Array, actual: Array) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def _unsuppressed(logits: Array) -> Array:
    """The huge logits of suppressed tokens would drown any error."""
    return np.asarray(logits[0] > ops.MASKED / 2)


def _log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
