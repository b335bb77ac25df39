"""From a GGUF file to an artefact folder."""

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
from ggmlc.driver.dumps import dump_into
from ggmlc.driver.planning import Planner
from ggmlc.driver.provenance import moved_source, record_source
from ggmlc.driver.source import SourceModel
from ggmlc.driver.tasks import task_of
from ggmlc.driver.user_text import UserText
from ggmlc.frontends.gguf.model_file import ModelFile, model_stem
from ggmlc.runtime.chat.trial import try_template
from ggmlc.support.errors import GgmlcError
from ggmlc.targets import runs_on_openvino
from ggmlc.targets.base import Progress, Target
from ggmlc.tokenizer.files import Portability, portability
from ggmlc.tokenizer.saving import save_tokenizer

_CHECKED = "Every tensor and key of the file was accounted for, and every weight that was written is finite."
_NOT_CHECKED = "Its results were not compared with the file's: `ggmlc verify` does that."
_NO_TOKENIZER_JSON = (
    "A tokenizer.json cannot describe this vocabulary, which has tokens of equal score or characters that are no "
    "tokens. The artefact therefore runs only where OpenVINO is installed."
)


def default_output(file: ModelFile, label: str) -> Path:
    return Path(f"{model_stem(file.label)}-{label}")


def build(
    source: SourceModel,
    target: Target,
    options: Options,
    output: Path,
    *,
    force: bool,
    tries_template: bool,
    progress: Progress,
) -> Artifact:
    if output.suffix == ".gguf":  # GenAI would take the folder for a GGUF file
        raise GgmlcError(
            "The output is a folder of several files, and not a GGUF file.", "Choose another --output, without .gguf."
        )
    text = UserText(Path(options.calibration)) if options.calibrates and options.calibration else None
    planner = Planner(source, target, options, observe=dump_into(Path(options.dump_ir)) if options.dump_ir else None)
    plan = planner.plan  # before calibration, so that a refusal need not wait for it
    room = plan.size * (2 if options.calibrates else 1) + target.scratch_size(plan.size, options)
    with staged(output, partial(require_own_artifact, force=force), room) as folder, ThreadPoolExecutor(1) as pool:
        if note := planner.growth_note(source.size):
            progress.note(note)
        folder.mkdir()
        save_tokenizer(source.saved_vocabulary, folder, source.limits.context, portable=not runs_on_openvino(target))
        task_of(source).save_config(source, folder)
        trial = pool.submit(try_template, folder) if tries_template or options.calibrates else None
        if trial and options.calibrates:
            from ggmlc.driver.calibration.calibrator import calibrated  # it loads SciPy

            planner = planner.after(calibrated(source, planner, text, trial.result().runs, folder, progress))
        written = planner.plan.write(folder, progress)
        verdict = trial.result() if trial else None
        manifest = Manifest(
            ggmlc=__version__,
            target=target.name,
            task=source.program.task,
            source=record_source(source.file, output),
            lora=record_source(source.lora, output) if source.lora else None,
            mmproj=record_source(source.mmproj, output) if source.mmproj else None,
            model=source.describe(),
            options=options.without_paths(),
            limits=source.limits,
            weights=planner.describe_weights(),
            stream_divisor=planner.stream_divisor,
            interface=plan.interface,
            host_cache=plan.host_cache,
            pooled=task_of(source).pooled(source),
            vision=source.program.vision,
            template_runs=bool(verdict and verdict.runs),
            details=dict(written.details),
            checked=[_CHECKED, *written.checked],
            not_checked=[_NOT_CHECKED, *written.not_checked],
            files=_checksums(folder, written.checksums),
        )
        manifest.save(folder)
    notes = list(verdict.notes) if verdict else []
    notes += filter(None, [*source.notes, planner.source_note(), planner.speed_note()])
    if portability(output) is Portability.IMPOSSIBLE:
        notes.append(_NO_TOKENIZER_JSON)
    if (options.prompt_limit or 0) > source.limits.context:
        notes.append(f"The context limits a prompt to {source.limits.context:,} tokens. For more, raise --context too.")
    return Artifact(output, manifest, (*written.notes, *notes))


def finish(
    artifact: Artifact, target: Target, options: Options, output: Path, *, force: bool, progress: Progress
) -> Artifact:
    """Have the vendor's compiler build an artefact that was made where that compiler was absent."""
    manifest = artifact.manifest
    artifact.require_intact()
    in_place = output.resolve() == artifact.path.resolve()
    options = msgspec.structs.replace(manifest.options.without_paths(), **{"platform": None} | options.chosen())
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
            mmproj=manifest.mmproj and moved_source(manifest.mmproj, artifact.path, output),
            options=options.without_paths(),
            details=dict(written.details),
            checked=[_CHECKED, *written.checked],
            not_checked=[_NOT_CHECKED, *written.not_checked],
            files=_checksums(folder, written.checksums),
        )
        manifest.save(folder)
    return Artifact(output, manifest, tuple(written.notes))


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
