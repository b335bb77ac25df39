"""`compile` and `export_ir`: they check what was asked for, and hand the work to the compiler."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TypeAlias, cast, get_args

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import MANIFEST
from ggmlc.artifact.options import Options, WeightMode
from ggmlc.artifact.staging import staged
from ggmlc.driver import compiler
from ggmlc.driver.source import SourceModel
from ggmlc.frontends.gguf.hub import local_path
from ggmlc.frontends.gguf.model_file import ModelFile, open_model
from ggmlc.ir.printing import to_dot, to_text
from ggmlc.support.errors import GgmlcError, quoted, system_errors
from ggmlc.targets import DEVICE_NAMES, EXPORT_FORMATS, choose, get_target
from ggmlc.targets.base import Progress, Silent, Target
from ggmlc.tokenizer.chat_template import read_template

StrPath: TypeAlias = str | PathLike[str]

# How each printed form is made, and the first line by which a later --force knows it as ours.
_PRINTERS = {"text": (to_text, "# ggmlc IR\n"), "dot": (to_dot, "// ggmlc IR\n")}
_FINISHING_OPTIONS = {"platform", "soc", "om"}


@system_errors()
def compile(
    model: StrPath,
    target: str,
    output: StrPath | None = None,
    *,
    force: bool = False,
    weights: str = "exact",
    context: int | None = None,
    prompt_limit: int | None = None,
    prefill_chunk: int | None = None,
    lora: StrPath | None = None,
    chat_template: StrPath | None = None,
    platform: str | Sequence[str] | None = None,
    soc: str | None = None,
    om: StrPath | None = None,
    share_weights: bool = False,
    progress: Progress | None = None,
) -> Artifact:
    """Compile a GGUF file for a target, or finish an artefact folder where the vendor's compiler is present."""
    chosen = get_target(choose(target, DEVICE_NAMES, "target"))
    platform = platform if platform is None or isinstance(platform, str) else ",".join(platform) or None
    om_path = None if om is None else str(om)
    options = Options(
        weight_mode(weights), context, prompt_limit, prefill_chunk, False, platform, soc, om_path, share_weights
    )
    _require_accepted(chosen, options)
    progress = progress or Silent()
    if (Path(model) / MANIFEST).is_file():
        artifact = Artifact.open(Path(model))
        if artifact.manifest.target != chosen.name:
            raise GgmlcError(
                f"The artefact was made for {quoted(artifact.manifest.target)}.",
                f"Compile its GGUF file for {chosen.name}.",
            )
        if lora or chat_template or not _FINISHING_OPTIONS.issuperset(options.chosen()):
            raise GgmlcError(
                "An artefact's weights and limits are settled.", "Compile its GGUF file with these options."
            )
        return compiler.finish(artifact, chosen, options, Path(output or model), force=force, progress=progress)
    chosen.require_ready(options)
    source = _read(model, lora, chat_template, chosen, options)
    folder = Path(output) if output else compiler.default_output(source.file, chosen.name)
    return compiler.build(source, chosen, options, folder, force=force, try_template=True, progress=progress)


@system_errors()
def export_ir(
    model: StrPath,
    output: StrPath | None = None,
    *,
    format: str = "openvino",
    force: bool = False,
    stateless: bool = False,
    weights: str = "exact",
    context: int | None = None,
    prefill_chunk: int | None = None,
    lora: StrPath | None = None,
    chat_template: StrPath | None = None,
    progress: Progress | None = None,
) -> Artifact | str:
    """Write OpenVINO IR or ONNX as an artefact, touching no device. The text and dot forms are returned as text."""
    format = choose(format, EXPORT_FORMATS, "format")
    options = Options(weight_mode(weights), context, None, prefill_chunk, stateless)
    if format in _PRINTERS:
        if unused := [name for name in options.chosen() if name != "stateless"]:
            raise GgmlcError(f"The {format} format shows the graph as traced.", f"Leave out {_flag(unused[0])}.")
        return _print(_read(model, lora, None, get_target("openvino"), options), format, output, force)
    target = get_target(format)
    _require_accepted(target, options)
    if output and Path(output).suffix in (".xml", ".onnx"):
        raise GgmlcError("The output is a folder of several files.", f"Name it without {Path(output).suffix}.")
    source = _read(model, lora, chat_template, target, options)
    folder = Path(output) if output else compiler.default_output(source.file, format)
    return compiler.build(
        source, target, options, folder, force=force, try_template=False, progress=progress or Silent()
    )


def open_file(model: StrPath) -> ModelFile:
    return open_model(local_path(model))


def _read(
    model: StrPath, lora: StrPath | None, template: StrPath | None, target: Target, options: Options
) -> SourceModel:
    source = SourceModel.read(open_file(model), open_file(lora) if lora else None, target, options)
    if template:
        return replace(source, vocabulary=replace(source.vocabulary, chat_template=read_template(Path(template))))
    return source


def weight_mode(weights: str) -> WeightMode:
    return cast(WeightMode, choose(weights, get_args(WeightMode), "weight mode"))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _require_accepted(target: Target, options: Options) -> None:
    for name in options.chosen():
        if name not in {"weights", "context", *target.accepts}:
            raise GgmlcError(f"{_flag(name)} does not apply to {target.name}.", "Leave it out.")
        if type(value := getattr(options, name)) is int and value < 2:
            raise GgmlcError(f"{_flag(name)} is {value}.", "Give a count of at least 2 tokens.")


def _print(source: SourceModel, format: str, output: StrPath | None, force: bool) -> str:
    printer, first_line = _PRINTERS[format]
    text = first_line + printer(source.graph)
    if output:
        with staged(Path(output), partial(_require_own_text, force=force)) as path:
            path.write_bytes(text.encode())
    return text


def _require_own_text(path: Path, force: bool) -> None:
    name, first_line = quoted(str(path), 300), ""
    if path.is_file():
        with path.open("rb") as file:
            first_line = file.readline(100).decode(errors="replace")
    if first_line not in (marker for _, marker in _PRINTERS.values()):
        raise GgmlcError(f"{name} exists, and ggmlc did not write it.", "Choose another --output.")
    if not force:
        raise GgmlcError(f"{name} exists already.", "Add --force to replace it, or choose another --output.")
