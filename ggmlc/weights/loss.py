"""Weights whose values differ from their source's, and the error that this adds."""

import math
from collections.abc import Iterable

import numpy as np

from ggmlc.weights.form import Floats
from ggmlc.weights.weight import BlockFormat, Weight


class LossyWeight(Weight):
    """Measures each row's error as the row is read, which saves a second pass. A second read changes nothing."""

    def __init__(self, base: Weight) -> None:
        self.base = base
        self.name, self.rows, self.columns = base.name, base.rows, base.columns
        self.squares = np.zeros((2, base.rows))  # of each row's errors, and of its exact values

    @property
    def file_format(self) -> BlockFormat | None:
        return self.base.file_format

    def note_error(self, start: int, errors: Floats, exact: Floats) -> None:
        with np.errstate(over="ignore"):
            self.squares[:, start : start + len(exact)] = dot(errors, errors), dot(exact, exact)


def relative_error(weights: Iterable[Weight]) -> float:
    """The root mean square error of the lossy weights' rows that have been read, relative to those rows."""
    errors, exact = sum((weight.squares.sum(1) for weight in weights if isinstance(weight, LossyWeight)), np.zeros(2))
    return math.sqrt(errors / exact) if exact else 0.0


def dot(left: Floats, right: Floats) -> Floats:
    """Over the last axis, three times faster than `einsum`."""
    return np.asarray(left[..., None, :] @ right[..., None])[..., 0, 0]
