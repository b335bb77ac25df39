"""The `tokenizer.json`, as the `tokenizers` library and ggmlc's own runtime read it."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from ggmlc.frontends.gguf.header import read_header
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, UnsupportedModelError
from ggmlc.tokenizer.character_maps import compiled_map
from ggmlc.tokenizer.files import Portability, portability
from ggmlc.tokenizer.limits import MAX_PROMPT_SIZE
from tests.helpers.marks import slow_except
from tests.tokenizer.helpers import (
    SHARED_NAMES,
    byte_level,
    gemma4,
    generated_texts,
    random_merges,
    saved,
    saved_apart,
    sentence_piece,
    shared_file,
    unigram,
    word_piece,
)

TEXTS = generated_texts(150, seed=21, specials=["<s>", "</s>", "<tag>"])
CHARACTERS = sorted(set("".join(TEXTS)) - set("\0 🦙"))
PAIRS = random_merges((text.replace(" ", "▁").replace("\0", "").replace("🦙", "") for text in TEXTS), seed=22)[:900]
SCORES = {text: -place / 64 for place, text in enumerate(dict.fromkeys([*map("".join, PAIRS), *CHARACTERS]))}
BYTE_PAIRS = random_merges(([bytes([value]) for value in text.encode()] for text in TEXTS), seed=23)[:2000]
VOCABULARIES = {
    "byte-level": byte_level(BYTE_PAIRS, pre="llama3", markers=["<tag>"], unmerged=[b"Hello"]),
    "missing bytes": byte_level(BYTE_PAIRS, absent=[b"\x04", b"\x1c", b"\xc3", b"\xed", b"\xf4"]),
    "SentencePiece": sentence_piece(SCORES, markers=["<tag>"]),
    "Phi-3": sentence_piece(SCORES, markers=["<tag>"], **{"general.name": "Phi-3"}),
    "gemma4": gemma4(PAIRS, ["\n\n", "\n\n\n"]),
    "WordPiece": word_piece([*SCORES, *(f"▁{text}" for text in SCORES if text not in "q▁")]),
    "unigram": unigram({text: score for text, score in SCORES.items() if "<" not in text}, add_space_prefix=True),
}


def library_tokenizer(folder):
    return tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()


def tokens_of(text, keys, folder):
    return [keys["tokens"][token] for token in saved(keys, folder, portable=True).encode(text)]


@pytest.fixture
def without_openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_genai", None)


@pytest.mark.parametrize("name", slow_except(SHARED_NAMES, ["phi-3"]))
def test_the_library_alone_gives_the_recorded_ids_of_llama_cpp_and_the_way_back(name, tmp_path):
    path = shared_file(name)
    saved(read_header(path).metadata, tmp_path, portable=True)
    tokenizer = library_tokenizer(tmp_path)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert ids == [int(token) for token in line.split()]
        assert tokenizer.decode(ids) == text or "ü" in text  # DeepSeek adds it as a token, which reads as a byte
    assert portability(tmp_path) is Portability.EXACT


@pytest.mark.parametrize("name", VOCABULARIES)
def test_both_forms_agree_in_any_thread(name, tmp_path):
    networks, portable = (saved_apart(VOCABULARIES[name], tmp_path, portable) for portable in (False, True))
    assert portability(tmp_path / "portable") is Portability.EXACT
    texts = [f"x{text}x".replace("▁", "").replace("<", "") for text in TEXTS] if name == "unigram" else TEXTS
    expected = list(map(networks.encode, texts))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(portable.encode, texts)) == expected
    assert portable.encode_each(texts) == networks.encode_each(texts)
    for ids in expected:
        assert portable.decode([*ids, 10**6]) == networks.decode(ids)
        assert "".join(portable.stream(ids)) == networks.decode(ids)


def test_a_pair_of_texts_gets_the_models_frame(tmp_path):
    keys = word_piece(["▁a", "▁b"])
    saved(keys, tmp_path, portable=True)
    assert library_tokenizer(tmp_path).tokenize(("a", "b")) == ["<s>", "▁a", "</s>", "▁b", "</s>"]


def test_text_never_becomes_a_special_token_by_being_normalised(tmp_path):
    table = np.frombuffer(compiled_map({"\uff1c": "<"}), np.uint8)
    keys = unigram({"<": -9, "s": -9, ">": -9}, precompiled_charsmap=table)
    assert tokens_of("\uff1cs><s>", keys, tmp_path) == ["<", "s", ">", "<s>", "</s>"]
    keys = word_piece(["▁<", "▁s", "▁>"])
    assert tokens_of("<S>", keys, tmp_path) == ["<s>", "▁<", "▁s", "▁>", "</s>"]


def test_tokens_that_no_text_can_spell_are_harmless(tmp_path):
    keys = byte_level(unmerged=[b"x1", b"x2", b"x3"], pre="llama3")
    keys["tokens"][-3:] = ["中", "", "\udcff"]
    assert tokens_of("中", keys, tmp_path) == ["<s>", "ä", "¸", "Ń"]  # noqa: RUF001


@pytest.mark.parametrize("scores", [{"a": 0, "b": 0, "c": 0, "bc": 1, "ab": 1}, {"c": 0, "ab": 1}], ids=["tie", "gap"])
def test_what_the_format_cannot_say_needs_openvino(scores, tmp_path, monkeypatch):
    keys = sentence_piece(scores, add_space_prefix=False)
    assert tokens_of("abc", keys, tmp_path) == ["<s>", "ab", "c"]
    assert portability(tmp_path) is Portability.IMPOSSIBLE
    assert not (tmp_path / "tokenizer.json").exists()
    monkeypatch.setitem(sys.modules, "openvino_genai", None)
    with pytest.raises(GgmlcError, match=r"tokenizer needs OpenVINO.*another model"):
        Tokenizer(tmp_path).encode("abc")


def test_what_the_format_cannot_hold_is_refused(tmp_path):
    keys = sentence_piece({"a": 0})
    keys["tokens"][keys["tokens"].index("<0xC3>")] = "b"
    with pytest.raises(UnsupportedModelError, match="only some bytes"):
        saved(keys, tmp_path, portable=True)
    with pytest.raises(UnsupportedModelError, match="too many ways"):
        saved(sentence_piece({"a" * size: 0 for size in range(1, 800)}), tmp_path, portable=True)


@pytest.mark.usefixtures("without_openvino")
def test_a_tokenizer_json_from_elsewhere_is_not_used(tmp_path):
    saved(byte_level(), tmp_path, portable=True)
    with pytest.raises(GgmlcError, match=r"needs OpenVINO.* anew"):
        saved(byte_level(), tmp_path)


def test_a_damaged_file_gives_one_error(tmp_path):
    saved(word_piece(["▁a"]), tmp_path, portable=True)
    sound, rng = (file := tmp_path / "tokenizer.json").read_bytes(), random.Random(24)
    document = json.loads(sound)
    changes = [{"model": None}, {"version": "9"}, {"pre_tokenizer": {"type": "Nothing"}}, {"added_tokens": [{}]}]
    changes.append({"model": document["model"] | {"unk_token": "absent"}})
    damaged = [b"\xff", b"[]", *(sound[: rng.randrange(len(sound))] for _ in range(5))]
    for data in [*damaged, *(json.dumps(document | change).encode() for change in changes)]:
        file.write_bytes(data)
        with pytest.raises(DamagedArtifactError, match=r"^tokenizer\.json .* compile it anew\.$"):
            Tokenizer(tmp_path).encode("b")


@pytest.mark.slow
@pytest.mark.parametrize("pre", ["gpt-4o", "deepseek-llm"])
def test_long_runs_are_still_split_and_never_cut_short(pre, tmp_path):
    text = "A" * 2_000_000 + " " * 2_000_000 + "1a"
    keys = byte_level([(b"1", b"a"), (b" ", b"1")], pre=pre)
    assert len(saved(keys, tmp_path, portable=True).encode(text)) == len(text)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Phi-3", "gemma4"])
def test_the_longest_prompt_is_within_the_librarys_limits(name, tmp_path):
    tokenizer = saved(VOCABULARIES[name], tmp_path, portable=True)
    assert len(tokenizer.encode("q" * MAX_PROMPT_SIZE)) > MAX_PROMPT_SIZE // 4
