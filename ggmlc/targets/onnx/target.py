"""Plain ONNX: one graph for any count of tokens, which is also the graph that the ascend target bundles."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import HostCache, Limits
from ggmlc.artifact.options import Options
from ggmlc.ir.graph import Graph
from ggmlc.passes import run_passes
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.static import host_cache_graph
from ggmlc.targets.base import Plan, Progress, Target, Written
from ggmlc.targets.host_cache import describe_host_cache
from ggmlc.targets.onnx import files
from ggmlc.targets.onnx.builder import Models, interface_of_model
from ggmlc.targets.onnx.lowerings import OPSET, standard_table
from ggmlc.targets.onnx.session import onnx_runtime_session
from ggmlc.targets.onnx.stacking import stack_caches
from ggmlc.targets.onnx.storage import Rounded, half_layout
from ggmlc.targets.session import Session
from ggmlc.targets.table import Support
from ggmlc.weights.form import Element
from ggmlc.weights.weight import Weight

DEFAULT_OPEN_CONTEXT = 8192  # the length of the tables of positions, where the cache's own length is open
_GROWN = "Quantised weights grow to float16, because ATC has no form for GGUF's blocks."


@dataclass(frozen=True)
class Lowered:
    models: Models  # of which there is one, `files.MODEL`
    cache: HostCache
    options: Options
    limits: Limits


class OnnxTarget(Target):
    accepts = frozenset({"prefill_chunk", "prompt_limit"})

    def __init__(self, name: str, title: str) -> None:
        self.name = name
        self.table = standard_table(title)

    def limits(self, options: Options, trained_context: int) -> Limits:
        context = options.context or min(DEFAULT_OPEN_CONTEXT, trained_context)
        return super().limits(msgspec.structs.replace(options, context=context), trained_context)

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        return [half_layout(weight)]

    def plan(self, graph: Graph, options: Options, limits: Limits) -> Plan:
        self.table.validate(graph, Support.NATIVE, Support.DECOMPOSED)
        legal = run_passes(
            graph,
            partial(host_cache_graph, positions=limits.context, past=options.context, tables=Element.F16),
            self.table.legalize,
        )
        models = Models.build({files.MODEL: legal}, self.table, OPSET)
        model, cache = models.by_name[files.MODEL], describe_host_cache(graph, legal, options.context)
        cache = msgspec.structs.replace(cache, entries=stack_caches(model.graph, cache.entries))
        grown = (
            [_GROWN] if any(isinstance(weight, Rounded) and weight.base.form.group for weight in graph.weights) else []
        )

        def write(folder: Path, progress: Progress) -> Written:
            written = self.write(Lowered(models, cache, options, limits), folder, progress)
            return replace(written, notes=[*grown, *written.notes])

        return Plan(models.size, interface_of_model(model), write, cache)

    def write(self, lowered: Lowered, folder: Path, progress: Progress) -> Written:
        return Written(files.save(lowered.models, folder, progress), {"opset": OPSET})

    def load(self, artifact: Artifact) -> Session:
        model = files.read_model(artifact.file(files.onnx_name(files.MODEL)))
        files.require_standard(model)
        return onnx_runtime_session(artifact, model)


TARGETS = {"onnx": OnnxTarget("onnx", "ONNX")}
