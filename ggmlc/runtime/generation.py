"""The generation loop for runtimes that have none, and the stream that hands text to the caller."""

import operator
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from threading import Event, Thread, current_thread, main_thread
from typing import Literal

import numpy as np

from ggmlc.support.errors import ActivationOverflowError
from ggmlc.targets.session import Emit, Runner, Sampling


class SamplingLoop:
    """Generates with a runner. It keeps the cache of the tokens that a prompt shares with the last text."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._cached: list[int] = []

    def forget(self) -> None:
        """Call this when something else has used the runner, and so changed its cache."""
        self._cached = []

    def __call__(self, prompt: Sequence[int], sampling: Sampling, emit: Emit) -> None:
        text, cached, self._cached = list(prompt), self._cached, []
        shared = sum(
            takewhile(bool, map(operator.eq, text[:-1], cached, strict=False))
        )  # the last token must give its logits
        fed = self._runner.rewind(shared)
        random = np.random.default_rng(sampling.seed)
        for _ in range(sampling.max_tokens):
            logits, fed = self._runner.feed(text[fed:])[-1], len(text)
            if not -np.inf < logits.min() < logits.max() < np.inf:  # all equal, if a norm's squares overflowed
                raise ActivationOverflowError
            if sampling.temperature:  # the largest after adding Gumbel noise is a draw from the softmax
                logits = logits + sampling.temperature * random.gumbel(size=len(logits))
            text.append(int(logits.argmax()))
            if not emit(text[-1]) or text[-1] in sampling.stop_tokens:
                break
        self._cached = text[:fed]


class Generation:
    """An answer as it is made. Iterate for its pieces; `str` waits for all of it.

    The work runs in a thread of its own, so that a caller who stops reading never keeps the model from others.
    """

    def __init__(
        self, produce: Callable[[Emit], None], spell: Callable[[Iterator[int]], Iterator[str]], sampling: Sampling
    ) -> None:
        self._state = state = _State(sampling)
        self._pieces = spell(state.arrivals())
        self._text: list[str] = []
        self._worker = Thread(target=state.run, args=[produce])
        self._worker.start()

    @property
    def tokens(self) -> list[int]:
        """The tokens so far, without the one that stopped it."""
        return list(self._state.tokens)

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        """None until it ends, or if it was closed early."""
        return self._state.finish_reason

    @property
    def tokens_per_second(self) -> float | None:
        """After the first token."""
        times = self._state.times
        return (len(times) - 1) / (times[-1] - times[0]) if times and times[-1] > times[0] else None

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> str:
        self._text.append(next(self._pieces))
        return self._text[-1]

    def __str__(self) -> str:
        self._text += self._pieces
        return "".join(self._text)

    def close(self) -> None:
        """Stop generating."""
        self._state.cancelled.set()
        self._worker.join()

    def __del__(self) -> None:
        self._state.cancelled.set()


class _State:
    """What the worker shares with a `Generation`, kept apart so that dropping the latter stops the former."""

    def __init__(self, sampling: Sampling) -> None:
        self.cancelled = Event()
        self.tokens: list[int] = []
        self.times: list[float] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self._sampling = sampling
        self._for_main_thread = current_thread() is main_thread()
        self._queue: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()

    def run(self, produce: Callable[[Emit], None]) -> None:
        try:
            produce(self._emit)
            if not self.cancelled.is_set():
                self.finish_reason = "length" if len(self.tokens) >= self._sampling.max_tokens else "stop"
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)

    def arrivals(self) -> Iterator[int]:
        while (item := self._queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    def _emit(self, token: int) -> bool:
        if self._for_main_thread and not main_thread().is_alive():  # the program is only waiting for us to exit
            self.cancelled.set()
        if token not in self._sampling.stop_tokens:
            self.tokens.append(token)
            self.times.append(time.perf_counter())
            self._queue.put(token)
        return not self.cancelled.is_set()
