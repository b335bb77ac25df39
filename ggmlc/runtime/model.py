"""A loaded artefact of any target."""

import math
import operator
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Pooled
from ggmlc.artifact.staging import recover
from ggmlc.ir.node import Array
from ggmlc.ir.ops.arithmetic import sigmoid
from ggmlc.ir.program import Task
from ggmlc.runtime.framing import checked_texts, framed, unit_vectors
from ggmlc.runtime.generation import Generation, SamplingLoop
from ggmlc.runtime.template_trial import template_fault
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
from ggmlc.targets import get_target
from ggmlc.targets.session import Emit, Encoder, Generator, Runner, Sampling, Speculation
from ggmlc.tokenizer.chat_template import TEMPLATE_ADVICE

if TYPE_CHECKING:
    from PIL.Image import Image

    from ggmlc.runtime.picture_prompts import PicturePrompts
    from ggmlc.runtime.pictures import Picture

DEFAULT_MAX_TOKENS = 4096
_LEAST_TEMPERATURE = 1e-6  # below it only the likeliest token has a chance, and dividing by it overflows
_USES = {
    Task.GENERATE: ("generates text", "Use `ggmlc run`, or `Model.generate` in Python."),
    Task.EMBED: ("embeds texts", "Use `ggmlc embed`, or `Model.embed` in Python."),
    Task.RANK: ("ranks texts", "Use `ggmlc rerank`, or `Model.rerank` in Python."),
}


@system_errors()
def load(path: str | PathLike[str], *, draft: str | PathLike[str] | None = None, prompt_lookup: bool = False) -> Model:
    """Check an artefact's files and load it. With `draft` or `prompt_lookup`, `generate` decodes speculatively."""
    if draft and prompt_lookup:
        raise GgmlcError("--draft and --prompt-lookup are two ways to guess tokens.", "Choose one.")
    artifact = open_intact(Path(path))
    model = Model(artifact, Speculation(Path(draft) if draft else None) if draft or prompt_lookup else None)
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

    def __init__(self, artifact: Artifact, speculation: Speculation | None = None) -> None:
        require_task(artifact, Task.GENERATE if speculation else None)
        self.artifact = artifact
        self.session = get_target(artifact.manifest.target).load(artifact)
        self.notes = [*_memory_warning(artifact), *self.session.notes]  # what to tell the user
        if speculation:
            self.session.require_speculation(speculation)
        self._speculation = speculation
        self._lock = Lock()
        self._loop: SamplingLoop | None = None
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
        ids = self._checked(tokens)
        limits = self.artifact.manifest.limits
        self._require_within(len(ids), limits.context, "context")
        if steps and (sum(steps) != len(ids) or min(steps) < 1):
            raise GgmlcError(f"The steps do not add up to {len(ids)} tokens.", "Give positive counts that do.")
        logits = np.full((len(ids), self.artifact.manifest.model.vocabulary), np.nan, np.float32)
        with self._lock:
            runner, start = self._runner, 0
            if runner.prompt_then_singles:
                first = steps[0] if steps else 1
                self._require_within(first, limits.prompt, "prompt limit")
                steps = [first] + [1] * (len(ids) - first)
            if self._loop:
                self._loop.forget()
            runner.rewind(0)
            for count in steps or [len(ids)]:
                rows = runner.feed(ids[start : start + count])
                start += count
                logits[start - len(rows) : start] = rows
        return logits

    def generate(
        self,
        prompt: str | Sequence[dict[str, Any]],
        *,
        images: Iterable[Picture] | Picture | None = None,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
        raw: bool = False,
    ) -> Generation:
        """Answer a question, or messages of `role` and `content`. With `raw`, or no template, continue a text.

        `images` come before the question, or the last message. An earlier message may have `images` of its own.
        """
        require_task(self.artifact, Task.GENERATE)
        if max_tokens < 1:
            raise GgmlcError(f"--max-tokens is {max_tokens}.", "Give at least 1.")
        if not 0 <= temperature < math.inf:
            raise GgmlcError(f"--temperature is {temperature}.", "Give 0, or a positive number such as 0.7.")
        if temperature < _LEAST_TEMPERATURE:
            temperature = 0.0
        pictures = self.read_pictures(() if images is None else images)
        if not (prompt or pictures or raw):  # a model that takes BOS can continue an empty text
            raise GgmlcError("The prompt is empty.", "Give a text or a message.")
        if continues := isinstance(prompt, str) and (raw or not self.tokenizer.has_chat_template):
            text = self.pictures.marked(str(prompt), len(pictures)) if self.pictures else str(prompt)
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text, pictures = self._chat_prompt(messages, pictures)
        ids = self.tokenizer.encode(self.pictures.framed(text) if self.pictures else text, whole=continues)
        words = self._checked(token for token in ids if not (self.pictures and token == self.pictures.marker))
        limits, before = self.artifact.manifest.limits, words if continues else []
        length = self.pictures.length(ids, pictures) if self.pictures else len(ids)
        what = "The text, with its pictures," if pictures else "The text"
        self._require_within(length, min(limits.prompt, limits.context - 1), "prompt limit", what)
        seed = secrets.randbits(32) if seed is None else seed % (1 << 32)
        sampling = Sampling(
            int(min(max_tokens, limits.context - length)), float(temperature), int(seed), self.tokenizer.stop_tokens
        )
        return Generation(
            partial(self.produce, ids, sampling, pictures=pictures),
            partial(self.tokenizer.stream, after=before),
            sampling,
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
        limit = self.artifact.manifest.limits.context
        if whole.texts and query is not None:
            self._require_within(whole.before + whole.after + 1, limit, "context", "The query, with its frame,")
        sequences = whole.truncated(limit) if truncate else whole.texts
        for index, ids in enumerate(sequences):
            if not ids:
                raise GgmlcError(f"Text {index} is empty.", "Leave it out.")
            what = f"Text {index}" if query is None else f"Text {index}, with the query,"
            self._require_within(len(ids), limit, "context", what, "Shorten it, or ask for truncation")
        return sequences

    @system_errors()
    def pool(self, sequences: Sequence[Sequence[int]]) -> Array:
        """The graph's own result for each sequence, for ggmlc's own use."""
        if not sequences:
            return np.empty((0, self._pooled.width), np.float32)
        self._checked(map(max, sequences))
        with self._lock:
            results = self._encoder(sequences)
        if not np.isfinite(results).all():
            raise ActivationOverflowError
        return results

    def produce(self, prompt: Sequence[int], sampling: Sampling, emit: Emit, pictures: Sequence[Image] = ()) -> None:
        """`generate` without its checks or its thread, for ggmlc's own use."""
        with self._lock, system_errors():
            self._generator(self.pictures.expanded(prompt, pictures) if self.pictures else prompt, sampling, emit)

    @cached_property
    def pictures(self) -> PicturePrompts | None:
        """For ggmlc's own use. None if the model reads no pictures."""
        if not (vision := self.artifact.manifest.vision):
            return None
        from ggmlc.runtime.picture_prompts import PicturePrompts  # it loads Pillow

        return PicturePrompts(vision, self.tokenizer, self.session.towers())

    def read_pictures(self, images: Iterable[Picture] | Picture) -> list[Image]:
        """At the size that the model takes, for ggmlc's own use."""
        if isinstance(images, list | tuple) and not images:
            return []
        if not self.pictures:
            raise GgmlcError("This artefact reads no pictures.", "Compile the model with --mmproj and its projector.")
        return self.pictures.read(images)

    def _chat_prompt(self, messages: Sequence[dict[str, Any]], last: list[Image]) -> tuple[str, list[Image]]:
        """The text, with a marker for each picture, and the pictures of all the messages."""
        if fault := self._template_fault:
            raise GgmlcError(f"The chat template does not run. {fault}", TEMPLATE_ADVICE)
        marked, pictures = list(messages), []
        for index, message in enumerate(marked):
            if isinstance(message, dict) and isinstance(content := message.get("content"), str):  # the rest is refused
                own = self.read_pictures(message.get("images") or ()) + last * (index == len(marked) - 1)
                content = self.pictures.marked(content, len(own)) if self.pictures else content
                marked[index] = {key: value for key, value in message.items() if key != "images"} | {"content": content}
                pictures += own
        return self.tokenizer.chat_prompt(marked), pictures

    @cached_property
    def _template_fault(self) -> str | None:
        return None if self.artifact.manifest.template_runs else template_fault(self.artifact.path)

    @property
    def _pooled(self) -> Pooled:
        if (pooled := self.artifact.manifest.pooled) is None:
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
        if native := self.session.generator(self._speculation):
            return native
        if fast := self.session.fast_runner():
            return SamplingLoop(fast)
        self._loop = SamplingLoop(self._runner)
        return self._loop

    def _require_within(
        self, count: int, limit: int, name: str, what: str = "The text", remedy: str = "Shorten it"
    ) -> None:
        if count <= limit:
            return
        limits = self.artifact.manifest.limits
        if limit == limits.prompt < limits.context:
            remedy += ", or compile the model with a larger --prompt-limit"
        elif limits.context < self.artifact.manifest.model.trained_context:
            remedy += ", or compile the model with a larger --context"
        raise GgmlcError(f"{what} has {count:,} tokens, and the artefact's {name} is {limit:,}.", f"{remedy}.")

    def _checked(self, tokens: Iterable[int]) -> list[int]:
        """Runtimes read past their tables, or return zeros, for an id that is out of range."""
        ids, size = list(map(operator.index, tokens)), self.artifact.manifest.model.vocabulary
        if not ids:
            raise GgmlcError("The prompt is empty.", "Give at least one token.")
        if strays := [token for token in ids if not 0 <= token < size]:
            raise GgmlcError(f"There is no token {strays[0]}.", f"Give ids from 0 to {size - 1}.")
        return ids


def _memory_warning(artifact: Artifact) -> list[str]:
    available = psutil.virtual_memory().available
    if artifact.size <= available:
        return []
    return [f"The model needs {byte_size(artifact.size)} of memory and {byte_size(available)} is free: it may fail."]


def _require_same_vocabulary(draft: Artifact, main: Artifact) -> None:
    tokens = "openvino_detokenizer.bin"
    if draft.manifest.files.get(tokens) != main.manifest.files.get(tokens):
        raise GgmlcError("The draft has another vocabulary.", "Choose a smaller model of the same family.")
