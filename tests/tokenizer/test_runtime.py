"""The saved folder as GenAI's users and `Tokenizer`'s see it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.openvino_library import genai
from tests.tokenizer.helpers import byte_level, gemma4, generated_texts, saved, sentence_piece

_COMMON: dict[str, Any] = {"controls": ["<pad>", "<|im_end|>"], "markers": ["<think>"], "padding_token_id": 2}
_VOCABULARIES = {
    "byte-level": byte_level(pre="llama-bpe", **_COMMON),
    "SentencePiece": sentence_piece({"▁": 0, "▁a": 0}, add_space_prefix=False, **_COMMON),
    "gemma4": gemma4([("▁", "a")], **_COMMON),
}


@pytest.fixture(scope="module", params=_VOCABULARIES)
def folder(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("a földer")
    saved(_VOCABULARIES[request.param], folder)
    return folder


def test_batches_are_padded_on_the_left_unless_told_otherwise(folder: Path) -> None:
    tokenizer = genai.Tokenizer(folder)
    x, y = Tokenizer(folder).encode("xy")[1:]
    left = tokenizer.encode(["x", "", "<think>xy"])
    assert left.input_ids.data.tolist() == [[2, 2, 0, x], [2, 2, 2, 0], [0, 4, x, y]]
    assert left.attention_mask.data.tolist() == [[0, 0, 1, 1], [0, 0, 0, 1], [1, 1, 1, 1]]
    right = tokenizer.encode(["x", "xy"], padding_side="right", add_special_tokens=False)
    assert right.input_ids.data.tolist() == [[x, 2], [x, y]]
    assert tokenizer.decode(left.input_ids) == ["x", "", "<think>xy"]
    assert tokenizer.encode(["", ""]).input_ids.data.tolist() == [[0], [0]]
    assert tokenizer.encode("", add_special_tokens=False).input_ids.shape == [1, 0]


def test_length_limits_apply_only_when_asked_for(folder: Path) -> None:
    tokenizer = genai.Tokenizer(folder)
    assert tokenizer.encode("x" * 9, max_length=4, truncation=True).input_ids.shape == [1, 4]
    assert tokenizer.encode("x", max_length=4, pad_to_max_length=True).input_ids.shape == [1, 4]
    assert tokenizer.encode("x" * 200_000).input_ids.shape == [1, 200_001]


def test_control_tokens_are_hidden_unless_asked_for(folder: Path) -> None:
    tokenizer, ids = genai.Tokenizer(folder), Tokenizer(folder).encode("<think>x<|im_end|>")
    assert tokenizer.decode(ids) == "<think>x"
    assert tokenizer.decode(ids, skip_special_tokens=False) == "<s><think>x<|im_end|>"
    assert tokenizer.decode([*ids, 100_000]) == "<think>x"  # a model may have more logits than tokens


def test_genai_knows_the_special_tokens(folder: Path) -> None:
    tokenizer, config = genai.Tokenizer(folder), genai.GenerationConfig(folder / "generation_config.json")
    assert (tokenizer.get_bos_token(), tokenizer.get_eos_token(), tokenizer.get_pad_token_id()) == ("<s>", "</s>", 2)
    assert (config.eos_token_id, config.stop_token_ids) == (1, {1, 3})
    assert Tokenizer(folder).stop_tokens == (1, 3)
    assert tokenizer.get_vocab()[b"<think>"] == 4  # structured output reads this


def test_streams_give_whole_characters(folder: Path) -> None:
    tokenizer, text = Tokenizer(folder), "é 🦙\n  中 a"
    ids = tokenizer.encode(text)
    assert [len(piece) for piece in tokenizer.stream(ids)][:5] == [1] * 5
    assert "".join(tokenizer.stream(ids)) == text
    assert list(tokenizer.stream(ids[:2])) == ["\N{REPLACEMENT CHARACTER}"]
    assert streamed_by_genai(folder, ids) == text


def streamed_by_genai(folder: Path, ids: list[int]) -> str:
    pieces: list[str] = []
    streamer = genai.TextStreamer(genai.Tokenizer(folder), pieces.append)
    for token in ids:
        streamer.write(token)
    streamer.end()
    return "".join(pieces)


def test_genai_streams_every_space_of_an_indented_line(tmp_path: Path) -> None:
    text = "a\n    a\n a"
    assert streamed_by_genai(tmp_path, saved(sentence_piece({"▁": 0, "▁a": 0}), tmp_path).encode(text)) == " " + text


def test_a_stream_drops_only_the_space_that_was_prefixed(tmp_path: Path) -> None:
    tokenizer = saved(sentence_piece({"▁": 0, "▁a": 0}), tmp_path)
    assert "".join(tokenizer.stream(tokenizer.encode(" a\n  a</s>a"))) == " a\n  a a"
    ids = tokenizer.encode("a a")
    assert list(tokenizer.stream(ids[2:], after=ids[:2])) == [" a"]


def test_threads_keep_their_own_results(folder: Path) -> None:
    tokenizer = Tokenizer(folder)
    texts = [text.replace("▁", "") for text in generated_texts(200, seed=9)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: tokenizer.decode(tokenizer.encode(text)), texts)) == texts
