"""A weight is a matrix that is read only when asked for, a range of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.errors import DamagedModelError, GgmlcError, quoted
from ggmlc.weights.form import Bytes, Floats, Form, Part, Rows

PIECE_SIZE = 1 << 21  # of the largest array that reading a piece makes


class Weight(ABC):
    """Weights compare by identity: two nodes that hold the same object share its bytes in every artefact."""

    name: str
    rows: int
    columns: int
    form: Form
    auxiliary = False  # small and too sensitive to requantise, as a router, a gate or an adapter is
    rows_together = 1  # reading any of a run of this many rows costs as much as reading them all

    @abstractmethod
    def read(self, start: int, stop: int) -> Rows:
        """Safe to call from several threads at once."""

    def plane(self, part: Part) -> Plane:
        """Where the bytes of a part come from. A view that does not change a part returns the plane of its base."""
        return Plane(self, part)

    @property
    def size(self) -> int:
        """The bytes of all its planes."""
        return self.form.size(self.rows, self.columns)

    @property
    def label(self) -> str:
        """Its form, as reports show it."""
        return str(self.form)

    @property
    def file_format(self) -> BlockFormat | None:
        """The type that it has in the GGUF file, or None if it is computed."""
        return None

    @property
    def working_row_size(self) -> int:
        """The bytes that a row takes while it is read. A computed weight passes through float32."""
        return 4 * self.columns

    def pieces(self, start: int = 0, stop: int | None = None, size: int = PIECE_SIZE) -> Iterator[tuple[int, int]]:
        """Row ranges that cover the weight, or a range of it. By default each stays in the processor's cache."""
        step = max(1, size // self.working_row_size // self.rows_together) * self.rows_together
        stop = self.rows if stop is None else stop
        return ((first, min(first + step, stop)) for first in range(start, stop, step))

    def floats(self, start: int, stop: int) -> Floats:
        return self.read(start, stop).floats()

    @property
    def root(self) -> Weight:
        """What it is a `Rowwise` view of, or itself. One read of a root serves all its views."""
        return self

    def from_root(self, rows: Rows) -> Rows:
        return rows


class Rowwise(Weight):
    """A view that makes each row from the same row of its base."""

    def __init__(self, base: Weight, form: Form, columns: int = 0, suffix: str = "") -> None:
        self.base, self.form = base, form
        self.name, self.rows, self.columns = base.name + suffix, base.rows, columns or base.columns
        self.rows_together = base.rows_together

    def from_base(self, rows: Rows) -> Rows:
        return rows

    def read(self, start: int, stop: int) -> Rows:
        return self.from_base(self.base.read(start, stop))

    @property
    def working_row_size(self) -> int:
        return max(self.base.working_row_size, self.form.size(1, self.columns))

    @property
    def root(self) -> Weight:
        return self.base.root

    def from_root(self, rows: Rows) -> Rows:
        return self.from_base(self.base.from_root(rows))


class Plane(NamedTuple):
    """One part of a weight over all its rows: what a target stores as one constant."""

    weight: Weight
    part: Part

    @property
    def size(self) -> int:
        return self.weight.rows * self.weight.form.row_size(self.part, self.weight.columns)


@dataclass(frozen=True)
class BlockFormat:
    """One of ggml's tensor types. `decode` takes whole rows of blocks, [rows, row size]."""

    name: str
    block_elements: int
    block_size: int
    form: Form
    decode: Callable[[Bytes], dict[Part, Bytes]]

    def row_size(self, columns: int) -> int:
        return columns // self.block_elements * self.block_size


@dataclass(eq=False)
class StoredWeight(Weight):
    """A weight that lies in a file as ggml's blocks. Its row views move whole blocks, and so change no value."""

    name: str
    rows: int
    columns: int
    format: BlockFormat
    blocks: Callable[[int, int], Bytes]  # a range of rows, raw
    auxiliary: bool = False

    def __post_init__(self) -> None:
        self.form = self.format.form

    @property
    def file_format(self) -> BlockFormat:
        return self.format

    @property
    def working_row_size(self) -> int:
        return max(self.columns, self.format.row_size(self.columns))

    @classmethod
    def in_file(cls, name: str, rows: int, columns: int, format: BlockFormat, path: Path, offset: int) -> StoredWeight:
        row_size = format.row_size(columns)

        def blocks(start: int, stop: int) -> Bytes:
            data = np.empty((stop - start, row_size), np.uint8)
            with path.open("rb") as file:
                file.seek(offset + start * row_size)
                if file.readinto(data.data) != data.size:
                    raise GgmlcError(f"{quoted(path.name)} shrank while it was read.", "Try again once it is complete.")
            return data

        return cls(name, rows, columns, format, blocks)

    def read(self, start: int, stop: int) -> Rows:
        rows = Rows(self.form, self.format.decode(self.blocks(start, stop)))
        if not rows.all_finite():
            fault = "a scale that is NaN, infinite or beyond float16" if self.form.group else "a NaN or an infinity"
            raise DamagedModelError(f"The tensor {quoted(self.name)} has {fault}.")
        return rows

    def selected(self, name: str, order: NDArray[np.intp]) -> StoredWeight:
        """Row i is the base's row `order[i]`. Neighbours in `order` should lie close together."""

        def blocks(start: int, stop: int) -> Bytes:
            wanted = order[start:stop]
            first = int(wanted.min())
            return self.blocks(first, int(wanted.max()) + 1).take(wanted - first, axis=0)

        return replace(self, name=name, rows=len(order), blocks=blocks)
