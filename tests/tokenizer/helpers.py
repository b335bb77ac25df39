"""Vocabularies and texts for the tokenizer's tests."""

import random
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.gguf.vocabulary import read_vocabulary
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.strings import Strings
from ggmlc.tokenizer.saving import save_tokenizer

Keys = dict[str, Any]  # a key without a dot is under `tokenizer.ggml`

SHARED_NAMES = ["deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "llama-spm", "mpt", "phi-3", "starcoder"]
MIXED_SCRIPTS = [
    "The quick brown fox doesn't jump over 13 lazy dogs (costing $4.50).",
    "Größere Straßen führen über São Paulo; ¿qué tal, İstanbul? Œuvre naïve à l'été.",
    "Съешь же ещё этих мягких булок. Η γλώσσα της ΟΔΟΣ είναι ωραίος.",  # noqa: RUF001
    "今天天气很好。東京で会いましょう、カタカナも。한국어 문장도 있습니다.",
    "नमस्ते दुनिया, مرحبا بالعالم, שלום עולם, สวัสดีครับ 🦙 ﬁne ①",
    "def f(x):\n\treturn x**2  # camelCase_and_snake",
]
BYTE_TOKENS = [f"<0x{value:02X}>" for value in range(256)]
_ALPHABET = bytes_to_unicode()


def shared_file(name: str) -> Path:
    path = Path(__file__).parents[3] / "shared" / "vocab" / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("llama.cpp's vocabulary files are not in ../shared/vocab")
    return path


def full_keys(keys: Keys) -> Keys:
    return {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def metadata_of(keys: Keys) -> Metadata:
    def stored(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return (
            Strings.of(text.encode(errors="surrogateescape") for text in value)
            if all(isinstance(item, str) for item in value)
            else np.array(value)
        )

    return Metadata({key: stored(value) for key, value in full_keys(keys).items()})


def saved(source: Keys | Metadata, folder: Path, portable: bool = False) -> Tokenizer:
    metadata = source if isinstance(source, Metadata) else metadata_of(source)
    save_tokenizer(read_vocabulary(metadata), folder, portable=portable)
    return Tokenizer(folder)


def saved_apart(source: Keys | Metadata, folder: Path, portable: bool) -> Tokenizer:
    """In a folder for that form. GenAI maps its files, so they must not be written again."""
    (own := folder / ("portable" if portable else "openvino")).mkdir()
    return saved(source, own, portable)


def spell(data: bytes) -> str:
    return "".join(_ALPHABET[value] for value in data)


def _with_specials(ordinary: Sequence[str], controls: Sequence[str], markers: Sequence[str]) -> Keys:
    """BOS is token 0 and EOS token 1."""
    controls = ["<s>", "</s>", *controls]
    ordinary = [text for text in ordinary if text not in controls and text not in markers]
    types = [TokenType.CONTROL] * len(controls) + [TokenType.USER_DEFINED] * len(markers)
    types += [TokenType.BYTE if text in BYTE_TOKENS else TokenType.NORMAL for text in ordinary]
    tokens = [*controls, *markers, *ordinary]
    return {"tokens": tokens, "token_type": list(map(int, types)), "bos_token_id": 0, "eos_token_id": 1}


def byte_level(
    merges: Iterable[tuple[bytes, bytes]] = (),
    *,
    unmerged: Sequence[bytes] = (),
    absent: Sequence[bytes] = (),
    controls: Sequence[str] = (),
    markers: Sequence[str] = (),
    **keys: Any,
) -> Keys:
    merges = list(merges)
    texts = dict.fromkeys([*(bytes([value]) for value in range(256)), *map(b"".join, merges), *unmerged])
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "merges": [f"{spell(left)} {spell(right)}" for left, right in merges],
        **_with_specials([spell(text) for text in texts if text not in absent], controls, markers),
        **keys,
    }


def sentence_piece(
    scores: dict[str, float], *, controls: Sequence[str] = (), markers: Sequence[str] = (), **keys: Any
) -> Keys:
    table = _with_specials([*BYTE_TOKENS, *scores], controls, markers)
    return {"model": "llama", **table, "scores": [float(scores.get(text, 0)) for text in table["tokens"]], **keys}


def word_piece(pieces: Sequence[str], **keys: Any) -> Keys:
    """Its [CLS] is `<s>`, and its [SEP] is `</s>`."""
    table = _with_specials(pieces, ["<unk>"], []) | {"eos_token_id": None, "mask_token_id": 2}
    return {"model": "bert", **table, "seperator_token_id": 1, "unknown_token_id": 2, **keys}


def unigram(scores: dict[str, float], **keys: Any) -> Keys:
    table = _with_specials(list(scores), ["<unk>"], [])
    return {"model": "t5", **table, "scores": [float(scores.get(text, 0)) for text in table["tokens"]], **keys}


def gemma4(merges: Sequence[tuple[str, str]], others: Sequence[str] = (), **keys: Any) -> Keys:
    texts = dict.fromkeys([*(text for merge in merges for text in (*merge, "".join(merge))), *others])
    return {**sentence_piece(dict.fromkeys(texts, 0), **keys), "model": "gemma4", "merges": list(map(" ".join, merges))}


def random_merges(texts: Iterable[Sequence[Any]], seed: int) -> list[Any]:
    """Merges for the pairs of symbols in `texts`, then for pairs of those, so that a misplaced cut changes the ids."""
    rng, rows = random.Random(seed), [list(text) for text in texts]
    merges: list[Any] = []
    for _ in range(2):
        pairs = list(dict.fromkeys(pair for row in rows for pair in pairwise(row)))
        merges += rng.sample(pairs, min(len(pairs), 8000))
        known = set(merges)
        rows = [[a + b for a, b in zip(row[::2], row[1::2], strict=False) if (a, b) in known] for row in rows]
    return merges


_FRAGMENTS = [
    *" \t\n\r\v\f\0\x04\x1c\x7f\x85\xa0\u1680\u180e\u2003\u200b\u200d\u2028\u202f\u3000\ufeff\ufffd",
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    *"éßǅʰ\u0301\u093fЖж中あカ한กع½Ⅷ٣²…。、\u201c\uff0c\uff21\u0964▁Ġ🦙\U000e0041\U0010ffff",
    *["  ", "   ", " " * 19, "\n\n", "\r\n", " \n", "'s", "'T", "'re", "'VE", "'Ll", "'d", "'m", "<0x0A>"],
    *["a", "I", "the", " the", "Hello", "HTTPServer", "camelCase", " world", "aaaaa", "7", "42", "1234567", " 100"],
]


@cache
def _characters() -> list[str]:
    """Old characters, on whose classes every version of llama.cpp and of PCRE2 agrees."""
    stable = (chr(point) for point in range(0x1F000))
    return [text for text in stable if unicodedata.ucd_3_2_0.category(text) not in ("Cn", "Cs", "Co", "Lo")]


def generated_texts(count: int, seed: int, specials: Sequence[str] = ()) -> list[str]:
    rng = random.Random(seed)

    def fragment() -> str:
        draw = rng.random()
        if specials and draw < 0.1:
            special = rng.choice(specials)
            return special if draw < 0.08 else special[:-1] + "_"
        return rng.choice(_characters() if draw > 0.9 else _FRAGMENTS)

    return ["".join(fragment() for _ in range(rng.randrange(24))) for _ in range(count)]
