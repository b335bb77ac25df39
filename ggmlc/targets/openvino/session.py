"""Runs OpenVINO artefacts. Logits come from the runtime at full precision, and text from GenAI at its defaults."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.ir.node import Array
from ggmlc.support.errors import GgmlcError, quoted, vendor_errors
from ggmlc.support.openvino_library import genai, ov
from ggmlc.targets.feeds import Execute, Feeds, PictureToken, seeing_feeds, text_feeds
from ggmlc.targets.host_cache import HostCacheSession
from ggmlc.targets.openvino.caches import weightless_cache
from ggmlc.targets.openvino.devices import best_gpu, device_names, full_name, kind_of
from ggmlc.targets.openvino.encoding import BatchEncoder, genai_results
from ggmlc.targets.openvino.generation import NO_FOLDER_DEFAULTS, PipelineGenerator, as_batch
from ggmlc.targets.openvino.traits import KERNELS_KEPT, Traits
from ggmlc.targets.openvino.writer import BEAMS, CACHE_PRECISION, language_name, weights_name, xml_name
from ggmlc.targets.openvino.xmx import require_fit
from ggmlc.targets.session import (
    FLOAT16_TOLERANCE,
    Device,
    Emit,
    Encoder,
    Generator,
    Runner,
    Sampling,
    Session,
    Speculation,
)

PRECISE_CPU = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
FLOAT32_TOLERANCE = 1e-4
_MANY_AT_ONCE = {"PERFORMANCE_HINT": "THROUGHPUT"}
_GUESSES = 4  # the CPU checks this many tokens in less than twice the time of one
_TOKENS_WITH_LOGITS = 512  # at a time: a long prompt's logits would take gigabytes


@contextmanager
def reported(what: str, device: str = "CPU") -> Iterator[None]:
    advice = "Compile the model anew" if device == "CPU" else f"Update the {kind_of(device)}'s driver"
    with vendor_errors(f"OpenVINO could not {what}", f"{advice}, or compile it for another target."):
        yield


def has_device(kind: str) -> bool:
    return bool(device_names(kind))


def device_named(device: str) -> Device:
    core, driver = ov.Core(), f"{kind_of(device)}_DRIVER_VERSION"
    with reported("describe the device", device):
        known = driver in core.get_property(device, "SUPPORTED_PROPERTIES")
        return Device(kind_of(device), full_name(device), str(core.get_property(device, driver)) if known else None)


def read_model(core: Any, artifact: Artifact, name: str | None = None) -> Any:
    """By default the graph that reads the text."""
    name = name or language_name(artifact.manifest.files)
    return core.read_model(artifact.file(xml_name(name)), artifact.file(weights_name(name, artifact.manifest.files)))


def tower_executor(artifact: Artifact, device: str, properties: Mapping[str, Any]) -> Execute:
    """Each graph is loaded when it is first needed. A result is valid until its graph runs again."""

    @cache
    def request(name: str) -> Any:
        core = ov.Core()
        return core.compile_model(read_model(core, artifact, name), device, dict(properties)).create_infer_request()

    def execute(name: str, feeds: Mapping[str, Array]) -> Array:
        with reported("run the model", device):
            result: Array = request(name).infer(dict(feeds), share_outputs=True)[0]
        return result

    return execute


def feeds_for(artifact: Artifact, execute: Execute) -> Feeds:
    return partial(seeing_feeds, vision, execute) if (vision := artifact.manifest.vision) else text_feeds


def open_session(artifact: Artifact, device: str) -> Session:
    files = artifact.manifest.files
    artifact.file(
        weights_name(language_name(files), files)
    )  # GenAI finds it by itself, but the checksums must cover it
    if artifact.manifest.host_cache:
        return _static_session(artifact)
    return OpenVinoSession(artifact, device) if device == "CPU" else _GpuSession(artifact)


class OpenVinoRunner:
    """Feeds a model of dynamic shapes. If it is stateless, `carried` maps each input of state to its output."""

    prompt_then_singles = False

    def __init__(
        self, compiled: Any, device: str = "CPU", carried: Mapping[str, str] = {}, feeds: Feeds = text_feeds
    ) -> None:
        self.request = compiled.create_infer_request()
        self._device, self._feeds = device, feeds
        self._inputs = {name: port for port in compiled.inputs for name in port.get_names()}
        self._carried = {past: following for past, following in carried.items() if past in self._inputs}
        self._text: list[int] = []
        self._state = self._empty_state()

    def rewind(self, length: int) -> int:
        if not 0 < length == len(self._text):
            self._text, self._state = [], self._empty_state()
            self.request.reset_state()
        return len(self._text)

    def feed(self, tokens: Sequence[int]) -> Array:
        feeds = {**self._feeds(tokens, self._text), BEAMS: np.zeros(1, np.int32), **self._state}
        with reported("run the model", self._device):
            outputs = self.request.infer({name: value for name, value in feeds.items() if name in self._inputs})
        self._state = {past: outputs[following] for past, following in self._carried.items()}
        self._text += tokens
        result: Array = outputs[0][0].astype(np.float32, copy=False)
        return result

    def feed_for_last(self, tokens: Sequence[int]) -> Array:
        return np.asarray(self.feed(tokens)[-1])

    def _empty_state(self) -> dict[str, Array]:
        shapes = {name: self._inputs[name].get_partial_shape().get_min_shape() for name in self._carried}
        return {name: np.zeros((1, *lengths), np.float32) for name, (_, *lengths) in shapes.items()}


class _PieceRunner(OpenVinoRunner):
    """For a model that gives only its last token's logits. A long prompt's mask would take gigabytes in one step."""

    prompt_then_singles = True

    def feed(self, tokens: Sequence[int]) -> Array:
        start = 0
        for index, token in enumerate(tokens):
            if index - start >= _TOKENS_WITH_LOGITS and not isinstance(token, PictureToken):
                super().feed(tokens[start:index])
                start = index
        return super().feed(tokens[start:])


class OpenVinoSession(Session):
    def __init__(self, artifact: Artifact, device: str) -> None:
        self.artifact, self._traits = artifact, _traits(artifact)
        self._use(device)

    def _use(self, device: str) -> None:
        self.device = device
        self.tolerance = FLOAT32_TOLERANCE if device == "CPU" else FLOAT16_TOLERANCE
        self._precise = PRECISE_CPU if device == "CPU" else {}
        self._properties = self._traits.plugin_properties(kind_of(device)) if self._traits else {}
        if self._properties:  # oneDNN has a cache of kernels too, which only its environment can limit
            os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(KERNELS_KEPT))

    def runner(self) -> Runner:
        core = ov.Core()
        with reported("load the model", self.device):
            model = read_model(core, self.artifact)
            compiled = core.compile_model(model, self.device, self._properties | self._precise)
            return OpenVinoRunner(compiled, self.device, _carried(self.artifact), self._feeds(precise=True))

    def fast_runner(self) -> Runner | None:
        if not self._traits:
            return None
        core = ov.Core()
        with reported("load the model", self.device):
            model = _with_last_logits(read_model(core, self.artifact), self.artifact.manifest.model.layers)
            compiled = core.compile_model(model, self.device, self._properties | CACHE_PRECISION | dict(self._cache))
            return _PieceRunner(compiled, self.device, feeds=self._feeds(precise=False))

    def towers(self, precise: bool = False) -> Execute:
        return tower_executor(self.artifact, self.device, self._precise if precise else self._cache)

    def _feeds(self, precise: bool) -> Feeds:
        return feeds_for(self.artifact, self.towers(precise))

    @property
    def _cache(self) -> Mapping[str, Any]:
        """A GPU compiles kernels as it loads. On the CPU a cache saves no time."""
        return weightless_cache(self.artifact) if kind_of(self.device) == "GPU" else {}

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
        properties: dict[str, Any] = self._properties | CACHE_PRECISION | dict(self._cache)
        if not self._traits.paged_attention:
            properties["ATTENTION_BACKEND"] = "SDPA"
        elif not (speculation or self._traits.skips_prompt_logits):
            properties["scheduler_config"] = scheduler = genai.SchedulerConfig()
            scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = _TOKENS_WITH_LOGITS, True
        return properties

    def generator(self, speculation: Speculation | None) -> Generator | None:
        if not self._traits or self.artifact.manifest.vision:  # GenAI's pipeline for pictures takes no ids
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
        if not self._traits or self.artifact.manifest.vision or (precise and not self._precise):
            return None
        properties = self._precise if precise else {}  # and no others, as in a user's own program
        with reported("generate", self.device):
            pipeline = genai.LLMPipeline(self.artifact.path, self.device, **properties)
            choose = partial(pipeline.generate, max_new_tokens=1, ignore_eos=True, **NO_FOLDER_DEFAULTS)
            return [choose(as_batch(ids)).tokens[0][0] for ids in prompts]

    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        return probe_layers(self.artifact, tokens)


class _GpuSession(OpenVinoSession):
    """Runs on one of the GPUs, or on the CPU."""

    def __init__(self, artifact: Artifact) -> None:
        self._gpus = device_names("GPU")
        with reported("describe the devices", "GPU"):
            device = best_gpu(self._gpus) if self._gpus else "CPU"
        require_fit(artifact, device)
        super().__init__(artifact, device)
        if not self._gpus:
            self.notes = ["No GPU that OpenVINO supports was found: running on the CPU."]

    def choose_device(self, name: str) -> None:
        devices = {device: device for device in (*self._gpus, "CPU")}
        aliases = dict.fromkeys(("GPU", "GPU.0"), self._gpus[0]) if self._gpus else {}  # as in OpenVINO
        if not (device := (aliases | devices).get(name.strip().upper())):
            listed = ", ".join(f"{each} ({device_named(each).name})" for each in devices)
            raise GgmlcError(f"There is no device {quoted(name)} for this artefact.", f"Choose from {listed}.")
        require_fit(self.artifact, device)
        self._use(device)
        self.notes = ()


def probe_layers(artifact: Artifact, tokens: Sequence[int]) -> dict[str, Array]:
    """What each layer hands to the next, on the CPU."""
    core, names = ov.Core(), [f"layer.{index}" for index in range(artifact.manifest.model.layers)]
    with reported("load the model"):
        model = read_model(core, artifact)
        model.add_outputs(names)
        feeds = feeds_for(artifact, tower_executor(artifact, "CPU", PRECISE_CPU))
        runner = OpenVinoRunner(core.compile_model(model, "CPU", PRECISE_CPU), "CPU", _carried(artifact), feeds)
    runner.feed(tokens)
    return {name: runner.request.get_tensor(name).data.copy() for name in names}


def _with_last_logits(model: Any, layers: int) -> Any:
    """As GenAI rewrites a model: the output layer runs only for the last token of a step."""
    outputs = (output for node in model.get_ops() for output in node.outputs())
    hidden = next(output for output in outputs if f"layer.{layers - 1}" in output.get_names())
    readers, last = hidden.get_target_inputs(), ov.opset13.gather(hidden, [-1], 1)
    for reader in readers:
        reader.replace_source_output(last.output(0))
    model.validate_nodes_and_infer_types()
    return model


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
            "it reads pictures, or has recurrent layers or attention with a soft cap.",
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
