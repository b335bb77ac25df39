"""`export-ir --context`: static prefill and decode graphs as OpenVINO IR, in forms that Intel's NPU compiler takes."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Limits
from ggmlc.artifact.options import Options
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.passes import Pass, decompose
from ggmlc.passes.experts import run_all_experts
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.weights import split_offsets
from ggmlc.targets.base import Job, Plan, Progress, Written, interface_of
from ggmlc.targets.npu.lowerings import TABLE
from ggmlc.targets.npu.weights import compact, look_up_bytes
from ggmlc.targets.openvino.writer import Networks
from ggmlc.targets.session import Session
from ggmlc.targets.static import StaticTarget, describe_host_cache, first_graph
from ggmlc.weights.weight import Weight


class StaticExport(StaticTarget):
    name = "openvino"
    table = TABLE
    accepts = frozenset({"stateless", "prefill_chunk"})
    computes_in_float16 = False
    default_chunk = 128
    has_loops = True
    weight_passes = (split_offsets, partial(look_up_bytes, host_gathers=False), run_all_experts)

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        return [Layout.of(compact(weight))]

    def shape_passes(self, options: Options, limits: Limits) -> Sequence[Pass]:
        return [*super().shape_passes(options, limits), decompose_square_attention]

    def plan(self, job: Job) -> Plan:
        return _Plan(job)

    def load(self, artifact: Artifact) -> Session:
        from ggmlc.targets.openvino.session import open_session

        return open_session(artifact, "CPU")


class _Plan(Plan):
    def __init__(self, job: Job) -> None:
        self._networks = Networks.build(job.legal, TABLE, stateful=False)
        self.size = self._networks.size
        self.interface, self.host_cache = interface_of(first_graph(job)), describe_host_cache(job)

    def write(self, folder: Path, progress: Progress) -> Written:
        return Written(self._networks.write(folder, progress))


def decompose_square_attention(graph: Graph) -> Graph:
    """The CPU plugin's static kernel for grouped-query attention is wrong when there are as many tokens as heads."""

    def rule(node: Op) -> Op:
        if isinstance(node, ops.Attention) and node.group > 1 and node.size(1) == node.size(2) and not node.sinks:
            return decompose.attention(node)
        return node

    return graph.rewritten(rule)


TARGETS = {"openvino": StaticExport()}
