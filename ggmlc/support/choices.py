"""Names that a user picks from a list."""

from collections.abc import Sequence
from difflib import get_close_matches

from ggmlc.support.errors import GgmlcError, quoted


def choose(name: str, known: Sequence[str], what: str) -> str:
    """The known name that a user means, in any letter case."""
    if (plain := name.strip().lower()) in known:
        return plain
    hint = "".join(f"Did you mean {near}? " for near in get_close_matches(plain, known, 1, 0.5))
    raise GgmlcError(f"There is no {what} {quoted(name)}.", f"{hint}Choose from {', '.join(known)}.")
