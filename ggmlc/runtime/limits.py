"""Checks texts against what an artefact takes."""

import operator
from collections.abc import Iterable

from ggmlc.artifact.manifest import Manifest
from ggmlc.support.errors import GgmlcError, TooLongError


def require_within(
    manifest: Manifest, count: int, limit: int, name: str, what: str = "The text", remedy: str = "Shorten it"
) -> None:
    if count <= limit:
        return
    limits = manifest.limits
    if limit == limits.prompt < limits.context:
        remedy += ", or compile the model with a larger --prompt-limit"
    elif limits.context < manifest.model.trained_context:
        remedy += ", or compile the model with a larger --context"
    raise TooLongError(f"{what} has {count:,} tokens, and the artefact's {name} is {limit:,}.", f"{remedy}.")


def checked_tokens(manifest: Manifest, tokens: Iterable[int]) -> list[int]:
    """Runtimes read past their tables, or return zeros, for an id that is out of range."""
    ids, size = list(map(operator.index, tokens)), manifest.model.vocabulary
    if not ids:
        raise GgmlcError("The prompt is empty.", "Give at least one token.")
    if strays := [token for token in ids if not 0 <= token < size]:
        raise GgmlcError(f"There is no token {strays[0]}.", f"Give ids from 0 to {size - 1}.")
    return ids
