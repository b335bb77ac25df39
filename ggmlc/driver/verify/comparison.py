"""Measures how far one set of logits is from another."""

import numpy as np
from msgspec import Struct

from ggmlc.ir import ops
from ggmlc.ir.node import Array


class Comparison(Struct):
    positions: int
    kl: float  # the mean divergence of the artefact's next-token distribution from the file's
    kl_limit: float
    relative_error: float  # of the logits, which shows a fault even where the distribution is flat
    top1_agreement: float
    perplexity: float
    source_perplexity: float


def compare(expected: Array, actual: Array, following: Array, kl_limit: float) -> Comparison:
    """Both are [positions, vocabulary]. `following` has the text's next token at each position."""
    scored = np.flatnonzero(_unsuppressed(expected)[following])

    def perplexity(logits: Array) -> float:
        surprises = [-_log_softmax(logits[position])[following[position]] for position in scored]
        with np.errstate(over="ignore"):
            return float(np.exp(np.mean(surprises or 0)))

    return Comparison(
        len(expected),
        float(divergences(expected, actual).mean()),
        kl_limit,
        logit_error(expected, actual),
        float(np.mean(expected.argmax(1) == actual.argmax(1))),
        perplexity(actual),
        perplexity(expected),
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


def shortfalls(expected: Array, choices: list[int]) -> Array:
    """How far the logit of each position's chosen token is below the largest."""
    return np.asarray(expected.max(1) - expected[np.arange(len(choices)), choices])


def _unsuppressed(logits: Array) -> Array:
    """The huge logits of suppressed tokens would drown any error."""
    return np.asarray(logits[0] > ops.MASKED / 2)


def _log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
