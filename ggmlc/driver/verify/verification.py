"""`verify`: checks an artefact's files, its tokenizer and its logits against the GGUF file that it was made from."""

import math
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Source
from ggmlc.driver.provenance import source_path
from ggmlc.driver.source import SourceModel, StrPath, open_file
from ggmlc.driver.tasks import task_of
from ggmlc.driver.verify.comparison import Comparison
from ggmlc.driver.verify.trial import GENAI, Fault
from ggmlc.frontends.gguf.model_file import ModelFile, open_model
from ggmlc.runtime.model import open_intact
from ggmlc.support.errors import GgmlcError, quoted, system_errors

Verdict = Literal["match", "lossy", "mismatch", "intact"]  # intact: the source was not at hand


class Verification(Struct):
    verdict: Verdict
    files: int
    comparison: Comparison | None
    divergence: str | None  # where a mismatch begins
    notes: list[str]
    faults: list[str]  # why it failed, each with the next step

    @property
    def ok(self) -> bool:
        return not self.faults


@system_errors()
def verify(
    path: StrPath, source: StrPath | None = None, *, lora: StrPath | None = None, max_kl: float | None = None
) -> Verification:
    """A damaged file raises an error. Any other fault is in the report, which is then not `ok`."""
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise GgmlcError(f"--max-kl is {max_kl}.", "Give a KL divergence, such as 0.01.")
    artifact = open_intact(Path(path))
    manifest = artifact.manifest
    notes = [defect.text for defect in manifest.defects if not defect.fatal]
    faults = [Fault(defect.text, GENAI) for defect in manifest.defects if defect.fatal]
    adapter = _adapter(artifact, lora, notes)
    file = _given(source, manifest.source, notes) if source else _recorded(artifact, manifest.source, "--source", notes)
    comparison = None
    verdict: Verdict = "intact"
    if file and (adapter or not manifest.lora):
        model = SourceModel(file, adapter, lambda trained_context: manifest.limits)
        comparison, found, remarks = task_of(model).verify(artifact, model)
        notes += remarks
        faults += [fault for fault in found if not (faults and fault.where == GENAI)]
        verdict = "match" if manifest.weights.exact else "lossy"
    return Verification(
        "mismatch" if faults else verdict,
        len(artifact.sealed_files),
        comparison,
        faults[0].where if faults else None,
        notes,
        [fault.text for fault in faults] or _beyond(max_kl, comparison),
    )


def _beyond(max_kl: float | None, comparison: Comparison | None) -> list[str]:
    if max_kl is None or (comparison and comparison.kl <= max_kl):
        return []
    if comparison is None:
        return ["--max-kl needs the logits to be compared, and they were not. Give the GGUF file with --source."]
    return [
        f"The KL divergence is {comparison.kl:.3g}, which is over --max-kl {max_kl:g}. Choose more precise weights."
    ]


def _adapter(artifact: Artifact, given: StrPath | None, notes: list[str]) -> ModelFile | None:
    recorded = artifact.manifest.lora
    if not given:
        return _recorded(artifact, recorded, "--lora", notes) if recorded else None
    file = open_file(given)
    if recorded is None:
        raise GgmlcError(
            "The artefact was compiled without an adapter.", "Leave out --lora, or compile it with --lora."
        )
    if file.identity() != recorded.identity:
        raise GgmlcError(
            f"{file.name} is not the adapter that the artefact was compiled with.",
            f"Give {quoted(recorded.name)} as --lora.",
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
    except (GgmlcError, OSError, ValueError):
        pass
    notes.append(f"{quoted(recorded.name)} has moved or changed, so only the files were checked. Give it with {flag}.")
    return None
