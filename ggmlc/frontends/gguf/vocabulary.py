"""Reads a GGUF file's vocabulary, with the defaults and the repairs that llama.cpp applies."""

# ruff: noqa: RUF001 (DeepSeek spells its tokens with full-width bars)

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.gguf.splits import GEMMA4_RULE, SPLIT_RULES
from ggmlc.support.errors import DamagedModelError, UnsupportedModelError, quoted
from ggmlc.support.strings import Strings
from ggmlc.tokenizer.vocabulary import (
    MAX_TOKEN_SIZE,
    BytePairs,
    Kind,
    SentencePiece,
    TokenModel,
    Unigram,
    Vocabulary,
    WordPiece,
)

# The supported values of `tokenizer.ggml.model`, with the BOS and EOS of a file that names none.
_DEFAULT_IDS = {"gpt2": (11, 11), "llama": (1, 2), "gemma4": (None, None), "bert": (101, 102), "t5": (None, 1)}
# By GGUF token type: undefined, normal, unknown, control, user-defined, unused, byte.
_KINDS = np.array([Kind.UNUSED, Kind.TEXT, Kind.CONTROL, Kind.CONTROL, Kind.MARKER, Kind.UNUSED, Kind.BYTE], np.uint8)

# Files often mark these tokens wrongly or not at all, so they are known by their spelling.
_TURN_ENDS = (
    "<|endoftext|> <|end_of_text|> <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> "
    "<|call|> <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <eos> </s> <EOT> _<EOT> "
    "[EOT] [EOS] [e~[ <｜end▁of▁sentence｜>"
)
_INFILL_STARTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
}
_OLD_INFILL_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_INFILL_ENDS = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_CHANNEL_MARKERS = "<|start|> <|channel|> <|constrain|> <|message|>"
# Each key's name in generation_config.json, and its largest value.
_SAMPLING = {
    "temp": ("temperature", 100),
    "top_k": ("top_k", 1 << 24),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 0.999),
    "penalty_repeat": ("repetition_penalty", 100),
}


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml")
    family = keys.text("model")
    if family not in _DEFAULT_IDS:
        raise _unsupported("tokenizer model", family)
    tokens = _Tokens(keys)
    description, model, adds_bos, adds_separator = _read_model(keys, family, tokens)
    adds_bos = keys.flag("add_bos_token", adds_bos) or family == "gemma4"  # its early files say no, wrongly
    adds_eos = keys.flag("add_eos_token", family == "t5")
    default_bos, default_eos = _DEFAULT_IDS[family]
    bos, eos = tokens.role("bos", default_bos), tokens.role("eos", default_eos)
    separator = tokens.role("seperator") if keys.flag("add_sep_token", adds_separator) else None  # so spelt in GGUF
    if family == "bert":  # each text has [CLS] before it and [SEP] after it, whatever the keys say
        adds_bos, adds_eos, eos, separator = True, True, tokens.role("seperator", default_eos), None
    for role, added, token in (("BOS", adds_bos, bos), ("EOS", adds_eos, eos)):
        if added and token is None:
            raise DamagedModelError(f"The tokenizer adds a {role} token to every text, but does not name one.")
    stop_tokens = _settle_stop_tokens(tokens, eos)
    padding = keys.integer("padding_token_id", 0 if family in ("bert", "t5") else -1)  # -1 may be stored unsigned
    return Vocabulary(
        description=description,
        tokens=tokens.texts,
        kinds=tokens.kinds,
        model=model,
        bos=bos,
        eos=eos,
        padding=padding if 0 <= padding < len(tokens.texts) else eos or 0,
        adds_bos=adds_bos,
        adds_eos=adds_eos,
        stop_tokens=stop_tokens,
        space_eaters=_space_eaters(tokens, metadata.text("general.name", "")),
        chat_template=metadata.text("tokenizer.chat_template", "") or None,
        generation=_sampling_defaults(metadata.under("general.sampling")),
        separators=tuple(token for token in (eos if adds_eos else None, separator) if token is not None),
        rank_template=metadata.text("tokenizer.chat_template.rerank", "") or None,
    )


def _sampling_defaults(keys: Metadata) -> dict[str, object]:
    """A value that is out of range, such as a `top_k` of -1, turns its sampler off."""
    values = ((name, keys.get(key), most) for key, (name, most) in _SAMPLING.items())
    return {
        name: int(value) if name == "top_k" else float(f"{value:.6g}")
        for name, value, most in values
        if isinstance(value, int | float) and 0 < value <= most
    }


class _Tokens:
    """The list of tokens, while their kinds can still be corrected."""

    def __init__(self, keys: Metadata) -> None:
        self._keys = keys
        self.texts = texts = _bounded_strings(keys, "tokens", MAX_TOKEN_SIZE)
        if not texts:
            raise keys.invalid("tokens", "a list of at least one token")
        types = _per_token(keys, "token_type", len(texts), default=1).astype(np.int64)
        self.kinds: NDArray[np.uint8] = _KINDS[np.where((types >= 0) & (types < len(_KINDS)), types, 0)]
        # Every spelling that is looked up ends in a bracket, which leaves a few thousand tokens at most.
        ids = np.flatnonzero(np.isin(texts.array[texts.ends - 1], list(b">[]")))
        self._ids: dict[bytes, int] = dict(zip(texts.take(ids), ids.tolist(), strict=True))

    def spelt(self, spellings: str) -> list[int]:
        """The ids of the given space-separated texts, for those that are tokens."""
        return [self._ids[text] for text in spellings.encode().split() if text in self._ids]

    def role(self, role: str, default: int | None = None) -> int | None:
        key, ids = f"{role}_token_id", range(len(self.texts))
        if key not in self._keys:
            return default if default is not None and default in ids else None
        if (token := self._keys.integer(key)) not in ids:
            raise self._keys.invalid(key, f"below {len(ids):,}, the number of tokens")
        return token

    def unknown(self, default: int) -> int:
        if (token := self.role("unknown", default)) is None:
            raise DamagedModelError("The tokenizer names no token for unknown text.")
        return token

    def scores(self) -> NDArray[np.float32]:
        scores = _per_token(self._keys, "scores", len(self.texts), default=0).astype(np.float32)
        if not np.isfinite(scores).all():
            raise self._keys.invalid("scores", "a list of finite numbers")
        return scores

    def listed(self, key: str) -> list[int]:
        """Ollama's files may give a role to several tokens."""
        ids = self._keys.array(key).tolist() if key in self._keys else []
        return [token for token in ids if type(token) is int and 0 <= token < len(self.texts)]

    def claim(self, role: str, spellings: str) -> int | None:
        """The token that has this role. If the file names none, a token with a usual text becomes a control token."""
        for name in (role, _OLD_INFILL_ROLES.get(role, role)):
            if (token := self.role(name)) is not None:
                return token
        found = self.spelt(spellings)[:1]
        self.kinds[found] = Kind.CONTROL
        return next(iter(found), None)


class _Model(NamedTuple):
    description: str
    model: TokenModel
    adds_bos: bool = False  # unless the file says otherwise
    adds_separator: bool = False


def _read_model(keys: Metadata, family: str, tokens: _Tokens) -> _Model:
    if family == "llama":
        return _Model("SentencePiece", SentencePiece(tokens.scores(), keys.flag("add_space_prefix", True)), True)
    if family == "t5":
        return _Model("unigram", _unigram(keys, tokens))
    if family == "bert":
        lowercases = keys.flag("normalizer.lowercase", True)
        strips_accents = keys.flag("normalizer.strip_accents", lowercases)
        return _Model("WordPiece", WordPiece(tokens.unknown(100), lowercases, strips_accents))
    if (scheme := keys.text("metaspace.prepend_scheme", "never")) != "never":
        raise _unsupported("space prefix scheme", scheme)
    if family == "gemma4":
        description, rule = "character-level BPE (gemma4)", GEMMA4_RULE
    elif (name := keys.text("pre", "") or "default") in SPLIT_RULES:
        description, rule = f"byte-level BPE ({name})", SPLIT_RULES[name]
    else:
        raise _unsupported("split rule", name)
    merges = _bounded_strings(keys, "merges", MAX_TOKEN_SIZE + 1)
    model = BytePairs(merges, rule.patterns, rule.whole_words, family == "gpt2")
    return _Model(description, model, rule.adds_bos, rule.adds_separator)


def _unigram(keys: Metadata, tokens: _Tokens) -> Unigram:
    """llama.cpp puts a space before a text whose spaces it squeezes, whatever `add_space_prefix` says."""
    if keys.flag("normalizer.nfc", False):
        raise _unsupported("normaliser", "nfc")
    squeezes = keys.flag("remove_extra_whitespaces", False)
    prefixed = keys.flag("add_space_prefix", False) or squeezes
    character_map = keys.array("precompiled_charsmap").tobytes() if "precompiled_charsmap" in keys else b""
    return Unigram(tokens.scores(), tokens.unknown(2), prefixed, squeezes, character_map)


def _settle_stop_tokens(tokens: _Tokens, eos: int | None) -> tuple[int, ...]:
    """The tokens that end generation, EOS first. Repairs the kinds of those that are known by their spelling."""
    spelt = tokens.spelt
    for role, spellings in _INFILL_STARTS.items():
        tokens.claim(role, spellings)
    stops = {eos, tokens.role("eot"), tokens.role("eom"), *tokens.listed("eos_token_ids"), *spelt(_TURN_ENDS)}
    stops.update(tokens.claim(role, spellings) for role, spellings in _INFILL_ENDS.items())
    tokens.kinds[spelt(_TURN_ENDS)] = Kind.CONTROL
    tokens.kinds[spelt(_CHANNEL_MARKERS)] = Kind.MARKER
    if spelt("<|call|> <|calls|>") and spelt("<|return|> <|flush|>"):  # gpt-oss goes on after each message
        stops.difference_update(spelt("<|end|>"))
        tokens.kinds[spelt("<|end|>")] = Kind.MARKER
    if spelt("<|tool_response>"):  # to Gemma 4 this is an HTML tag
        stops.difference_update(spelt("</s>"))
        tokens.kinds[spelt("</s>")] = Kind.TEXT
    return tuple(sorted((token for token in stops if token is not None), key=lambda token: (token != eos, token)))


def _space_eaters(tokens: _Tokens, model_name: str) -> frozenset[int]:
    """The tokens that swallow white space after them. GGUF has no key for this, so llama.cpp goes by the model name."""
    if "phi-3" not in model_name.lower() and "phi3" not in model_name.lower():
        return frozenset()
    special = np.flatnonzero(np.isin(tokens.kinds, (Kind.CONTROL, Kind.MARKER)))
    return frozenset(special.tolist()).difference(tokens.spelt("<unk> <s> <|endoftext|>"))


def _bounded_strings(keys: Metadata, key: str, limit: int) -> Strings:
    strings = keys.strings(key)
    if strings.sizes.max(initial=0) > limit:
        raise keys.invalid(key, f"a list of texts of at most {limit:,} bytes")
    return strings


def _per_token(keys: Metadata, key: str, size: int, default: int) -> NDArray[Any]:
    values = keys.array(key) if key in keys else np.full(size, default)
    if len(values) < size:
        raise keys.invalid(key, f"a list of {size:,} numbers, one for each token")
    return values[:size]


def _unsupported(what: str, name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The {what} {quoted(name)} is not supported.", "Choose a model whose tokenizer docs/tokenizers.md lists."
    )
