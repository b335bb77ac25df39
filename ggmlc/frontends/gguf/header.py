"""Parses the header of one GGUF file. Every count and range is checked before it is used; no tensor is read."""

import math
import re
import struct
from array import array
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128_hexdigest

from ggmlc.frontends.gguf.metadata import Metadata, Value
from ggmlc.support.errors import DamagedModelError, GgmlcError, quoted
from ggmlc.support.strings import Strings
from ggmlc.weights.formats import FORMATS
from ggmlc.weights.weight import BlockFormat

MAX_HEADER_SIZE = 64 << 20
MAX_KEYS = 10_000
MAX_TENSORS = 50_000
MAX_STRINGS = 3_000_000  # in all arrays together
MAX_RANK = 4

_STRING, _ARRAY = 8, 9
_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_DEFAULT_ALIGNMENT = 32
_READ_SIZE = 1 << 20
_RAW_PIECE = re.compile(r"(.*\.gguf)(?:\.part\d+of\d+|-split-[a-z])", re.IGNORECASE | re.DOTALL)
_Q2_0 = 42


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in numpy's order, the reverse of GGUF's
    type_id: int
    path: Path
    offset: int  # from the start of the file
    size: int  # for an unknown type, the room up to the next tensor

    @property
    def format(self) -> BlockFormat | None:
        return FORMATS.get(self.type_id)

    @property
    def type_name(self) -> str:
        if self.format:
            return self.format.name
        from gguf import GGMLQuantizationType

        return next((kind.name for kind in GGMLQuantizationType if kind == self.type_id), f"type {self.type_id}")


@dataclass(frozen=True)
class Header:
    version: int
    metadata: Metadata
    tensors: list[TensorInfo]
    digest: str
    end: int  # of its last tensor


def read_header(path: Path) -> Header:
    if piece := _RAW_PIECE.fullmatch(path.name):
        raise GgmlcError(
            f"{quoted(path.name)} is a raw piece of a file that was cut up for upload.",
            f"Join all the pieces in order, with `cat` or `copy /b`, into {quoted(piece[1])}.",
        )
    with path.open("rb") as file:
        reader = _Reader(file, path)
        version = _read_version(reader)
        tensor_count = reader.count("tensors", MAX_TENSORS)
        values: dict[str, Value] = {}
        for _ in range(reader.count("keys", MAX_KEYS)):
            key = reader.text()
            if key in values:
                raise reader.damaged(f"has the key {quoted(key)} twice")
            values[key] = reader.value(key)
        metadata = Metadata(values)
        tensors = _read_tensors(reader, tensor_count, metadata)
    end = tensors[-1].offset + tensors[-1].size if tensors else reader.position
    return Header(version, metadata, tensors, xxh3_128_hexdigest(memoryview(reader.data)[: reader.position]), end)


class _Reader:
    """A cursor over the start of a file, which is read only as far as needed."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.path = path
        self.file_size = path.stat().st_size
        self.data = bytearray(file.read(_READ_SIZE))
        self.position = 0
        self._file = file
        self._strings_left = MAX_STRINGS

    def damaged(self, fault: str) -> DamagedModelError:
        return DamagedModelError(
            f"{quoted(self.path.name)} {fault}.", "Download the file again, or convert the model anew."
        )

    def load(self, end: int) -> None:
        if end > MAX_HEADER_SIZE:
            raise self.damaged(f"claims a header of over {MAX_HEADER_SIZE >> 20} MiB, which is the limit")
        if end > len(self.data):
            self.data += self._file.read(max(end - len(self.data), _READ_SIZE))
        if end > len(self.data):
            raise self.damaged(f"is cut short: it ends inside its header, after {len(self.data):,} bytes")

    def take(self, size: int) -> bytearray:
        start, self.position = self.position, self.position + size
        self.load(self.position)
        return self.data[start : self.position]

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, things: str, limit: int) -> int:
        count: int = self.scalar("Q")
        if count > limit:
            raise self.damaged(f"claims {count:,} {things}, over the limit of {limit:,}")
        return count

    def text(self) -> str:
        return self.take(self.scalar("Q")).decode(errors="replace")

    def value(self, key: str) -> Value:
        kind = self.scalar("I")
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            scalar: Value = self.scalar(self._code(key, kind))
            return scalar
        kind = self.scalar("I")
        if kind == _STRING:
            return self._strings(self.count(f"more texts in {quoted(key)}", self._strings_left))
        dtype = np.dtype("<" + self._code(key, kind))
        return np.frombuffer(self.take(self.scalar("Q") * dtype.itemsize), dtype)

    def _code(self, key: str, kind: int) -> str:
        if kind not in _SCALAR_CODES:
            what = "nested lists, which llama.cpp refuses too," if kind == _ARRAY else f"the unknown value type {kind}"
            raise self.damaged(f"has {what} in the key {quoted(key)}")
        return _SCALAR_CODES[kind]

    def _strings(self, count: int) -> Strings:
        self._strings_left -= count
        start = end = self.position
        bounds = array("Q", [start])
        # A vocabulary makes this the hottest loop of the parser, so it leaves the bounds check to `unpack_from`.
        data, length_at, note = self.data, struct.Struct("<Q").unpack_from, bounds.append
        while left := count + 1 - len(bounds):
            try:
                for _ in range(left):
                    end += 8 + length_at(data, end)[0]
                    note(end)
            except struct.error, OverflowError:
                self.load(end + 8)
        edges = (np.frombuffer(bounds, np.uint64) - np.uint64(start)).astype(np.int32)
        return Strings(bytes(self.take(end - start)), edges[:-1] + 8, edges[1:])


def _read_version(reader: _Reader) -> int:
    if not reader.data.startswith(b"GGUF"):
        raise _not_gguf(reader.path, bytes(reader.data[:512]))
    reader.take(4)
    version: int = reader.scalar("I")
    name = quoted(reader.path.name)
    if version in (2 << 24, 3 << 24):
        raise GgmlcError(f"{name} is big-endian.", "Convert it with `gguf-convert-endian FILE little`.")
    if version < 2:
        raise GgmlcError(f"{name} is GGUF version {version}, which is obsolete.", "Download a newer conversion.")
    if version > 3:
        raise GgmlcError(f"{name} is GGUF version {version}; this ggmlc reads 2 and 3.", "Upgrade ggmlc.")
    return version


def _not_gguf(path: Path, start: bytes) -> GgmlcError:
    convert = "Download a GGUF file of the model, or make one with llama.cpp's convert_hf_to_gguf.py."
    if not start:
        what, next_step = "empty", "Download it again."
    elif start.startswith(b"version https://git-lfs"):
        what, next_step = "a Git LFS pointer, not the model", "Run `git lfs pull` in its repository."
    elif b"<html" in start.lower() or b"<!doctype" in start.lower():
        what, next_step = "a web page, not the model", "Use the file's download link (/resolve/, not /blob/)."
    elif start[:4] in (b"lmgg", b"fmgg", b"tjgg", b"algg"):
        what, next_step = "in the old GGML format", "Download a GGUF file of the model."
    elif start.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        what, next_step = "an archive, not a GGUF file", "Unpack it; for a PyTorch checkpoint, get a GGUF file instead."
    elif path.with_name("openvino_tokenizer.xml").exists():
        what, next_step = "part of a compiled model", "Give its folder, or the GGUF file."
    elif "imatrix" in path.name.lower():
        what, next_step = "an importance matrix, not a model", "Give the model that it was published with."
    elif start[8:10] == b'{"':
        what, next_step = "a safetensors file", convert
    else:
        what, next_step = "not a GGUF file", convert
    return GgmlcError(f"{quoted(path.name)} is {what}.", next_step)


def _read_tensors(reader: _Reader, count: int, metadata: Metadata) -> list[TensorInfo]:
    alignment = metadata.integer("general.alignment", _DEFAULT_ALIGNMENT)
    if alignment <= 0 or alignment.bit_count() != 1:
        raise metadata.invalid("general.alignment", "a power of two")
    entries = sorted(_read_entry(reader, alignment) for _ in range(count))
    data_start = reader.position + -reader.position % alignment
    bounds = [data_start + entry[0] for entry in entries] + [reader.file_size]
    tensors = []
    for (_, name, shape, type_id), (offset, bound) in zip(entries, pairwise(bounds), strict=True):
        format = FORMATS.get(type_id)
        size = format.row_size(math.prod(shape)) if format else max(bound - offset, 1)
        tensors.append(TensorInfo(name, shape, type_id, reader.path, offset, size))
    for tensor, end in zip(tensors, bounds[1:], strict=True):
        if (
            tensor.type_id == _Q2_0
            and 0 <= end - tensor.offset - tensor.size * 17 // 18 < alignment < tensor.size // 18
        ):
            raise GgmlcError(
                f"{quoted(reader.path.name)} has Q2_0 in groups of 128, which only a fork of llama.cpp reads.",
                "Choose the model's file with groups of 64.",
            )
    for first, second in pairwise(tensors):
        if first.offset + first.size > second.offset:
            raise reader.damaged(f"has overlapping tensors, {quoted(first.name)} and {quoted(second.name)}")
    if tensors and (needed := tensors[-1].offset + tensors[-1].size) > reader.file_size:
        missing = needed - reader.file_size
        raise reader.damaged(f"is cut short by {missing:,} bytes: it has {reader.file_size:,} of {needed:,}")
    return tensors


def _read_entry(reader: _Reader, alignment: int) -> tuple[int, str, tuple[int, ...], int]:
    name, rank = reader.text(), reader.scalar("I")
    if not 1 <= rank <= MAX_RANK:
        raise reader.damaged(f"gives the tensor {quoted(name)} {rank:,} dimensions; the limit is {MAX_RANK}")
    shape = struct.unpack(f"<{rank}Q", reader.take(8 * rank))[::-1]
    type_id, offset = reader.scalar("I"), reader.scalar("Q")
    if not 0 < math.prod(shape) < 1 << 63:
        raise reader.damaged(f"gives the tensor {quoted(name)} the impossible shape {list(shape)}")
    if (format := FORMATS.get(type_id)) and shape[-1] % format.block_elements:
        raise reader.damaged(
            f"gives the tensor {quoted(name)} rows of {shape[-1]}, "
            f"which are not whole {format.name} blocks of {format.block_elements}"
        )
    if offset % alignment:
        raise reader.damaged(f"does not align the tensor {quoted(name)} to {alignment} bytes")
    return offset, name, shape, type_id
