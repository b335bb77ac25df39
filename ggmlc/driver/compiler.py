"""From a GGUF file to an artefact folder."""

import json
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from ggmlc import __version__
from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import FORMAT, MANIFEST, Manifest
from ggmlc.artifact.options import Options
from ggmlc.artifact.staging import require_own_artifact, staged
from ggmlc.driver.planning import Planner
from ggmlc.driver.provenance import moved_source, record_source
from ggmlc.driver.source import SourceModel
from ggmlc.frontends.gguf.model_file import ModelFile, model_stem
from ggmlc.runtime.template_trial import template_fault
from ggmlc.targets.base import Progress, Target
from ggmlc.tokenizer.chat_template import TEMPLATE_ADVICE
from ggmlc.tokenizer.saving import save_tokenizer

_CHECKED = "Every tensor and key of the file was accounted for, and every weight that was written is finite."
_NOT_CHECKED = "Its logits were not compared with the file's: `ggmlc verify` does that."


def default_output(file: ModelFile, label: str) -> Path:
    return Path(f"{model_stem(file.paths[0].name)}-{label}")


def build(
    source: SourceModel,
    target: Target,
    options: Options,
    output: Path,
    *,
    force: bool,
    try_template: bool,
    progress: Progress,
) -> Artifact:
    planner = Planner(source.graph, source.config.architecture.stream_divisor, target, options, source.limits)
    plan = planner.plan  # before calibration, so that a refusal need not wait for it
    room = plan.size + target.scratch_size(plan.size, options)
    with staged(output, partial(require_own_artifact, force=force), room) as folder, ThreadPoolExecutor(1) as pool:
        if note := planner.growth_note(source.file.size):
            progress.note(note)
        folder.mkdir()
        save_tokenizer(source.vocabulary, folder, source.limits.context)
        _save_config(source, folder)
        trial = pool.submit(template_fault, folder) if try_template else None
        if options.weights == "int4":
            from ggmlc.runtime.tokenizer import Tokenizer

            progress.stage("Calibrating")
            planner = planner.in_mode(options.weights, Tokenizer(folder).encode)
        written = planner.plan.write(folder, progress)
        fault = trial and trial.result()
        manifest = Manifest(
            ggmlc=__version__,
            target=target.name,
            source=record_source(source.file, output),
            lora=record_source(source.lora, output) if source.lora else None,
            model=source.describe(),
            options=_portable(options),
            limits=source.limits,
            weights=planner.describe_weights(),
            stream_divisor=planner.stream_divisor,
            interface=plan.interface,
            host_cache=plan.host_cache,
            template_runs=try_template and not fault,
            details=dict(written.details),
            checked=[_CHECKED, *written.checked],
            not_checked=[_NOT_CHECKED, *written.not_checked],
            files=_checksums(folder, written.checksums),
        )
        manifest.save(folder)
    notes = [f"The chat template does not run. {fault} {TEMPLATE_ADVICE}"] if fault else []
    notes += filter(None, [*source.notes, planner.speed_note()])
    if (options.prompt_limit or 0) > source.limits.context:
        notes.append(f"The context holds a prompt to {source.limits.context:,} tokens. For more, raise --context too.")
    return Artifact(output, manifest, (*written.notes, *notes))


def finish(
    artifact: Artifact, target: Target, options: Options, output: Path, *, force: bool, progress: Progress
) -> Artifact:
    """Have the vendor's compiler build an artefact that was made where that compiler was absent."""
    manifest = artifact.manifest
    artifact.require_intact()
    in_place = output.resolve() == artifact.path.resolve()
    given = {name: getattr(options, name) for name in options.chosen()}
    options = msgspec.structs.replace(_portable(manifest.options), **{"platform": None} | given)
    target.require_ready(options)
    room = (0 if in_place else artifact.size) + target.scratch_size(artifact.size, options)
    with staged(output, partial(require_own_artifact, force=force or in_place), room) as folder:
        for name in manifest.files:
            if artifact.file(name).is_file():  # the server's settings may have been deleted
                _link_or_copy(artifact.file(name), folder / name, link=in_place)
        written = target.finish(artifact, options, folder, progress)
        manifest = msgspec.structs.replace(
            manifest,
            format=FORMAT,
            source=moved_source(manifest.source, artifact.path, output),
            lora=moved_source(manifest.lora, artifact.path, output) if manifest.lora else None,
            options=_portable(options),
            details=dict(written.details),
            checked=[_CHECKED, *written.checked],
            not_checked=[_NOT_CHECKED, *written.not_checked],
            files=_checksums(folder, written.checksums),
        )
        manifest.save(folder)
    return Artifact(output, manifest, tuple(written.notes))


def _portable(options: Options) -> Options:
    """Without paths, which mean nothing elsewhere and which an artefact must not be able to make us read."""
    return msgspec.structs.replace(options, om=None)


def _save_config(source: SourceModel, folder: Path) -> None:
    config = {
        # Model Server knows a text generator by the ending of this name.
        "architectures": [source.config.name.title().replace("-", "") + "ForCausalLM"],
        "model_type": source.config.name,
        "vocab_size": source.vocabulary.size,
        "hidden_size": source.config.width,
        "num_hidden_layers": len(source.config.layers),
        "num_attention_heads": source.config.layers[0].heads,
        "num_key_value_heads": source.config.layers[0].cached_heads,
        "max_position_embeddings": source.limits.context,
    }
    (folder / "config.json").write_bytes(json.dumps(config, indent=2).encode() + b"\n")


def _checksums(folder: Path, known: Mapping[str, Checksum]) -> dict[str, Checksum]:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {name: known.get(name) or Checksum.of_file(folder / name) for name in names if name != MANIFEST}


def _link_or_copy(source: Path, destination: Path, link: bool) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with suppress(OSError):  # not every file system has hard links
            destination.hardlink_to(source.resolve())
            return
    shutil.copyfile(source, destination)
