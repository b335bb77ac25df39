"""Plain ONNX: one graph for any count of tokens, which is also the graph that the ascend target bundles."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import HostCache, Limits
from ggmlc.artifact.options import SMALLEST_GROUP, Options
from ggmlc.formats.onnx import read_model, require_standard
from ggmlc.ir.graph import weight_of
from ggmlc.ir.program import MAIN
from ggmlc.ir.types import BATCH, PAST
from ggmlc.passes import Pass
from ggmlc.passes.experts import gather_experts
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.static import bind_lengths
from ggmlc.targets.base import Job, Plan, Progress, Written
from ggmlc.targets.onnx import files
from ggmlc.targets.onnx.builder import Models, interface_of_graph
from ggmlc.targets.onnx.lowerings import OPSET, Table, standard_table
from ggmlc.targets.onnx.session import onnx_runtime_session
from ggmlc.targets.onnx.stacking import stack_states
from ggmlc.targets.onnx.storage import Rounded, half_layout
from ggmlc.targets.session import Session
from ggmlc.targets.static import StaticTarget, describe_host_cache
from ggmlc.weights.form import Element
from ggmlc.weights.weight import Weight

_GROWN = "Quantised weights grow to float16, because ATC has no form for GGUF's blocks."


class OnnxPlan(Plan):
    host_cache: HostCache

    def __init__(self, job: Job, table: Table) -> None:
        self.job, self.models = job, Models.build(job.legal.graphs, table, OPSET)
        self.size, self.interface = self.models.size, interface_of_graph(job.legal.main)
        self.host_cache = describe_host_cache(job)

    def write(self, folder: Path, progress: Progress) -> Written:
        written = self.save(folder, progress)
        weights = map(weight_of, self.job.traced.nodes)
        grown = any(isinstance(weight, Rounded) and weight.base.form.group for weight in weights)
        return replace(written, notes=[*([_GROWN] if grown else []), *written.notes])

    def save(self, folder: Path, progress: Progress) -> Written:
        return Written(files.save(self.models, folder, progress), {"opset": OPSET})


class OnnxTarget(StaticTarget):
    accepts = frozenset({"prefill_chunk", "prompt_limit"})
    default_context = 8192  # without --context, only the tables of positions have this length
    blocks = dict.fromkeys((Element.I4, Element.I8), SMALLEST_GROUP)  # all end as float16, so the finest loses least
    expert_passes = (gather_experts,)
    position_tables = Element.F16

    def __init__(self, name: str, title: str) -> None:
        self.name = name
        self.table = standard_table(title)

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        return [half_layout(weight)]

    def shape_passes(self, options: Options, limits: Limits) -> Sequence[Pass]:
        """The count of tokens stays dynamic. So does the length of the KV cache, unless a context was given."""
        lengths = {BATCH: 1, PAST: options.context} if options.context else {BATCH: 1}
        return [partial(bind_lengths, lengths=lengths), stack_states]

    def plan(self, job: Job) -> Plan:
        return OnnxPlan(job, self.table)

    def load(self, artifact: Artifact) -> Session:
        model = read_model(artifact.file(files.onnx_name(MAIN)))
        require_standard(model)
        return onnx_runtime_session(artifact, model)


TARGETS = {"onnx": OnnxTarget("onnx", "ONNX")}
