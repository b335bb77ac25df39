"""Opens a model by whatever the user calls it: a path, an address on the hub, or a name in Ollama's store."""

import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

from ggmlc.frontends.gguf import hub, ollama
from ggmlc.frontends.gguf.model_file import ModelFile, open_model
from ggmlc.support.errors import GgmlcError, quoted

# What users paste instead: the link of a page or a file, or the forms that llama.cpp and Ollama take.
_LINK = re.compile(r"https?://[^/]+/([\w.-]+/[\w.-]+)(?:/(?:blob|resolve)/[^/]+(/[^?#]+\.gguf))?")
_BARE = re.compile(r"(?:hf\.co/)?([\w.-]+/[\w.-]+)(:[\w.-]+)$")


def open_file(model: str | PathLike[str]) -> ModelFile:
    if not isinstance(model, str) or Path(model).exists():
        return open_model(Path(model))
    if model.startswith(hub.SCHEME):
        return replace(open_model(hub.download(model)), projector=hub.projector(model))
    if model.startswith(ollama.SCHEME):
        blob, bundle, projector = ollama.find(model)
        return replace(open_model(blob), bundle=bundle, projector=projector)
    hints = []
    if meant := _LINK.match(model) or _BARE.match(model):
        hints.append(
            f"For a model on the Hugging Face hub, write {quoted(hub.SCHEME + meant[1] + (meant[2] or ''), 300)}."
        )
    if (name := ollama.NAME.fullmatch(model)) and name["tag"] and len(name["path"]) > 1:  # one letter is a drive
        hints.append(f"For a model that Ollama has pulled, write {quoted(ollama.SCHEME + model, 300)}.")
    if hints:
        raise GgmlcError(f"There is no file {quoted(model, 300)}.", " ".join(hints))
    return open_model(Path(model))
