"""An artefact's tokenizer."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from threading import Lock

import msgspec

from ggmlc.support.errors import GgmlcError, quoted
from ggmlc.support.openvino_library import genai
from ggmlc.tokenizer.chat_template import template_complaint

MAX_PROMPT_SIZE = 8_000_000  # characters: about two million tokens
_BATCH_SIZE = 100_000  # characters
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_STDERR, _STDERR_LOCK = 2, Lock()


class _Message(msgspec.Struct):
    role: str
    content: str


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        self._genai = genai.Tokenizer(folder)
        self._lock = Lock()  # GenAI keeps the options of its calls in a map that it does not guard
        self._template_probed = False
        if "\r" in self._genai.chat_template:  # as after a Git checkout on Windows; Jinja reads every line end as \n
            self._genai.set_chat_template(self._genai.chat_template.replace("\r\n", "\n"))
        self.has_chat_template = bool(self._genai.chat_template)
        self.stop_tokens: tuple[int, ...] = tuple(
            json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"]
        )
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
        return self._encode(self.chat_prompt(messages), add_special_tokens=False)

    def chat_prompt(self, messages: Sequence[dict[str, str]]) -> str:
        """The prompt for the assistant's next turn. It starts with BOS, if the model takes one."""
        if not self.has_chat_template:
            raise GgmlcError("The model has no chat template.", "Give it a raw prompt, or compile it with a template.")
        try:
            checked = msgspec.convert(list(messages), list[_Message])
        except msgspec.ValidationError as error:
            raise GgmlcError(
                f"The messages are malformed: {error}.", 'Give a list like [{"role": "user", "content": "Hello"}].'
            ) from None
        _check_text("".join(message.role + message.content for message in checked))
        try:
            # GenAI probes a template before its first use, and prints its failures with the template's raw text.
            with nullcontext() if self._template_probed else _stderr_discarded():
                prompt = self._genai.apply_chat_template(list(messages), add_generation_prompt=True)
            self._template_probed = True
        except RuntimeError as error:
            raise GgmlcError(
                f"The chat template fails with {quoted(template_complaint(error), 200)}.",
                "Change the messages, or compile the model with another template.",
            ) from error
        return str(prompt)

    def decode(self, ids: Iterable[int]) -> str:
        """Without control tokens, or the space that `encode` put first."""
        tokens = [int(token) for token in ids]
        if not tokens:
            return ""
        with self._lock:
            text: str = self._genai.decode(tokens)
        return text.removeprefix(self._prefix)

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they arrive, in whole characters.

        Text that continues the tokens `after` keeps its first space, which SentencePiece drops from a new text.
        """
        # Each piece is decoded behind the one before it, since a token may read differently at the start of a text.
        previous, pending = list(after), []
        shown = len(self.decode(previous))
        for token in ids:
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
        raise GgmlcError(f"The prompt has over {MAX_PROMPT_SIZE:,} characters, which is the limit.", "Shorten it.")
    # Python keeps the undecodable bytes of a command line as lone surrogates, which GenAI cannot take.
    if re.search(r"[\ud800-\udfff]", text):
        raise GgmlcError("The prompt is not valid Unicode.", "Give it as UTF-8.")


@contextmanager
def _stderr_discarded() -> Iterator[None]:
    if sys.__stderr__ is None:  # a program without a console
        yield
        return
    with _STDERR_LOCK, Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(_STDERR), "wb") as original:
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original.fileno(), _STDERR)
