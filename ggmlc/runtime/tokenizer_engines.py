"""The libraries that turn text into ids and back. Each is imported only for an artefact that uses it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Protocol

from ggmlc.support.errors import DamagedArtifactError, last_line, quoted
from ggmlc.support.extras import require_openvino
from ggmlc.tokenizer.files import TOKENIZER_JSON, Portability, portability
from ggmlc.tokenizer.openvino.detokenizer_network import read_token_texts

_BATCH_SIZE = 100_000  # characters


class Engine(Protocol):
    """Safe to share between threads."""

    def encode(self, text: str, whole: bool) -> list[int]: ...

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """Without BOS or EOS."""

    def decode(self, ids: list[int]) -> str:
        """Without control tokens, but with a leading space. There is at least one id."""


def engine_for(folder: Path) -> Engine:
    kind = portability(folder)
    if kind is Portability.EXACT:
        return _PortableEngine(folder)
    otherwise = "Choose another model" if kind is Portability.IMPOSSIBLE else "Compile its GGUF file anew"
    require_openvino("This artefact's tokenizer", otherwise)
    return _GenaiEngine(folder)


class _GenaiEngine:
    def __init__(self, folder: Path) -> None:
        from ggmlc.support.openvino_library import genai

        self._genai = genai.Tokenizer(folder)
        self._lock = Lock()  # GenAI keeps the options of its calls in a map that it does not guard

    def encode(self, text: str, whole: bool) -> list[int]:
        with self._lock:
            ids: list[int] = self._genai.encode(text, add_special_tokens=whole).input_ids.data[0].tolist()
        return ids

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        """GenAI pads a batch to its longest text, so texts of like length go together."""
        encoded: list[list[int]] = [[] for _ in texts]
        waiting = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        while waiting:
            batch = [waiting.pop() for _ in range(min(_BATCH_SIZE // (len(texts[waiting[-1]]) + 1) or 1, len(waiting)))]
            with self._lock:
                padded = self._genai.encode([texts[index] for index in batch], add_special_tokens=False)
            for index, ids, present in zip(batch, padded.input_ids.data, padded.attention_mask.data, strict=True):
                encoded[index] = ids[present > 0].tolist()
        return encoded

    def decode(self, ids: list[int]) -> str:
        with self._lock:
            text: str = self._genai.decode(ids)
        return text


class _PortableEngine:
    """Encodes with the `tokenizers` library, and decodes from the table of bytes that every artefact has.

    The library's decoder would spoil the whole characters in a run of byte tokens that ends in half of one.
    """

    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        with _damage("does not load"):
            self._library = Tokenizer.from_file(folder / TOKENIZER_JSON).compile()
        texts, control = read_token_texts(folder)
        self._texts = dict(enumerate(texts)) | dict.fromkeys(control, b"")

    def encode(self, text: str, whole: bool) -> list[int]:
        with _damage("cannot encode the text"):
            return self._library.encode(text, add_special_tokens=whole).ids

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        with _damage("cannot encode the texts"):
            return [encoding.ids for encoding in self._library.encode_batch(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        """A model may have more logits than tokens."""
        return b"".join(self._texts.get(token, b"") for token in ids).decode(errors="replace")


@contextmanager
def _damage(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise DamagedArtifactError(f"{TOKENIZER_JSON} {what}: {quoted(last_line(error), 200)}.") from error
