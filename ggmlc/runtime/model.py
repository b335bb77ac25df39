"""A loaded artefact of any target."""

import math
import operator
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from threading import Lock

import numpy as np
import psutil

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.staging import recover
from ggmlc.ir.node import Array
from ggmlc.ir.program import Task
from ggmlc.runtime.generation import Generation, SamplingLoop
from ggmlc.runtime.template_trial import template_fault
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, last_line, quoted, system_errors
from ggmlc.support.units import byte_size
from ggmlc.targets import get_target
from ggmlc.targets.session import Emit, Generator, Runner, Sampling, Speculation
from ggmlc.tokenizer.chat_template import TEMPLATE_ADVICE

DEFAULT_MAX_TOKENS = 4096
_LEAST_TEMPERATURE = 1e-6  # below it only the likeliest token has a chance, and dividing by it overflows


@system_errors()
def load(
    path: str | PathLike[str], *, draft: str | PathLike[str] | None = None, prompt_lookup: bool = False
) -> "Model":
    """Check an artefact's files and load it. With `draft` or `prompt_lookup`, `generate` decodes speculatively."""
    if draft and prompt_lookup:
        raise GgmlcError("--draft and --prompt-lookup are two ways to guess tokens.", "Choose one.")
    artifact = open_intact(Path(path))
    model = Model(artifact, Speculation(Path(draft) if draft else None) if draft or prompt_lookup else None)
    if draft:
        _require_same_vocabulary(open_intact(Path(draft)), artifact)
    return model


def open_intact(path: Path) -> Artifact:
    recover(path)
    artifact = Artifact.open(path)
    artifact.require_intact()
    return artifact


class Model:
    """Safe to share between threads: they take turns, and each starts from its own text."""

    def __init__(self, artifact: Artifact, speculation: Speculation | None = None) -> None:
        if (task := artifact.manifest.task) != Task.GENERATE:
            raise GgmlcError(f"The artefact is for the task {quoted(task)}, which this ggmlc lacks.", "Upgrade ggmlc.")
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
        prompt: str | Sequence[dict[str, str]],
        *,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
        raw: bool = False,
    ) -> Generation:
        """Answer a question, or messages of `role` and `content`. With `raw`, or no template, continue a text."""
        if max_tokens < 1:
            raise GgmlcError(f"--max-tokens is {max_tokens}.", "Give at least 1.")
        if not 0 <= temperature < math.inf:
            raise GgmlcError(f"--temperature is {temperature}.", "Give 0, or a positive number such as 0.7.")
        if temperature < _LEAST_TEMPERATURE:
            temperature = 0.0
        if not prompt and not raw:  # a model that takes BOS can continue an empty text
            raise GgmlcError("The prompt is empty.", "Give a text or a message.")
        if isinstance(prompt, str) and (raw or not self.tokenizer.has_chat_template):
            ids = before = self._checked(self.tokenizer.encode(prompt))
        else:
            if fault := self._template_fault:
                raise GgmlcError(f"The chat template does not run. {fault}", TEMPLATE_ADVICE)
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids, before = self._checked(self.tokenizer.encode_chat(messages)), []
        limits = self.artifact.manifest.limits
        self._require_within(len(ids), min(limits.prompt, limits.context - 1), "prompt limit")
        seed = secrets.randbits(32) if seed is None else seed % (1 << 32)
        sampling = Sampling(
            int(min(max_tokens, limits.context - len(ids))), float(temperature), int(seed), self.tokenizer.stop_tokens
        )
        return Generation(partial(self.produce, ids, sampling), partial(self.tokenizer.stream, after=before), sampling)

    def produce(self, prompt: Sequence[int], sampling: Sampling, emit: Emit) -> None:
        """`generate` without its checks or its thread, for ggmlc's own use."""
        with self._lock, system_errors():
            self._generator(prompt, sampling, emit)

    @cached_property
    def _template_fault(self) -> str | None:
        return None if self.artifact.manifest.template_runs else template_fault(self.artifact.path)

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

    def _require_within(self, count: int, limit: int, what: str) -> None:
        if count <= limit:
            return
        limits, next_step = self.artifact.manifest.limits, "Shorten it."
        if limit == limits.prompt < limits.context:
            next_step = "Shorten it, or compile the model with a larger --prompt-limit."
        elif limits.context < self.artifact.manifest.model.trained_context:
            next_step = "Shorten it, or compile the model with a larger --context."
        raise GgmlcError(f"The text has {count:,} tokens, and the artefact's {what} is {limit:,}.", next_step)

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
