"""What a GGUF file or an artefact holds, and what a target would make of it. No weight is read."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Manifest
from ggmlc.artifact.options import WEIGHT_MODES, Options, WeightMode
from ggmlc.driver.planning import Planner
from ggmlc.driver.source import SourceModel, StrPath
from ggmlc.driver.tasks import task_of
from ggmlc.frontends.gguf.locations import open_file
from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Result
from ggmlc.ir.program import Program
from ggmlc.ir.state import KVCache, RecurrentState, State
from ggmlc.ir.vision import Vision
from ggmlc.support.choices import choose
from ggmlc.support.errors import DamagedModelError, GgmlcError, system_errors
from ggmlc.targets import DEVICE_NAMES, get_target
from ggmlc.targets.base import Target
from ggmlc.targets.estimate import Estimate
from ggmlc.tokenizer.vocabulary import Vocabulary
from ggmlc.weights.loss import LossyWeight

_CACHE_ELEMENT_SIZE = 2
_KEPT_WITHIN = 1.2  # times a tensor's size in the file, which allows for unpacking its scales


class TypeShare(Struct):
    type: str
    tensors: int
    size: int
    share: float


class Tensor(Struct):
    name: str
    type: str
    shape: tuple[int, ...]
    size: int


class TokenizerReport(Struct):
    kind: str
    tokens: int
    stop_tokens: tuple[int, ...]
    has_chat_template: bool


class Memory(Struct):
    """In bytes, with the cache in float16."""

    weights: int
    cache_per_token: int
    recurrent_state: int


class OpSupport(Struct):
    op: str
    nodes: int
    support: str
    how: str
    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    conditions: list[str]


class WeightSupport(Struct):
    type: str
    treatment: str
    form: str


class ModeReport(Struct):
    """What one value of `--weights` gives. Sizes are in bytes."""

    weights: str
    exact: bool
    size: int
    memory: int  # the weights, and the KV cache for the target's context
    estimated_token_ms: dict[str, float]  # by platform, where the target has a table of costs


class TargetReport(Struct):
    name: str
    context: int
    ops: list[OpSupport]
    weights: list[WeightSupport]
    size: int | None  # None if the model cannot be compiled for it
    modes: list[ModeReport]


class FileReport(Struct, tag="gguf", tag_field="kind"):
    name: str
    architecture: str
    task: str | None
    vision: Vision | None
    gguf_version: int
    parts: int
    size: int
    parameters: int
    layers: int | None
    trained_context: int | None
    types: list[TypeShare]
    tokenizer: TokenizerReport | None
    memory: Memory | None
    target: TargetReport | None
    blockers: list[str]  # why it cannot be compiled
    notes: list[str]
    tensors: list[Tensor] | None


class ArtifactReport(Struct, tag="artifact", tag_field="kind"):
    manifest: Manifest | None  # None for a bundle that another tool made
    size: int
    contents: dict[str, Any]  # what the target reads from its own files
    estimates: list[Estimate]  # of its speed, by the vendor's compiler


@system_errors()
def inspect(
    path: StrPath, *, tensors: bool = False, target: str | None = None, **options: Any
) -> FileReport | ArtifactReport:
    """Describe a GGUF file or an artefact. If a valid file cannot be compiled, the report says why.

    `options` are `context`, `weights`, `group_size`, `mmproj` and `ignore_key`.
    """
    chosen = get_target(choose(target, DEVICE_NAMES, "target")) if target else None
    parsed, location = Options.of_call("inspect", options), Path(path)
    if location.is_dir() or location.suffix == ".mindir":
        if chosen or tensors or parsed.chosen():
            raise GgmlcError(
                "--target, --tensors and the options of `compile` apply to a GGUF file.",
                "Leave them out for an artefact.",
            )
        return _inspect_artifact(location)
    return _inspect_file(open_file(path), tensors, chosen, parsed)


def _inspect_artifact(path: Path) -> ArtifactReport:
    if path.is_file():
        return ArtifactReport(None, path.stat().st_size, get_target("ascend").describe(path), [])
    artifact = Artifact.open(path)
    if artifact.manifest.target not in ("ascend", "npu"):  # the others have nothing to add, and may need an extra
        return ArtifactReport(artifact.manifest, artifact.size, {}, [])
    target = get_target(artifact.manifest.target)
    return ArtifactReport(artifact.manifest, artifact.size, target.describe(path), target.estimates(artifact))


class _Attempts:
    """Runs steps that may refuse a valid file, and collects their reasons."""

    def __init__(self) -> None:
        self.blockers: list[str] = []

    def __call__[T](self, step: Callable[[], T]) -> T | None:
        try:
            return step()
        except DamagedModelError:
            raise
        except GgmlcError as error:
            self.blockers.append(str(error))
            return None


def _inspect_file(file: ModelFile, list_tensors: bool, target: Target | None, options: Options) -> FileReport:
    attempt, planned_for = _Attempts(), target or get_target("cpu")
    if options.mmproj and "mmproj" not in planned_for.accepts:
        raise GgmlcError(f"--mmproj does not apply to {planned_for.name}.", "Leave it out.")
    source = SourceModel.for_target(file, planned_for, options)
    config = attempt(lambda: source.config)
    limits = config and source.limits  # a context that is too long is the caller's error, and no fault of the file
    traced = limits and attempt(lambda: source.traced)
    vocabulary = attempt(lambda: source.vocabulary) if config or "tokenizer.ggml.model" in file.metadata else None
    if traced and vocabulary:
        task_of(source).check(source)
    memory, report, notes = None, None, []
    if traced:
        planner = Planner(source, planned_for, options)
        if plan := attempt(lambda: planner.plan):
            memory = Memory(plan.size, *_state_sizes(source.program.main))
            notes = [*filter(None, [planner.growth_note(source.size)]), *source.notes]
        report = _target_report(source, target, options, planner, memory) if target else None
    return FileReport(
        source.name,
        file.metadata.text("general.architecture", "none"),
        config.task.value if config else None,
        source.program.vision if traced else None,
        file.version,
        len(file.paths),
        file.size,
        source.parameters,
        config.layers if config else None,
        config.trained_context if config else None,
        _type_shares(file),
        _tokenizer_report(vocabulary) if vocabulary else None,
        memory,
        report,
        attempt.blockers,
        notes,
        [Tensor(t.name, t.type_name, t.shape, t.size) for t in file.tensors.values()] if list_tensors else None,
    )


def _tokenizer_report(vocabulary: Vocabulary) -> TokenizerReport:
    return TokenizerReport(
        vocabulary.description, vocabulary.size, vocabulary.stop_tokens, bool(vocabulary.chat_template)
    )


def _target_report(
    source: SourceModel, target: Target, options: Options, planner: Planner, memory: Memory | None
) -> TargetReport:
    context, ops = source.limits.context, _op_support(source.program, target)
    if memory is None:
        return TargetReport(target.name, context, ops, [], None, [])
    state = memory.recurrent_state + memory.cache_per_token * context

    def report(mode: WeightMode) -> ModeReport:
        each = planner if mode == options.weights else planner.in_mode(mode)
        speeds = {platform: round(ms, 3) for platform, ms in each.token_ms.items()}
        return ModeReport(mode, each.exact, each.plan.size, each.memory + state, speeds)

    # A target may refuse one mode and take another, as the NPU does with a large mixture.
    modes = list(filter(None, (_Attempts()(partial(report, mode)) for mode in WEIGHT_MODES)))
    return TargetReport(target.name, context, ops, _weight_support(planner), memory.weights, modes)


def _state_sizes(graph: Graph) -> tuple[int, int]:
    """The bytes that each token adds to the KV cache, and the bytes of the recurrent state."""

    def size(kind: type[State]) -> int:
        shapes = (graph.inputs[state.input].shape for state in graph.states if isinstance(state, kind))
        return _CACHE_ELEMENT_SIZE * sum(math.prod(n for n in shape if isinstance(n, int)) for shape in shapes)

    return size(KVCache), size(RecurrentState)


def _type_shares(file: ModelFile) -> list[TypeShare]:
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type_name] += tensor.size
    counts = Counter(tensor.type_name for tensor in file.tensors.values())
    return [TypeShare(name, counts[name], size, size / sizes.total()) for name, size in sizes.most_common()]


def _weight_support(planner: Planner) -> list[WeightSupport]:
    rows = set()
    for weight, layout in planner.layouts.items():
        if format := weight.file_format:
            grew = layout.size > min(weight.size, _KEPT_WITHIN * weight.rows * format.row_size(weight.columns))
            lossy = layout.lossy or isinstance(weight, LossyWeight)
            treatment = "converted with loss" if lossy else "widened exactly" if grew else "kept"
            rows.add((format.name, treatment, layout.form))
    return [WeightSupport(*row) for row in sorted(rows)]


def _op_support(program: Program, target: Target) -> list[OpSupport]:
    rows: dict[tuple[str, str], OpSupport] = {}
    for node in program.nodes:
        if isinstance(node, Result):
            continue
        entry = target.table.entry(node)
        conditions = [condition.text for condition in entry.conditions]
        row = OpSupport(node.kind_name, 0, entry.support.value, entry.how, entry.inputs, entry.parameters, conditions)
        rows.setdefault((node.kind_name, entry.how), row).nodes += 1
    return [rows[key] for key in sorted(rows)]
