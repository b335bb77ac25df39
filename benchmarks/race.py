"""Runs contenders by turns, and takes medians."""

import os
import shutil
import statistics
import sys
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from benchmarks.inputs import FOLDER
from benchmarks.process import run

SCRATCH = FOLDER / "scratch"
OUT = SCRATCH / "out"  # for a contender's output, which is removed after each turn
ROUNDS = int(os.environ.get("GGMLC_BENCHMARK_ROUNDS", "5"))


class Result(NamedTuple):
    seconds: float
    peak: int
    written: int
    figures: list[float]  # the numbers on the last line that it printed
    text: str  # the lines before that

    @property
    def rate(self):
        """Bytes written a second."""
        return self.written / self.seconds


def contender(name, *arguments, python=sys.executable):
    return [[python, "-P", Path(__file__).with_name("contenders.py"), name, *arguments]]


def race(*contenders, rounds=ROUNDS, warm_up=True):
    """A contender is a list of commands, whose times add up."""
    turns = [[_turn(commands) for commands in contenders] for _ in range(rounds + warm_up)][warm_up:]
    return [
        Result(
            statistics.median(turn.seconds for turn in own),
            max(turn.peak for turn in own),
            own[0].written,
            [statistics.median(column) for column in zip(*(turn.figures for turn in own), strict=True)],
            own[0].text,
        )
        for own in zip(*turns, strict=True)
    ]


def rates(length, rounds, *models):
    """Tokens a second for prefill and for decoding, of each model."""
    (result,) = race(contender("generation", length, rounds, *models), rounds=1, warm_up=False)
    return list(batched(result.figures, 2, strict=True))


def _turn(commands):
    SCRATCH.mkdir(parents=True, exist_ok=True)
    try:
        runs = [run(*command) for command in commands]
        written = sum(path.stat().st_size for path in SCRATCH.rglob("*") if path.is_file())
    finally:
        shutil.rmtree(SCRATCH)
    text, _, last = runs[-1].output.strip().rpartition("\n")
    try:
        figures = list(map(float, last.split()))
    except ValueError:
        figures = []
    return Result(sum(each.seconds for each in runs), max(each.peak for each in runs), written, figures, text)
