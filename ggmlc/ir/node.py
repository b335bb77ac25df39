"""The base classes of ops. An op also stands for its value, so ops refer directly to their operands."""

from abc import ABCMeta, abstractmethod
from annotationlib import Format, get_annotations
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from ggmlc.ir.types import IRError, Kind, Shape, TensorType, TupleType, require

type Array = NDArray[Any]
type Values = Callable[[Op], Array]


class _OpClass(ABCMeta):
    # ABCMeta's own check allows for virtual subclasses, and would take a fifth of the time of every pass.
    __instancecheck__ = type.__instancecheck__


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class _Record:
    """Ops are immutable. mypy enforces that, because frozen dataclasses take twice as long to import and to make."""

    def __init_subclass__(cls) -> None:
        if get_annotations(cls, format=Format.FORWARDREF):
            dataclass(eq=False, repr=False)(cls)


class Op(_Record, metaclass=_OpClass):
    """A subclass declares its inputs and attributes as fields, its shape rule as `infer`, its meaning as `evaluate`."""

    type: TensorType = field(init=False)
    operands: dict[str, Op] = field(init=False)  # by field; a tuple of ops gives `parts[0]`, `parts[1]` and so on

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        operands: dict[str, Op] = {}
        for name, value in vars(self).items():
            if _is_op_tuple(value):
                operands |= {f"{name}[{index}]": operand for index, operand in enumerate(value)}
            elif isinstance(value, Op):
                operands[name] = value
        object.__setattr__(self, "operands", operands)
        try:
            object.__setattr__(self, "type", self.infer())
        except IRError as error:
            given = ", ".join(f"{name}: {operand.type}" for name, operand in operands.items())
            raise IRError(f"{self.kind_name}({given}): {error}") from None

    @abstractmethod
    def infer(self) -> TensorType: ...

    @abstractmethod
    def evaluate(self, value: Values) -> Array: ...

    @property
    def kind_name(self) -> str:
        return self.__class__.__name__

    @property
    def attributes(self) -> dict[str, Any]:
        """The fields that do not hold ops."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.init and f.name not in self.operands}
        return {name: value for name, value in values.items() if not _is_op_tuple(value)}

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def width(self) -> int:
        """The length of the last axis."""
        return self.size(-1)

    @property
    def is_float(self) -> bool:
        return self.type.kind is Kind.FLOAT

    def size(self, axis: int) -> int:
        """The length of an axis that is known to be fixed."""
        length = self.shape[axis]
        if not isinstance(length, int):
            raise IRError(f"axis {axis} of {self.type} is not fixed")
        return length

    def with_operands(self, new: Callable[[Op], Op]) -> Self:
        operands: dict[str, Any] = {name: new(operand) for name, operand in self.operands.items()}
        if operands == self.operands:
            return self
        for name, value in vars(self).items():
            if _is_op_tuple(value):
                operands[name] = tuple(operands.pop(f"{name}[{index}]") for index in range(len(value)))
        return replace(self, **operands)


def _is_op_tuple(value: object) -> bool:
    return type(value) is tuple and bool(value) and isinstance(value[0], Op)


class MultiOp(Op):
    """An op with several results. Its own value is their tuple, and other ops use it through `results`."""

    @abstractmethod
    def infer_results(self) -> tuple[TensorType, ...]: ...

    @abstractmethod
    def evaluate_results(self, value: Values) -> tuple[Array, ...]: ...

    def infer(self) -> TensorType:
        return TupleType(parts=self.infer_results())

    def evaluate(self, value: Values) -> Any:
        return self.evaluate_results(value)

    def results(self) -> list[Result]:
        assert isinstance(self.type, TupleType)
        return [Result(self, index) for index in range(len(self.type.parts))]


class Result(Op):
    """One result of a `MultiOp`."""

    source: Op
    index: int

    def infer(self) -> TensorType:
        parts = self.source.type.parts if isinstance(self.source.type, TupleType) else ()
        require(0 <= self.index < len(parts), "there is no such result")
        return parts[self.index]

    def evaluate(self, value: Values) -> Array:
        return np.asarray(value(self.source)[self.index])
