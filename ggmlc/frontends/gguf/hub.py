"""Models named as hf://owner/repo/file.gguf or hf://owner/repo:QUANTISATION."""

import re
from os import PathLike
from pathlib import Path

from ggmlc.frontends.gguf.model_file import model_stem, part_names
from ggmlc.support.errors import GgmlcError, quoted

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://(?P<repository>[^/:]+/[^/:]+)(?:/(?P<file>.+)|:(?P<quantisation>[\w.-]+))?")
# What users paste instead: the link of a page or a file, or the form that llama.cpp and Ollama take.
_LINK = re.compile(r"https?://[^/]+/([\w.-]+/[\w.-]+)(?:/(?:blob|resolve)/[^/]+(/[^?#]+\.gguf))?")
_BARE = re.compile(r"(?:hf\.co/)?([\w.-]+/[\w.-]+)(:[\w.-]+)$")


def local_path(model: str | PathLike[str]) -> Path:
    """The model's file on this machine. A hub address is downloaded to huggingface_hub's cache first."""
    if not (isinstance(model, str) and model.startswith(SCHEME)):
        if isinstance(model, str) and (meant := _LINK.match(model) or _BARE.match(model)) and not Path(model).exists():
            raise GgmlcError(
                f"There is no file {quoted(model, 300)}.",
                f"For a model on the Hugging Face hub, write {quoted(SCHEME + meant[1] + (meant[2] or ''), 300)}.",
            )
        return Path(model)
    if not (address := _ADDRESS.fullmatch(model)):
        raise GgmlcError(
            f"{quoted(model)} names no file.", "Write hf://owner/repo/file.gguf, or hf://owner/repo:Q4_K_M."
        )
    from huggingface_hub import hf_hub_download

    repository = address["repository"]
    try:
        file = address["file"] or _choose(repository, address["quantisation"])
        parts = [hf_hub_download(repository, name) for name in part_names(file)]
    except GgmlcError:
        raise
    except Exception as error:  # huggingface_hub raises the errors of whichever HTTP client it uses
        reason = next((line for line in str(error.__cause__ or error).splitlines() if line), type(error).__name__)
        raise GgmlcError(
            f"{quoted(model, 200)} could not be downloaded: {quoted(reason, 200)}.",
            "Check the name and your connection; for a gated model, run `hf auth login`.",
        ) from error
    return Path(parts[0])


def _choose(repository: str, quantisation: str | None) -> str:
    from huggingface_hub import list_repo_files

    files = [name for name in list_repo_files(repository) if name.endswith(".gguf") and "mmproj" not in name.lower()]
    models = sorted({part_names(name)[0] for name in files})
    ending = re.compile(rf"(^|[-._/]){re.escape(quantisation or '')}$", re.IGNORECASE)
    matching = [name for name in models if quantisation is None or ending.search(model_stem(name))]
    if len(matching) == 1:
        return matching[0]
    raise GgmlcError(
        f"{quoted(repository)} has {len(matching) or 'no'} GGUF files{f' of {quantisation}' if quantisation else ''}.",
        f"Name one as hf://owner/repo/FILE: {', '.join(map(quoted, matching or models))}."
        if models
        else "Choose a repository of GGUF files; their names often end in -GGUF.",
    )
