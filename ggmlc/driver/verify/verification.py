"""`verify`: checks an artefact's files, its tokenizer and its results against the GGUF file that it was made from."""

import math
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Manifest, Source
from ggmlc.driver.provenance import source_path
from ggmlc.driver.source import SourceModel, StrPath
from ggmlc.driver.tasks import Evidence, task_of
from ggmlc.driver.user_text import UserText
from ggmlc.driver.verify.comparison import Comparison, PooledComparison
from ggmlc.driver.verify.outcome import GENAI, Fault
from ggmlc.frontends.gguf.locations import open_file
from ggmlc.frontends.gguf.model_file import ModelFile, open_model
from ggmlc.runtime.model import open_intact
from ggmlc.support.errors import GgmlcError, quoted, system_errors
from ggmlc.targets.base import Progress, Silent

Verdict = Literal["match", "lossy", "mismatch", "intact"]  # intact: the source was not at hand

_MORE_PRECISE = 1.02  # times the size of the file that was compiled. Editing a file's keys changes its size less.
_SAME_VALUES = 1e-4  # the KL divergence from a file that only stores the same values more widely


class Verification(Struct):
    verdict: Verdict
    files: int
    comparison: Comparison | PooledComparison | None
    divergence: str | None  # where a mismatch begins
    notes: list[str]
    faults: list[str]  # why it failed, each with the next step

    @property
    def ok(self) -> bool:
        return not self.faults


@system_errors()
def verify(
    path: StrPath,
    source: StrPath | None = None,
    *,
    lora: StrPath | None = None,
    mmproj: StrPath | None = None,
    text: StrPath | None = None,
    max_kl: float | None = None,
    device: str | None = None,
    progress: Progress | None = None,
) -> Verification:
    """A damaged file raises an error. Any other fault is in the report, which is then not `ok`.

    `source` may be a more precise file of the same model. With `text`, the report's figures are for that file's text.
    """
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise GgmlcError(f"--max-kl is {max_kl}.", "Give a KL divergence, such as 0.01.")
    user_text = UserText(Path(text)) if text else None
    artifact = open_intact(Path(path))
    manifest = artifact.manifest
    if max_kl is not None and manifest.pooled:
        raise GgmlcError("--max-kl applies only to a model that generates text.", "Leave it out.")
    notes = [defect.text for defect in manifest.defects if not defect.fatal]
    faults = [Fault(defect.text, GENAI) for defect in manifest.defects if defect.fatal]
    adapter = _companion(artifact, manifest.lora, lora, "--lora", "an adapter", notes)
    projector = _companion(artifact, manifest.mmproj, mmproj, "--mmproj", "a projector", notes)
    file = _given(source, manifest.source, notes) if source else _recorded(artifact, manifest.source, "--source", notes)
    comparison = None
    verdict: Verdict = "intact"
    if file and (adapter or not manifest.lora) and (projector or not manifest.mmproj):
        read = partial(
            SourceModel,
            lora=adapter,
            mmproj=projector,
            choose_limits=lambda config: manifest.limits,
            ignored_keys=manifest.options.ignore_key,
        )
        model = read(file)
        _require_same_shape(model, manifest)
        origin: SourceModel | None = model
        if file.size > _MORE_PRECISE * manifest.source.size:
            compiled = _recorded(artifact, manifest.source, "--source", [])
            origin = read(compiled) if compiled else None
        evidence = Evidence(model, origin, user_text)
        comparison, found, remarks = task_of(model).verify(artifact, device, evidence, progress or Silent())
        notes += remarks
        faults += [fault for fault in found if not (faults and fault.where == GENAI)]
        distance = comparison.kl if isinstance(comparison, Comparison) else comparison.relative_error**2
        verdict = "match" if manifest.weights.exact and (origin is model or distance < _SAME_VALUES) else "lossy"
    elif user_text:
        raise GgmlcError(
            "--text needs the GGUF file, which has moved or changed.",
            "Give it with --source, and any adapter or projector with --lora or --mmproj.",
        )
    return Verification(
        "mismatch" if faults else verdict,
        len(artifact.sealed_files),
        comparison,
        faults[0].where if faults else None,
        notes,
        [fault.text for fault in faults] or _beyond(max_kl, comparison),
    )


def _require_same_shape(model: SourceModel, manifest: Manifest) -> None:
    graph = model.program.main
    theirs = model.program.task, graph.result.width, len(graph.layers)
    if theirs != (manifest.task, manifest.result.width, manifest.model.layers) or (
        model.embedding_rows < manifest.model.vocabulary
    ):
        raise GgmlcError(f"{model.file.name} is another model.", f"Give {quoted(manifest.source.name)} as --source.")


def _beyond(max_kl: float | None, comparison: Comparison | PooledComparison | None) -> list[str]:
    if max_kl is None or isinstance(comparison, PooledComparison) or (comparison and comparison.kl <= max_kl):
        return []
    if comparison is None:
        return ["--max-kl needs the logits to be compared, and they were not. Give the GGUF file with --source."]
    return [
        f"The KL divergence is {comparison.kl:.3g}, which is over --max-kl {max_kl:g}. Choose more precise weights."
    ]


def _companion(
    artifact: Artifact, recorded: Source | None, given: StrPath | None, flag: str, what: str, notes: list[str]
) -> ModelFile | None:
    """The adapter or the projector. Only the very file that was compiled will do."""
    if not given:
        return _recorded(artifact, recorded, flag, notes) if recorded else None
    file = open_file(given)
    if recorded is None:
        raise GgmlcError(f"The artefact was compiled without {what}.", f"Leave out {flag}, or compile it with {flag}.")
    if file.identity() != recorded.identity:
        raise GgmlcError(
            f"{file.name} is not the {what.split()[-1]} that the artefact was compiled with.",
            f"Give {quoted(recorded.name)} as {flag}.",
        )
    return file


def _given(path: StrPath, recorded: Source, notes: list[str]) -> ModelFile:
    file = open_file(path)
    if file.identity() != recorded.identity:
        notes.append(f"{file.name} is not the file that the artefact was compiled from.")
    return file


def _recorded(artifact: Artifact, recorded: Source, flag: str, notes: list[str]) -> ModelFile | None:
    try:
        file = open_model(source_path(recorded, artifact.path))
        if file.identity() == recorded.identity:
            return file
    except GgmlcError, OSError, ValueError:
        pass
    notes.append(f"{quoted(recorded.name)} has moved or changed, so only the files were checked. Give it with {flag}.")
    return None
