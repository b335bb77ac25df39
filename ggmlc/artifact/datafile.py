"""A binary file that is laid out first and filled afterwards, by several threads, without holding any weight whole."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np

from ggmlc.artifact.checksums import Checksum, Piece
from ggmlc.weights.form import Part
from ggmlc.weights.weight import Plane, Weight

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
        self._literals: list[tuple[int, bytes | memoryview]] = []
        self._planes: dict[Weight, dict[Part, Extent]] = {}

    def place(self, plane: Plane) -> Extent:
        """Reserve room for a plane. Placing it again returns the same extent."""
        extents = self._planes.setdefault(plane.weight, {})
        if plane.part not in extents:
            extents[plane.part] = self._reserve(plane.size)
        return extents[plane.part]

    def place_bytes(self, data: bytes | memoryview) -> Extent:
        extent = self._reserve(memoryview(data).nbytes)
        if extent.size:
            self._literals.append((extent.offset, data))
        return extent

    def _reserve(self, size: int) -> Extent:
        extent = Extent(self.size, size)
        if padding := -size % self._alignment:
            self._literals.append((self.size + size, bytes(padding)))
        self.size += size + padding
        return extent

    def write(self, path: Path, advance: Advance = lambda _: None) -> Checksum:
        jobs = deque((weight, piece) for weight in self._planes for piece in weight.pieces())
        pieces = [Piece.of(*literal) for literal in self._literals]
        backlog, turn = deque(self._literals), Lock()

        def flush(wait: bool) -> None:
            """One thread at a time writes everyone's pieces. The others go on decoding, unless too much is waiting."""
            if turn.acquire(wait):
                try:
                    while backlog:
                        offset, data = backlog.popleft()
                        file.seek(offset)
                        advance(file.write(data))
                finally:
                    turn.release()

        def work() -> None:
            while job := _next(jobs):
                weight, (start, stop) = job
                parts = weight.read(start, stop).parts
                for part, extent in self._planes[weight].items():
                    backlog.append(ready := (extent.offset + start * parts[part].shape[1], parts[part].data))
                    pieces.append(Piece.of(*ready))
                flush(wait=len(backlog) > _MAX_BACKLOG)

        # After freeing a block this large, glibc reuses smaller ones instead of mapping new pages for each.
        np.empty(_LARGE_BLOCK, np.uint8)
        count = min(os.cpu_count() or 1, _MAX_THREADS)
        with path.open("wb") as file, ThreadPoolExecutor(count) as pool:
            try:
                flush(wait=True)
                for worker in as_completed([pool.submit(work) for _ in range(count if jobs else 0)]):
                    worker.result()
                flush(wait=True)
            finally:
                jobs.clear()  # after a failure or Ctrl-C, the other threads stop at their next piece
        return Checksum.of_pieces(pieces)


def _next(jobs: deque[_Job]) -> _Job | None:
    try:
        return jobs.popleft()
    except IndexError:
        return None
