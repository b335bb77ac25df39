"""The log of a vendor's compiler, for the message of its failure."""

from collections import deque
from collections.abc import Iterable

from ggmlc.support.errors import quoted

_LINES = 20


def log_ending(log: Iterable[str]) -> str:
    """To follow a sentence."""
    lines = deque(filter(None, map(str.strip, log)), _LINES)
    return " Its log ends:\n" + "".join(f"  {quoted(line, 400)}\n" for line in lines) if lines else ""
