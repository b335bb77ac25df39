"""The limit on the size of a text to encode."""

from ggmlc.support.errors import GgmlcError, TooLongError

MAX_PROMPT_SIZE = 8_000_000  # characters: about two million tokens


def too_long_prompt() -> GgmlcError:
    return TooLongError(f"The prompt has over {MAX_PROMPT_SIZE:,} characters, which is the limit.", "Shorten it.")
