"""A binary file that is laid out first and filled afterwards, by several threads, without holding any weight whole."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from pathlib import Path
from threading import Lock
from typing import BinaryIO, NamedTuple

import numpy as np

from ggmlc.artifact.checksums import Checksum, Piece
from ggmlc.weights.form import Part
from ggmlc.weights.weight import PIECE_SIZE, Plane, Weight

Advance = Callable[[int], object]  # is called with the size of each piece that has been written
_Job = tuple[Weight, tuple[int, int]]

_MAX_THREADS = 8  # each holds up to some 25 MB, and more would only wait for the interpreter's lock
_MAX_BACKLOG = 8
_LARGE_BLOCK = 30 << 20


class Extent(NamedTuple):
    offset: int
    size: int


class DataFile:
    def __init__(self, alignment: int = 64) -> None:
        self.size = 0
        self._alignment = alignment
        self.literals: list[tuple[int, bytes | memoryview]] = []
        self.planes: dict[Weight, dict[Part, Extent]] = {}

    def place(self, plane: Plane) -> Extent:
        """Reserve room for a plane. Placing it again returns the same extent."""
        extents = self.planes.setdefault(plane.weight, {})
        if plane.part not in extents:
            extents[plane.part] = self._reserve(plane.size)
        return extents[plane.part]

    def place_bytes(self, data: bytes | memoryview) -> Extent:
        extent = self._reserve(memoryview(data).nbytes)
        if extent.size:
            self.literals.append((extent.offset, data))
        return extent

    def _reserve(self, size: int) -> Extent:
        extent = Extent(self.size, size)
        if padding := -size % self._alignment:
            self.literals.append((self.size + size, bytes(padding)))
        self.size += size + padding
        return extent

    def write(self, path: Path, advance: Advance = lambda _: None) -> Checksum:
        return write_files({path: self}, advance)[path]


def write_files(files: Mapping[Path, DataFile], advance: Advance) -> dict[Path, Checksum]:
    """Each weight is read once, however many views of it the files hold."""
    outputs = {path: _Output(path, data, advance) for path, data in files.items()}
    views = defaultdict[Weight, list[_Placed]](list)
    for path, data in files.items():
        for weight, extents in data.planes.items():
            views[weight.root].append(_Placed(weight, extents, outputs[path]))
    jobs = deque((root, piece) for root, placed in views.items() for piece in _pieces(root, placed))

    def work() -> None:
        while job := _next(jobs):
            root, (start, stop) = job
            rows = root.read(start, stop)
            for weight, extents, output in views[root]:
                parts = weight.from_root(rows).parts
                for part, extent in extents.items():
                    output.put(extent.offset + start * parts[part].shape[1], parts[part].data)

    # After freeing a block this large, glibc reuses smaller ones instead of mapping new pages for each.
    np.empty(_LARGE_BLOCK, np.uint8)
    count = min(os.cpu_count() or 1, _MAX_THREADS)
    with ExitStack() as stack:
        for output in outputs.values():
            stack.callback(output.close)
        pool = stack.enter_context(ThreadPoolExecutor(count))
        stack.callback(jobs.clear)  # after a failure or Ctrl-C, the other threads stop at their next piece
        for worker in as_completed([pool.submit(work) for _ in range(count if jobs else 0)]):
            worker.result()
        return {path: output.finish() for path, output in outputs.items()}


class _Output:
    """A file that is open from its first piece to its last, since a model may have thousands."""

    def __init__(self, path: Path, data: DataFile, advance: Advance) -> None:
        self._path, self._unwritten, self._advance = path, data.size, advance
        self._backlog, self._turn = deque(data.literals), Lock()
        self._pieces = [Piece.of(*literal) for literal in data.literals]
        self._file: BinaryIO | None = None

    def put(self, offset: int, data: memoryview) -> None:
        self._pieces.append(Piece.of(offset, data))
        self._backlog.append((offset, data))
        self._flush(wait=len(self._backlog) > _MAX_BACKLOG)

    def finish(self) -> Checksum:
        self._flush(wait=True)
        return Checksum.of_pieces(self._pieces)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _flush(self, wait: bool) -> None:
        """One thread at a time writes everyone's pieces. The others go on decoding, unless too much is waiting."""
        if not self._turn.acquire(wait):
            return
        try:
            file = self._file = self._file or self._path.open("wb")
            while self._backlog:
                offset, data = self._backlog.popleft()
                file.seek(offset)
                self._advance(written := file.write(data))
                self._unwritten -= written
            if not self._unwritten:
                file.close()
        finally:
            self._turn.release()


class _Placed(NamedTuple):
    weight: Weight
    extents: Mapping[Part, Extent]
    output: _Output


def _pieces(root: Weight, views: Sequence[_Placed]) -> Iterator[tuple[int, int]]:
    widest = max(view.weight.working_row_size for view in views)
    return root.pieces(size=PIECE_SIZE * root.working_row_size // widest)


def _next(jobs: deque[_Job]) -> _Job | None:
    try:
        return jobs.popleft()
    except IndexError:
        return None
