"""What a GGUF file or an artefact holds, and what a target would make of it. No weight is read."""

import math
from collections import Counter
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, get_args

from msgspec import Struct

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Manifest
from ggmlc.artifact.options import Options, WeightMode
from ggmlc.driver.api import weight_mode
from ggmlc.driver.planning import Planner
from ggmlc.driver.source import model_name, parameter_count, require_token_count, require_trained_for
from ggmlc.frontends.gguf.hub import local_path
from ggmlc.frontends.gguf.model_file import ModelFile, open_model
from ggmlc.frontends.gguf.vocabulary import read_vocabulary
from ggmlc.frontends.models.blocks.rotary import longrope_note
from ggmlc.frontends.models.config import read_config
from ggmlc.frontends.models.decoder import trace
from ggmlc.ir.graph import Graph
from ggmlc.ir.types import BATCH, PAST, bind
from ggmlc.support.errors import DamagedModelError, GgmlcError, system_errors
from ggmlc.targets import DEVICE_NAMES, choose, get_target
from ggmlc.targets.base import Target
from ggmlc.targets.estimate import Estimate
from ggmlc.weights.loss import LossyWeight
from ggmlc.weights.weight import StoredWeight

_T = TypeVar("_T")
_CACHE_ELEMENT_SIZE = 2
_KEPT_WITHIN = 1.2  # times a tensor's size in the file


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
    path: str | PathLike[str],
    *,
    tensors: bool = False,
    target: str | None = None,
    context: int | None = None,
    weights: str = "exact",
) -> FileReport | ArtifactReport:
    """Describe a GGUF file or an artefact. A sound file that cannot be compiled is described too, with the reasons."""
    chosen = get_target(choose(target, DEVICE_NAMES, "target")) if target else None
    options, location = Options(weight_mode(weights), context), local_path(path)
    if location.is_dir() or location.suffix == ".mindir":
        if chosen or tensors or options.chosen():
            raise GgmlcError(
                "--target, --context, --weights and --tensors apply to a GGUF file.", "Leave them out for an artefact."
            )
        return _inspect_artifact(location)
    return _inspect_file(open_model(location), tensors, chosen, options)


def _inspect_artifact(path: Path) -> ArtifactReport:
    if path.is_file():
        return ArtifactReport(None, path.stat().st_size, get_target("ascend").describe(path), [])
    artifact = Artifact.open(path)
    if artifact.manifest.target not in ("ascend", "npu"):  # the others have nothing to add, and may need an extra
        return ArtifactReport(artifact.manifest, artifact.size, {}, [])
    target = get_target(artifact.manifest.target)
    return ArtifactReport(artifact.manifest, artifact.size, target.describe(path), target.estimates(artifact))


def _inspect_file(file: ModelFile, list_tensors: bool, target: Target | None, options: Options) -> FileReport:
    blockers: list[str] = []

    def attempt(step: Callable[[], _T]) -> _T | None:
        try:
            return step()
        except DamagedModelError:
            raise
        except GgmlcError as error:
            blockers.append(str(error))
            return None

    config = attempt(lambda: read_config(file))
    graph = attempt(lambda: trace(file)) if config else None
    vocabulary = (
        attempt(lambda: read_vocabulary(file.metadata)) if config or "tokenizer.ggml.model" in file.metadata else None
    )
    if graph and vocabulary:
        require_token_count(file, graph, vocabulary)
    memory, report, notes = None, None, []
    if config and graph:
        require_trained_for(file, config, options.context)
        chosen = target or get_target("cpu")
        limits = chosen.limits(options, config.trained_context)
        planner = Planner(graph, config.architecture.stream_divisor, chosen, options, limits)
        plan, (per_token, fixed) = attempt(lambda: planner.plan), _cache_sizes(graph)
        if plan:
            memory = Memory(plan.size, per_token, fixed)
            notes = list(
                filter(None, [planner.growth_note(file.size), longrope_note(config, file.tensors, limits.context)])
            )
        if target:
            planners = {
                mode: planner if mode == options.weights else planner.in_mode(mode) for mode in get_args(WeightMode)
            }
            cache = fixed + per_token * limits.context
            modes = [
                ModeReport(
                    mode,
                    each.exact,
                    each.plan.size,
                    each.memory + cache,
                    {name: round(ms, 3) for name, ms in each.token_ms.items()},
                )
                for mode, each in planners.items()
                if plan
            ]
            weights = _weight_support(planner) if plan else []
            report = TargetReport(
                target.name, limits.context, _op_support(graph, target), weights, plan.size if plan else None, modes
            )
    return FileReport(
        model_name(file),
        file.metadata.text("general.architecture"),
        file.version,
        len(file.paths),
        file.size,
        parameter_count(file),
        len(config.layers) if config else None,
        config.trained_context if config else None,
        _type_shares(file),
        TokenizerReport(vocabulary.description, vocabulary.size, vocabulary.stop_tokens, bool(vocabulary.chat_template))
        if vocabulary
        else None,
        memory,
        report,
        blockers,
        notes,
        [Tensor(t.name, t.type_name, t.shape, t.size) for t in file.tensors.values()] if list_tensors else None,
    )


def _cache_sizes(graph: Graph) -> tuple[int, int]:
    """The bytes that each token adds to the state, and the bytes that it has at any length."""

    def size_at(past: int) -> int:
        shapes = (bind(graph.inputs[name].shape, {BATCH: 1, PAST: past}) for name in graph.carried)
        return _CACHE_ELEMENT_SIZE * sum(math.prod(n for n in shape if isinstance(n, int)) for shape in shapes)

    return size_at(1) - size_at(0), size_at(0)


def _type_shares(file: ModelFile) -> list[TypeShare]:
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type_name] += tensor.size
    counts = Counter(tensor.type_name for tensor in file.tensors.values())
    return [TypeShare(name, counts[name], size, size / sizes.total()) for name, size in sizes.most_common()]


def _weight_support(planner: Planner) -> list[WeightSupport]:
    rows = set()
    for weight, layout in planner.layouts.items():
        source = weight.base if isinstance(weight, LossyWeight) else weight
        if isinstance(source, StoredWeight):
            grew = layout.size > _KEPT_WITHIN * source.rows * source.format.row_size(source.columns)
            lossy = layout.lossy or source is not weight
            treatment = "converted with loss" if lossy else "widened exactly" if grew else "kept"
            rows.add((source.format.name, treatment, layout.form))
    return [WeightSupport(*row) for row in sorted(rows)]


def _op_support(graph: Graph, target: Target) -> list[OpSupport]:
    rows: dict[tuple[str, str], OpSupport] = {}
    for node in graph.nodes:
        entry = target.table.entry(node)
        conditions = [condition.text for condition in entry.conditions]
        row = OpSupport(node.kind_name, 0, entry.support.value, entry.how, entry.inputs, entry.parameters, conditions)
        rows.setdefault((node.kind_name, entry.how), row).nodes += 1
    return [rows[key] for key in sorted(rows)]
