"""A model as the compiler takes it in: its files, its graph and its vocabulary, checked against each other."""

import math
from dataclasses import dataclass

from ggmlc.artifact.manifest import Limits, Model
from ggmlc.artifact.options import Options
from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.frontends.gguf.vocabulary import read_vocabulary
from ggmlc.frontends.models.blocks.rotary import longrope_note
from ggmlc.frontends.models.config import Config, read_config
from ggmlc.frontends.models.decoder import trace
from ggmlc.ir.graph import LOGITS, Graph
from ggmlc.support.errors import DamagedModelError, GgmlcError
from ggmlc.targets.base import Target
from ggmlc.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class SourceModel:
    file: ModelFile
    lora: ModelFile | None
    config: Config
    limits: Limits
    graph: Graph
    vocabulary: Vocabulary

    @classmethod
    def read(cls, file: ModelFile, lora: ModelFile | None, target: Target, options: Options) -> "SourceModel":
        config = read_config(file)
        require_trained_for(file, config, options.context)
        limits = target.limits(options, config.trained_context)
        graph, vocabulary = trace(file, limits.context, lora), read_vocabulary(file.metadata)
        require_token_count(file, graph, vocabulary)
        return cls(file, lora, config, limits, graph, vocabulary)

    @property
    def notes(self) -> list[str]:
        """What the user should know about how the file was read."""
        return [note for note in [longrope_note(self.config, self.file.tensors, self.limits.context)] if note]

    def describe(self) -> Model:
        config = self.config
        return Model(
            model_name(self.file),
            config.name,
            parameter_count(self.file),
            self.vocabulary.size,
            len(config.layers),
            config.trained_context,
        )


def require_trained_for(file: ModelFile, config: Config, context: int | None) -> None:
    if context and context > config.trained_context:
        raise GgmlcError(
            f"{file.name} was trained on {config.trained_context:,} tokens, and would answer badly past them.",
            f"Give a --context of at most {config.trained_context}.",
        )


def require_token_count(file: ModelFile, graph: Graph, vocabulary: Vocabulary) -> None:
    if (rows := graph.outputs[LOGITS].width) != vocabulary.size:
        raise DamagedModelError(f"{file.name} has {vocabulary.size:,} tokens, but embeddings for {rows:,}.")


def model_name(file: ModelFile) -> str:
    return file.metadata.text("general.name", file.paths[0].stem)[:200]


def parameter_count(file: ModelFile) -> int:
    return sum(math.prod(tensor.shape) for tensor in file.tensors.values())
