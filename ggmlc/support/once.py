"""A memo for values that several parts of a graph share."""

from collections.abc import Callable, Hashable
from typing import Any


class Once:
    """Makes a value the first time that its key is asked for."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def __call__[T](self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        value: T = self._made[key]
        return value

    def __getitem__(self, key: Hashable) -> Any:
        """A value that has been made already."""
        return self._made[key]
