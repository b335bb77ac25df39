"""Finds markers in a text that arrives in pieces."""

import re
from collections.abc import Iterable, Iterator


class Scanner:
    """Holds back only what could still turn out to be a marker."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces, self._held = iter(pieces), ""
        self.found: str | None = None  # the marker that ended the last `until`, or None if the text ended

    def until(self, *markers: str) -> Iterator[str]:
        """The text before the first marker, which is then consumed."""
        self.found = None
        whole = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while not (match := whole.search(self._held)):
            if text := self._take(min((_partial_start(self._held, each) for each in markers), default=len(self._held))):
                yield text
            if not self._read():
                yield from filter(None, [self._take(len(self._held))])
                return
        self.found = match[0]
        yield from filter(None, [self._take(match.end())[: match.start()]])

    def space(self) -> str:
        """Consumes the white space that comes next."""
        while not self._held.strip() and self._read():
            pass
        return self._take(len(self._held) - len(self._held.lstrip()))

    def sees(self, *markers: str) -> str | None:
        """The marker that comes next, if any does. It is not consumed."""
        while any(each != self._held and each.startswith(self._held) for each in markers) and self._read():
            pass
        return next(filter(self._held.startswith, markers), None)

    def skip(self, marker: str) -> None:
        self._held = self._held.removeprefix(marker)

    def rest(self) -> str:
        return "".join(self.until())

    def _read(self) -> bool:
        piece = next(self._pieces, None)
        self._held += piece or ""
        return piece is not None

    def _take(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        return text


def _partial_start(text: str, marker: str) -> int:
    """Where the longest end of the text that begins the marker starts."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text) + 1)
    return next(start for start in starts if marker.startswith(text[start:]))
