"""Runs float16 graphs over a cache that the host keeps."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto

from ggmlc.artifact.folder import Artifact
from ggmlc.ir.graph import IDS
from ggmlc.ir.node import Array
from ggmlc.support.errors import DamagedArtifactError, quoted, vendor_errors
from ggmlc.support.extras import missing_extra
from ggmlc.targets.host_cache import Allocate, Execute, HostCacheSession
from ggmlc.targets.onnx.files import resolve_locations
from ggmlc.targets.session import FLOAT16_TOLERANCE, Device

CPU_TOLERANCE = 1e-3
_CANN, _CPU = "CANNExecutionProvider", "CPUExecutionProvider"
_PACKAGES = ("onnxruntime", "onnxruntime-cann")
_FATAL_ONLY = 4


def _zeros(name: str, shape: tuple[int, ...]) -> Array:
    return np.zeros(shape, np.float16)


class Float16Session(HostCacheSession):
    """Feeds float16. The graph is untrusted, so the shapes of its outputs are checked against the manifest."""

    def __init__(self, artifact: Artifact, execute: Execute, *, allocate: Allocate = _zeros, **options: Any) -> None:
        super().__init__(artifact, partial(self._checked, execute), allocate=allocate, **options)

    def _checked(self, execute: Execute, graph: str, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        halves = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in feeds.items()}
        outputs, tokens = execute(graph, halves), feeds[IDS].shape[1]
        shapes: dict[str, tuple[int, ...]] = {
            entry.output: (1, entry.heads, tokens, entry.size) for entry in self._layout.entries
        }
        shapes |= {state.output: (1, *state.shape) for state in self._layout.recurrent}
        shapes |= {} if self._layout.pooling else {self._result.name: (1, tokens, self._result.width)}
        for name, shape in shapes.items():
            if getattr(outputs.get(name), "shape", None) != shape:
                raise DamagedArtifactError(f"The model has no output {quoted(name)} of the manifest's shape.")
        return outputs


def run_session(session: Any, feeds: Mapping[str, Array]) -> dict[str, Array]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(feeds)), strict=True))


def onnx_runtime_session(artifact: Artifact, model: ModelProto) -> Float16Session:
    """Runs a graph of any token count, whose weights lie in the artefact, on CANN if present or else the CPU."""
    try:
        from ggmlc.targets.onnx.library import ort
    except ModuleNotFoundError:
        raise missing_extra("ascend") from None

    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # errors come as exceptions
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(resolve_locations(model, artifact))
    )
    # As a whole graph, CANN would compile each new shape anew, and leave the result in the current folder.
    providers = [(_CANN, {"enable_cann_graph": "0"})] if _CANN in ort.get_available_providers() else []
    with _reported("load"):
        session = ort.InferenceSession(
            model.SerializeToString(), options, providers=[*providers, _CPU], enable_fallback=False
        )

    def execute(graph: str, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        with _reported("run"):
            return run_session(session, feeds)

    device = Device("NPU", "Ascend") if _CANN in session.get_providers() else None
    if device:
        tolerance, note = FLOAT16_TOLERANCE, "Running the ONNX graph through ONNX Runtime's CANN provider."
    else:
        tolerance, note = CPU_TOLERANCE, "Running the ONNX graph on the CPU, through ONNX Runtime."
    return Float16Session(
        artifact,
        execute,
        tolerance=tolerance,
        notes=[note],
        packages=_PACKAGES,
        device=device,
        pads=False,
    )


def _reported(verb: str) -> AbstractContextManager[None]:
    return vendor_errors(f"ONNX Runtime could not {verb} the model", "Compile the model anew.")
