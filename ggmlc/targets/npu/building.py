"""Builds the blobs that go into an artefact's folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.manifest import Limits
from ggmlc.ir.vision import LANGUAGE
from ggmlc.support.units import byte_size
from ggmlc.targets.base import Progress, Written
from ggmlc.targets.estimate import Estimate
from ggmlc.targets.npu import machine, pipeline
from ggmlc.targets.npu.blobs import (
    BLOB_FILE,
    Blob,
    Details,
    inputs_digest,
    is_fresh,
    model_files,
    other_blob_file,
    require_fit,
)
from ggmlc.targets.npu.estimate import read_estimate
from ggmlc.targets.openvino.writer import language_name

_ESTIMATED_PROMPT = 1024  # tokens


def build_blobs(
    folder: Path,
    files: Mapping[str, Checksum],
    details: Details,
    properties: pipeline.Properties,
    platforms: Sequence[str],
    limits: Limits,
    progress: Progress,
) -> Written:
    """Build the blobs that are missing or stale, and keep those of other platforms. The first is `BLOB_FILE`."""
    for platform in platforms:
        require_fit(details, platform, machine.survey())
    blobs = {platform: _renamed(blob, other_blob_file(platform), folder) for platform, blob in details.blobs.items()}
    notes = []
    for platform in platforms:
        here, path = machine.survey(), folder / other_blob_file(platform)
        if is_fresh(details.blobs.get(platform), files, here):
            notes.append(f"The blob for the NPU {platform} is up to date.")
        else:
            progress.stage(f"Compiling for the NPU {platform}")
            path.unlink(missing_ok=True)
            properties = here.build(
                folder / model_files(files)[0], properties, platform, path, pipeline.text_length(properties, limits)
            )
            blobs[platform] = Blob(path.name, here.openvino, inputs_digest(files))
            notes.append(f"Built the weightless blob for the NPU {platform} ({byte_size(path.stat().st_size)}).")
        if estimate := blob_estimate(path, limits):
            notes.append(f"Intel's estimate for the NPU {platform}, not a measurement: {estimate}.")
    for platform in platforms[:1]:
        blobs[platform] = _renamed(blobs[platform], BLOB_FILE, folder)
    pipeline.save_properties(properties, folder, sees=language_name(files) == LANGUAGE)
    return Written(
        {name: files[name] for name in files if name.endswith((".xml", ".bin"))},
        msgspec.to_builtins(msgspec.structs.replace(details, blobs=blobs)),
        notes,
        checked=[f"Intel's compiler accepted it for the NPU {platform}." for platform in blobs],
        not_checked=["It has not run on an NPU."],
    )


def _renamed(blob: Blob, name: str, folder: Path) -> Blob:
    (folder / blob.file).replace(folder / name)
    return msgspec.structs.replace(blob, file=name)


def blob_estimate(blob: Path, limits: Limits) -> Estimate | None:
    return read_estimate(blob, min(_ESTIMATED_PROMPT, limits.prompt), limits.prefill_chunk or limits.prompt)
