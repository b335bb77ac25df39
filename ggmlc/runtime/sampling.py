"""How the next token is chosen: the settings, and the loop for runtimes that have none."""

import math
import operator
import secrets
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from ggmlc.ir.node import Array
from ggmlc.support.errors import ActivationOverflowError, GgmlcError
from ggmlc.targets.session import Emit, Runner, Sampling

if TYPE_CHECKING:
    from ggmlc.runtime.grammar import Constraint

_LEAST_TEMPERATURE = 1e-6  # below it only the likeliest token has a chance, and dividing by it overflows
_MOST_PENALTY = 100
_NEGLIGIBLE = 1e-9  # of the likeliest token's chance; sorting all that lies below it would take milliseconds


def checked_sampling(
    defaults: Mapping[str, Any],
    max_tokens: int,
    temperature: float | None,
    top_p: float | None,
    top_k: int | None,
    repeat_penalty: float | None,
    seed: int | None,
) -> Sampling:
    """It is greedy unless asked. When it samples, the folder's `defaults` give the settings that the caller did not."""
    _require(max_tokens >= 1, "--max-tokens", max_tokens, "at least 1")
    if temperature is None:
        temperature = 0.0 if top_p is None and top_k is None else defaults.get("temperature", 1.0)
    _require(0 <= temperature < math.inf, "--temperature", temperature, "0, or a positive number such as 0.7")
    if temperature < _LEAST_TEMPERATURE:
        temperature, defaults = 0.0, {}
    top_p = defaults.get("top_p", 1.0) if top_p is None else top_p
    top_k = defaults.get("top_k", 0) if top_k is None else top_k
    penalty = defaults.get("repetition_penalty", 1.0) if repeat_penalty is None else repeat_penalty
    _require(0 < top_p <= 1, "--top-p", top_p, "a number above 0 and at most 1")
    _require(0 <= top_k < 1 << 31, "--top-k", top_k, "a count of tokens, or 0 for all")
    _require(
        1 / _MOST_PENALTY <= penalty <= _MOST_PENALTY, "--repeat-penalty", penalty, "1 for none, or more, such as 1.1"
    )
    return Sampling(
        max_tokens=int(max_tokens),
        temperature=float(temperature),
        seed=secrets.randbits(32) if seed is None else int(seed) % (1 << 32),
        stop_tokens=(),
        top_k=int(top_k),
        top_p=float(top_p),
        min_p=defaults.get("min_p", 0.0),
        repeat_penalty=float(penalty),
    )


def _require(holds: bool, option: str, value: object, expected: str) -> None:
    if not holds:
        raise GgmlcError(f"{option} is {value}.", f"Give {expected}.")


class SamplingLoop:
    """Generates with a runner. It keeps the cache of the tokens that a prompt shares with the last text."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._cached: list[int] = []

    def forget(self) -> None:
        """Call this when something else has used the runner, and so changed its cache."""
        self._cached = []

    def __call__(
        self, prompt: Sequence[int], sampling: Sampling, emit: Emit, constraint: Constraint | None = None
    ) -> None:
        text, cached, self._cached = list(prompt), self._cached, []
        # The last token is always fed, because it must give its logits.
        shared = sum(takewhile(bool, map(operator.eq, text[:-1], cached, strict=False)))
        fed = self._runner.rewind(shared)
        random = np.random.default_rng(sampling.seed)
        for _ in range(sampling.max_tokens):
            logits, fed = self._runner.feed_for_last(text[fed:]), len(text)
            if not -np.inf < logits.min() < logits.max() < np.inf:  # all equal, if a norm's squares overflowed
                raise ActivationOverflowError
            if sampling.repeat_penalty != 1:
                logits = _penalised(logits, text, sampling.repeat_penalty)
            if constraint:
                logits = np.where(constraint.allowed(), logits, -np.inf)
            text.append(token := _drawn(logits, sampling, random) if sampling.temperature else int(logits.argmax()))
            if not emit(token) or token in sampling.stop_tokens or (constraint and constraint.advance(token)):
                break
        self._cached = text[:fed]


def _penalised(logits: Array, text: Sequence[int], penalty: float) -> Array:
    logits, seen = logits.copy(), np.unique(text)
    logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
    return logits


def _drawn(logits: Array, sampling: Sampling, random: np.random.Generator) -> int:
    """The filters come in GenAI's order: top-k, temperature, top-p and min-p."""
    chances = np.exp((logits - logits.max()) / np.float64(sampling.temperature))
    tokens = np.flatnonzero(chances >= _NEGLIGIBLE)
    if 0 < sampling.top_k < len(tokens):
        tokens = tokens[np.argpartition(chances[tokens], -sampling.top_k)[-sampling.top_k :]]
    if sampling.top_p < 1:
        tokens = tokens[np.argsort(-chances[tokens])]
        totals = chances[tokens].cumsum()
        tokens = tokens[: totals.searchsorted(sampling.top_p * totals[-1]) + 1]
    tokens = tokens[chances[tokens] >= sampling.min_p]
    return int(random.choice(tokens, p=chances[tokens] / chances[tokens].sum()))
