"""A loaded artefact of any target."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
from msgspec.structs import replace

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Pooled
from ggmlc.artifact.staging import recover
from ggmlc.ir.node import Array
from ggmlc.ir.ops.arithmetic import sigmoid
from ggmlc.ir.program import Task
from ggmlc.runtime.demands import Demands
from ggmlc.runtime.framing import checked_texts, framed, unit_vectors
from ggmlc.runtime.generation import Generation
from ggmlc.runtime.limits import checked_tokens, require_within
from ggmlc.runtime.prompts import Prompts
from ggmlc.runtime.sampling import SamplingLoop, checked_sampling
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.errors import (
    ActivationOverflowError,
    DamagedArtifactError,
    GgmlcError,
    last_line,
    quoted,
    system_errors,
)
from ggmlc.support.units import byte_size
from ggmlc.targets import runnable_target
from ggmlc.targets.session import Emit, Encoder, Generator, Runner, Sampling, Speculation

if TYPE_CHECKING:
    from PIL.Image import Image

    from ggmlc.runtime.grammar import Constraint, Grammars
    from ggmlc.runtime.picture_prompts import PicturePrompts
    from ggmlc.runtime.pictures import Picture

DEFAULT_MAX_TOKENS = 4096
_USES = {
    Task.GENERATE: ("generates text", "Use `ggmlc run`, or `Model.generate` in Python."),
    Task.EMBED: ("embeds texts", "Use `ggmlc embed`, or `Model.embed` in Python."),
    Task.RANK: ("ranks texts", "Use `ggmlc rerank`, or `Model.rerank` in Python."),
}


@system_errors()
def load(
    path: str | PathLike[str],
    *,
    draft: str | PathLike[str] | None = None,
    prompt_lookup: bool = False,
    device: str | None = None,
) -> Model:
    """Check an artefact's files and load it. With `draft` or `prompt_lookup`, `generate` decodes speculatively.

    `device` is OpenVINO's name for one of several GPUs, such as GPU.1.
    """
    if draft and prompt_lookup:
        raise GgmlcError("--draft and --prompt-lookup are two ways to guess tokens.", "Choose one.")
    artifact = open_intact(Path(path))
    model = Model(artifact, Speculation(Path(draft) if draft else None) if draft or prompt_lookup else None, device)
    if draft:
        _require_same_vocabulary(open_intact(Path(draft)), artifact)
    return model


def open_artifact(path: Path) -> Artifact:
    recover(path)
    return Artifact.open(path)


def open_intact(path: Path) -> Artifact:
    artifact = open_artifact(path)
    artifact.require_intact()
    return artifact


def require_task(artifact: Artifact, task: str | None) -> None:
    """None stands for any task that this ggmlc has."""
    if (own := artifact.manifest.task) not in list(Task):
        raise GgmlcError(f"The artefact is for the task {quoted(own)}, which this ggmlc lacks.", "Upgrade ggmlc.")
    if task and own != task:
        what, how = _USES[Task(own)]
        raise GgmlcError(f"This artefact {what}.", how)


class Model:
    """Safe to share between threads: they take turns, and each starts from its own text."""

    def __init__(self, artifact: Artifact, speculation: Speculation | None = None, device: str | None = None) -> None:
        require_task(artifact, Task.GENERATE if speculation else None)
        self.artifact, self._manifest = artifact, artifact.manifest
        self.session = runnable_target(artifact.manifest.target).load(artifact)
        if device is not None:
            self.session.choose_device(device)
        self.notes = [*_memory_warning(artifact), *self.session.notes]  # what to tell the user
        if speculation:
            self.session.require_speculation(speculation)
        self._speculation = speculation
        self._lock = Lock()
        self._loop_on_runner: SamplingLoop | None = None
        try:
            self.tokenizer = Tokenizer(artifact.path)
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedArtifactError(f"The tokenizer does not load: {quoted(last_line(error), 200)}.") from error

    @system_errors()
    def logits(self, tokens: Iterable[int], *, steps: Sequence[int] | None = None) -> Array:
        """float32 [tokens, vocabulary], from an empty cache, at the artefact's best precision.

        `steps` gives how many tokens to feed at a time. Where the runtime gives no logits for a token, they are NaN.
        """
        require_task(self.artifact, Task.GENERATE)
        ids = checked_tokens(self._manifest, tokens)
        limits = self._manifest.limits
        require_within(self._manifest, len(ids), limits.context, "context")
        if steps and (sum(steps) != len(ids) or min(steps) < 1):
            raise GgmlcError(f"The steps do not add up to {len(ids)} tokens.", "Give positive counts that do.")
        logits = np.full((len(ids), self._manifest.model.vocabulary), np.nan, np.float32)
        with self._lock:
            runner, start = self._runner, 0
            if runner.prompt_then_singles:
                first = steps[0] if steps else 1
                require_within(self._manifest, first, limits.prompt, "prompt limit")
                steps = [first] + [1] * (len(ids) - first)
            if self._loop_on_runner:
                self._loop_on_runner.forget()
            runner.rewind(0)
            for count in steps or [len(ids)]:
                rows = runner.feed(ids[start : start + count])
                start += count
                logits[start - len(rows) : start] = rows
        return logits

    @system_errors()
    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        system: str | None = None,
        images: Iterable[Picture] | Picture | None = None,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        repeat_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        truncate: bool = False,
        raw: bool = False,
    ) -> Generation:
        """Answer a question, or messages in OpenAI's shapes. With `raw`, or no template, continue a text.

        `images` come before the question, or the last message. An earlier message may have `images` of its own.
        With `truncate`, a conversation that is too long loses its oldest turns.
        """
        require_task(self.artifact, Task.GENERATE)
        tokenizer, prompts = self.tokenizer, self._prompts
        sampling = checked_sampling(tokenizer.defaults, max_tokens, temperature, top_p, top_k, repeat_penalty, seed)
        demands = Demands.checked(tools, tool_choice, json_schema, stop, tokenizer.defaults.get("stop_strings", ()))
        pictures = prompts.read_pictures(images)
        if not (prompt or (isinstance(prompt, str) and (pictures or raw))):  # BOS alone can be continued
            raise GgmlcError("The prompt is empty.", "Give a text or a message.")
        if is_chat := not isinstance(prompt, str) or (tokenizer.has_chat_template and not raw):
            room = sampling.max_tokens if truncate else None
            messages = _messages(prompt, system)
            made = prompts.answering(messages, pictures, demands.tools, reasons=demands.schema is None, room=room)
        elif system or demands.tools:
            raise GgmlcError(
                "A system prompt and tools need a chat template, and this text is continued without one.",
                "Leave out --raw." if tokenizer.has_chat_template else "Compile the model with --chat-template.",
            )
        else:
            made = prompts.continuing(str(prompt), pictures)
        constraint = None if demands.schema is None else self._grammars.compile(demands.schema)
        most = min(sampling.max_tokens, self._manifest.limits.context - made.length)
        sampling = replace(sampling, max_tokens=most, stop_tokens=tokenizer.stop_tokens)
        before, spelt = () if is_chat else prompts.words(made), tokenizer.control_tokens(demands.markers(is_chat))
        return Generation(
            partial(self.produce, made.ids, sampling, pictures=made.pictures, constraint=constraint),
            lambda ids: demands.parts(tokenizer.stream(ids, before, spelt), made.text if is_chat else None),
            sampling,
            made.length,
            made.dropped,
        )

    def embed(self, texts: Iterable[str], *, truncate: bool = False) -> Array:
        """float32 [texts, width], of unit length. With `truncate`, a text that is too long loses its end."""
        require_task(self.artifact, Task.EMBED)
        return unit_vectors(self.pool(self.read(texts, None, truncate)))

    def rerank(self, query: str, texts: Iterable[str], *, truncate: bool = False) -> Array:
        """float32 [texts]: how well each answers the query. It is a logit, or from a decoder a probability."""
        require_task(self.artifact, Task.RANK)
        logits = self.pool(self.read(texts, query, truncate))[:, 0]
        return sigmoid(logits) if self._pooled.probability else logits

    @system_errors()
    def read(self, texts: Iterable[str], query: str | None, truncate: bool) -> list[list[int]]:
        """The tokens that `embed` or `rerank` gives the model, for ggmlc's own use."""
        whole = framed(self.tokenizer, self._pooled, checked_texts(texts), query)
        limit = self._manifest.limits.context
        if whole.texts and query is not None:
            require_within(
                self._manifest, whole.before + whole.after + 1, limit, "context", "The query, with its frame,"
            )
        sequences = whole.truncated(limit) if truncate else whole.texts
        for index, ids in enumerate(sequences):
            if not ids:
                raise GgmlcError(f"Text {index} is empty.", "Leave it out.")
            what = f"Text {index}" if query is None else f"Text {index}, with the query,"
            require_within(self._manifest, len(ids), limit, "context", what, "Shorten it, or ask for truncation")
        return sequences

    @system_errors()
    def pool(self, sequences: Sequence[Sequence[int]]) -> Array:
        """The graph's own result for each sequence, for ggmlc's own use."""
        if not sequences:
            return np.empty((0, self._pooled.width), np.float32)
        checked_tokens(self._manifest, map(max, sequences))
        with self._lock:
            results = self._encoder(sequences)
        if not np.isfinite(results).all():
            raise ActivationOverflowError
        return results

    def produce(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        emit: Emit,
        pictures: Sequence[Image] = (),
        constraint: Constraint | None = None,
    ) -> None:
        """`generate` without its checks or its thread, for ggmlc's own use."""
        with self._lock, system_errors():
            tokens = self.pictures.expanded(prompt, pictures) if self.pictures else prompt
            if constraint:  # GenAI's own grammars pass over keywords that they lack
                self._loop(tokens, sampling, emit, constraint)
            else:
                self._generator(tokens, sampling, emit)

    @system_errors()
    def prepare(self) -> None:
        """Load the model onto its device now, and not at the first request."""
        with self._lock:
            _ = self._generator if self._manifest.task == Task.GENERATE else self._encoder

    @cached_property
    def pictures(self) -> PicturePrompts | None:
        """For ggmlc's own use. None if the model reads no pictures."""
        if not (vision := self._manifest.vision):
            return None
        from ggmlc.runtime.picture_prompts import PicturePrompts  # it loads Pillow

        return PicturePrompts(vision, self.tokenizer, self.session.towers())

    def read_pictures(self, images: Iterable[Picture] | Picture) -> list[Image]:
        """At the size that the model takes, for ggmlc's own use."""
        return self._prompts.read_pictures(images)

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self._manifest, self.tokenizer, self.pictures)

    @cached_property
    def _grammars(self) -> Grammars:
        from ggmlc.runtime.grammar import Grammars

        return Grammars(self.artifact.path, self.tokenizer.stop_tokens)

    @property
    def _pooled(self) -> Pooled:
        if (pooled := self._manifest.pooled) is None:
            raise DamagedArtifactError("The manifest does not say how the model reads a text.")
        return pooled

    @cached_property
    def _encoder(self) -> Encoder:
        return self.session.encoder()

    @cached_property
    def _runner(self) -> Runner:
        return self.session.runner()

    @cached_property
    def _generator(self) -> Generator:
        return self.session.generator(self._speculation) or self._loop

    @cached_property
    def _loop(self) -> SamplingLoop:
        if fast := self.session.fast_runner():
            return SamplingLoop(fast)
        self._loop_on_runner = SamplingLoop(self._runner)
        return self._loop_on_runner


def _messages(prompt: str | Sequence[Mapping[str, Any]], system: str | None) -> object:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not system:
        return messages
    if any(isinstance(each, Mapping) and each.get("role") in ("system", "developer") for each in messages):
        raise GgmlcError("There is both `system` and a system message.", "Give only one of them.")
    return [{"role": "system", "content": system}, *messages]


def _memory_warning(artifact: Artifact) -> list[str]:
    available = psutil.virtual_memory().available
    if artifact.size <= available:
        return []
    return [f"The model needs {byte_size(artifact.size)} of memory and {byte_size(available)} is free: it may fail."]


def _require_same_vocabulary(draft: Artifact, main: Artifact) -> None:
    tokens = "openvino_detokenizer.bin"
    if draft.manifest.files.get(tokens) != main.manifest.files.get(tokens):
        raise GgmlcError("The draft has another vocabulary.", "Choose a smaller model of the same family.")
