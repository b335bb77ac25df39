"""The network from a batch of texts to token ids: cut into words, look up or merge each word, add BOS, pad."""

import json
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggmlc.formats.openvino_ir import Port
from ggmlc.support.strings import Strings
from ggmlc.tokenizer.character_maps import checked_map, folding_map
from ggmlc.tokenizer.merges import merge_tables
from ggmlc.tokenizer.openvino.network import ROWS_OF_IDS, ROWS_OF_STRINGS, STRINGS, TextNetwork
from ggmlc.tokenizer.openvino.pieces import harmless_split, piece_model
from ggmlc.tokenizer.specials import special_pattern
from ggmlc.tokenizer.vocabulary import SPACE_MARK, BytePairs, SentencePiece, Unigram, Vocabulary, WordPiece
from ggmlc.tokenizer.word_pieces import CONTINUES, WORD, dropped_characters, piece_table

_WORDS = (*ROWS_OF_STRINGS, "boolean")
_NO_LIMIT = 1 << 30
_CACHED_WORDS = 20_000


class _Words(NamedTuple):
    row_begins: Port
    row_ends: Port
    begins: Port
    ends: Port
    data: Port
    special: Port


class _Rows(NamedTuple):
    begins: Port
    ends: Port
    ids: Port


def tokenizer_network(vocabulary: Vocabulary) -> TextNetwork:
    net = _TokenizerNetwork(vocabulary)
    words = net.cut_at_special_tokens(net.parameter("string_input", "string", [None]))
    match model := vocabulary.model:
        case BytePairs():
            words = net.split(words if model.byte_level else net.mark_spaces(words, prefix=False), *model.splits)
            ids = net.byte_pairs(words, model)
        case SentencePiece():
            words = net.split(net.mark_spaces(words, model.space_prefix), harmless_split(vocabulary.tokens))
            ids = net.sentence_piece(words, model)
        case Unigram():
            spaces = {"add_dummy_prefix": model.space_prefix, "remove_extra_whitespaces": model.squeezes_spaces}
            words = net.map_characters(words, checked_map(model.character_map), escape_whitespaces=True, **spaces)
            words = net.split(words, harmless_split(vocabulary.tokens))
            ids = net.sentence_piece(words, model)
        case WordPiece():
            words = net.map_characters(words, folding_map(model.lowercases, model.strips_accents))
            words = net.split(net.replace(words, dropped_characters(model), ""), WORD, drops_the_rest=True)
            ids = net.word_pieces(words, model)
    net.pad(net.frame(net.texts(words, ids)))
    if vocabulary.text_limit:
        net.runtime_info["processed_post_processor_template"] = _pair_template(vocabulary)
    return net


def _pair_template(vocabulary: Vocabulary) -> str:
    """With this, GenAI's reranker gives the network a second input. -1 stands for a text."""
    single = [*vocabulary.opening, -1, *vocabulary.closing]
    pair = [*vocabulary.opening, -1, *vocabulary.separators, -1, *vocabulary.closing]
    forms = {"single": single, "pair": pair}
    return json.dumps({name: {"ids": ids, "type_ids": [0] * len(ids)} for name, ids in forms.items()})


class _TokenizerNetwork(TextNetwork):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__("tokenizer", vocabulary)
        self._vocabulary = vocabulary
        self._zero, self._one, self._missing = self.integers(0), self.integers(1), self.integers(-1)

    def cut_at_special_tokens(self, texts: Port) -> _Words:
        begins, ends, data = self.layer("StringTensorUnpack", "opset15", [texts], STRINGS, {})
        # The ops mishandle empty tensors, so the batch gets one more text, which `texts` drops again.
        size, extra = self._shape(data), self.text(".")
        begins, ends = self.concat(0, begins, size), self.concat(0, ends, self.op("Add", 1, size, self._one))
        pattern = self.text(special_pattern(self._vocabulary))
        inputs = [*self._one_per_row(begins), begins, ends, self.concat(0, data, extra), pattern]
        return _Words(*self.extension("SpecialTokensSplit", inputs, _WORDS))

    def mark_spaces(self, words: _Words, prefix: bool) -> _Words:
        return self.replace(words, r"\A| " if prefix else " ", SPACE_MARK)

    def replace(self, words: _Words, pattern: str, replacement: str) -> _Words:
        inputs = [*words[2:], self.text(pattern), self.text(replacement)]
        return _Words(*words[:2], *self.extension("RegexNormalization", inputs, _WORDS[2:], global_replace=True))

    def map_characters(self, words: _Words, table: bytes, **spaces: bool) -> _Words:
        settings = dict.fromkeys(("add_dummy_prefix", "remove_extra_whitespaces", "escape_whitespaces"), False) | spaces
        strings = self.extension("CharsMapNormalization", [*words[2:], self.text(table)], _WORDS[2:], **settings)
        return _Words(*words[:2], *strings)

    def split(self, words: _Words, *patterns: str, drops_the_rest: bool = False) -> _Words:
        behaviour = "remove" if drops_the_rest else "isolate"
        for pattern in patterns:
            inputs = [*words, self.text(pattern)]
            words = _Words(*self.extension("RegexSplit", inputs, _WORDS, behaviour=behaviour, invert=drops_the_rest))
        return words

    def word_pieces(self, words: _Words, model: WordPiece) -> _Rows:
        """A row of ids for each word."""
        table, token_ids = piece_table(self._vocabulary.tokens)
        whole = self._special_ids(words, otherwise=self._missing)
        firsts, nexts = self._one_per_row(words.begins)
        rows = firsts, self.op("Select", 1, self._found(whole), firsts, nexts, element="i32")
        begins, ends, pieces = self.extension(
            "WordpieceTokenizer",
            [*rows, *words[2:5], *self.strings(table), self.integers(len(table))],
            ROWS_OF_IDS,
            suffix_indicator=CONTINUES,
            max_bytes_per_word=_NO_LIMIT,
        )
        ids = self._gather(self.constant(np.append(token_ids, model.unknown), np.int32), pieces)
        return self._either(whole, _Rows(begins, ends, ids))

    def byte_pairs(self, words: _Words, model: BytePairs) -> _Rows:
        """A row of ids for each word."""
        tables = merge_tables(self._vocabulary.tokens, model)
        whole = self._special_ids(words, otherwise=self._look_up(words, tables.words, tables.word_ids))
        strings = (*self.strings(tables.tokens), *self.strings(tables.lefts), *self.strings(tables.rights))
        merged = self.extension(
            "BPETokenizer",
            [*self._one_per_row(words.begins), *self._remaining(words, whole), *strings],
            ROWS_OF_IDS,
            unk_token="",  # the table's last token, so a byte without a token still keeps its neighbours apart
            fuse_unk=False,
            suffix_indicator="",
            end_suffix="",
            byte_fallback=False,
            cache_capacity=_CACHED_WORDS if model.byte_level else 0,  # otherwise a word is a whole line
        )
        return self._either(whole, _Rows(*merged))

    def sentence_piece(self, words: _Words, model: SentencePiece | Unigram) -> _Rows:
        """A row of ids for each word."""
        proto, token_ids = piece_model(self._vocabulary, model)
        whole = self._special_ids(words, otherwise=self._missing)
        places, pieces, _ = self.extension(
            "SentencepieceTokenizer",
            [self.text(proto), *self._remaining(words, whole)],
            ["i64", "i32", "i64"],
            nbest_size=0,
            alpha=1.0,
            add_bos=False,
            add_eos=False,
            reverse=False,
        )
        owners = self._gather(self.convert(places, "i32"), self._zero, axis=1)
        # Counted, because SearchSorted takes quadratic time.
        zeros = self.op("Broadcast", 3, self._zero, self._shape(words.begins))
        ones = self.op("Broadcast", 3, self._one, self._shape(owners))
        counts = self.op("ScatterElementsUpdate", 12, zeros, owners, ones, self._zero, reduction="sum")
        ends = self.op("CumSum", 3, counts, self._zero)
        begins = self.op("Subtract", 1, ends, counts)
        return self._either(whole, _Rows(begins, ends, self._gather(self.constant(token_ids), pieces)))

    def texts(self, words: _Words, rows: _Rows) -> _Rows:
        """Joins the words' rows into a row for each text, and drops the ids that stand for no token."""
        real = self.op("Less", 1, rows.ids, self.integers(self._vocabulary.size), element="boolean")
        kept = self.op("Squeeze", 1, self.op("NonZero", 3, real, element="i32", output_type="i32"), self._zero)
        start = self.integers([0])
        real_before = self.concat(0, start, self.op("CumSum", 3, self.convert(real, "i32"), self._zero))
        word_edges = self._gather(real_before, self.concat(0, start, rows.ends))
        begins, ends = (
            self._gather(word_edges, self.op("Slice", 8, edges, start, self.integers([-1]), self.integers([1])))
            for edges in (words.row_begins, words.row_ends)
        )
        return _Rows(begins, ends, self._gather(rows.ids, kept))

    def frame(self, rows: _Rows) -> _Rows:
        """Add BOS and EOS. GenAI finds these two ops, and makes add_special_tokens and max_length act on them."""
        opening, closing, most = self._vocabulary.opening, self._vocabulary.closing, self._vocabulary.text_limit
        rows = self._with_slack(rows) if most else rows
        room = max(most - len(opening + closing), 0) if most else _NO_LIMIT
        limit = [self.integers(room), self.text("right"), self.text("longest_first")]
        before, after = (
            [_Rows(self._zero, self._one, self.integers([id])) for id in ids] for ids in (opening, closing)
        )
        return self._join(*before, _Rows(*self.extension("Truncate", [*rows, *limit], ROWS_OF_IDS)), *after)

    def pad(self, rows: _Rows) -> None:
        inputs = [*rows, self._longest(rows), self.integers(self._vocabulary.padding)]
        right = bool(self._vocabulary.text_limit)  # a prompt has to end where its answer begins
        outputs = self.extension("RaggedToDense", inputs, ["i32", "boolean"], pad_right=right, m_pad_max_length=False)
        for name, port in zip(("input_ids", "attention_mask"), outputs, strict=True):
            self.result(name, self.convert(port, "i64"))

    def _longest(self, rows: _Rows) -> Port:
        return self.op("ReduceMax", 1, self.op("Subtract", 1, rows.ends, rows.begins), self._zero, keep_dims=False)

    def _with_slack(self, rows: _Rows) -> _Rows:
        """GenAI joins a query to each text in a buffer that it sizes by these ids. A long query would overrun that."""
        size = self.op("Multiply", 1, self._shape(rows.begins), self._longest(rows))
        return rows._replace(ids=self.concat(0, rows.ids, self.op("Broadcast", 3, self._zero, size)))

    def _special_ids(self, words: _Words, otherwise: Port) -> Port:
        ids = self._vocabulary.special_tokens
        found = self._look_up(words, self._vocabulary.tokens.take(ids).packed(), ids)
        # The CPU plugin's Select cannot take an extension's booleans as they are.
        special = self.op("Greater", 1, self.convert(words.special, "i32"), self._zero, element="boolean")
        return self.op("Select", 1, special, found, otherwise, element="i32")

    def _look_up(self, words: _Words, keys: Strings, ids: NDArray[np.intp]) -> Port:
        """For each word its id, or -1."""
        inputs = [words.begins, words.ends, words.data, *self.strings(keys), self.constant(ids, np.int32)]
        return self.extension("VocabEncoder", [*inputs, self._missing], ["i32"])[0]

    def _remaining(self, words: _Words, whole: Port) -> list[Port]:
        """The words that still need merging. A word that was found whole becomes empty."""
        ends = self.op("Select", 1, self._found(whole), words.begins, words.ends, element="i32")
        return [words.begins, ends, words.data]

    def _either(self, whole: Port, merged: _Rows) -> _Rows:
        begins, ends = self._one_per_row(whole)
        ends = self.op("Select", 1, self._found(whole), ends, begins, element="i32")
        return self._join(_Rows(begins, ends, whole), merged)

    def _found(self, ids: Port) -> Port:
        return self.op("GreaterEqual", 1, ids, self._zero, element="boolean")

    def _join(self, *parts: _Rows) -> _Rows:
        """Concatenates the ids of each row."""
        inputs = [*(port for part in parts for port in part), self.integers([0] * len(parts))]
        return _Rows(*self.extension("CombineSegments", inputs, ROWS_OF_IDS * 2)[:3])

    def _one_per_row(self, items: Port) -> tuple[Port, Port]:
        count = self._gather(self._shape(items), self._zero)
        begins = self.op("Range", 4, self._zero, count, self._one, output_type="i32")
        return begins, self.op("Add", 1, begins, self._one)

    def _shape(self, port: Port) -> Port:
        return self.op("ShapeOf", 3, port, element="i32", output_type="i32")

    def _gather(self, data: Port, indices: Port, axis: int = 0) -> Port:
        return self.op("Gather", 8, data, indices, self.integers(axis), batch_dims=0)
