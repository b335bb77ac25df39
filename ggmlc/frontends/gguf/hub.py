"""Models named as hf://owner/repo/file.gguf, hf://owner/repo:QUANTISATION or hf://owner/repo."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ggmlc.frontends.gguf.model_file import model_stem, part_names
from ggmlc.support.errors import GgmlcError, quoted

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://(?P<repository>[^/:]+/[^/:]+)(?:/(?P<file>.+)|:(?P<label>[\w.-]+))?")
# What the names of projectors, importance matrices and drafters contain.
_NOT_MODELS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")
_DEFAULT_LABELS = ("Q4_K_M", "Q8_0")
_PROJECTOR_LABELS = ("F16", "BF16", "F32", "Q8_0")  # the best first


def download(model: str) -> Path:
    """The model's file in huggingface_hub's cache."""
    if not (address := _ADDRESS.fullmatch(model)):
        raise GgmlcError(
            f"{quoted(model)} names no file.", "Write hf://owner/repo/file.gguf, or hf://owner/repo:Q4_K_M."
        )
    from ggmlc.support.hub_library import hub

    repository = address["repository"]
    try:
        file = address["file"] or _choose(repository, address["label"])
        parts = [hub.hf_hub_download(repository, name) for name in part_names(file)]
    except GgmlcError:
        raise
    except Exception as error:  # huggingface_hub raises the errors of whichever HTTP client it uses
        reason = next((line for line in str(error.__cause__ or error).splitlines() if line), type(error).__name__)
        raise GgmlcError(
            f"{quoted(model, 200)} could not be downloaded: {quoted(reason, 200)}.",
            "Check the name and your connection; for a gated model, run `hf auth login`.",
        ) from error
    return Path(parts[0])


def projector(model: str) -> str | None:
    """The address of the vision projector in a model's repository, unless it has none or those of several models."""
    from ggmlc.support.hub_library import hub

    address = _ADDRESS.fullmatch(model)
    assert address
    try:
        files = hub.list_repo_files(repository := address["repository"])
    except Exception:  # as without a connection
        files = _cached_files(repository)
    found = [file for file in files if file.endswith(".gguf") and "mmproj" in PurePosixPath(file).name.lower()]
    best = next(filter(None, (_matching(found, label) for label in _PROJECTOR_LABELS)), found)
    return f"{SCHEME}{repository}/{best[0]}" if len(best) == 1 else None


def _choose(repository: str, label: str | None) -> str:
    from ggmlc.support.hub_library import hub

    try:
        models = _models(hub.list_repo_files(repository))
    except Exception:  # as without a connection
        if len(cached := _matching(_models(_cached_files(repository)), label)) != 1:
            raise
        return cached[0]
    if len(matching := _matching(models, label)) == 1:
        return matching[0]
    raise GgmlcError(
        f"{quoted(repository)} has {len(matching) or 'no'} GGUF models{f' of {label}' if label else ''}.",
        f"Name one as hf://owner/repo/FILE: {', '.join(map(quoted, matching or models))}."
        if models
        else "Choose a repository of GGUF files; their names often end in -GGUF.",
    )


def _cached_files(repository: str) -> list[str]:
    from ggmlc.support.hub_library import hub

    try:
        repositories = hub.scan_cache_dir().repos
    except hub.CacheNotFound:
        return []
    revisions = (
        each.refs.get("main") for each in repositories if (each.repo_type, each.repo_id) == ("model", repository)
    )
    return [
        file.file_path.relative_to(revision.snapshot_path).as_posix()
        for revision in filter(None, revisions)
        for file in revision.files
    ]


def _models(files: Iterable[str]) -> list[str]:
    """The first part of each model. Of one that is published both whole and split, the whole file."""
    by_stem: dict[tuple[str, bool], str] = {}
    for file in sorted(files):
        name = PurePosixPath(file).name
        if name.endswith(".gguf") and not any(mark in name for mark in _NOT_MODELS) and "mmproj" not in name.lower():
            first = part_names(file)[0]
            by_stem[model_stem(file), model_stem(file) + ".gguf" == file] = first
    whole = {PurePosixPath(stem).name for stem, is_whole in by_stem if is_whole}
    return [file for (stem, is_whole), file in by_stem.items() if is_whole or PurePosixPath(stem).name not in whole]


def _matching(models: list[str], label: str | None) -> list[str]:
    """Those with the label as a whole word of their names. A plain one wins over its variants, such as UD-Q4_K_M."""
    if label is None:
        return next(filter(None, (_matching(models, default) for default in _DEFAULT_LABELS)), models)
    word = re.compile(rf"(^|[-._/]){re.escape(label)}([-./]|$)", re.IGNORECASE)
    words = {name: set(re.split(r"[-./]", model_stem(name))) for name in models if word.search(model_stem(name))}
    return [name for name, own in words.items() if not any(other < own for other in words.values())]
