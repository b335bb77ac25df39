"""A whole `tokenizer.json`."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ggmlc.tokenizer.portable.components import Component, added_token, sequence
from ggmlc.tokenizer.portable.pipelines import Pipelines
from ggmlc.tokenizer.vocabulary import Kind, Vocabulary


class TokenizerJson(NamedTuple):
    data: bytes
    exact: bool  # the format can describe the vocabulary


def tokenizer_json(vocabulary: Vocabulary) -> TokenizerJson:
    pipelines = Pipelines(vocabulary)
    pipeline = pipelines.pipeline()
    kinds, eaters = vocabulary.kinds, vocabulary.space_eaters
    added = {
        token: added_token(token, text, special=bool(kinds[token] == Kind.CONTROL), rstrip=token in eaters)
        for text, token in pipelines.specials.items()
    } | {entry["id"]: entry for entry in pipeline.added}
    document = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [added[token] for token in sorted(added)],
        "normalizer": sequence("normalizers", pipeline.normalizers),
        "pre_tokenizer": sequence("pretokenizers", pipeline.splits),
        "post_processor": _frame(vocabulary, pipelines.texts),
        "decoder": sequence("decoders", pipeline.decoders),
        "model": pipeline.model,
    }
    return TokenizerJson(msgspec.json.encode(document), pipeline.exact)


def _frame(vocabulary: Vocabulary, texts: Sequence[str]) -> Component:
    """What goes around a text, and around a pair of texts."""
    around = opening, separators, closing = vocabulary.opening, vocabulary.separators, vocabulary.closing
    names = {token: f"{texts[token]}#{token}" for tokens in around for token in tokens}

    def template(*parts: int | str) -> list[Component]:
        return [
            {"Sequence": {"id": part, "type_id": 0}}
            if isinstance(part, str)
            else {"SpecialToken": {"id": names[part], "type_id": 0}}
            for part in parts
        ]

    return {
        "type": "TemplateProcessing",
        "single": template(*opening, "A", *closing),
        "pair": template(*opening, "A", *separators, "B", *closing),
        "special_tokens": {name: {"id": name, "ids": [at], "tokens": [texts[at]]} for at, name in names.items()},
    }
