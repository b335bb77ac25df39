"""What a graph remembers from one step to the next. State enters as an input and leaves as an output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from ggmlc.ir.node import Op
from ggmlc.ir.ops import Append, Input
from ggmlc.ir.types import BATCH, PAST, TensorType

_RECURRENT_INPUT = "cache_params.past."


@dataclass(frozen=True)
class State(ABC):
    """The input and the output have the names that Hugging Face's exporters use, which runtimes look for."""

    suffix: str  # of both names
    value: Op  # of the output

    @property
    @abstractmethod
    def input(self) -> str: ...

    @property
    @abstractmethod
    def output(self) -> str: ...

    @abstractmethod
    def fits(self, past: Op) -> bool:
        """Whether the output can continue this input."""

    def mapped(self, new: Callable[[Op], Op]) -> Self:
        return replace(self, value=new(self.value))


@dataclass(frozen=True)
class KVCache(State):
    """Keys or values, [batch, heads, past, head size]. Each step appends a row for each of its tokens."""

    new_rows: Op
    parts: Mapping[str, int] = field(default_factory=dict)  # if it stacks several caches: each one's input and heads

    @classmethod
    def appending(cls, name: str, new_rows: Op) -> Self:
        past = Input(f"past_key_values.{name}", TensorType((BATCH, new_rows.size(1), PAST, new_rows.width)))
        return cls(f".{name}", Append(past, new_rows), new_rows)

    @property
    def input(self) -> str:
        return f"past_key_values{self.suffix}"

    @property
    def output(self) -> str:
        """The output is the whole cache, or only the new rows if the host appends them."""
        return ("new_key_values" if self.value is self.new_rows else "present") + self.suffix

    def fits(self, past: Op) -> bool:
        return past.shape[:2] + past.shape[3:] == self.value.shape[:2] + self.value.shape[3:]

    def mapped(self, new: Callable[[Op], Op]) -> Self:
        return replace(self, value=new(self.value), new_rows=new(self.new_rows))


@dataclass(frozen=True)
class RecurrentState(State):
    """A tensor of fixed size, which each step replaces. It starts as zeros."""

    @staticmethod
    def past(name: str, *shape: int) -> Input:
        return Input(_RECURRENT_INPUT + name, TensorType((BATCH, *shape)))

    @classmethod
    def replacing(cls, past: Input, value: Op) -> Self:
        return cls(past.name.removeprefix(_RECURRENT_INPUT), value)

    @property
    def input(self) -> str:
        return _RECURRENT_INPUT + self.suffix

    @property
    def output(self) -> str:
        return f"cache_params.present.{self.suffix}"

    def fits(self, past: Op) -> bool:
        return past.type == self.value.type
