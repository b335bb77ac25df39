"""What blocks are given while a model is traced."""

from typing import Protocol

from msgspec import Struct

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.projections import Adapter, Projection, Projections
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, POSITIONS, PRESENT
from ggmlc.ir.node import Op
from ggmlc.ir.state import RecurrentState, State
from ggmlc.ir.types import BATCH, PAST, TOKENS, Kind, TensorType
from ggmlc.support.once import Once


class Tracer:
    """What all the layers of a graph share: its inputs, its states, and values that are made only once."""

    embedded: Op  # the input of the first layer

    def __init__(self, config: Config, tensors: Tensors, adapter: Adapter | None, context: int) -> None:
        self.config, self.tensors, self.adapter, self.context = config, tensors, adapter, context
        self.projections = Projections(tensors, adapter)
        self.ids = ops.Input(IDS, TensorType((BATCH, TOKENS), Kind.INT))
        self.positions = ops.Input(POSITIONS, TensorType((BATCH, TOKENS), Kind.INT))
        self.present = ops.Input(PRESENT, TensorType((BATCH, PAST + TOKENS), Kind.INT))
        self.real = ops.RealTokens(self.present, self.ids)
        self.states: list[State] = []
        self.notes: list[str] = []  # for the user
        self.once = Once()

    def count(self, kind: type[State]) -> int:
        return sum(isinstance(state, kind) for state in self.states)

    def recurrent_input(self, kind: str, *shape: int) -> ops.Input:
        """The next state of its kind. Runtimes expect each kind to be numbered without gaps."""
        number = sum(state.suffix.startswith(f"{kind}.") for state in self.states)
        return RecurrentState.past(f"{kind}.{number}", *shape)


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

    def gate(self, name: str, rows: int, columns: int) -> Projection:
        return self.tracer.projections.gate(self.name(name), rows, columns)

    def experts(self, name: str, experts: int, rows: int, columns: int) -> Projection:
        return self.tracer.projections.experts(self.name(name), experts, rows, columns)


class Block(Protocol):
    """A part of a model. It reads its own keys and tensors, and returns its output for the input `x`."""

    def __call__(self, scope: Scope, x: Op) -> Op: ...
