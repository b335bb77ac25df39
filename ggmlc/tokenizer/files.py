"""The names of a saved tokenizer's files, and what its settings say of its `tokenizer.json`."""

import json
from enum import StrEnum, auto
from pathlib import Path

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
PORTABILITY_KEY = "ggmlc_tokenizer_json"


class Portability(StrEnum):
    NONE = auto()  # a tokenizer.json that a user has put in the folder does not count
    EXACT = auto()
    IMPOSSIBLE = auto()  # the format would give other ids for this vocabulary, so there is no such file


def portability(folder: Path) -> Portability:
    return Portability(json.loads((folder / TOKENIZER_CONFIG).read_bytes()).get(PORTABILITY_KEY, Portability.NONE))
