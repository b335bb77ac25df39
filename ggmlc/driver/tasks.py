"""What the driver does differently for each task that a program can have."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ggmlc.artifact.folder import Artifact
from ggmlc.driver.source import SourceModel
from ggmlc.driver.user_text import UserText
from ggmlc.ir import ops
from ggmlc.ir.program import Task
from ggmlc.support.errors import DamagedModelError
from ggmlc.targets.base import Progress

if TYPE_CHECKING:
    from ggmlc.driver.verify.trial import Outcome


class Evidence(NamedTuple):
    """What an artefact is verified against."""

    source: SourceModel
    origin: SourceModel | None  # what was compiled. It is `source`, unless that is a more precise file of the model.
    text: UserText | None


class TaskSteps(Protocol):
    def check(self, source: SourceModel) -> None:
        """Refuse a file whose program and vocabulary do not fit together."""

    def save_config(self, source: SourceModel, folder: Path) -> None:
        """Write the configuration files that runtimes need beside the graphs and the tokenizer."""

    def verify(self, artifact: Artifact, evidence: Evidence, progress: Progress) -> "Outcome":
        """Run the artefact, and compare its results with the source's."""


class _Generate:
    def check(self, source: SourceModel) -> None:
        rows, tokens = source.program.main.result.width, source.vocabulary.size
        if rows != tokens:
            raise DamagedModelError(f"{source.file.name} has {tokens:,} tokens, but embeddings for {rows:,}.")

    def save_config(self, source: SourceModel, folder: Path) -> None:
        config = {
            # Model Server recognises a text generator by the ending of this name.
            "architectures": [source.config.architecture.title().replace("-", "") + "ForCausalLM"],
            "model_type": source.config.architecture,
            "vocab_size": source.vocabulary.size,
            "hidden_size": source.config.width,
            "num_hidden_layers": source.config.layers,
            "max_position_embeddings": source.limits.context,
        }
        if attention := next((node for node in source.program.nodes if isinstance(node, ops.Attention)), None):
            config |= {"num_attention_heads": attention.size(1), "num_key_value_heads": attention.keys.size(1)}
        (folder / "config.json").write_bytes(json.dumps(config, indent=2).encode() + b"\n")

    def verify(self, artifact: Artifact, evidence: Evidence, progress: Progress) -> "Outcome":
        from ggmlc.driver.verify.trial import verify_generation  # it loads the runtime, which compiling does not need

        return verify_generation(artifact, evidence, progress)


_STEPS: dict[Task, TaskSteps] = {Task.GENERATE: _Generate()}


def task_of(source: SourceModel) -> TaskSteps:
    return _STEPS[source.program.task]
