"""Runs an npu artefact through Intel's NPU pipeline: from a blob on the NPU, or on the CPU where there is none."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ggmlc.artifact.manifest import Artifact
from ggmlc.errors import GgmlcError, system_errors
from ggmlc.ir.graph import IDS, LOGITS, POSITIONS, PRESENT
from ggmlc.ir.node import Array
from ggmlc.ovir.library import genai, ov
from ggmlc.targets.backend import Backend, Emit, Generator, Runner, Sampling, Speculation
from ggmlc.targets.openvino import backends
from ggmlc.targets.openvino.backends import PRECISE_CPU, OpenVinoBackend, OpenVinoRunner, read_model, reported
from ggmlc.targets.openvino.npu import machine
from ggmlc.targets.openvino.npu.blobs import BLOB_FILE, CachedBlob, own_blob
from ggmlc.targets.openvino.npu.pipeline import UNCUT, for_genai, read_properties
from ggmlc.targets.openvino.writer import BEAMS, WEIGHTS_FILE

_T = TypeVar("_T")

_CPU_TOLERANCE = 1e-3  # the pipeline rounds some float weights to float16 even there


def open_backend(artifact: Artifact) -> Backend:
    artifact.file(WEIGHTS_FILE)  # GenAI finds it by itself, but the checksums must cover it
    if backends.has_device("NPU") and (platform := machine.survey().device):
        return _OnDevice(artifact, platform)
    return _OnCpu(artifact)


def _padded(token: int) -> tuple[Array, Array]:
    """Ids and their mask. In an artefact of ggmlc 0.1, a prompt of one token would see the last text."""
    return np.array([[token, token]], np.int64), np.array([[0, 1]], np.int64)


class _PipelineRunner(OpenVinoRunner):
    def __init__(self, compiled: Any) -> None:
        super().__init__(compiled, prompt_then_singles=True)

    def reset(self) -> None:
        super().reset()
        self._held: Sequence[int] = ()

    def feed(self, tokens: Sequence[int]) -> Array:
        tokens, self._held = [*self._held, *tokens], ()
        if self._filled or len(tokens) > 1:
            return super().feed(tokens)
        self._held = tokens  # decoding cannot go on from a padded prompt, so it is fed again with the next token
        ids, present = _padded(tokens[0])
        with reported("run the model"):
            feeds = {IDS: ids, PRESENT: present, POSITIONS: np.zeros_like(ids), BEAMS: np.zeros(1, np.int32)}
            return np.asarray(self.request.infer(feeds)[LOGITS][0, -1:], np.float32)


class _Pipeline(OpenVinoBackend):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact, "NPU")
        self._properties = read_properties(artifact)

    def pipeline_input(self, prompt: Sequence[int]) -> Any:
        if len(prompt) > 1:
            return super().pipeline_input(prompt)
        return genai.TokenizedInputs(*map(ov.Tensor, _padded(prompt[0])))

    def first_choices(self, prompts: Sequence[Sequence[int]]) -> None:
        """GenAI leaves the graph to the NPU pipeline, which the runner goes through too."""

    def generator(self, speculation: Speculation | None) -> Generator | None:
        if speculation or not (native := super().generator(None)):
            return Backend.generator(self, speculation)

        def generate(prompt: Sequence[int], sampling: Sampling, emit: Emit) -> None:
            if len(prompt) > 1:
                native(prompt, sampling, emit)
                return
            first: list[int] = []

            def keep(token: int) -> bool:
                if emit(token) and token not in sampling.stop_tokens:
                    first.append(token)
                return True

            native(prompt, replace(sampling, max_tokens=1), keep)  # decoding cannot go on from a padded prompt
            if first and sampling.max_tokens > 1:
                rest = replace(sampling, max_tokens=sampling.max_tokens - 1, seed=sampling.seed ^ 1)
                native([*prompt, *first], rest, emit)

        return generate


class _OnCpu(_Pipeline):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self._properties = {**self._properties, "NPUW_DEVICES": "CPU"}
        self.tolerance = _CPU_TOLERANCE
        self.notes = ["No NPU was found: running Intel's NPU pipeline on the CPU."]

    def runner(self) -> Runner:
        core = ov.Core()
        core.set_property("CPU", PRECISE_CPU)  # the pipeline hands none of its own properties on
        precise = {**self._properties, **UNCUT, "KV_CACHE_PRECISION": "f32"}  # a cut would round to float16
        with reported("load the model"):
            return _PipelineRunner(core.compile_model(read_model(core, self.artifact), "NPU", precise))

    def pipeline_properties(self, speculation: Speculation | None) -> dict[str, Any]:
        return for_genai(self._properties)


class _OnDevice(_Pipeline):
    def __init__(self, artifact: Artifact, platform: str) -> None:
        super().__init__(artifact)
        self._weights = {"WEIGHTS_PATH": str(artifact.file(WEIGHTS_FILE))}
        self._cached = CachedBlob(artifact, platform, machine.survey())
        self._blob = self._cached.find() or own_blob(artifact, platform, machine.survey())
        if not self._blob:
            state = "is stale" if BLOB_FILE in artifact.manifest.files else "is not built yet"
            self.notes = [f"The blob {state}: compiling it once for the NPU {platform}, into {self._cached.folder}."]

    def runner(self) -> Runner:
        return self._with_blob(self._imported)

    def generator(self, speculation: Speculation | None) -> Generator | None:
        load = partial(super().generator, speculation)
        return load() if speculation else self._with_blob(load)

    def pipeline_properties(self, speculation: Speculation | None) -> dict[str, Any]:
        return {"BLOB_PATH": str(self._blob), **self._weights}

    def _imported(self) -> Runner:
        assert self._blob
        with reported("load the blob"):
            return _PipelineRunner(ov.Core().import_model(self._blob.read_bytes(), "NPU", self._weights))

    def _with_blob(self, load: Callable[[], _T]) -> _T:
        with system_errors():
            if self._blob:
                # The driver may refuse a blob from another machine, or from before an update.
                with suppress(GgmlcError):
                    return load()
            self._blob = self._cached.build()
            return load()
