"""A GGUF file's keys, read by expected type."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.errors import DamagedModelError, quoted
from ggmlc.support.strings import Strings

type Value = bool | int | float | str | Strings | NDArray[Any]

MAX_SIZE = 1 << 24


class Metadata:
    """Typed access to keys. A getter without a default requires its key. It notes which keys have been read."""

    def __init__(self, values: Mapping[str, Value], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix
        self._read: set[str] = set()

    def under(self, prefix: str) -> Metadata:
        return Metadata(self.values, f"{self.prefix}{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def unread(self) -> list[str]:
        keys = (key.removeprefix(self.prefix) for key in self.values if key.startswith(self.prefix))
        return [key for key in keys if key not in self._read]

    def get(self, key: str) -> Value | None:
        self._read.add(key)
        return self.values.get(self.prefix + key)

    def integer(self, key: str, default: int | None = None) -> int:
        return self._typed(key, default, int, "a whole number")

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.integer(key, default)
        if not least <= value <= most:
            raise self.invalid(key, f"between {least} and {most:,}, not {value:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key)
        number = float(value) if type(value) is int else self._typed(key, default, float, "a number")
        if not math.isfinite(number):
            raise self.invalid(key, "a finite number")
        return number

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._typed(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, str, "text")

    def strings(self, key: str) -> Strings:
        return self._typed(key, None, Strings, "a list of texts")

    def array(self, key: str) -> NDArray[Any]:
        return self._typed(key, None, np.ndarray, "a list of numbers")

    def invalid(self, key: str, expected: str) -> DamagedModelError:
        return DamagedModelError(f"The key {quoted(self.prefix + key)} should be {expected}.")

    def _typed[T](self, key: str, default: T | None, kind: type[T], expected: str) -> T:
        value = self.get(key)
        if value is None:
            if default is None:
                raise DamagedModelError(f"The key {quoted(self.prefix + key)} is missing.")
            return default
        if type(value) is not kind:
            raise self.invalid(key, expected)
        return value
