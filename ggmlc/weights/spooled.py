"""A requantised weight whose codes were chosen in advance, and wait in a file until a target writes them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ggmlc.weights.form import Bytes, Form, Part, Rows
from ggmlc.weights.quantizer import Requantized
from ggmlc.weights.weight import BlockFormat, StoredWeight, Weight


class Spooled(Requantized):
    def __init__(self, base: Weight, form: Form, path: Path) -> None:
        super().__init__(base, form)
        codes_size = form.row_size(Part.CODES, self.columns)

        def decode(rows: Bytes) -> dict[Part, Bytes]:
            return {Part.CODES: rows[:, :codes_size].copy(), Part.SCALES: rows[:, codes_size:].copy()}

        format = BlockFormat("spooled", self.columns, form.size(1, self.columns), form, decode)
        self._path, self._stored = path, StoredWeight.in_file(self.name, self.rows, self.columns, format, path, 0)

    def append(self, pieces: Iterable[Rows]) -> None:
        with self._path.open("ab") as file:
            for rows in pieces:
                file.write(np.hstack([rows.parts[Part.CODES], rows.parts[Part.SCALES]]).data)

    def read(self, start: int, stop: int) -> Rows:
        return self._stored.read(start, stop)
