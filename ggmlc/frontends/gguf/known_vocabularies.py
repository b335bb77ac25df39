"""Recognises well-known vocabularies in files that describe them wrongly, where llama.cpp gives the wrong ids."""

from typing import NamedTuple

from ggmlc.frontends.gguf.metadata import Metadata, Value
from ggmlc.support.strings import Strings

_PREFIX = "tokenizer.ggml."


class _Family(NamedTuple):
    title: str
    rule: str  # its `tokenizer.ggml.pre`
    tokens: str = ""  # it has all of these
    architectures: tuple[str, ...] = ("",)  # and the name of its architecture starts with one of these


_FAMILIES = (
    _Family("Llama 3", "llama-bpe", "<|begin_of_text|> <|start_header_id|> <|eot_id|>"),
    _Family("gpt-oss", "gpt-4o", "<|channel|> <|return|>"),
    _Family("Mistral's Tekken", "tekken", "[INST] [/INST]"),
    _Family("Command R", "command-r", "<|START_OF_TURN_TOKEN|>"),
    _Family("GLM-4", "glm4", "[gMASK] <|user|>"),
    _Family("Qwen 3.5", "qwen35", architectures=("qwen35",)),
    _Family("Qwen", "qwen2", "<|im_start|>", ("qwen",)),
    _Family("LFM2", "lfm2", architectures=("lfm",)),
    _Family("StarCoder", "starcoder", architectures=("starcoder",)),
    _Family("StableLM 2", "stablelm2", "<|reg0|>", ("stablelm",)),
    _Family("Falcon", "falcon", ">>TITLE<<", ("falcon",)),
    _Family("GPT-2", "gpt-2", architectures=("gpt2", "phi2", "gptneox")),
)


def mended(metadata: Metadata) -> tuple[Metadata, list[str]]:
    """The keys with the tokenizer's put right, and a note for each repair."""
    changes, notes = _repair(metadata.under(_PREFIX[:-1]), metadata.text("general.architecture", ""))
    return Metadata({**metadata.values, **{_PREFIX + key: value for key, value in changes.items()}}), notes


def _repair(keys: Metadata, architecture: str) -> tuple[dict[str, Value], list[str]]:
    model, rule, tokens = keys.text("model", ""), keys.text("pre", ""), keys.get("tokens")

    def has(spellings: str) -> bool:
        # In the file, each token follows its length.
        wanted = (len(token).to_bytes(8, "little") + token for token in spellings.encode().split())
        return isinstance(tokens, Strings) and all(token in tokens.data for token in wanted)

    def note(fault: str, title: str) -> list[str]:
        return [f"{fault} It has the vocabulary of {title}, and was given that tokenizer. llama.cpp's ids may differ."]

    if model == "llama" and "gemma4" in (rule, architecture) and "merges" in keys:
        return {"model": "gemma4"}, note("The file calls its tokenizer SentencePiece.", "Gemma 4")
    if (
        model == "llama"
        and "add_space_prefix" not in keys
        and (architecture.startswith("gemma") or has("<start_of_turn>"))
    ):
        return {"add_space_prefix": False}, note("The file does not say that a text gets no leading space.", "Gemma")
    if model != "gpt2" or rule not in ("", "default"):
        return {}, []
    for family in _FAMILIES:
        if architecture.startswith(family.architectures) and has(family.tokens):
            return {"pre": family.rule}, note("The file names no rule for splitting text.", family.title)
    return {}, [
        "The file names no rule for splitting text, so it gets llama.cpp's default. That may not be the rule that the "
        "model was trained with: prefer a newer conversion."
    ]
