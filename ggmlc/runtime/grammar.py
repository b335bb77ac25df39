"""Holds an answer to a JSON schema, by ruling out at each step the tokens that would break it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ggmlc.support.errors import GgmlcError, quoted
from ggmlc.tokenizer.openvino.detokenizer_network import read_token_texts

MAX_SCHEMA_SIZE = 1_000_000  # characters of JSON
# With free white space, a model may write nothing else. No keyword may be passed over or approximated.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": False}
_NEXT_STEP = "Correct the schema, or simplify it."


class Grammars:
    """Compiles schemas for one vocabulary."""

    def __init__(self, folder: Path, stop_tokens: Sequence[int]) -> None:
        texts, control = read_token_texts(folder)
        # A model with no token to end on gets one past its vocabulary, and ends when nothing can follow.
        self._size, self._stop_tokens, ends = len(texts), list(stop_tokens), list(stop_tokens) or [len(texts)]
        vocabulary = _Vocabulary([*texts, b""], [*control, *ends], ends[0])
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), slices=LLTokenizer.json_slices())

    def compile(self, schema: Mapping[str, Any]) -> Constraint:
        try:
            text = json.dumps({**schema, "x-guidance": _OPTIONS}, allow_nan=False)
        except TypeError, ValueError, RecursionError:
            raise GgmlcError(
                "The schema is not a JSON object, or holds NaN or infinity.", 'Give one such as {"type": "object"}.'
            ) from None
        if len(text) > MAX_SCHEMA_SIZE:
            raise GgmlcError(f"The schema has over {MAX_SCHEMA_SIZE:,} characters, which is the limit.", _NEXT_STEP)
        # Forcing would tokenise the schema's own texts, and read a special token's spelling in them as that token.
        grammar = LLMatcher.grammar_from_lark(f'%llguidance {{"no_forcing": true}}\nstart: %json {text}')
        constraint = Constraint(LLMatcher(self._tokenizer, grammar, log_level=0), self._size, self._stop_tokens)
        constraint.allowed()
        return constraint


class Constraint:
    """Follows one answer."""

    def __init__(self, matcher: LLMatcher, size: int, stop_tokens: list[int]) -> None:
        self._matcher, self._size, self._stop_tokens = matcher, size, stop_tokens

    def allowed(self) -> NDArray[np.bool_]:
        """For each token, whether it may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            reason = quoted(self._matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2], 200)
            raise GgmlcError(f"The schema cannot be enforced: {reason}.", _NEXT_STEP)
        allowed = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        allowed[self._stop_tokens] = allowed[self._stop_tokens[:1]]  # llguidance 1.6, for old systems, takes only one
        return allowed

    def advance(self, token: int) -> bool:
        """Returns whether the answer is complete, so that nothing can follow."""
        self._matcher.consume_token(token)
        return self._matcher.is_stopped() and not self._matcher.is_error()


class _Vocabulary:
    """What llguidance asks of a tokenizer. It would encode text only to force tokens."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special: list[int], end: int) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, special, end

    def __call__(self, text: bytes) -> list[int]:
        return []
