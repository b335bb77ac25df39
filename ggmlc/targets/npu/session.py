"""Runs an npu artefact through Intel's NPU pipeline: from a blob on the NPU, or on the CPU where there is none."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.ir.graph import POSITIONS, PRESENT
from ggmlc.ir.node import Array
from ggmlc.ir.vision import VECTORS
from ggmlc.support.errors import GgmlcError, OutOfMemoryError
from ggmlc.support.openvino_library import ov
from ggmlc.targets.feeds import Execute, Feeds
from ggmlc.targets.npu import machine
from ggmlc.targets.npu.blobs import CachedBlob, Details, model_files, own_blob
from ggmlc.targets.npu.pipeline import CONTINUOUS_PREFILL, ON_CPU, read_properties, text_length
from ggmlc.targets.openvino import session
from ggmlc.targets.openvino.encoding import BatchEncoder
from ggmlc.targets.openvino.session import (
    PRECISE_CPU,
    OpenVinoRunner,
    feeds_for,
    probe_layers,
    read_model,
    reported,
    tower_executor,
)
from ggmlc.targets.session import FLOAT16_TOLERANCE, Device, Encoder, Runner, Session

_CPU_TOLERANCE = 1e-3  # the pipeline rounds some float weights to float16 even there
_IN_FLOAT32 = {"NPUW_F16IC": "NO", "KV_CACHE_PRECISION": "f32"}  # between partitions, and in the KV cache
_KEPT_TOKENS = "npuw_stored_tokens_state"


def open_session(artifact: Artifact) -> Session:
    if session.has_device("NPU") and (platform := machine.survey().device):
        return _OnDevice(artifact, platform)
    return _OnCpu(artifact)


class _NeverAlone:
    """With several axes of positions, NPUW takes a lone token for the last text's next. This pads such a prompt."""

    def __init__(self, feeds: Feeds) -> None:
        self._feeds, self._padded = feeds, False

    def __call__(self, tokens: Sequence[int], earlier: Sequence[int]) -> Mapping[str, Array]:
        feeds = dict(self._feeds(tokens, earlier))
        if not earlier:
            self._padded = len(tokens) == 1
            if self._padded:
                feeds |= {VECTORS: feeds[VECTORS].repeat(2, 1), POSITIONS: feeds[POSITIONS].repeat(2, 2)}
        return feeds | {PRESENT: np.pad(feeds[PRESENT], [(0, 0), (int(self._padded), 0)])}


class _PipelineRunner(OpenVinoRunner):
    prompt_then_singles = True

    def __init__(self, compiled: Any, device: str, feeds: Feeds) -> None:
        has_axes = len(compiled.input(POSITIONS).get_partial_shape()) > 2
        super().__init__(compiled, device, feeds=_NeverAlone(feeds) if has_axes else feeds)
        self._continues = _continues_prefill(compiled)

    def rewind(self, length: int) -> int:
        """NPUW keeps only the whole prefill chunks that fit within `length`."""
        if not (self._continues and length):
            return super().rewind(0)
        (kept,) = (state for state in self.request.query_state() if state.name == _KEPT_TOKENS)
        kept.state = ov.Tensor(np.array([length], np.int64))
        del self._text[int(kept.state.data[0]) :]
        return len(self._text)

    def feed(self, tokens: Sequence[int]) -> Array:
        return super().feed(tokens)[-1:]


def _continues_prefill(compiled: Any) -> bool:
    try:
        return bool(compiled.get_property("NPUW_LLM_CONTINUOUS_PREFILL_SUPPORTED"))  # OpenVINO 2026.4's name
    except RuntimeError:
        return bool(compiled.get_property(CONTINUOUS_PREFILL))


class _Pipeline(Session):
    device: str

    def __init__(self, artifact: Artifact) -> None:
        self._artifact, self._properties = artifact, read_properties(artifact)
        self._length = text_length(self._properties, artifact.manifest.limits)

    @abstractmethod
    def _compiled(self) -> Any:
        """The model at its best precision."""

    def runner(self) -> Runner:
        return _PipelineRunner(self._compiled(), self.device, feeds_for(self._artifact, self.towers(precise=True)))

    def towers(self, precise: bool = False) -> Execute:
        return tower_executor(self._artifact, "CPU", PRECISE_CPU if precise else {})

    def encoder(self) -> Encoder:
        return reported("run the model", self.device)(BatchEncoder(self._compiled(), self._length))

    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        return probe_layers(self._artifact, tokens)


class _OnCpu(_Pipeline):
    device, tolerance = "CPU", _CPU_TOLERANCE
    notes = ("No NPU was found: running Intel's NPU pipeline on the CPU.",)

    def fast_runner(self) -> Runner:
        return _PipelineRunner(self._compiled_with({}, {}), self.device, feeds_for(self._artifact, self.towers()))

    def _compiled(self) -> Any:
        return self._compiled_with(_IN_FLOAT32, PRECISE_CPU)

    def _compiled_with(self, properties: Mapping[str, str], cpu_properties: Mapping[str, str]) -> Any:
        core = ov.Core()
        core.set_property("CPU", cpu_properties)  # NPUW does not forward properties to the CPU plugin
        with reported("load the model"):
            model = machine.with_length(read_model(core, self._artifact), self._length)
            return core.compile_model(model, "NPU", {**self._properties, **ON_CPU, **properties})


class _OnDevice(_Pipeline):
    device, tolerance = "NPU", FLOAT16_TOLERANCE

    def __init__(self, artifact: Artifact, platform: str) -> None:
        super().__init__(artifact)
        self._weights = {"WEIGHTS_PATH": str(artifact.file(model_files(artifact.manifest.files)[1]))}
        self._cached = CachedBlob(artifact, platform, machine.survey())
        self._blob = self._cached.find() or own_blob(artifact, platform, machine.survey())
        if not self._blob:
            state = "is stale" if platform in artifact.details(Details).blobs else "is not built yet"
            self.notes = [f"The blob {state}: compiling it once for the NPU {platform}, into {self._cached.folder}."]

    def hardware(self) -> Device:
        return session.device_named(self.device)

    def _compiled(self) -> Any:
        if self._blob:
            try:
                return self._imported(self._blob.read_bytes())
            except OutOfMemoryError:
                raise
            except GgmlcError:  # the driver may refuse a blob from another machine, or from before an update
                pass
        self._blob = self._cached.build()
        return self._imported(self._blob.read_bytes())

    def _imported(self, blob: bytes) -> Any:
        with reported("load the blob", self.device):
            return ov.Core().import_model(blob, "NPU", self._weights)
