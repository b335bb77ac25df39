"""Ops of vision towers, and of a language model that reads their results."""

from dataclasses import replace

import numpy as np

from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.ops.arithmetic import Unary
from ggmlc.ir.ops.attention import Mask, additive
from ggmlc.ir.ops.whole_text import token_positions
from ggmlc.ir.types import Kind, Length, Symbolic, TensorType, require

_REAL_PATCHES, _MERGED = Symbolic(("real_patches",)), Symbolic(("merged",))


class Supplied(Unary):
    """The tokens' vectors. A graph is cut here, so that the host can put a picture's in the place of some."""

    def apply(self, x: Array) -> Array:
        return x


class Cosine(Unary):
    def apply(self, x: Array) -> Array:
        return np.asarray(np.cos(x))


class Sine(Unary):
    def apply(self, x: Array) -> Array:
        return np.asarray(np.sin(x))


class Row(Op):
    """One index of the first axis."""

    x: Op
    index: int

    def infer(self) -> TensorType:
        require(0 <= self.index < self.x.size(0), "there is no such row")
        return replace(self.x.type, shape=self.x.shape[1:])

    def evaluate(self, value: Values) -> Array:
        return np.asarray(value(self.x)[self.index])


class Slots(Op):
    """Zeros of [batch, tokens], for the ops that need only the shape of the ids."""

    vectors: Op

    def infer(self) -> TensorType:
        return TensorType(self.vectors.shape[:2], Kind.INT)

    def evaluate(self, value: Values) -> Array:
        return np.zeros(value(self.vectors).shape[:2], np.int64)


class Capped(Op):
    """Whole numbers, none of which is over `most`."""

    x: Op
    most: int

    def infer(self) -> TensorType:
        require(self.x.type.kind is Kind.INT, "needs whole numbers")
        return self.x.type

    def evaluate(self, value: Values) -> Array:
        return value(self.x).clip(max=self.most)


class CountedPositions(Op):
    """For each new token, the number of tokens before it. Only the shape of `ids` is used."""

    present: Op
    ids: Op

    def infer(self) -> TensorType:
        return self.ids.type

    def evaluate(self, value: Values) -> Array:
        return token_positions(value(self.present))[:, -value(self.ids).shape[1] :]


class WithinPictures(Mask):
    """Also lets each token of a picture attend to the later ones. A picture is a run of new tokens of the type 1."""

    mask: Op
    types: Op

    def infer(self) -> TensorType:
        require(self.mask.rank == 4 and self.types.shape == self.mask.shape[:3:2], "needs a type for each new token")
        return self.mask.type

    def evaluate(self, value: Values) -> Array:
        mask, types = value(self.mask), value(self.types)
        runs, places = (1 - types).cumsum(1), np.arange(types.shape[1])
        ahead = (runs[:, None] == runs[..., None]) & (places > places[:, None]) & (types[..., None] > 0)
        return np.asarray(np.maximum(mask, additive(np.pad(ahead, [(0, 0), (0, 0), (mask.shape[3] - len(places), 0)]))))


class _OfPatches(Op):
    """Gives one picture another number of rows."""

    x: Op  # [1, patches, width]

    def _type(self, rows: Length, width: int) -> TensorType:
        require(self.x.rank == 3 and self.x.shape[0] == 1, "needs the patches of one picture")
        return replace(self.x.type, shape=(1, rows, width))


class Unpadded(_OfPatches):
    """Without the last patches, whose places are negative."""

    places: Op  # [1, patches, 2]: column and row

    def infer(self) -> TensorType:
        return self._type(_REAL_PATCHES, self.x.width)

    def evaluate(self, value: Values) -> Array:
        return value(self.x)[:, : np.count_nonzero(value(self.places)[..., 0] >= 0)]


class SquareMeans(_OfPatches):
    """The mean of each square of patches. They lie row by row."""

    places: Op
    side: int

    def infer(self) -> TensorType:
        return self._type(_MERGED, self.x.width)

    def evaluate(self, value: Values) -> Array:
        across = (value(self.places)[..., 0].max() + 1) // self.side
        means = value(self.x).reshape(-1, self.side, across, self.side, self.width).mean((1, 3))
        return np.asarray(means.reshape(1, -1, self.width))


class Joined(_OfPatches):
    """Each run of `count` rows, side by side."""

    count: int

    def infer(self) -> TensorType:
        return self._type(_MERGED, self.count * self.x.width)

    def evaluate(self, value: Values) -> Array:
        return value(self.x).reshape(1, -1, self.width)


class Reordered(_OfPatches):
    """Runs of `count` rows in this order, or back from it."""

    order: Op
    count: int
    back: bool = False

    def infer(self) -> TensorType:
        return self._type(self.x.shape[1], self.x.width)

    def evaluate(self, value: Values) -> Array:
        order = value(self.order).argsort() if self.back else value(self.order)
        return np.asarray(value(self.x).reshape(-1, self.count, self.width)[order].reshape(1, -1, self.width))
