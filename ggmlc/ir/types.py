"""The type of a value: an element kind and a shape whose lengths may be symbolic."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import zip_longest


class IRError(Exception):
    """An ill-formed graph. This is a fault of the compiler, never of its input."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise IRError(fault)


@dataclass(frozen=True)
class Symbolic:
    """A length that is known only when the graph runs: a sum of named lengths and a constant."""

    names: tuple[str, ...]
    constant: int = 0

    def __add__(self, other: Length) -> Symbolic:
        if isinstance(other, int):
            return Symbolic(self.names, self.constant + other)
        return Symbolic(tuple(sorted(self.names + other.names)), self.constant + other.constant)

    __radd__ = __add__

    def __repr__(self) -> str:
        return "+".join([*self.names, *([str(self.constant)] if self.constant else [])])


type Length = int | Symbolic
type Shape = tuple[Length, ...]

BATCH, TOKENS, PAST = Symbolic(("batch",)), Symbolic(("tokens",)), Symbolic(("past",))


def bind(shape: Shape, lengths: Mapping[Symbolic, int]) -> Shape:
    """The shape with some named lengths replaced by numbers."""

    def bound(length: Length) -> Length:
        if isinstance(length, int):
            return length
        total: Length = length.constant
        for name in length.names:
            total += lengths.get(Symbolic((name,)), Symbolic((name,)))
        return total

    return tuple(map(bound, shape))


def broadcast(first: Shape, second: Shape) -> Shape:
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))
    require(all(a == b or 1 in (a, b) for a, b in pairs), "shapes do not broadcast")
    return tuple(b if a == 1 else a for a, b in reversed(pairs))


class Kind(StrEnum):
    """The IR does not say how many bits an element has. Each target chooses that."""

    FLOAT = "float"
    INT = "int"
    TUPLE = "tuple"


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    kind: Kind = Kind.FLOAT

    def __str__(self) -> str:
        return f"{self.kind}{list(self.shape)}"


@dataclass(frozen=True)
class TupleType(TensorType):
    """The type of an op with several results."""

    shape: Shape = ()
    kind: Kind = Kind.TUPLE
    parts: tuple[TensorType, ...] = ()

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parts))})"
