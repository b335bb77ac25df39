"""The ids that the saved tokenizer gives."""

import random
from pathlib import Path

import numpy as np
import pytest

from ggmlc.frontends.gguf.header import read_header
from ggmlc.support.errors import DamagedModelError, GgmlcError, UnsupportedModelError
from ggmlc.tokenizer.character_maps import checked_map, compiled_map
from tests.tokenizer.helpers import (
    SHARED_NAMES,
    Keys,
    byte_level,
    gemma4,
    generated_texts,
    saved,
    sentence_piece,
    shared_file,
    unigram,
    word_piece,
)


def tokens_of(text: str, keys: Keys, folder: Path) -> list[str]:
    return [keys["tokens"][token] for token in saved(keys, folder).encode(text)]


@pytest.mark.parametrize("name", SHARED_NAMES)
def test_recorded_ids_of_llama_cpp_and_the_way_back(name: str, tmp_path: Path) -> None:
    path = shared_file(name)
    tokenizer = saved(read_header(path).metadata, tmp_path)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    bos = tokenizer.encode("")
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        ids = tokenizer.encode(text)
        assert ids == bos + [int(token) for token in line.split()]
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "It|'s| 12345|  | myURL|?!|\n|\n|I|'|LL"),
        ("default", "It|'|s| |123|45|  | myURL|?!|\n|\n|I|'|LL"),
        ("smollm", "It|'s| |1|2|3|4|5|  | myURL|?!|\n|\n|I|'|LL"),
        ("dbrx", "It|'s| |123|45|  | myURL|?!\n\n|I|'LL"),
        ("qwen2", "It|'s| |1|2|3|4|5|  | myURL|?!\n\n|I|'LL"),
        ("tekken", "It|'s| |1|2|3|4|5|  | my|URL|?!\n\n|I|'LL"),
        ("gpt-4o", "It's| |123|45|  | my|URL|?!\n\n|I'LL"),
        ("deepseek-v3", "It|'s| |123|45|  | myURL|?!\n\n|I|'LL"),
    ],
)
def test_split_rule(pre: str, words: str, tmp_path: Path) -> None:
    """Every part of the text is a token, so each word becomes one."""
    text = words.replace("|", "").encode()
    spans = [(start, stop) for start in range(len(text)) for stop in range(start + 2, len(text) + 1)]
    merges = [(text[start:cut], text[cut:stop]) for start, stop in spans for cut in range(start + 1, stop)]
    tokenizer = saved(byte_level(merges, pre=pre, add_bos_token=False), tmp_path)
    assert "|".join(tokenizer.decode([token]) for token in tokenizer.encode(text.decode())) == words


@pytest.mark.parametrize(
    ("keys", "text", "tokens"),
    [
        pytest.param(byte_level([(b"b", b"c"), (b"a", b"b")]), "abc", "a bc", id="rank"),
        pytest.param(byte_level([(b"b", b"c"), (b"a", b"b"), (b"b", b"c")]), "abc", "a bc", id="merge listed twice"),
        pytest.param(byte_level(unmerged=[b"ab"]), "ab", "a b", id="token that no merge makes"),
        pytest.param(byte_level([(b"ab", b"c"), (b"abc", b"d")], unmerged=[b"ab"]), "abcd", "a b c d", id="dead end"),
        pytest.param(byte_level([(b"xy", b"z")]), "xyz", "x y z", id="merge of no token"),
        pytest.param(byte_level(unmerged=[b"ab"], pre="llama3"), "ab,abc", "<s> ab , a b c", id="whole word"),
        pytest.param(byte_level([(b"!", b"!")], absent=[b"\4"]), "!\4!", "! !", id="byte without a token"),
        pytest.param(byte_level(add_eos_token=True), "a", "a </s>", id="EOS"),
        pytest.param(byte_level(markers=["[a", "[a]", "é*"]), "[a][aé*<s>", "[a] [a é* <s>", id="special tokens"),
        pytest.param({"model": "gpt2", "tokens": ["a"], "merges": []}, "aba", "a a", id="no special tokens"),
        pytest.param(sentence_piece({"▁": 0, "a": 0, "ab": 1, "bc": 2}), "abc", "<s> ▁ a bc", id="score"),
        pytest.param(sentence_piece({"▁": 0, "c": 0, "bc": 1, "ab": 1}), "abc", "<s> ▁ ab c", id="equal scores"),
        pytest.param(sentence_piece({"▁": 0, "x": 0, "b▁": 0}), "xb x", "<s> ▁ x b▁ x", id="token across a space"),
        pytest.param(sentence_piece({"▁": 0}), "é", "<s> ▁ <0xC3> <0xA9>", id="byte fallback"),
        pytest.param(sentence_piece({"▁a": 0}), "a</s>a", "<s> ▁a </s> ▁a", id="space after a special token"),
        pytest.param(sentence_piece({"a": 0, "▁a": 0}, add_space_prefix=False), "a a", "<s> a ▁a", id="no prefix"),
        pytest.param(
            sentence_piece({"▁": 0, "▁a": 0}, **{"general.name": "Phi-3 mini"}),
            "</s> \n a<s> a",
            "<s> </s> ▁a <s> ▁ ▁a",
            id="swallowed space",
        ),
        pytest.param(gemma4([("▁", "a")], ["\n\n"]), "a a\n\né", "<s> a ▁a \n\n <0xC3> <0xA9>", id="gemma4"),
    ],
)
def test_tokens(keys: Keys, text: str, tokens: str, tmp_path: Path) -> None:
    assert tokens_of(text, keys, tmp_path) == tokens.split(" ")


def test_a_repeated_or_empty_piece_is_harmless(tmp_path: Path) -> None:
    keys = sentence_piece({"▁a": 0, "b": 0, "c": 0, "d": 0, "e": 0})
    keys["tokens"][-4:] = ["▁a", "", "\0", "<no token>"]
    assert tokens_of("a", keys, tmp_path) == ["<s>", "▁a"]


@pytest.mark.parametrize("keys", [byte_level([(b"a", b"b")]), sentence_piece({"▁": 0}), gemma4([("▁", "a")])])
def test_decoding_returns_the_text(keys: Keys, tmp_path: Path) -> None:
    tokenizer = saved(keys, tmp_path)
    for text in generated_texts(100, seed=7):
        assert tokenizer.decode(tokenizer.encode(text.replace("▁", ""))) == text.replace("▁", "")


@pytest.mark.parametrize("pre", ["gpt-4o", "deepseek-llm"])
def test_long_runs_are_still_split_and_never_cut_short(pre: str, tmp_path: Path) -> None:
    keys = byte_level([(b"1", b"a")], pre=pre)
    text = "A" * 100_000 + " " * 100_000 + "1a"
    assert len(saved(keys, tmp_path).encode(text)) == len(text)


def test_thousands_of_numbered_special_tokens(tmp_path: Path) -> None:
    keys = byte_level(controls=[f"<unused{number}>" for number in range(20_000)])
    assert tokens_of("<unused7><unused19999>", keys, tmp_path) == ["<unused7>", "<unused19999>"]


def test_special_tokens_are_found_or_refused_however_many(tmp_path: Path) -> None:
    rng = random.Random(8)
    markers = [rng.randbytes(8).hex() for _ in range(3000)]
    assert tokens_of(markers[5], byte_level(markers=markers[:1800]), tmp_path) == [markers[5]]
    for too_many in (markers, ["=" * size for size in range(2, 400)]):
        with pytest.raises(UnsupportedModelError, match="more special tokens"):
            saved(byte_level(markers=too_many), tmp_path)


def test_invalid_unicode_is_refused(tmp_path: Path) -> None:
    with pytest.raises(GgmlcError, match="not valid Unicode"):
        saved(byte_level(), tmp_path).encode("a\udcff")


def test_word_piece_folds_text_and_takes_the_longest_pieces(tmp_path: Path) -> None:
    keys = word_piece(["▁un", "▁u", "able", "ab", "▁,", "▁中", "▁straße", "▁a"])
    expected = ["<s>", "▁un", "able", "▁,", "▁中", "▁中", "▁straße", "<unk>", "<s>", "▁a", "</s>"]
    assert tokens_of("ÜN\u200bable,中中\tStraße unabx<s>a", keys, tmp_path) == expected


def test_unigram_maps_characters_and_takes_the_best_sum(tmp_path: Path) -> None:
    table = np.frombuffer(compiled_map({"é": "b", "\t": " "}), np.uint8)
    keys = unigram({"▁": -1, "▁a": -2, "▁ab": -1, "bc": -1, "c": -5}, remove_extra_whitespaces=True)
    expected = ["▁a", "bc", "▁ab", "<unk>", "</s>"]
    assert tokens_of(" aéc\t ab??", keys | {"precompiled_charsmap": table}, tmp_path) == expected


def test_a_map_of_characters_that_leads_outside_itself_is_refused() -> None:
    sound = compiled_map({"a": "b"})
    far, value = (1 << 30).to_bytes(4, "little"), 4 + 4 * 513
    assert checked_map(sound) == sound
    for damaged in (sound[:-1], sound[:900], sound[:4] + far + sound[8:], sound[:value] + far + sound[value + 4 :]):
        with pytest.raises(DamagedModelError):
            checked_map(damaged)
