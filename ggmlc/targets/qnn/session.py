"""Runs a qnn artefact on the Snapdragon, or on Qualcomm's emulator."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ggmlc.artifact.folder import Artifact
from ggmlc.formats.onnx import external_tensors, read_model
from ggmlc.ir.program import MAIN
from ggmlc.passes.static import DECODE, PREFILL
from ggmlc.support.child import Child, log_ending
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.targets.child_session import ChildSession
from ggmlc.targets.host_cache import HostCacheSession
from ggmlc.targets.onnx import files
from ggmlc.targets.onnx.session import Float16Session
from ggmlc.targets.qnn import hexagon
from ggmlc.targets.qnn.socs import soc_named
from ggmlc.targets.session import FLOAT16_TOLERANCE, Device

_EMULATOR = (
    "Running on Qualcomm's x86 emulator, which is slow: half a minute a token for 135M parameters. "
    "Full speed needs the Snapdragon itself."
)


def open_session(artifact: Artifact) -> ChildSession:
    hexagon.require_installed()
    if artifact.manifest.options.share_weights and hexagon.EMULATED:
        raise GgmlcError(
            "Qualcomm's x86 emulator cannot load a binary whose graphs share their weights.",
            "Run it on the Snapdragon, or compile the model without --share-weights to check it here.",
        )
    graphs = [MAIN] if artifact.manifest.pooled else [PREFILL, DECODE]
    make = partial(_open, artifact, {name: _checked_wrapper(artifact, name) for name in graphs})
    next_step = "Check that there is memory enough and that onnxruntime-qnn is no older than the one that built it."
    return ChildSession(Child("Qualcomm's runtime", make, next_step=next_step, explain=log_ending))


def _open(artifact: Artifact, wrappers: Mapping[str, Path]) -> HostCacheSession:
    soc = soc_named(artifact.manifest.options.soc)
    runtime = hexagon.Hexagon(soc, artifact.manifest.options.share_weights)
    return Float16Session(
        artifact,
        lambda name, feeds: runtime.run(wrappers[name], feeds),
        tolerance=FLOAT16_TOLERANCE,
        notes=[_EMULATOR] if hexagon.EMULATED else [],
        slow=hexagon.EMULATED,
        packages=("onnxruntime", "onnxruntime-qnn"),
        device=None if hexagon.EMULATED else Device("NPU", f"Hexagon, compiled for {soc.name}"),
        allocate=runtime.allocate,
    )


def _checked_wrapper(artifact: Artifact, name: str) -> Path:
    """The ONNX graph that names context binaries, after a check that it refers only to files of the artefact."""
    path = artifact.file(files.onnx_name(name))
    model = read_model(path)
    if model.functions or any(external_tensors(model)) or {n.op_type for n in model.graph.node} != {"EPContext"}:
        raise DamagedArtifactError(f"{quoted(path.name)} holds more than the names of context binaries.")
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "ep_cache_context":
            artifact.file(attribute.s.decode(errors="replace"))
    return path.absolute()
