"""Models named as ollama://name:tag, from Ollama's store on this machine."""

import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from ggmlc.frontends.gguf.model_file import Bundle
from ggmlc.support.errors import GgmlcError, quoted

SCHEME = "ollama://"
NAME = re.compile(r"(?P<path>\w[\w.-]*(?:/\w[\w.-]*){0,2})(?::(?P<tag>\w[\w.-]*))?", re.ASCII)

_DEFAULT_PATH = ("registry.ollama.ai", "library")
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # of Ollama's Linux service
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_MAX_TEXT_SIZE = 1 << 20


class _Layer(Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(Struct):
    layers: list[_Layer]
    config: _Layer | None = None


class _Config(Struct):
    renderer: str = ""


class _Parameters(Struct):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repeat_penalty: float | None = None
    num_predict: int | None = None
    num_ctx: int | None = None
    stop: list[str] = []


def find(model: str) -> tuple[Path, Bundle, Path | None]:
    """The blob that holds the model, what the store keeps beside it, and its vision projector."""
    if not (name := NAME.fullmatch(model.removeprefix(SCHEME))):
        raise GgmlcError(f"{quoted(model)} is not the name of a model.", "Write it as `ollama list` shows it.")
    path, tag = name["path"].split("/"), name["tag"] or "latest"
    parts = [*_DEFAULT_PATH[: 3 - len(path)], *path, tag]
    stores = _stores()
    for store in stores:
        if manifest := _in_any_case(store / "manifests", parts):
            return _read(store, manifest, path[-1] if tag.lower() == "latest" else f"{path[-1]}-{tag}")
    raise GgmlcError(
        f"Ollama's store at {quoted(str(stores[0]), 300)} has no {quoted(name[0])}.",
        "Run `ollama pull` for it, or set OLLAMA_MODELS to the folder of the store.",
    )


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip(" '\""):
        return [Path(chosen)]
    return [Path("~/.ollama/models").expanduser(), _SERVICE_STORE]


def _in_any_case(folder: Path, parts: list[str]) -> Path | None:
    for part in parts:
        entries = folder.iterdir() if os.access(folder, os.R_OK) and folder.is_dir() else ()
        if not (found := sorted(entry for entry in entries if entry.name.lower() == part.lower())):
            return None
        folder = folder / part if folder / part in found else found[0]
    return folder


def _read(store: Path, manifest: Path, name: str) -> tuple[Path, Bundle, Path | None]:
    damaged = GgmlcError(f"Ollama's record of {quoted(name)} is damaged or incomplete.", "Run `ollama pull` again.")

    def blobs(kind: str) -> list[Path]:
        digests = [_DIGEST.fullmatch(each.digest) for each in layers if each.media_type.endswith(f".image.{kind}")]
        paths = [store / "blobs" / f"sha256-{digest[1]}" for digest in digests if digest]
        if len(paths) < len(digests) or not all(map(Path.is_file, paths)):
            raise damaged
        return paths

    def text(path: Path) -> str:
        if path.stat().st_size > _MAX_TEXT_SIZE:
            raise damaged
        return path.read_text(encoding="utf-8")

    def last_text(kind: str) -> str:
        return "".join(map(text, blobs(kind)[-1:]))

    try:
        listed = msgspec.json.decode(text(manifest), type=_Manifest)
        layers = listed.layers
        settings = _DIGEST.fullmatch(listed.config.digest) if listed.config else None
        config = store / "blobs" / f"sha256-{settings[1]}" if settings else None
        renderer = msgspec.json.decode(text(config), type=_Config).renderer if config and config.is_file() else ""
        parameters = msgspec.json.decode(last_text("params") or "{}", type=_Parameters)
        system, template = last_text("system"), last_text("template")
    except ValueError, RecursionError, msgspec.DecodeError:
        raise damaged from None
    if not (models := blobs("model")):
        raise GgmlcError(
            f"{quoted(name)} has no GGUF file here: it runs in Ollama's cloud, or is stored for MLX.",
            "Pull one of its other tags.",
        )
    if len(adapters := blobs("adapter")) > 1:
        raise GgmlcError(f"{quoted(name)} has several adapters, which is not supported.", "Merge them into the model.")
    sampling = {
        "temperature": parameters.temperature,
        "top_k": parameters.top_k,
        "top_p": parameters.top_p,
        "repetition_penalty": parameters.repeat_penalty,
        "max_new_tokens": parameters.num_predict,
    }
    positive = {key: value for key, value in sampling.items() if value and value > 0}
    context = parameters.num_ctx if (parameters.num_ctx or 0) > 1 else None
    adapter, projector = next(iter(adapters), None), next(iter(blobs("projector")), None)
    bundle = Bundle(name, adapter, system, template, bool(renderer), positive, parameters.stop, context)
    return models[0], bundle, projector
