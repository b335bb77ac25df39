"""Judging a real model: a text, and the divergence between two sets of logits."""

import numpy as np

PROSE = (
    "The lighthouse keeper climbed the stairs every evening at dusk, and counted them as he went. There were one "
    "hundred and twelve. At the top he trimmed the wick, polished the lens, and wrote the weather in a book that "
    "nobody would ever read. Ships passed far out, and he never learned their names. In winter the supply boat came "
    "only once a month, bringing flour, oil and letters from his sister, who lived inland and could not understand "
    "why anyone would choose such a life. He did not try to explain it to her."
)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl(expected, actual):
    """The mean over positions."""
    reference = log_softmax(expected)
    return float((np.exp(reference) * (reference - log_softmax(actual))).sum(-1).mean())
