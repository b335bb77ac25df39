"""Reading a vocabulary from a GGUF file's keys."""

import subprocess
import sys
from pathlib import Path

import pytest

from ggmlc.frontends.gguf.splits import SPLIT_RULES
from ggmlc.frontends.gguf.vocabulary import read_vocabulary
from ggmlc.support.errors import DamagedModelError, GgmlcError, UnsupportedModelError
from ggmlc.tokenizer.vocabulary import Kind
from tests.tokenizer.helpers import Keys, byte_level, gemma4, metadata_of, sentence_piece


@pytest.mark.parametrize(
    ("keys", "description", "adds_bos"),
    [
        (byte_level(pre="smollm"), "byte-level BPE (smollm)", False),
        (byte_level(pre=None), "byte-level BPE (default)", False),
        (byte_level(pre="llama-bpe"), "byte-level BPE (llama-bpe)", True),
        (byte_level(pre="llama-bpe", add_bos_token=False), "byte-level BPE (llama-bpe)", False),
        (sentence_piece({}, pre="ignored"), "SentencePiece", True),
        (gemma4([], add_bos_token=False), "character-level BPE (gemma4)", True),
    ],
)
def test_defaults(keys: Keys, description: str, adds_bos: bool) -> None:
    vocabulary = read_vocabulary(metadata_of(keys))
    assert (vocabulary.description, vocabulary.adds_bos, vocabulary.size) == (description, adds_bos, 258)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": "rwkv"}, UnsupportedModelError, "tokenizer model 'rwkv'"),
        ({"pre": "new\x1b[0m"}, UnsupportedModelError, "split rule 'new\\x1b[0m'"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, UnsupportedModelError, "'first'"),
        ({"tokens": []}, DamagedModelError, "at least one token"),
        ({"tokens": ["a", "b" * 5000]}, DamagedModelError, "at most 4,096 bytes"),
        ({"merges": None}, DamagedModelError, "merges' is missing"),
        ({"token_type": [1, 1]}, DamagedModelError, "258 numbers"),
        ({"eos_token_id": 258}, DamagedModelError, "eos_token_id' should be below 258"),
        ({"eot_token_id": -1}, DamagedModelError, "eot_token_id"),
        ({"model": "llama", "scores": [0.0]}, DamagedModelError, "258 numbers"),
        ({"model": "llama", "scores": [float("nan")] * 258}, DamagedModelError, "finite"),
        ({"model": "gemma4", "bos_token_id": None}, DamagedModelError, "adds a BOS"),
    ],
)
def test_refusals(change: Keys, error: type[GgmlcError], words: str) -> None:
    with pytest.raises(error) as raised:
        read_vocabulary(metadata_of({**byte_level(), **change}))
    assert words in raised.value.cause


@pytest.mark.parametrize(
    ("added", "keys", "stops", "controls"),
    [
        ("<|im_start|> <|im_end|> <|endoftext|>", {}, "</s> <|im_end|> <|endoftext|>", "</s> <|im_end|> <|endoftext|>"),
        ("<a> <b>", {"eos_token_id": 3, "eot_token_id": 2}, "<b> </s> <a>", "</s>"),
        ("<|fim_prefix|> <|file_sep|>", {}, "</s> <|file_sep|>", "</s> <|fim_prefix|> <|file_sep|>"),
        ("<|end|> <|return|> <|call|>", {}, "</s> <|return|> <|call|>", "</s> <|return|> <|call|>"),
        ("<eos> <|tool_response>", {"eos_token_id": 2}, "<eos> <|tool_response>", "<eos> <|tool_response>"),
    ],
)
def test_stop_tokens(added: str, keys: Keys, stops: str, controls: str) -> None:
    vocabulary = read_vocabulary(metadata_of(byte_level(markers=added.split(), **keys)))
    texts = [text.decode() for text in vocabulary.tokens]
    assert [texts[token] for token in vocabulary.stop_tokens] == stops.split()
    hidden = [text for text, kind in zip(texts, vocabulary.kinds, strict=True) if kind == Kind.CONTROL]
    assert hidden == ["<s>", *controls.split()]


def test_padding_that_is_no_token_becomes_eos() -> None:
    assert [read_vocabulary(metadata_of(byte_level(padding_token_id=at))).padding for at in (7, 2**32 - 1)] == [7, 1]


def test_compiling_needs_no_slow_import() -> None:
    code = "import sys, ggmlc.frontends.gguf.vocabulary, ggmlc.tokenizer.saving; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"openvino", "gguf", "psutil"}.isdisjoint(modules)


def test_the_docs_list_every_split_rule() -> None:
    page = (Path(__file__).parents[2] / "docs" / "tokenizers.md").read_text(encoding="utf-8")
    assert [name for name in SPLIT_RULES if f"`{name}`" not in page] == []
