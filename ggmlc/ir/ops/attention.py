"""Positions, masks, the cache and attention. Heads are laid out as [batch, heads, tokens, head size]."""

from abc import abstractmethod

import numpy as np

from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.ops.arithmetic import softmax
from ggmlc.ir.ops.tensor import joined
from ggmlc.ir.types import Kind, TensorType, require

# Far below any score, yet a score can be added to it in float16. With infinity, a fully masked row would give NaN.
MASKED = -32768.0
_QUERIES_AT_ONCE = 128  # in the interpreter, so that a long text's scores do not take gigabytes


class PositionFunction(Op):
    """A vector that depends on a token's position alone, shaped to broadcast over heads."""

    positions: Op

    def infer(self) -> TensorType:
        require(self.positions.type.kind is Kind.INT and self.positions.rank == 2, "needs [batch, tokens] positions")
        batch, tokens = self.positions.shape
        return TensorType((batch, 1, tokens, self.at(np.zeros(1, np.float32)).shape[-1]))

    def evaluate(self, value: Values) -> Array:
        return self.at(value(self.positions).astype(np.float32)[:, None, :, None])

    @abstractmethod
    def at(self, positions: Array) -> Array:
        """The vectors of float32 positions whose last axis has length one."""


class RotaryTable(PositionFunction):
    """The cosines or the sines of the rotary angles, each twice: once for either half of the rotated elements."""

    frequencies: tuple[float, ...]
    gain: float
    sine: bool

    def at(self, positions: Array) -> Array:
        angles = positions * np.array(self.frequencies * 2, np.float32)
        return np.asarray((np.sin(angles) if self.sine else np.cos(angles)) * self.gain)


class QueryTemperature(PositionFunction):
    """A factor for queries that rises at each multiple of `period`."""

    period: int
    strength: float

    def at(self, positions: Array) -> Array:
        return np.asarray(np.log(positions // self.period + 1) * self.strength + 1)


class Rotary(Op):
    """Rotates element i with element i + half, over as many leading elements of each head as the tables are wide."""

    x: Op
    cos: Op
    sin: Op

    def infer(self) -> TensorType:
        require(self.x.rank == 4 and self.cos.width % 2 == 0 and self.cos.width <= self.x.width, "needs heads")
        table = TensorType((self.x.shape[0], 1, self.x.shape[2], self.cos.width))
        require(self.x.is_float and self.cos.type == self.sin.type == table, "the tables do not fit")
        return self.x.type

    def evaluate(self, value: Values) -> Array:
        x, span = value(self.x), self.cos.width
        turned = np.concatenate([-x[..., span // 2 : span], x[..., : span // 2]], -1)
        return np.concatenate([x[..., :span] * value(self.cos) + turned * value(self.sin), x[..., span:]], -1)


class Mask(Op):
    """What attention adds to its scores: 0 where a query may attend to a key, and MASKED elsewhere."""


def additive(allowed: Array) -> Array:
    """The mask for booleans of [batch, queries, keys]."""
    return np.where(allowed, np.float32(0), np.float32(MASKED))[:, None]


def causal_mask(present: Array, tokens: int, window: int | None) -> Array:
    """What to add to the scores of the last `tokens` slots, given which slots of [batch, slots] hold a token."""
    slots = np.arange(present.shape[1])
    allowed = (slots <= slots[-tokens:, None]) & present.astype(bool)[:, None, :]
    if window is not None:
        # Distance counts tokens, not slots, because a fixed cache has empty slots between the past and the new tokens.
        ranks = present.cumsum(1)
        allowed &= ranks[:, None, :] > ranks[:, -tokens:, None] - window
    return additive(allowed)


class CausalMask(Mask):
    """Lets each new token attend to itself and to those before it. Only the shape of `ids` is used."""

    present: Op  # [batch, past + tokens]: 1 for a token, 0 for padding
    ids: Op
    window: int | None

    def infer(self) -> TensorType:
        require(self.present.rank == self.ids.rank == 2 and self.present.shape[0] == self.ids.shape[0], "ranks differ")
        return TensorType((self.ids.shape[0], 1, self.ids.shape[1], self.present.shape[1]))

    def evaluate(self, value: Values) -> Array:
        return causal_mask(value(self.present), value(self.ids).shape[1], self.window)


class Append(Op):
    """A layer's cached keys or values, followed by the new ones."""

    past: Op
    new: Op

    def infer(self) -> TensorType:
        require(self.past.is_float and self.new.is_float and self.new.rank == 4, "needs heads")
        return TensorType(joined([self.past.shape, self.new.shape], 2))

    def evaluate(self, value: Values) -> Array:
        return np.concatenate([value(self.past), value(self.new)], 2)


class Attention(Op):
    """Each head of keys and values serves a run of neighbouring query heads."""

    queries: Op
    keys: Op
    values: Op
    mask: Op
    scale: float
    soft_cap: float | None = None  # squashes the scaled scores with tanh
    sinks: Op | None = None  # attention sinks: an extra score for each head, which has no value vector

    def infer(self) -> TensorType:
        require(self.queries.rank == self.keys.rank == 4 and self.keys.type == self.values.type, "needs heads")
        (batch, _, tokens, size), (_, _, slots, _) = self.queries.shape, self.keys.shape
        heads, cached_heads = self.queries.size(1), self.keys.size(1)
        require(heads % cached_heads == 0 and self.keys.shape == (batch, cached_heads, slots, size), "heads differ")
        fitting = [(), *((batch, 1, rows, slots) for rows in (tokens, 1))]  # a scalar must be 0, which hides nothing
        require(self.mask.is_float and self.mask.shape in fitting, "the mask does not fit")
        require(self.sinks is None or self.sinks.shape == (1, heads, 1, 1), "needs one sink for each head")
        return self.queries.type

    @property
    def group(self) -> int:
        return self.queries.size(1) // self.keys.size(1)

    def evaluate(self, value: Values) -> Array:
        queries = value(self.queries)
        keys, values = value(self.keys).repeat(self.group, 1), value(self.values).repeat(self.group, 1)
        mask = np.broadcast_to(value(self.mask), (len(queries), 1, queries.shape[2], keys.shape[2]))

        def attend(rows: slice) -> Array:
            scores = queries[:, :, rows] @ keys.swapaxes(2, 3) * self.scale
            if self.soft_cap is not None:
                scores = np.tanh(scores / self.soft_cap) * self.soft_cap
            scores = scores + mask[:, :, rows]
            if self.sinks is not None:
                scores = np.concatenate([scores, np.broadcast_to(value(self.sinks), (*scores.shape[:3], 1))], -1)
            return np.asarray(softmax(scores)[..., : keys.shape[2]] @ values)

        starts = range(0, queries.shape[2], _QUERIES_AT_ONCE)
        return np.concatenate([attend(slice(start, start + _QUERIES_AT_ONCE)) for start in starts], 2)
