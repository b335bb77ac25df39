"""WordPiece as llama.cpp applies it: which characters are dropped, where words end, and the table of pieces."""

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.strings import Strings
from ggmlc.tokenizer.vocabulary import SPACE_MARK, WordPiece

CONTINUES = "##"  # marks the pieces that do not start a word

_CHINESE = (
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}"
    r"\x{2F800}-\x{2FA1F}"
)
_ALONE = rf"\p{{P}}$+<=>^`|~{_CHINESE}"
WORD = rf"[{_ALONE}]|[^{_ALONE}\p{{White_Space}}]+"
WORD_START = rf"(?=[{_ALONE}])|(?<![^{_ALONE}\p{{White_Space}}])(?=\P{{White_Space}})"


def dropped_characters(model: WordPiece) -> str:
    """A pattern for control characters but the spaces among them, and for accents if the model strips those."""
    accents = r"\p{M}" if model.strips_accents else ""
    return rf"[\x00-\x08\x0e-\x1f\x7f-\x{{84}}\x{{86}}-\x{{9F}}\x{{FFFD}}\p{{Cf}}\p{{Co}}{accents}]+"


def piece_table(tokens: Strings) -> tuple[Strings, NDArray[np.int32]]:
    """The pieces in BERT's own spelling, and the id of each. A file marks those that do start a word instead.

    Any token can continue a word, because a text may hold that mark itself.
    """
    texts, mark = list(tokens), SPACE_MARK.encode()
    pieces = {text.removeprefix(mark): token for token, text in enumerate(texts) if text.startswith(mark)}
    pieces = {text: token for text, token in pieces.items() if text and not text.startswith(CONTINUES.encode())}
    pieces |= {CONTINUES.encode() + text: token for token, text in enumerate(texts) if text}
    return Strings.of(pieces), np.fromiter(pieces.values(), np.int32)
