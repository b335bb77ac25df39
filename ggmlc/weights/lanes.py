"""Short vectors with numpy's operators, which record what is done to them as LLVM instructions.

Code that repacks weights is written for one block of them. `kernel` compiles it to a loop of SIMD instructions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

type Operand = Lanes | ArrayLike  # a constant has one number, or one for each lane


@dataclass(frozen=True, eq=False)
class Lanes:
    """Its numbers are integers, which wrap around, or float32."""

    dtype: np.dtype[Any]
    size: int
    instruction: str  # a template for its operands, each with its type; `{0.name}` is one without
    operands: tuple[Lanes, ...] = ()
    table: NDArray[Any] | None = None  # the instruction has its address, so it must stay alive

    @property
    def element_type(self) -> str:
        return "float" if self.dtype.kind == "f" else f"i{8 * self.dtype.itemsize}"

    @property
    def type(self) -> str:
        return f"<{self.size} x {self.element_type}>"

    def _binary(self, signed: str, unsigned: str, floating: str, other: Operand) -> Lanes:
        name = {"i": signed, "u": unsigned, "f": floating}[self.dtype.kind]
        return Lanes(self.dtype, self.size, f"{name} {{0}}, {{1.name}}", (self, self._like(other)))

    def __add__(self, other: Operand) -> Lanes:
        return self._binary("add", "add", "fadd", other)

    def __sub__(self, other: Operand) -> Lanes:
        return self._binary("sub", "sub", "fsub", other)

    def __mul__(self, other: Operand) -> Lanes:
        return self._binary("mul", "mul", "fmul", other)

    def __and__(self, other: Operand) -> Lanes:
        return self._binary("and", "and", "", other)

    def __or__(self, other: Operand) -> Lanes:
        return self._binary("or", "or", "", other)

    def __xor__(self, other: Operand) -> Lanes:
        return self._binary("xor", "xor", "", other)

    def __lshift__(self, other: Operand) -> Lanes:
        return self._binary("shl", "shl", "", other)

    def __rshift__(self, other: Operand) -> Lanes:
        return self._binary("ashr", "lshr", "", other)

    def above(self, limit: Operand, then: Operand = 1, otherwise: Operand = 0) -> Lanes:
        """`then` in the lanes that exceed the limit, and `otherwise` in the others. For integers."""
        compare = f"icmp {'sgt' if self.dtype.kind == 'i' else 'ugt'} {{0}}, {{1.name}}"
        exceeds = _Flags(self.dtype, self.size, compare, (self, self._like(limit)))
        return Lanes(self.dtype, self.size, "select {0}, {1}, {2}", (exceeds, self._like(then), self._like(otherwise)))

    def at_least(self, limit: int) -> Lanes:
        return self.above(limit, self, limit)

    def at_most(self, limit: int) -> Lanes:
        return self.above(limit, limit, self)

    def view(self, dtype: DTypeLike) -> Lanes:
        """The same bits as other numbers, the lowest byte first."""
        return self._cast("bitcast", np.dtype(dtype), self.size * self.dtype.itemsize // np.dtype(dtype).itemsize)

    def astype(self, dtype: DTypeLike) -> Lanes:
        """From integers."""
        new, signed = np.dtype(dtype), self.dtype.kind == "i"
        if new.kind == "f":
            return self._cast("sitofp" if signed else "uitofp", new, self.size)
        if new.itemsize > self.dtype.itemsize:
            return self._cast("sext" if signed else "zext", new, self.size)
        return self._cast("trunc" if new.itemsize < self.dtype.itemsize else "bitcast", new, self.size)

    def __getitem__(self, index: slice | NDArray[Any]) -> Lanes:
        return _shuffled(self, self, np.arange(self.size)[index])

    def repeat(self, times: int) -> Lanes:
        return self[np.arange(self.size).repeat(times)]

    def looked_up(self, table: NDArray[Any]) -> Lanes:
        """No lane may be able to point past the table's end."""
        entry, indices = Lanes(table.dtype, self.size, ""), self.astype(np.int32)
        address = f"getelementptr {entry.element_type}, ptr inttoptr (i64 {table.ctypes.data} to ptr), {{0}}"
        gather = f"call {entry.type} @llvm.masked.gather({{0}}, <{self.size} x i1> splat (i1 1), {entry.type} poison)"
        return Lanes(table.dtype, self.size, gather, (_Addresses(table.dtype, self.size, address, (indices,), table),))

    def _cast(self, name: str, dtype: np.dtype[Any], size: int) -> Lanes:
        return Lanes(dtype, size, f"{name} {{0}} to {Lanes(dtype, size, '').type}", (self,))

    def _like(self, other: Operand) -> Lanes:
        """As lanes of this type. Each of fewer lanes serves a run of these."""
        if isinstance(other, Lanes):
            return other.repeat(self.size // other.size) if other.size < self.size else other
        numbers = np.broadcast_to(np.asarray(other).astype(self.dtype), self.size).view(f"i{self.dtype.itemsize}")
        return Lanes(self.dtype, self.size, f"bitcast {_literal(numbers)} to {self.type}")


class _Flags(Lanes):
    element_type = "i1"


class _Addresses(Lanes):
    element_type = "ptr"


@dataclass(frozen=True, eq=False)
class Loaded(Lanes):
    """Bytes of a kernel's input. A range of them is loaded by itself."""

    pointer: str = ""
    offset: int = 0

    @classmethod
    def at(cls, pointer: str, offset: int, size: int) -> Loaded:
        address = _Address(np.dtype(np.uint8), 1, f"getelementptr i8, ptr {pointer}, i64 {offset}")
        return cls(address.dtype, size, f"load <{size} x i8>, {{0}}, align 1", (address,), None, pointer, offset)

    def __getitem__(self, index: slice | NDArray[Any]) -> Lanes:
        if isinstance(index, slice) and (places := range(self.size)[index]).step == 1:
            return self.at(self.pointer, self.offset + places.start, len(places))
        return super().__getitem__(index)


class _Address(Lanes):
    type = "ptr"


def concatenate(parts: Sequence[Lanes]) -> Lanes:
    if len(parts) == 1:
        return parts[0]
    left, right = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    size = max(left.size, right.size)  # LLVM shuffles two vectors of one size
    first, second = (part if part.size == size else part[np.arange(size) % part.size] for part in (left, right))
    return _shuffled(first, second, np.r_[: left.size, size : size + right.size])


def _shuffled(left: Lanes, right: Lanes, places: NDArray[Any]) -> Lanes:
    order = _literal(places.ravel().astype(np.int32))
    return Lanes(left.dtype, places.size, f"shufflevector {{0}}, {{1}}, {order}", (left, right))


def _literal(numbers: NDArray[Any]) -> str:
    element = f"i{8 * numbers.itemsize}"
    return f"<{numbers.size} x {element}> <{', '.join(f'{element} {number}' for number in numbers.tolist())}>"
