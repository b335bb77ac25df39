"""An artefact's tokenizer."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import Any

from ggmlc.runtime.chat.template import ChatTemplate
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai
from ggmlc.tokenizer.limits import MAX_PROMPT_SIZE, too_long_prompt

_BATCH_SIZE = 100_000  # characters
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        self._genai = genai.Tokenizer(folder)
        self._lock = Lock()  # GenAI keeps the options of its calls in a map that it does not guard
        self._template = ChatTemplate.of(folder)
        self.has_chat_template = self._template is not None
        self.defaults: dict[str, Any] = json.loads((folder / "generation_config.json").read_bytes())  # for generating
        self.stop_tokens: tuple[int, ...] = tuple(self.defaults["eos_token_id"])
        self._hidden: dict[str, int | None] = {}
        prefixed = json.loads((folder / "tokenizer_config.json").read_bytes()).get("add_prefix_space")
        self._prefix = " " if prefixed else ""

    def encode(self, text: str, *, whole: bool = True) -> list[int]:
        """A whole text gets BOS if the model takes one. Special tokens in the text are recognised."""
        _check_text(text)
        return self._encode(text, add_special_tokens=whole)

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """Without BOS or EOS. GenAI pads a batch to its longest text, so texts of like length go together."""
        for text in texts:
            _check_text(text)
        encoded: list[list[int]] = [[] for _ in texts]
        waiting = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        while waiting:
            batch = [waiting.pop() for _ in range(min(_BATCH_SIZE // (len(texts[waiting[-1]]) + 1) or 1, len(waiting)))]
            with self._lock:
                padded = self._genai.encode([texts[index] for index in batch], add_special_tokens=False)
            for index, ids, present in zip(batch, padded.input_ids.data, padded.attention_mask.data, strict=True):
                encoded[index] = ids[present > 0].tolist()
        return encoded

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
        if not tokens:
            return ""
        with self._lock:
            text: str = self._genai.decode(tokens)
        return text.removeprefix(self._prefix)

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

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        with self._lock:
            ids: list[int] = self._genai.encode(text, add_special_tokens=add_special_tokens).input_ids.data[0].tolist()
        return ids


def _check_text(text: str) -> None:
    if len(text) > MAX_PROMPT_SIZE:
        raise too_long_prompt()
    # Python keeps the undecodable bytes of a command line as lone surrogates, which GenAI cannot take.
    if re.search(r"[\ud800-\udfff]", text):
        raise GgmlcError("The prompt is not valid Unicode.", "Give it as UTF-8.")
