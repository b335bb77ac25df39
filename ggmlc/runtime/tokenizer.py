"""An artefact's tokenizer."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ggmlc.runtime.chat.template import ChatTemplate
from ggmlc.runtime.tokenizer_engines import engine_for
from ggmlc.support.errors import GgmlcError
from ggmlc.tokenizer.files import TOKENIZER_CONFIG
from ggmlc.tokenizer.limits import MAX_PROMPT_SIZE, too_long_prompt

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        self._engine = engine_for(folder)
        self._template = ChatTemplate.of(folder)
        self.has_chat_template = self._template is not None
        self.defaults: dict[str, Any] = json.loads((folder / "generation_config.json").read_bytes())  # for generating
        self.stop_tokens: tuple[int, ...] = tuple(self.defaults["eos_token_id"])
        self._hidden: dict[str, int | None] = {}
        prefixed = json.loads((folder / TOKENIZER_CONFIG).read_bytes()).get("add_prefix_space")
        self._prefix = " " if prefixed else ""

    def encode(self, text: str, *, whole: bool = True) -> list[int]:
        """A whole text gets BOS if the model takes one. Special tokens in the text are recognised."""
        _check_text(text)
        return self._engine.encode(text, whole)

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """Without BOS or EOS."""
        for text in texts:
            _check_text(text)
        return self._engine.encode_each(texts)

    @property
    def start(self) -> list[int]:
        """What `encode` puts before a whole text."""
        whole, bare = self.encode("a"), self.encode("a", whole=False)
        return whole[: whole.index(bare[0])] if bare else []

    def encode_chat(self, messages: Sequence[dict[str, str]]) -> list[int]:
        return self.encode(self.chat_template().render(messages), whole=False)

    def chat_template(self) -> ChatTemplate:
        if not self._template:
            raise GgmlcError("The model has no chat template.", "Give it a raw prompt, or compile it with a template.")
        return self._template

    def control_tokens(self, spellings: Sequence[str]) -> dict[int, str]:
        """Those of the spellings that are tokens which `decode` hides."""
        for text in spellings:
            if text not in self._hidden:
                first, *others = self.encode(text, whole=False) or [0, 0]
                self._hidden[text] = None if others or self.decode([first]) else first
        return {token: text for text in spellings if (token := self._hidden[text]) is not None}

    def decode(self, ids: Iterable[int]) -> str:
        """Without control tokens, or the space that `encode` put first."""
        tokens = [int(token) for token in ids]
        return self._engine.decode(tokens).removeprefix(self._prefix) if tokens else ""

    def stream(self, ids: Iterable[int], after: Sequence[int] = (), spelt: Mapping[int, str] = {}) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters, and with the control tokens that are `spelt`.

        Text that continues the tokens `after` keeps its first space, which SentencePiece drops from a new text.
        """
        # Each piece is decoded behind the one before it, since a token may read differently at the start of a text.
        previous = list(after)
        pending: list[int] = []
        shown = len(self.decode(previous))
        for token in ids:
            if token in spelt:
                yield self.decode(previous + pending)[shown:] + spelt[token]
                pending = []
                continue
            pending.append(token)
            piece = self.decode(previous + pending)[shown:]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                previous, pending = pending, []
                shown = len(self.decode(previous))
        if pending and (piece := self.decode(previous + pending)[shown:]):
            yield piece


def _check_text(text: str) -> None:
    if len(text) > MAX_PROMPT_SIZE:
        raise too_long_prompt()
    # Python keeps the undecodable bytes of a command line as lone surrogates, which neither engine can take.
    if re.search(r"[\ud800-\udfff]", text):
        raise GgmlcError("The prompt is not valid Unicode.", "Give it as UTF-8.")
