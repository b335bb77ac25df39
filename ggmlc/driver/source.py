"""A model as the compiler reads it. Each part is read when it is first needed, so `inspect` can try each by itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path

import msgspec

from ggmlc.artifact.manifest import Limits, Model
from ggmlc.artifact.options import Options, spelled
from ggmlc.driver.bundles import with_bundle
from ggmlc.frontends.gguf.built_in_towers import has_tower
from ggmlc.frontends.gguf.dialects import ONLY_TEXT, standardized, without_keys
from ggmlc.frontends.gguf.known_vocabularies import mended
from ggmlc.frontends.gguf.locations import open_file
from ggmlc.frontends.gguf.metadata import MAX_SIZE, Metadata
from ggmlc.frontends.gguf.model_file import ModelFile, model_stem
from ggmlc.frontends.gguf.vocabulary import read_vocabulary
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.towers.tracer import Tower
from ggmlc.frontends.projectors import trace_tower, with_markers
from ggmlc.frontends.tracing import Traced, read_config, trace
from ggmlc.ir.program import Program, Task
from ggmlc.support.errors import GgmlcError
from ggmlc.targets import DEVICE_NAMES
from ggmlc.targets.base import Target
from ggmlc.tokenizer.chat_formats import named_template
from ggmlc.tokenizer.chat_template import read_template
from ggmlc.tokenizer.vocabulary import Vocabulary

type StrPath = str | PathLike[str]

_FOR_GENERATORS = {"prompt_limit", "prefill_chunk", "stateless", "chat_template", "share_weights"}
_HOW_TO_SEE = "The model has a vision projector, which was left out. For cpu, gpu and npu, --mmproj auto adds it."


@dataclass(frozen=True)
class SourceModel:
    file: ModelFile
    lora: ModelFile | None
    choose_limits: Callable[[Config], Limits]
    ignored_keys: str | None = None  # as `Options` has them
    chat_template: Path | None = None
    mmproj: ModelFile | None = None

    @classmethod
    def for_target(cls, file: ModelFile, target: Target, options: Options) -> SourceModel:
        own_adapter = file.bundle and file.bundle.adapter
        if own_adapter and options.lora:
            raise GgmlcError(f"{file.name} has an adapter of its own, and takes only one.", "Leave out --lora.")
        lora = open_file(adapter) if (adapter := options.lora or own_adapter) else None
        template = Path(options.chat_template) if options.chat_template else None
        mmproj = _open_projector(options.mmproj, file) if options.mmproj else None
        return cls(file, lora, partial(_limits, file, mmproj, target, options), options.ignore_key, template, mmproj)

    @cached_property
    def _standard(self) -> tuple[ModelFile, list[str]]:
        return standardized(without_keys(self.file, self.ignored_keys.split(",")) if self.ignored_keys else self.file)

    @cached_property
    def _tokenizer_keys(self) -> tuple[Metadata, list[str]]:
        return mended(self._standard[0].metadata)

    @cached_property
    def config(self) -> Config:
        return read_config(self._standard[0])

    @cached_property
    def limits(self) -> Limits:
        return self.choose_limits(self.config)

    @cached_property
    def _tower(self) -> Tower | None:
        """A picture may take half of a prompt."""
        return trace_tower(self.mmproj, self.config, self.limits.prompt // 2) if self.mmproj else None

    @cached_property
    def traced(self) -> Traced:
        return trace(self._standard[0], self.config, self.limits.context, self.lora, self._tower)

    @cached_property
    def saved_vocabulary(self) -> Vocabulary:
        return with_markers(self.vocabulary, self._tower) if self._tower else self.vocabulary

    @cached_property
    def vocabulary(self) -> Vocabulary:
        own = read_vocabulary(self._tokenizer_keys[0])
        if self._reads_whole_texts:
            return replace(own, chat_template=None, text_limit=self.limits.context)
        template = read_template(self.chat_template) if self.chat_template else own.chat_template
        own = replace(own, chat_template=template and (named_template(template) or template))
        return with_bundle(own, self.file.bundle) if self.file.bundle else own

    @property
    def _reads_whole_texts(self) -> bool:
        """`inspect` also shows the vocabulary of a file whose model is refused."""
        try:
            return self.config.task is not Task.GENERATE
        except GgmlcError:
            return False

    @property
    def notes(self) -> list[str]:
        """What the user should know about how the file was read."""
        notes = [*self._standard[1], *self._tokenizer_keys[1], *self.traced.notes]
        if self.mmproj:
            return [note for note in notes if note != ONLY_TEXT]
        return notes + [_HOW_TO_SEE] * bool(self.file.projector or has_tower(self.file))

    @property
    def program(self) -> Program:
        return self.traced.program

    @property
    def name(self) -> str:
        return self.file.metadata.text("general.name", model_stem(self.file.label))[:200]

    @property
    def size(self) -> int:
        return self.file.size + (self.mmproj.size if self.mmproj and self.mmproj.paths != self.file.paths else 0)

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self._standard[0].tensors.values())

    @property
    def embedding_rows(self) -> int:
        return self._standard[0].tensors["token_embd.weight"].shape[0]

    def describe(self) -> Model:
        config = self.config
        return Model(
            self.name, config.architecture, self.parameters, self.vocabulary.size, config.layers, config.trained_context
        )


def _open_projector(name: str, model: ModelFile) -> ModelFile:
    if name.lower() != "auto":
        return open_file(name)
    if has_tower(model):
        return model
    if not model.projector:
        raise GgmlcError(
            f"No projector was found for {model.name}. `auto` looks only on the hub and in Ollama's store.",
            "Name the file, as in --mmproj mmproj-F16.gguf or --mmproj hf://owner/repo/mmproj-F16.gguf.",
        )
    return open_file(model.projector)


def _limits(file: ModelFile, mmproj: ModelFile | None, target: Target, options: Options, config: Config) -> Limits:
    trained_context = config.trained_context
    if options.context and options.context > trained_context:
        raise GgmlcError(
            f"{file.name} was trained on {trained_context:,} tokens, and would answer badly past them.",
            f"Give a --context of at most {trained_context}.",
        )
    if file.bundle and file.bundle.context and not options.context and target.name in DEVICE_NAMES:
        options = msgspec.structs.replace(options, context=min(file.bundle.context, trained_context))
    if mmproj and "prefill_chunk" in target.accepts and trace_tower(mmproj, config, 1).vision.two_way:
        if options.prefill_chunk:
            raise GgmlcError(
                "This model reads each picture whole, so a prompt has no chunks.", "Leave out --prefill-chunk."
            )
        options = msgspec.structs.replace(options, prefill_chunk=MAX_SIZE)
    if config.task is Task.GENERATE:
        return target.limits(options, trained_context)
    for name in sorted(options.chosen().keys() & _FOR_GENERATORS):
        raise GgmlcError(f"{spelled(name)} does not apply to a model that embeds or ranks.", "Leave it out.")
    return target.whole_text_limits(options, trained_context)
