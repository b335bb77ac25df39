"""The steps of a `tokenizer.json`, in version 1.0 of the format, which every release of the library reads.

A pattern must suit both Oniguruma and fancy-regex, the engines of the releases before and since 1.0.
"""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any

Component = dict[str, Any]


def replace(text: str, content: str) -> Component:
    return {"type": "Replace", "pattern": {"String": text}, "content": content}


def replace_matches(pattern: str, content: str) -> Component:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def map_characters(table: bytes) -> Component:
    return {"type": "Precompiled", "precompiled_charsmap": b64encode(table).decode()}


def split(pattern: str, behavior: str = "Isolated") -> Component:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def byte_level() -> Component:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def sequence(key: str, steps: Sequence[Component]) -> Component | None:
    return {"type": "Sequence", key: steps} if steps else None


def added_token(
    token: int, text: str, *, special: bool = False, normalized: bool = False, rstrip: bool = False
) -> Component:
    """One that is `normalized` is looked for after the normalisers have run, both on the text and on the token."""
    flags = {"single_word": False, "lstrip": False, "rstrip": rstrip, "normalized": normalized, "special": special}
    return {"id": token, "content": text, **flags}
