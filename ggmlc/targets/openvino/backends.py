"""Runs OpenVINO artefacts: logits through the runtime at full precision, text through GenAI at its defaults."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ggmlc.artifact.manifest import Artifact
from ggmlc.errors import GgmlcError, last_line, quoted
from ggmlc.ir.graph import IDS, LOGITS, POSITIONS, PRESENT
from ggmlc.ir.node import Array
from ggmlc.ovir.library import genai, ov
from ggmlc.targets.backend import Backend, Emit, Generator, Runner, Sampling, Speculation
from ggmlc.targets.host_cache import HostCacheBackend
from ggmlc.targets.openvino.caches import weightless_cache
from ggmlc.targets.openvino.traits import Traits
from ggmlc.targets.openvino.writer import BEAMS, MODEL, WEIGHTS_FILE, xml_name

PRECISE_CPU = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 1e-2
_GUESSES = 4  # tokens that cost the CPU less than twice what one does
_TOKENS_WITH_LOGITS = 512  # at a time: a long prompt's logits would take gigabytes


@contextmanager
def reported(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise GgmlcError(
            f"OpenVINO could not {what}: {quoted(last_line(error), 400)}.",
            "Update the device's driver, or compile the model for another target.",
        ) from error


def has_device(device: str) -> bool:
    try:
        return bool(ov.Core().get_property(device, "AVAILABLE_DEVICES"))
    except RuntimeError:
        return False


def read_model(core: Any, artifact: Artifact, name: str = MODEL) -> Any:
    return core.read_model(artifact.file(xml_name(name)), artifact.file(WEIGHTS_FILE))


def open_backend(artifact: Artifact, device: str) -> Backend:
    artifact.file(WEIGHTS_FILE)  # GenAI finds it by itself, but the checksums must cover it
    if artifact.manifest.host_cache:
        return _static_backend(artifact)
    if device == "CPU" or has_device(device):
        return OpenVinoBackend(artifact, device)
    backend = OpenVinoBackend(artifact, "CPU")
    backend.notes = [f"No {device} that OpenVINO supports was found: running on the CPU."]
    return backend


class OpenVinoRunner:
    """Feeds a model of open shapes, whether it keeps its cache itself or hands it back."""

    def __init__(self, compiled: Any, prompt_then_singles: bool = False) -> None:
        self.prompt_then_singles = prompt_then_singles
        self.request = compiled.create_infer_request()
        self._inputs = {name: port for port in compiled.inputs for name in port.get_names()}
        self._carried = {
            name: name.replace("past_key_values", "present").replace(".past.", ".present.")
            for name in self._inputs
            if name.startswith(("past_key_values.", "cache_params."))
        }
        self.reset()

    def reset(self) -> None:
        self._filled = 0
        self._state = {name: self._empty(name) for name in self._carried}
        if not self.prompt_then_singles:  # the NPU pipeline starts afresh with each prompt
            self.request.reset_state()

    def feed(self, tokens: Sequence[int]) -> Array:
        end = self._filled + len(tokens)
        feeds = {
            IDS: np.array([tokens], np.int64),
            PRESENT: np.ones((1, end), np.int64),
            POSITIONS: np.arange(self._filled, end, dtype=np.int64)[None],
            BEAMS: np.zeros(1, np.int32),
            **self._state,
        }
        with reported("run the model"):
            outputs = self.request.infer({name: value for name, value in feeds.items() if name in self._inputs})
        self._state = {past: outputs[following] for past, following in self._carried.items()}
        self._filled = end
        logits: Array = outputs[LOGITS][0].astype(np.float32, copy=False)
        return logits[-1:] if self.prompt_then_singles else logits

    def _empty(self, name: str) -> Array:
        _, *lengths = self._inputs[name].get_partial_shape().get_min_shape()
        return np.zeros((1, *lengths), np.float32)


class OpenVinoBackend(Backend):
    def __init__(self, artifact: Artifact, device: str) -> None:
        self.artifact = artifact
        self.device = device
        self.tolerance = FLOAT32_TOLERANCE if device == "CPU" else FLOAT16_TOLERANCE
        self._precise = PRECISE_CPU if device == "CPU" else {}

    def runner(self) -> Runner:
        core = ov.Core()
        with reported("load the model"):
            return OpenVinoRunner(core.compile_model(read_model(core, self.artifact), self.device, self._precise))

    def pipeline_properties(self, speculation: Speculation | None) -> dict[str, Any]:
        # A GPU compiles kernels as it loads, which a cache saves. On the CPU a cache saves no time.
        properties: dict[str, Any] = {**weightless_cache(self.artifact)} if self.device == "GPU" else {}
        traits = _traits(self.artifact)
        if speculation and speculation.draft:
            _require_paged(_traits(Artifact.open(speculation.draft)), "draft")
        if speculation:
            _require_paged(traits, "model")
        elif not traits.paged_attention:
            properties["ATTENTION_BACKEND"] = "SDPA"
        elif not traits.skips_prompt_logits:
            properties["scheduler_config"] = scheduler = genai.SchedulerConfig()
            scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = _TOKENS_WITH_LOGITS, True
        return properties

    def pipeline_input(self, prompt: Sequence[int]) -> Any:
        return ov.Tensor(np.array([prompt], np.int64))

    def generator(self, speculation: Speculation | None) -> Generator | None:
        if self.artifact.manifest.options.stateless:
            return super().generator(speculation)
        properties, guessing = self.pipeline_properties(speculation), {}
        with reported("load the model"):
            if speculation:
                guessing["num_assistant_tokens"] = _GUESSES - 1
                if speculation.draft:
                    properties["draft_model"] = genai.draft_model(speculation.draft, self.device)
                else:
                    properties["prompt_lookup"] = True
                    guessing["max_ngram_size"] = 3
            pipeline = genai.LLMPipeline(self.artifact.path, self.device, **properties)

        def generate(prompt: Sequence[int], sampling: Sampling, emit: Emit) -> None:
            config = pipeline.get_generation_config()
            config.update_generation_config(
                max_new_tokens=sampling.max_tokens,
                do_sample=sampling.temperature > 0,
                temperature=sampling.temperature or 1.0,
                rng_seed=sampling.seed,
                stop_token_ids=set(sampling.stop_tokens),
                **guessing,
            )
            with reported("generate"):
                pipeline.generate(self.pipeline_input(prompt), config, _Streamer(emit))

        return generate

    def first_choices(self, prompts: Sequence[Sequence[int]]) -> list[int] | None:
        if self.artifact.manifest.options.stateless:
            return None
        with reported("generate"):
            pipeline = genai.LLMPipeline(self.artifact.path, self.device, **self._precise)
            answers = (
                pipeline.generate(self.pipeline_input(prompt), max_new_tokens=1, ignore_eos=True) for prompt in prompts
            )
            return [answer.tokens[0][0] for answer in answers]

    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        core, names = ov.Core(), [f"layer.{index}" for index in range(self.artifact.manifest.model.layers)]
        with reported("load the model"):
            model = read_model(core, self.artifact)
            model.add_outputs(names)
            runner = OpenVinoRunner(core.compile_model(model, "CPU", PRECISE_CPU))
        runner.feed(tokens)
        return {name: runner.request.get_tensor(name).data.copy() for name in names}


def _traits(artifact: Artifact) -> Traits:
    if traits := Traits.recorded(artifact):
        return traits
    # Version 0.1 did not hide a head that is a sum of products, which only paging gets wrong.
    with reported("load the model"):
        model = read_model(ov.Core(), artifact)
    last = model.output(LOGITS).get_node().input_value(0).get_node()
    summed = last.get_type_name() == "Add" and last.input_value(1).get_partial_shape().is_dynamic
    fused = any(node.get_type_name() == "ScaledDotProductAttention" for node in model.get_ops())
    return Traits(paged_attention=fused and not summed, skips_prompt_logits=True)


def _require_paged(traits: Traits, role: str) -> None:
    if not traits.paged_attention:
        raise GgmlcError(
            f"Speculative decoding needs paged attention, which the {role} lacks.",
            "Leave out --draft and --prompt-lookup. If ggmlc 0.1 made the artefact, compiling it anew may help.",
        )


class _Streamer(genai.StreamerBase):  # type: ignore[misc]
    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self._emit = emit

    def write(self, tokens: int | Sequence[int]) -> Any:
        going_on = all(map(self._emit, [tokens] if isinstance(tokens, int) else tokens))
        return genai.StreamingStatus.RUNNING if going_on else genai.StreamingStatus.CANCEL

    def end(self) -> None: ...


def _static_backend(artifact: Artifact) -> Backend:
    core = ov.Core()

    @cache
    def compiled(name: str) -> Any:
        return core.compile_model(read_model(core, artifact, name), "CPU", PRECISE_CPU)

    def execute(name: str, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        with reported("run the model"):
            outputs: Mapping[str, Array] = compiled(name)(dict(feeds))
        return outputs

    return HostCacheBackend(artifact, execute, tolerance=FLOAT32_TOLERANCE)
