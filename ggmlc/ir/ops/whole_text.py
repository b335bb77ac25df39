"""Ops of a graph that reads whole texts, and keeps no state. Padding may lie on either side of a text."""

from abc import abstractmethod
from enum import StrEnum

import numpy as np

from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.ops.attention import Mask, additive
from ggmlc.ir.types import Kind, Length, TensorType, require


class Pooling(StrEnum):
    MEAN = "mean"
    FIRST = "first"
    LAST = "last"


def token_positions(present: Array) -> Array:
    return np.asarray((present.cumsum(1) - 1).clip(min=0))


def two_way_mask(present: Array, window: int | None) -> Array:
    allowed = present.astype(bool)[:, None, :]
    if window is not None:
        slots = np.arange(present.shape[1])
        allowed = allowed & (abs(slots - slots[:, None]) <= window // 2)
    return additive(allowed)


def pooling_weights(present: Array, pooling: Pooling) -> Array:
    counts = present.sum(1, keepdims=True)
    if pooling is Pooling.MEAN:
        weights = present / counts.clip(min=1)
    else:
        weights = present * (present.cumsum(1) == (1 if pooling is Pooling.FIRST else counts))
    return np.asarray(weights[:, None], np.float32)


class _OfPresence(Op):
    """A value that depends only on which slots hold a token."""

    present: Op  # [batch, tokens]: 1 for a token, 0 for padding

    def infer(self) -> TensorType:
        require(self.present.type.kind is Kind.INT and self.present.rank == 2, "needs a mask of [batch, tokens]")
        return self.type_for(*self.present.shape)

    @abstractmethod
    def type_for(self, batch: Length, tokens: Length) -> TensorType: ...


class Positions(_OfPresence):
    """Each token's place in its text."""

    def type_for(self, batch: Length, tokens: Length) -> TensorType:
        return self.present.type

    def evaluate(self, value: Values) -> Array:
        return token_positions(value(self.present))


class TwoWayMask(_OfPresence, Mask):
    """Lets a token attend to half a window on each side, or to its whole text. One row then serves all tokens."""

    window: int | None

    def type_for(self, batch: Length, tokens: Length) -> TensorType:
        return TensorType((batch, 1, 1 if self.window is None else tokens, tokens))

    def evaluate(self, value: Values) -> Array:
        return two_way_mask(value(self.present), self.window)


class PoolingWeights(_OfPresence):
    """A row for each text. Its product with the tokens' vectors is the text's vector."""

    pooling: Pooling

    def type_for(self, batch: Length, tokens: Length) -> TensorType:
        return TensorType((batch, 1, tokens))

    def evaluate(self, value: Values) -> Array:
        return pooling_weights(value(self.present), self.pooling)
