"""Many byte strings in one buffer, as GGUF files and OpenVINO's string ops both keep them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Strings:
    """An array of strings, left undecoded: string i is `data[begins[i]:ends[i]]`."""

    data: bytes
    begins: NDArray[np.int32]
    ends: NDArray[np.int32]

    @classmethod
    def of(cls, texts: Iterable[bytes]) -> Strings:
        texts = list(texts)
        edges = np.cumsum([0, *map(len, texts)], dtype=np.int32)
        return cls(b"".join(texts), edges[:-1], edges[1:])

    def __len__(self) -> int:
        return len(self.begins)

    def __getitem__(self, index: int) -> bytes:
        return self.data[self.begins[index] : self.ends[index]]

    def __iter__(self) -> Iterator[bytes]:
        return map(self.data.__getitem__, map(slice, self.begins.tolist(), self.ends.tolist(), strict=True))

    @property
    def array(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8)

    @property
    def sizes(self) -> NDArray[np.int32]:
        return self.ends - self.begins

    def decoded(self) -> list[str]:
        """A string that is not UTF-8 becomes empty."""
        try:
            return list(map(bytes.decode, self))
        except UnicodeDecodeError:
            return [text if (text := data.decode(errors="ignore")).encode() == data else "" for data in self]

    def take(self, which: NDArray[Any] | slice) -> Strings:
        """The strings that indices, a mask or a slice select, over the same buffer."""
        return Strings(self.data, self.begins[which], self.ends[which])

    def replace(self, which: NDArray[Any], others: Strings) -> Strings:
        """A copy with `others` in place of the selected strings."""
        begins, ends = self.begins.copy(), self.ends.copy()
        begins[which], ends[which] = others.begins + len(self.data), others.ends + len(self.data)
        return Strings(self.data + others.data, begins, ends)

    def packed(self) -> Strings:
        """The same strings, in order and without gaps, in a buffer of their own."""
        sizes = self.sizes
        ends = np.cumsum(sizes, dtype=np.int32)
        sources = np.repeat(self.begins - (ends - sizes), sizes)
        sources += np.arange(len(sources), dtype=np.int32)
        return Strings(self.array[sources].tobytes(), ends - sizes, ends)
