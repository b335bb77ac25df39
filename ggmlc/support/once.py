"""A memo for values that several parts of a graph share."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")


class Once:
    """Makes a value the first time that its key is asked for."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def __call__(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._made:
            self._made[key] = make()
        value: _T = self._made[key]
        return value

    def __getitem__(self, key: Hashable) -> Any:
        """A value that has been made already."""
        return self._made[key]
