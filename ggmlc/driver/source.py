"""A model as the compiler reads it. Each part is read when it is first needed, so `inspect` can try each by itself."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from ggmlc.artifact.manifest import Limits, Model
from ggmlc.artifact.options import Options
from ggmlc.frontends.gguf.hub import local_path
from ggmlc.frontends.gguf.model_file import ModelFile, open_model
from ggmlc.frontends.gguf.vocabulary import read_vocabulary
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.tracing import Traced, read_config, trace
from ggmlc.ir.program import Program
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.base import Target
from ggmlc.tokenizer.chat_template import read_template
from ggmlc.tokenizer.vocabulary import Vocabulary

StrPath: TypeAlias = str | PathLike[str]


def open_file(model: StrPath) -> ModelFile:
    return open_model(local_path(model))


@dataclass(frozen=True)
class SourceModel:
    file: ModelFile
    lora: ModelFile | None
    choose_limits: Callable[[int], Limits]  # given the length that the model was trained on
    chat_template: Path | None = None

    @classmethod
    def for_target(cls, file: ModelFile, target: Target, options: Options) -> "SourceModel":
        lora = open_file(options.lora) if options.lora else None
        template = Path(options.chat_template) if options.chat_template else None
        return cls(file, lora, partial(_limits, file, target, options), template)

    @cached_property
    def config(self) -> Config:
        return read_config(self.file)

    @cached_property
    def limits(self) -> Limits:
        return self.choose_limits(self.config.trained_context)

    @cached_property
    def traced(self) -> Traced:
        return trace(self.file, self.config, self.limits.context, self.lora)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        own = read_vocabulary(self.file.metadata)
        return replace(own, chat_template=read_template(self.chat_template)) if self.chat_template else own

    @property
    def program(self) -> Program:
        return self.traced.program

    @property
    def name(self) -> str:
        return self.file.metadata.text("general.name", self.file.paths[0].stem)[:200]

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.file.tensors.values())

    def describe(self) -> Model:
        config = self.config
        return Model(
            self.name, config.architecture, self.parameters, self.vocabulary.size, config.layers, config.trained_context
        )


def _limits(file: ModelFile, target: Target, options: Options, trained_context: int) -> Limits:
    if options.context and options.context > trained_context:
        raise GgmlcError(
            f"{file.name} was trained on {trained_context:,} tokens, and would answer badly past them.",
            f"Give a --context of at most {trained_context}.",
        )
    return target.limits(options, trained_context)
