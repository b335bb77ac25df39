"""Protobuf's framing, which lets a MindIR file be written and read without holding its parameters in memory."""

import mmap
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError

from ggmlc.formats import protobuf
from ggmlc.formats.mindir.schema import GRAPH_FIELD, PARAMETER_FIELD, RAW_DATA_FIELD, ModelProto, Proto
from ggmlc.formats.protobuf import DELIMITED, VARINT, field_head
from ggmlc.support.errors import DamagedArtifactError, quoted

MAX_GRAPH_SIZE = 8 << 20  # without the data of parameters
MAX_FIELDS = 200_000  # of the model, its graph and its parameters together; a parameter takes about eight
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


def parameter_head(tensor: Proto, size: int) -> bytes:
    """The bytes that, followed by `size` bytes of data, form a model with just this parameter.

    Protobuf merges messages that follow one another, so a file is a series of these, then the rest of the model.
    """
    head = tensor.SerializeToString() + field_head(RAW_DATA_FIELD, size)
    for field in (PARAMETER_FIELD, GRAPH_FIELD):
        head = field_head(field, len(head) + size) + head
    return bytes(head)


def skim(path: Path) -> Proto:
    """The model without its parameters' bytes. Data in the file itself is given as an offset and a length."""
    try:
        if not path.stat().st_size:
            raise DecodeError
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Skimmer(data, path.name).model()
    except DecodeError:
        raise DamagedArtifactError(f"{quoted(path.name)} is not MindIR, or is cut short.") from None


class _Span(NamedTuple):
    start: int
    stop: int


class _Skimmer:
    def __init__(self, data: mmap.mmap, name: str) -> None:
        self._data, self._name = data, name
        self._counter, self._parsed = count(1), 0

    def model(self) -> Proto:
        model = ModelProto()
        for graph in self._merge(model, _Span(0, len(self._data)), but=GRAPH_FIELD):
            for parameter in self._merge(model.graph, graph, but=PARAMETER_FIELD):
                tensor = model.graph.parameter.add()
                for start, stop in list(self._merge(tensor, parameter, but=RAW_DATA_FIELD)):
                    if not tensor.external_data.location:
                        tensor.external_data.offset, tensor.external_data.length = start, stop - start
        return model

    def _merge(self, message: Proto, span: _Span, but: int) -> Iterator[_Span]:
        """Parse each field into the message, except the fields numbered `but`, whose spans are yielded."""
        position = span.start
        while position < span.stop:
            key, start = self._varint(position)
            if key & 7 == DELIMITED:
                length, start = self._varint(start)
                stop = start + length
            elif key & 7 == VARINT:
                _, stop = self._varint(start)
            else:
                stop = start + _FIXED_SIZES.get(key & 7, span.stop)
            if stop > span.stop:
                raise DecodeError
            skipped = key == protobuf.key(but, DELIMITED)
            self._parsed += 0 if skipped else stop - position
            if next(self._counter) > MAX_FIELDS or self._parsed > MAX_GRAPH_SIZE:
                raise DamagedArtifactError(f"{quoted(self._name)} has a far larger graph than any bundle.")
            if skipped:
                yield _Span(start, stop)
            else:
                message.MergeFromString(self._data[position:stop])
            position = stop

    def _varint(self, position: int) -> tuple[int, int]:
        value = 0
        for index, byte in enumerate(self._data[position : position + _LONGEST_VARINT]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, position + index + 1
        raise DecodeError
