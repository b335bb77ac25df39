"""Brings the manifest of an earlier format up to date in memory. The artefact's files stay as they are."""

from typing import Any

from msgspec.structs import replace

from ggmlc.artifact.checksums import digest_of_files
from ggmlc.artifact.manifest import Defect, Manifest
from ggmlc.support.errors import GgmlcError

_RECOMPILE = "It must be compiled anew before it is used from GenAI or Model Server. `ggmlc run` is not affected."


def migrated(manifest: Manifest) -> Manifest:
    """Its `format` still says what wrote it."""
    return _from_format_1(manifest) if manifest.format == 1 else manifest


def _from_format_1(manifest: Manifest) -> Manifest:
    if manifest.ggmlc.startswith("0.1."):
        raise GgmlcError("The artefact was made by ggmlc 0.1, which was never released.", "Compile its GGUF file anew.")
    details, defects = dict(manifest.details), []
    if details.get("paged_attention") and any(
        port.name.startswith("cache_params.") for port in manifest.interface.state
    ):
        details["paged_attention"] = False
        leak = "In OpenVINO GenAI, this artefact's recurrent layers carry one request's text into the next."
        defects.append(Defect(f"{leak} {_RECOMPILE}", fatal=True))
    if manifest.target == "gpu":
        context = manifest.limits.context
        overrun = f"In OpenVINO GenAI, this artefact gives nonsense past {context:,} tokens, without an error."
        defects.append(Defect(f"{overrun} {_RECOMPILE}", fatal=context < manifest.model.trained_context))
    if "blob_platform" in details:
        details = _with_blob_list(manifest, details)
    divisor = 32 if manifest.model.architecture == "gemma3" else 1
    return replace(manifest, details=details, defects=defects, stream_divisor=divisor)


def _with_blob_list(manifest: Manifest, details: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one blob, whose stamp also covered the pipeline's properties."""
    model = ["openvino_model.xml", "openvino_model.bin"]
    fresh = details.pop("blob_inputs", None) == digest_of_files(manifest.files, [*model, "npu_config.json"])
    inputs = digest_of_files(manifest.files, model) if fresh else ""
    blob = {"file": "openvino_model.blob", "openvino": details.pop("blob_openvino", ""), "inputs": inputs}
    platform = str(details.pop("blob_platform"))
    return details | {"blobs": {platform: blob}}
