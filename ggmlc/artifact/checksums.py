"""File checksums that can be taken piece by piece, in any order, while a file is written."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from itertools import accumulate, chain, groupby
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, json
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

_READ_SIZE = 1 << 20
_BATCH = 64  # pieces that one thread reads at a go
_MAX_PIECES = 4_000_000  # a terabyte of weights has fewer


class Piece(NamedTuple):
    offset: int
    size: int
    digest: bytes

    @classmethod
    def of(cls, offset: int, data: bytes | memoryview) -> Piece:
        return cls(offset, memoryview(data).nbytes, xxh3_128_digest(data))


class Checksum(Struct, frozen=True):
    """The xxh3-128 of the pieces' xxh3-128 digests, and how the file is cut: `SIZE*COUNT` runs, in order."""

    size: int
    pieces: Annotated[str, Meta(pattern=r"\A(?:[1-9][0-9]{0,8}\*[0-9]{1,6}(?: |\Z))*+\Z")]
    xxh3: str

    @classmethod
    def of_pieces(cls, pieces: Iterable[Piece]) -> Checksum:
        """The pieces must cover the file exactly."""
        ordered = sorted(pieces)
        runs = (f"{size}*{len(list(run))}" for size, run in groupby(piece.size for piece in ordered))
        digest = xxh3_128_hexdigest(b"".join(piece.digest for piece in ordered))
        return cls(sum(piece.size for piece in ordered), " ".join(runs), digest)

    @classmethod
    def of_file(cls, path: Path) -> Checksum:
        whole, rest = divmod(path.stat().st_size, _READ_SIZE)
        return cls.of_pieces(_read_pieces(path, 0, [_READ_SIZE] * whole + [rest] * bool(rest)))

    @classmethod
    def of_bytes(cls, data: bytes) -> Checksum:
        """The same as `of_file` for a file with this content."""
        return cls.of_pieces(
            Piece.of(start, data[start : start + _READ_SIZE]) for start in range(0, len(data), _READ_SIZE)
        )

    def matches(self, path: Path, pool: Executor) -> bool:
        runs = [(int(size), int(count)) for size, count in (run.split("*") for run in self.pieces.split())]
        if not path.stat().st_size == self.size == sum(size * count for size, count in runs):
            return False
        if sum(count for _, count in runs) > _MAX_PIECES:
            return False
        sizes = [size for size, count in runs for _ in range(count)]
        offsets = [0, *accumulate(sizes)]
        batches = pool.map(
            lambda first: _read_pieces(path, offsets[first], sizes[first : first + _BATCH]),
            range(0, len(sizes), _BATCH),
        )
        return Checksum.of_pieces(chain.from_iterable(batches)) == self


def digest_of_files(files: Mapping[str, Checksum], names: Iterable[str]) -> str:
    return xxh3_128_hexdigest(json.encode([files.get(name) for name in names]))


def _read_pieces(path: Path, offset: int, sizes: list[int]) -> list[Piece]:
    buffer, pieces = memoryview(bytearray(max(sizes, default=0))), []
    with path.open("rb") as file:
        file.seek(offset)
        for size in sizes:
            pieces.append(Piece.of(offset, buffer[: file.readinto(buffer[:size])]))
            offset += size
    return pieces
