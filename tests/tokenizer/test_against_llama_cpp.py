"""Both forms of the saved tokenizer beside live llama.cpp, on generated text."""

import ctypes
import random
import re
import unicodedata
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import gguf
import pytest

from ggmlc.frontends.gguf.header import read_header
from ggmlc.frontends.gguf.splits import SPLIT_RULES
from ggmlc.frontends.gguf.vocabulary import read_vocabulary
from ggmlc.tokenizer.files import Portability, portability
from ggmlc.tokenizer.spelling import decoded_texts
from ggmlc.tokenizer.vocabulary import Unigram, WordPiece
from tests.helpers.tools import LLAMA, needs_llama_source
from tests.tokenizer.helpers import (
    MIXED_SCRIPTS,
    SHARED_NAMES,
    Keys,
    byte_level,
    full_keys,
    gemma4,
    generated_texts,
    random_merges,
    saved_apart,
    sentence_piece,
    shared_file,
    unigram,
    word_piece,
)

# llama-cpp-python's logger cannot decode a message in which llama.cpp has cut a character in two.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")]

TEXTS = generated_texts(1000, seed=1, specials=["<s>", "</s>", "<|end|>", "<tag>", "<tag>s"])
SPECIALS: Keys = {"controls": ["<unk>", "<|end|>", "<|endoftext|>"], "markers": ["<tag>", "<tag>s"]}
PIECE_SETTINGS = [
    {},
    {"add_space_prefix": False},
    {"general.name": "Phi3"},
    {"add_bos_token": False, "add_eos_token": True},
]


def assert_same_as_llama_cpp(
    path: Path, texts: Sequence[str], folder: Path, forms: Sequence[bool] = (False, True)
) -> None:
    """`forms` says whether to try the portable one, OpenVINO's, or both."""
    import llama_cpp

    metadata = read_header(path).metadata
    vocabulary, tokenizers = read_vocabulary(metadata), [saved_apart(metadata, folder, portable) for portable in forms]
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(str(path).encode(), options)
    assert model
    try:
        theirs = llama_cpp.llama_model_get_vocab(model)
        ids, piece = (llama_cpp.llama_token * 4096)(), ctypes.create_string_buffer(4096)
        for text in texts:
            data = text.encode()
            count = llama_cpp.llama_tokenize(theirs, data, len(data), ids, len(ids), True, True)
            assert [each.encode(text) for each in tokenizers] == [ids[:count]] * len(forms), ascii(text)
        if isinstance(vocabulary.model, WordPiece | Unigram):  # no model with these writes text
            return
        tokens = range(vocabulary.size)
        assert set(tokenizers[0].stop_tokens) == {
            token for token in tokens if llama_cpp.llama_vocab_is_eog(theirs, token)
        }
        for token, ours in enumerate(decoded_texts(vocabulary)):
            size = llama_cpp.llama_token_to_piece(theirs, token, piece, len(piece), 0, True)
            assert piece.raw[:size] == ours or b"[UNK_BYTE_" in piece.raw[:size], token
    finally:
        llama_cpp.llama_model_free(model)


def check(keys: Keys, folder: Path, texts: Sequence[str] = TEXTS, forms: Sequence[bool] = (False, True)) -> None:
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", "llama")
    for key, value in full_keys(keys).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    assert_same_as_llama_cpp(folder / "vocabulary.gguf", texts, folder, forms)


@pytest.fixture(scope="module")
def byte_keys() -> Keys:
    merges = random_merges(([bytes([value]) for value in text.encode()] for text in TEXTS), seed=2)
    return byte_level(merges[:9000], unmerged=[b"Hello", b" world", b"camel", b"123"], **SPECIALS)


@pytest.mark.parametrize("pre", [None, *SPLIT_RULES])
def test_split_rule(pre: str | None, byte_keys: Keys, tmp_path: Path) -> None:
    first_of_its_kind = pre and pre == next(name for name, rule in SPLIT_RULES.items() if rule == SPLIT_RULES[pre])
    texts, forms = (TEXTS, [False, True]) if first_of_its_kind else (TEXTS[:150], [False])
    check({**byte_keys, "pre": pre}, tmp_path, texts, forms)


@pytest.mark.parametrize("keys", PIECE_SETTINGS, ids=str)
@pytest.mark.parametrize("levels", [1, 5, 1_000_000])
def test_sentence_piece(keys: Keys, levels: int, tmp_path: Path) -> None:
    """Few levels of score make many ties, and many characters have no token although their pairs do."""
    rng = random.Random(3)
    merges = random_merges((text.replace(" ", "▁").replace("\0", "") for text in TEXTS), seed=4)
    texts = [*"▁aeht\n中", *map("".join, merges)]
    scores = {text: -float(rng.randrange(levels)) for text in texts if not text.startswith("<")}
    check(sentence_piece(scores, **SPECIALS, **keys), tmp_path, TEXTS[:500], forms=[False])


@pytest.mark.parametrize("keys", PIECE_SETTINGS, ids=str)
def test_sentence_piece_as_merges(keys: Keys, tmp_path: Path) -> None:
    """As in a trained vocabulary, scores differ but for those of runs, and a token's characters are tokens."""
    rng = random.Random(12)
    texts = [*TEXTS[:400], *("".join(rng.choices(["a", "b", " ", " " * 7], k=30)) for _ in range(200))]
    words = [text.replace(" ", "▁").replace("\0", "").replace("🦙", "").replace("0x", "") for text in texts]
    pieces = [*sorted(set("".join(words))), *map("".join, random_merges(words, seed=13))]
    pieces += ["".join(letters) for size in (3, 4, 5) for letters in product("ab", repeat=size)]
    scores = dict(zip(pieces, map(float, rng.sample(range(-len(pieces), 0), len(pieces))), strict=True))
    scores |= {"▁" * size: -1e9 for size in range(2, 17)}
    check(sentence_piece(scores, **SPECIALS, **keys), tmp_path, texts, forms=[True])
    assert portability(tmp_path / "portable") is Portability.EXACT


def test_gemma4(tmp_path: Path) -> None:
    merges = random_merges((text.replace(" ", "▁").replace("\0", "").replace("<", "") for text in TEXTS), seed=5)
    check(gemma4(merges[:3000], ["\n\n\n"], controls=["<|tool_response>"], add_bos_token=False), tmp_path)


@pytest.mark.parametrize("lowercase", [None, False])
@pytest.mark.parametrize("strip_accents", [None, False, True])
def test_word_piece(lowercase: bool | None, strip_accents: bool | None, tmp_path: Path) -> None:
    characters = sorted({character for text in TEXTS for character in text + text.lower()} - {"\0", "▁", "q"})
    pieces = [*characters, *("".join(merge) for merge in random_merges((re.sub(r"\W", "", t) for t in TEXTS), 7)[:900])]
    keys = {"tokenizer.ggml.normalizer.lowercase": lowercase, "tokenizer.ggml.normalizer.strip_accents": strip_accents}
    check(word_piece([*pieces, *(f"▁{piece}" for piece in pieces)]) | keys, tmp_path, TEXTS[:400])


@pytest.mark.parametrize("keys", [{}, {"add_space_prefix": True}, {"remove_extra_whitespaces": True}], ids=str)
def test_unigram(keys: Keys, tmp_path: Path) -> None:
    """Texts of spaces alone, or with the mark for a space in them, are where SentencePiece and llama.cpp differ."""
    rng, texts = random.Random(8), [f"{text}x".replace("▁", "") for text in TEXTS[:400] if "<" not in text]
    merges = random_merges((text.replace(" ", "▁").replace("\0", "") for text in texts), seed=9)
    check(unigram({t: -rng.uniform(1, 9) for t in [*"▁aeht\n中", *map("".join, merges)]}, **keys), tmp_path, texts)


@needs_llama_source
def test_a_real_word_piece_vocabulary(tmp_path: Path) -> None:
    texts = generated_texts(1000, seed=10, specials=["[CLS]", "[MASK]"])
    assert_same_as_llama_cpp(LLAMA / "source/models/ggml-vocab-bert-bge.gguf", [*texts, *MIXED_SCRIPTS], tmp_path)


@needs_llama_source
def test_a_real_unigram_vocabulary(tmp_path: Path) -> None:
    texts = [text.replace("▁", "") for text in generated_texts(1000, seed=11, specials=["<s>", "</s>"])]
    path = LLAMA / "source/models/ggml-vocab-nomic-bert-moe.gguf"
    assert_same_as_llama_cpp(path, [*texts, *MIXED_SCRIPTS], tmp_path, forms=[False])
    # The portable form composes a mark with more of what may stand before it, so here marks follow only letters.
    texts = ["".join(character for character in text if not unicodedata.combining(character)) for text in texts]
    written = [*MIXED_SCRIPTS, "Tiếng Việt ｶﾞ \uff1cs\uff1e a\uff1c/s\uff1eb"]
    texts += [*written, *(unicodedata.normalize("NFD", text) for text in written)]
    assert_same_as_llama_cpp(path, texts, tmp_path, forms=[True])


@needs_llama_source
def test_the_real_vocabulary_of_gemma4(tmp_path: Path) -> None:
    texts = [*TEXTS[:300], *MIXED_SCRIPTS, *("a" + "\n" * count for count in range(70))]
    assert_same_as_llama_cpp(LLAMA / "source/models/ggml-vocab-gemma-4.gguf", texts, tmp_path, forms=[True])


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_real_vocabulary(name: str, tmp_path: Path) -> None:
    vocabulary = read_vocabulary(read_header(shared_file(name)).metadata)
    specials = [text.decode() for text in vocabulary.tokens.take(vocabulary.special_tokens)]
    assert_same_as_llama_cpp(shared_file(name), generated_texts(1000, seed=6, specials=specials), tmp_path)
