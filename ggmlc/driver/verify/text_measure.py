"""`verify --text`: compares an artefact with its source on a user's text, a window at a time."""

from collections.abc import Iterator

import numpy as np

from ggmlc.driver.user_text import UserText
from ggmlc.driver.verify.comparison import Tally
from ggmlc.driver.verify.reference import Reading
from ggmlc.ir.graph import Graph
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.base import Progress
from ggmlc.targets.session import Runner

_WINDOW, _STEP = 512, 128  # in tokens. A step's logits are held at once.


def measure_text(
    text: UserText, tokenizer: Tokenizer, runner: Runner, source: Graph, context: int, progress: Progress
) -> Tally:
    """Each window starts from an empty cache."""
    tally, measured = Tally(), False
    progress.stage("Measuring on the text", text.piece_count)
    for window in _windows(text, tokenizer, min(_WINDOW, context), progress):
        fed, reading, measured = window[:-1], Reading(source, window[:-1]), True
        runner.rewind(0)
        for start in range(0, len(fed), _STEP):
            tokens = fed[start : start + _STEP]
            runs = [[token] for token in tokens] if runner.prompt_then_singles else [tokens]
            actual = np.concatenate([runner.feed(run).copy() for run in runs])
            tally.add(reading.logits(range(start, start + len(tokens))), actual, np.array(window[start + 1 :][:_STEP]))
    if not measured:
        raise GgmlcError(f"{text.name} has only one token.", "Give a longer text.")
    return tally


def _windows(text: UserText, tokenizer: Tokenizer, length: int, progress: Progress) -> Iterator[list[int]]:
    """Runs of at most `length` tokens and the one after them. Each starts with BOS, if the model takes one."""
    start, waiting = tokenizer.start[: length - 1], list[int]()
    step = length + 1 - len(start)
    for piece in text.pieces():
        waiting += tokenizer.encode(piece, whole=False)
        while len(waiting) >= step:
            yield start + waiting[:step]
            del waiting[:step]
        progress.advance(1)
    if waiting and len(start + waiting) > 1:
        yield start + waiting
