"""What blocks are given while a model is traced."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.projections import Adapter, Projection, Projections
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, POSITIONS, PRESENT
from ggmlc.ir.node import Op
from ggmlc.ir.state import KVCache, RecurrentState, State
from ggmlc.ir.types import BATCH, PAST, TOKENS, Kind, TensorType
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.support.once import Once


class Tracer(ABC):
    """What all the layers of a graph share: its inputs, its states, and values that are made only once."""

    positions: Op
    axes: Sequence[Op] = ()  # in its place where a text may have pictures: each token's time, row and column
    embedded: Op  # the input of the first layer
    for_layers: Op | None  # a further embedding of each token, which the layers share out

    def __init__(self, config: Config, tensors: Tensors, adapter: Adapter | None, context: int) -> None:
        self.config, self.tensors, self.adapter, self.context = config, tensors, adapter, context
        self.projections = Projections(tensors, adapter)
        self.ids = ops.Input(IDS, TensorType((BATCH, TOKENS), Kind.INT))
        self.states: list[State] = []
        self.notes: list[str] = []  # for the user
        self.once = Once()

    @abstractmethod
    def mask(self, window: int | None) -> Op:
        """What attention adds to its scores. Layers with the same window share it."""

    @property
    def token_ids(self) -> Op:
        """What embeddings are looked up by."""
        return self.ids

    def supplied(self, embedded: Op, for_layers: Op | None) -> tuple[Op, Op | None]:
        """The tokens' embeddings, as the layers get them."""
        return embedded, for_layers

    def after_layer(self, index: int, x: Op) -> Op:
        return x

    def cached(self, keys: Op, values: Op) -> tuple[Op, Op]:
        """All the keys and values that a layer attends to, given those of this step's tokens."""
        return keys, values

    @property
    def real(self) -> Op:
        """For recurrent layers: which of this step's tokens are not padding."""
        raise self._stateless()

    def recurrent_input(self, kind: str, *shape: int) -> ops.Input:
        raise self._stateless()

    def _stateless(self) -> UnsupportedModelError:
        return UnsupportedModelError("A model with recurrent layers can generate text, but not embed or rank it.")


class StepTracer(Tracer):
    """For a graph that continues a text, and keeps what it needs of that text as state."""

    def __init__(self, config: Config, tensors: Tensors, adapter: Adapter | None, context: int) -> None:
        super().__init__(config, tensors, adapter, context)
        self.positions = ops.Input(POSITIONS, self.ids.type)
        self.present = ops.Input(PRESENT, TensorType((BATCH, PAST + TOKENS), Kind.INT))

    def mask(self, window: int | None) -> Op:
        return self.once(("mask", window), lambda: ops.CausalMask(self.present, self.ids, window))

    def cached(self, keys: Op, values: Op) -> tuple[Op, Op]:
        """Gives the layer a KV cache. Runtimes expect the caches to be numbered without gaps."""
        number = sum(isinstance(state, KVCache) for state in self.states) // 2
        caches = KVCache.appending(f"{number}.key", keys), KVCache.appending(f"{number}.value", values)
        self.states += caches
        return caches[0].value, caches[1].value

    @property
    def real(self) -> Op:
        return self.once("real", lambda: ops.RealTokens(self.present, self.ids))

    def recurrent_input(self, kind: str, *shape: int) -> ops.Input:
        """The next state of its kind. Runtimes expect each kind to be numbered without gaps."""
        number = sum(state.suffix.startswith(f"{kind}.") for state in self.states)
        return RecurrentState.past(f"{kind}.{number}", *shape)


class TextTracer(Tracer):
    """For a graph that reads whole texts."""

    def __init__(self, config: Config, tensors: Tensors, adapter: Adapter | None, context: int) -> None:
        super().__init__(config, tensors, adapter, context)
        self.present = ops.Input(PRESENT, self.ids.type)
        self.positions = ops.Positions(self.present)

    def mask(self, window: int | None) -> Op:
        if self.config.causal:
            return self.once(("mask", window), lambda: ops.CausalMask(self.present, self.ids, window))
        return self.once(("mask", window), lambda: ops.TwoWayMask(self.present, window))


class Scope(Struct, frozen=True):
    """Where a block stands: in a layer, or outside all layers. Tensor names are relative to it."""

    tracer: Tracer
    layer: int | None = None

    @property
    def config(self) -> Config:
        return self.tracer.config

    @property
    def keys(self) -> Metadata:
        return self.config.keys

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """This layer's value of a key that may hold a value for each layer."""
        if (size := self.config.per_layer(key, default, least=0)[self.layer or 0]) < least:
            raise self.keys.invalid(key, f"at least {least}")
        return size

    def name(self, tensor: str) -> str:
        return tensor if self.layer is None else f"blk.{self.layer}.{tensor}"

    def has(self, tensor: str) -> bool:
        return self.name(tensor) in self.tracer.tensors

    def skip(self, *tensors: str) -> None:
        self.tracer.tensors.skip(map(self.name, tensors))

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.tracer.tensors.shape(self.name(tensor))

    def constant(self, tensor: str, *shape: int) -> ops.Constant:
        return self.tracer.tensors.constant(self.name(tensor), *shape)

    def dense(self, name: str, rows: int, columns: int) -> Projection:
        return self.tracer.projections.dense(self.name(name), rows, columns)

    def projected(self, name: str, x: Op) -> Op:
        """With as many outputs as its tensor has."""
        return self.dense(name, self.shape(f"{name}.weight")[0], x.width)(x)

    def gate(self, name: str, rows: int, columns: int) -> Projection:
        return self.tracer.projections.gate(self.name(name), rows, columns)

    def experts(self, name: str, experts: int, rows: int, columns: int) -> Projection:
        return self.tracer.projections.experts(self.name(name), experts, rows, columns)


class Block(Protocol):
    """A part of a model. It reads its own keys and tensors, and returns its output for the input `x`."""

    def __call__(self, scope: Scope, x: Op) -> Op: ...
