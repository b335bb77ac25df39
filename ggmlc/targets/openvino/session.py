"""Runs OpenVINO artefacts. Logits come from the runtime at full precision, and text from GenAI at its defaults."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.ir.graph import IDS, POSITIONS, PRESENT
from ggmlc.ir.node import Array
from ggmlc.ir.program import MAIN
from ggmlc.support.errors import GgmlcError, vendor_errors
from ggmlc.support.openvino_library import genai, ov
from ggmlc.targets.host_cache import HostCacheSession
from ggmlc.targets.openvino.caches import weightless_cache
from ggmlc.targets.openvino.encoding import BatchEncoder, genai_results
from ggmlc.targets.openvino.generation import PipelineGenerator, as_batch
from ggmlc.targets.openvino.traits import KERNELS_KEPT, Traits
from ggmlc.targets.openvino.writer import BEAMS, CACHE_PRECISION, WEIGHTS_FILE, xml_name
from ggmlc.targets.session import Device, Emit, Encoder, Generator, Runner, Sampling, Session, Speculation

PRECISE_CPU = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 1e-2
_MANY_AT_ONCE = {"PERFORMANCE_HINT": "THROUGHPUT"}
_GUESSES = 4  # the CPU checks this many tokens in less than twice the time of one
_TOKENS_WITH_LOGITS = 512  # at a time: a long prompt's logits would take gigabytes


@contextmanager
def reported(what: str, device: str = "CPU") -> Iterator[None]:
    advice = "Compile the model anew" if device == "CPU" else f"Update the {device}'s driver"
    with vendor_errors(f"OpenVINO could not {what}", f"{advice}, or compile it for another target."):
        yield


def has_device(device: str) -> bool:
    try:
        return bool(ov.Core().get_property(device, "AVAILABLE_DEVICES"))
    except RuntimeError:
        return False


def device_named(device: str) -> Device:
    core, driver = ov.Core(), f"{device}_DRIVER_VERSION"
    with reported("describe the device", device):
        known = driver in core.get_property(device, "SUPPORTED_PROPERTIES")
        name = core.get_property(device, "FULL_DEVICE_NAME").strip()
        return Device(device, name, str(core.get_property(device, driver)) if known else None)


def read_model(core: Any, artifact: Artifact, name: str = MAIN) -> Any:
    return core.read_model(artifact.file(xml_name(name)), artifact.file(WEIGHTS_FILE))


def open_session(artifact: Artifact, device: str) -> Session:
    artifact.file(WEIGHTS_FILE)  # GenAI finds it by itself, but the checksums must cover it
    if artifact.manifest.host_cache:
        return _static_session(artifact)
    if device == "CPU" or has_device(device):
        return OpenVinoSession(artifact, device)
    session = OpenVinoSession(artifact, "CPU")
    session.notes = [f"No {device} that OpenVINO supports was found: running on the CPU."]
    return session


class OpenVinoRunner:
    """Feeds a model of dynamic shapes. If it is stateless, `carried` maps each input of state to its output."""

    prompt_then_singles = False

    def __init__(self, compiled: Any, device: str = "CPU", carried: Mapping[str, str] = {}) -> None:
        self.request = compiled.create_infer_request()
        self._device = device
        self._inputs = {name: port for port in compiled.inputs for name in port.get_names()}
        self._carried = {past: following for past, following in carried.items() if past in self._inputs}
        self._filled = 0
        self._state = self._empty_state()

    def rewind(self, length: int) -> int:
        if not 0 < length == self._filled:
            self._filled, self._state = 0, self._empty_state()
            self.request.reset_state()
        return self._filled

    def feed(self, tokens: Sequence[int]) -> Array:
        end = self._filled + len(tokens)
        feeds = {
            IDS: np.array([tokens], np.int64),
            PRESENT: np.ones((1, end), np.int64),
            POSITIONS: np.arange(self._filled, end, dtype=np.int64)[None],
            BEAMS: np.zeros(1, np.int32),
            **self._state,
        }
        with reported("run the model", self._device):
            outputs = self.request.infer({name: value for name, value in feeds.items() if name in self._inputs})
        self._state = {past: outputs[following] for past, following in self._carried.items()}
        self._filled = end
        result: Array = outputs[0][0].astype(np.float32, copy=False)
        return result

    def _empty_state(self) -> dict[str, Array]:
        shapes = {name: self._inputs[name].get_partial_shape().get_min_shape() for name in self._carried}
        return {name: np.zeros((1, *lengths), np.float32) for name, (_, *lengths) in shapes.items()}


class OpenVinoSession(Session):
    def __init__(self, artifact: Artifact, device: str) -> None:
        self.artifact = artifact
        self.device = device
        self.tolerance = FLOAT32_TOLERANCE if device == "CPU" else FLOAT16_TOLERANCE
        self._precise = PRECISE_CPU if device == "CPU" else {}
        self._traits = _traits(artifact)
        self._properties = self._traits.plugin_properties(device) if self._traits else {}
        if self._properties:  # oneDNN has a cache of kernels too, which only its environment can limit
            os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(KERNELS_KEPT))

    def runner(self) -> Runner:
        core = ov.Core()
        with reported("load the model", self.device):
            model = read_model(core, self.artifact)
            compiled = core.compile_model(model, self.device, self._properties | self._precise)
            return OpenVinoRunner(compiled, self.device, _carried(self.artifact))

    def encoder(self) -> Encoder:
        core, properties = ov.Core(), self._precise or weightless_cache(self.artifact)
        with reported("load the model", self.device):
            model = read_model(core, self.artifact)
            encode = BatchEncoder(core.compile_model(model, self.device, properties | _MANY_AT_ONCE))
        return reported("run the model", self.device)(encode)

    def vendor_results(self, texts: Sequence[str], query: str | None) -> Array:
        with reported("run the model", self.device):
            return genai_results(self.artifact.path, self.device, texts, query)

    def hardware(self) -> Device:
        return device_named(self.device)

    def require_speculation(self, speculation: Speculation) -> None:
        _require_paged(self.artifact, "model")
        if speculation.draft:
            _require_paged(Artifact.open(speculation.draft), "draft")

    def pipeline_properties(self, speculation: Speculation | None) -> dict[str, Any]:
        assert self._traits
        properties: dict[str, Any] = self._properties | CACHE_PRECISION
        if self.device == "GPU":  # it compiles kernels as it loads. On the CPU a cache saves no time.
            properties |= weightless_cache(self.artifact)
        if not self._traits.paged_attention:
            properties["ATTENTION_BACKEND"] = "SDPA"
        elif not (speculation or self._traits.skips_prompt_logits):
            properties["scheduler_config"] = scheduler = genai.SchedulerConfig()
            scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = _TOKENS_WITH_LOGITS, True
        return properties

    def generator(self, speculation: Speculation | None) -> Generator | None:
        if not self._traits:
            return None
        properties, guessing = self.pipeline_properties(speculation), {}
        with reported("load the model", self.device):
            if speculation:
                guessing["num_assistant_tokens"] = _GUESSES - 1
                if speculation.draft:
                    properties["draft_model"] = genai.draft_model(speculation.draft, self.device)
                else:
                    properties["prompt_lookup"] = True
                    guessing["max_ngram_size"] = 3
            pipeline = genai.LLMPipeline(self.artifact.path, self.device, **properties)
        generate = PipelineGenerator(pipeline, guessing, may_overflow=self.device != "CPU")

        def generate_or_report(prompt: Sequence[int], sampling: Sampling, emit: Emit) -> None:
            with reported("generate", self.device):
                generate(prompt, sampling, emit)

        return generate_or_report

    def first_choices(self, prompts: Sequence[Sequence[int]], precise: bool) -> list[int] | None:
        if not self._traits or (precise and not self._precise):
            return None
        properties = self._precise if precise else {}  # and no others, as in a user's own program
        with reported("generate", self.device):
            pipeline = genai.LLMPipeline(self.artifact.path, self.device, **properties)
            return [pipeline.generate(as_batch(ids), max_new_tokens=1, ignore_eos=True).tokens[0][0] for ids in prompts]

    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        return probe_layers(self.artifact, tokens)


def probe_layers(artifact: Artifact, tokens: Sequence[int]) -> dict[str, Array]:
    """What each layer hands to the next, on the CPU."""
    core, names = ov.Core(), [f"layer.{index}" for index in range(artifact.manifest.model.layers)]
    with reported("load the model"):
        model = read_model(core, artifact)
        model.add_outputs(names)
        runner = OpenVinoRunner(core.compile_model(model, "CPU", PRECISE_CPU), carried=_carried(artifact))
    runner.feed(tokens)
    return {name: runner.request.get_tensor(name).data.copy() for name in names}


def _carried(artifact: Artifact) -> dict[str, str]:
    """A stateless model's last inputs and last outputs are its states, in the same order."""
    interface = artifact.manifest.interface
    pairs = zip(reversed(interface.inputs), reversed(interface.outputs[1:]), strict=False)
    return {past.name: following.name for past, following in pairs}


def _traits(artifact: Artifact) -> Traits | None:
    """None for an artefact that GenAI does not run."""
    stateful = artifact.manifest.target != "npu" and artifact.manifest.interface.state
    return artifact.details(Traits) if stateful else None


def _require_paged(artifact: Artifact, role: str) -> None:
    if not (traits := _traits(artifact)):
        raise GgmlcError(f"The {role} is not a stateful OpenVINO model.", "Compile it for cpu or gpu.")
    if not traits.paged_attention:
        raise GgmlcError(
            f"Speculative decoding needs paged attention, which the {role} lacks: "
            "it has recurrent layers, or attention with a soft cap.",
            "Leave out --draft and --prompt-lookup.",
        )


def _static_session(artifact: Artifact) -> Session:
    core = ov.Core()

    @cache
    def compiled(name: str) -> Any:
        return core.compile_model(read_model(core, artifact, name), "CPU", PRECISE_CPU)

    def execute(name: str, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        with reported("run the model"):
            outputs: Mapping[str, Array] = compiled(name)(dict(feeds))
        return outputs

    return HostCacheSession(artifact, execute, tolerance=FLOAT32_TOLERANCE)
