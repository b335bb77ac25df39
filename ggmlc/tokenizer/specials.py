"""The pattern that finds special tokens in text.

If PCRE2 cannot compile a pattern, OpenVINO silently matches nothing. A plain list of Gemma's 6,000 special tokens
is too long to compile. So the pattern factors out common prefixes and suffixes, and is checked against PCRE2's limits.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix

from ggmlc.support.errors import UnsupportedModelError
from ggmlc.tokenizer.vocabulary import Vocabulary

_MAX_COMPILED_SIZE = 65_000
_MAX_NESTING = 200
_CLASS_SIZE = 33  # bytes of a compiled character class; a `|` takes three, and any other byte two


def special_pattern(vocabulary: Vocabulary) -> str:
    """Matches the longest special token as its only group, along with any white space that the token swallows."""
    plain: set[str] = set()
    eaters: set[str] = set()
    for token in vocabulary.special_tokens.tolist():
        (eaters if token in vocabulary.space_eaters else plain).add(vocabulary.tokens[token].decode(errors="replace"))
    options = [f"({longest_of(texts)}){tail}" for texts, tail in ((plain, ""), (eaters, r"[\t-\r ]*")) if texts]
    pattern = f"(?|{'|'.join(options) or '(*FAIL)'})"
    if 2 * len(pattern.encode()) + pattern.count("|") + _CLASS_SIZE * pattern.count("[") > _MAX_COMPILED_SIZE:
        raise _too_many()
    return pattern


def longest_of(texts: Iterable[str]) -> str:
    """A pattern for any of some distinct texts."""
    return _tree(sorted(texts))


def _tree(texts: list[str], depth: int = 0) -> str:
    """A pattern for distinct, sorted texts that prefers the longest."""
    if len(texts) == 1:
        return re.escape(texts[0])
    if depth > _MAX_NESTING:
        raise _too_many()
    stem = commonprefix(texts)  # noqa: RUF071 (these are not paths)
    rests = [text[len(stem) :] for text in texts if text != stem]
    firsts_by_tail = defaultdict(list)
    for first, group in groupby(rests, itemgetter(0)):
        firsts_by_tail[_tree([text[1:] for text in group], depth + 1)].append(re.escape(first))
    options = "|".join(
        (f"[{''.join(firsts)}]" if len(firsts) > 1 else firsts[0]) + tail for tail, firsts in firsts_by_tail.items()
    )
    return f"{re.escape(stem)}(?:{options}){'?' if len(rests) < len(texts) else ''}"


def _too_many() -> UnsupportedModelError:
    return UnsupportedModelError(
        "The vocabulary has more special tokens than OpenVINO's tokenizer can search for.",
        "Convert the model anew, with its ordinary added words as normal tokens.",
    )
