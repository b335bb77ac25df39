"""What the driver does differently for each task that a program can have."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Pooled
from ggmlc.driver.source import SourceModel
from ggmlc.driver.user_text import UserText
from ggmlc.driver.vision_configs import model_settings, preprocessor_settings
from ggmlc.ir import ops
from ggmlc.ir.program import Task
from ggmlc.support.errors import DamagedModelError, GgmlcError, UnsupportedModelError
from ggmlc.support.json_files import write_json
from ggmlc.targets.base import Progress
from ggmlc.tokenizer.vocabulary import DOCUMENT_FIELD, QUERY_FIELD

if TYPE_CHECKING:
    from ggmlc.driver.verify.outcome import Outcome

_CONFIG = "config.json"


class Evidence(NamedTuple):
    """What an artefact is verified against."""

    source: SourceModel
    origin: SourceModel | None  # what was compiled. It is `source`, unless that is a more precise file of the model.
    text: UserText | None


class TaskSteps(Protocol):
    def check(self, source: SourceModel) -> None:
        """Refuse a file whose program and vocabulary do not fit together."""

    def pooled(self, source: SourceModel) -> Pooled | None:
        """For the manifest."""

    def save_config(self, source: SourceModel, folder: Path) -> None:
        """Write the configuration files that runtimes need beside the graphs and the tokenizer."""

    def verify(self, artifact: Artifact, device: str | None, evidence: Evidence, progress: Progress) -> Outcome:
        """Run the artefact, and compare its results with the source's."""


class _Generate:
    def check(self, source: SourceModel) -> None:
        _require_embedded(source, fits=operator.eq)
        if (vision := source.program.vision) and source.saved_vocabulary and vision.most_tokens >= source.limits.prompt:
            raise GgmlcError(
                f"A picture takes {vision.most_tokens:,} tokens, and a prompt may have only {source.limits.prompt:,}.",
                "Give a larger --context or --prompt-limit.",
            )

    def pooled(self, source: SourceModel) -> None:
        return None

    def save_config(self, source: SourceModel, folder: Path) -> None:
        config = _config(source, "ForCausalLM")
        if attention := next((node for node in source.program.nodes if isinstance(node, ops.Attention)), None):
            config |= {"num_attention_heads": attention.size(1), "num_key_value_heads": attention.keys.size(1)}
        if vision := source.program.vision:
            config |= model_settings(vision)
            for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
                write_json(folder / name, preprocessor_settings(vision))
        write_json(folder / _CONFIG, config)

    def verify(self, artifact: Artifact, device: str | None, evidence: Evidence, progress: Progress) -> Outcome:
        from ggmlc.driver.verify.trial import verify_generation  # it loads the runtime, which compiling does not need

        return verify_generation(artifact, device, evidence, progress)


class _Pool:
    """Embedding and ranking."""

    def check(self, source: SourceModel) -> None:
        _require_embedded(source, fits=operator.ge)
        template = self.pooled(source).template
        if template and not 0 <= template.find(QUERY_FIELD) < template.find(DOCUMENT_FIELD):
            raise UnsupportedModelError(
                f"The model's template for ranking does not have a {QUERY_FIELD} and then a {DOCUMENT_FIELD}."
            )

    def pooled(self, source: SourceModel) -> Pooled:
        words, ranks = source.vocabulary, source.program.task is Task.RANK
        template, probability = words.rank_template if ranks else None, ranks and source.config.causal
        width = source.program.main.result.width
        return Pooled(width, words.opening, words.separators, words.closing, template, probability)

    def save_config(self, source: SourceModel, folder: Path) -> None:
        config = _config(source, "ForSequenceClassification" if source.program.task is Task.RANK else "Model")
        # Only for this type does GenAI leave the joining of a query and a text to its caller.
        write_json(folder / _CONFIG, config | ({"model_type": "qwen3"} if self.pooled(source).template else {}))

    def verify(self, artifact: Artifact, device: str | None, evidence: Evidence, progress: Progress) -> Outcome:
        from ggmlc.driver.verify.pooled_trial import verify_pooling

        return verify_pooling(artifact, device, evidence, progress)


def _require_embedded(source: SourceModel, fits: Callable[[int, int], bool]) -> None:
    if not fits(rows := source.embedding_rows, tokens := source.vocabulary.size):
        raise DamagedModelError(f"{source.file.name} has {tokens:,} tokens, but embeddings for {rows:,}.")


def _config(source: SourceModel, kind: str) -> dict[str, object]:
    return {
        # Model Server recognises the task by the ending of this name.
        "architectures": [source.config.architecture.title().replace("-", "") + kind],
        "model_type": source.config.architecture,
        "vocab_size": source.vocabulary.size,
        "hidden_size": source.config.width,
        "num_hidden_layers": source.config.layers,
        "max_position_embeddings": source.limits.context,
    }


_STEPS: dict[Task, TaskSteps] = {Task.GENERATE: _Generate(), Task.EMBED: _Pool(), Task.RANK: _Pool()}


def task_of(source: SourceModel) -> TaskSteps:
    return _STEPS[source.program.task]
