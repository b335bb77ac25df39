"""`compile` and `export_ir`: they check what was asked for, and hand the work to the compiler."""

from functools import partial
from pathlib import Path
from typing import Any

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import MANIFEST
from ggmlc.artifact.options import FLAGS, Options, spelled
from ggmlc.artifact.staging import staged
from ggmlc.driver import compiler
from ggmlc.driver.source import SourceModel, StrPath
from ggmlc.driver.tasks import task_of
from ggmlc.frontends.gguf.locations import open_file
from ggmlc.ir.printing import program_dot, program_text
from ggmlc.support.choices import choose
from ggmlc.support.errors import GgmlcError, quoted, system_errors
from ggmlc.targets import DEVICE_NAMES, EXPORT_FORMATS, export_target, get_target, runnable_target
from ggmlc.targets.base import Progress, Silent, Target

# How each printed form is made, and the first line by which a later --force recognises it.
_PRINTERS = {"text": (program_text, "# ggmlc IR\n"), "dot": (program_dot, "// ggmlc IR\n")}
_PRINTERS_ACCEPT = {"stateless", "lora", "ignore_key", "chat_template"}


@system_errors()
def compile(
    model: StrPath,
    target: str,
    output: StrPath | None = None,
    *,
    force: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Artifact:
    """Compile a GGUF file for a target. Given an artefact instead, finish it with the vendor's compiler.

    `options` are those of `ggmlc compile`, such as `weights="int8"` or `context=4096`.
    """
    chosen, parsed = runnable_target(choose(target, DEVICE_NAMES, "target")), Options.of_call("compile", options)
    _require_accepted(chosen, parsed)
    progress = progress or Silent()
    if (Path(model) / MANIFEST).is_file():
        artifact = Artifact.open(Path(model))
        _require_finishable(artifact, chosen, parsed)
        return compiler.finish(artifact, chosen, parsed, Path(output or model), force=force, progress=progress)
    chosen.require_ready(parsed)
    source = _read(model, chosen, parsed)
    folder = Path(output) if output else compiler.default_output(source.file, chosen.name)
    return compiler.build(source, chosen, parsed, folder, force=force, tries_template=True, progress=progress)


@system_errors()
def export_ir(
    model: StrPath,
    output: StrPath | None = None,
    *,
    format: str = "openvino",
    force: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Artifact | str:
    """Write OpenVINO IR or ONNX as an artefact, without touching a device. The text and dot forms are returned as text.

    `options` are those of `ggmlc export-ir`, such as `stateless=True` or `context=1024`.
    """
    format, parsed = choose(format, EXPORT_FORMATS, "format"), Options.of_call("export_ir", options)
    if format in _PRINTERS:
        if unused := [name for name in parsed.chosen() if name not in _PRINTERS_ACCEPT]:
            raise GgmlcError(f"The {format} format shows the graph as traced.", f"Leave out {spelled(unused[0])}.")
        return _print(_read(model, get_target("openvino"), parsed), format, output, force)
    target = export_target(format, static=parsed.context is not None)
    _require_accepted(target, parsed)
    if parsed.calibrates:  # which runs the artefact's tokenizer
        runnable_target(format)
    if output and Path(output).suffix in (".xml", ".onnx"):
        raise GgmlcError("The output is a folder of several files.", f"Name it without {Path(output).suffix}.")
    source = _read(model, target, parsed)
    folder = Path(output) if output else compiler.default_output(source.file, format)
    return compiler.build(
        source, target, parsed, folder, force=force, tries_template=False, progress=progress or Silent()
    )


def _read(model: StrPath, target: Target, options: Options) -> SourceModel:
    source = SourceModel.for_target(open_file(model), target, options)
    task_of(source).check(source)
    return source


def _require_accepted(target: Target, options: Options) -> None:
    for name in options.chosen():
        if not (FLAGS[name].common or name in target.accepts):
            raise GgmlcError(f"{spelled(name)} does not apply to {target.name}.", "Leave it out.")


def _require_finishable(artifact: Artifact, target: Target, options: Options) -> None:
    if (made_for := artifact.manifest.target) != target.name:
        raise GgmlcError(f"The artefact was made for {quoted(made_for)}.", f"Compile its GGUF file for {target.name}.")
    for name in options.chosen():
        if not FLAGS[name].finishes:
            raise GgmlcError(
                f"{spelled(name)} cannot change an artefact that is compiled already.",
                "Compile its GGUF file again with that option.",
            )


def _print(source: SourceModel, format: str, output: StrPath | None, force: bool) -> str:
    printer, first_line = _PRINTERS[format]
    text = first_line + printer(source.program)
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
