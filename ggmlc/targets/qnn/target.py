"""The qnn target: context binaries for prefill and for decoding, compiled for one Snapdragon."""

from functools import partial
from pathlib import Path

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.options import Options
from ggmlc.passes.experts import gather_experts, run_all_experts
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.split_layers import split_together
from ggmlc.passes.weights import split_offsets
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.base import Job, Plan, Progress, Written
from ggmlc.targets.onnx.builder import Models, interface_of_graph
from ggmlc.targets.qnn import blocks, hexagon
from ggmlc.targets.qnn.building import build
from ggmlc.targets.qnn.lowerings import OPSET, TABLE
from ggmlc.targets.qnn.session import open_session
from ggmlc.targets.qnn.socs import soc_named
from ggmlc.targets.session import Session
from ggmlc.targets.static import StaticTarget, describe_host_cache, first_graph
from ggmlc.weights.form import Element
from ggmlc.weights.weight import Weight

# A Hexagon session maps about 3.5 GB, for weights and the KV cache. The compiler needs several times a part's size.
PART_SIZE, _LARGEST_PART = 1 << 30, 3_000_000_000
_NO_DEVICE = "It has not run on a Snapdragon."
_SHARED = "Prefill and decode share their weights. Only a Snapdragon can load such a binary, so it is unchecked."


class QnnTarget(StaticTarget):
    name = "qnn"
    table = TABLE
    accepts = frozenset({"soc", "share_weights", "prefill_chunk", "prompt_limit"})
    weight_passes = (split_offsets,)
    expert_passes = (gather_experts, partial(run_all_experts, one_by_one=blocks.is_blocked))
    blocks = blocks.LARGEST_BLOCKS
    position_tables = Element.F16

    def require_ready(self, options: Options) -> None:
        soc = soc_named(options.soc)
        if options.share_weights and not soc.shares_weights:
            raise GgmlcError(f"The NPU of the {soc.name} cannot share weights.", "Leave out --share-weights.")
        hexagon.require_installed()

    def scratch_size(self, size: int, options: Options) -> int:
        return min(size, _LARGEST_PART)  # one part's weights, as ONNX

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        return [blocks.layout(weight, use)]

    def plan(self, job: Job) -> Plan:
        return _Plan(job)

    def load(self, artifact: Artifact) -> Session:
        return open_session(artifact)


class _Plan(Plan):
    def __init__(self, job: Job) -> None:
        parts = split_together(job.legal.graphs, blocks.stored_size, PART_SIZE, _LARGEST_PART)
        self._job, self._parts = job, [Models.build(graphs, TABLE, OPSET) for graphs in parts]
        self.size = sum(part.size if job.options.share_weights else part.unshared_size for part in self._parts)
        self.interface, self.host_cache = interface_of_graph(first_graph(job)), describe_host_cache(job)

    def write(self, folder: Path, progress: Progress) -> Written:
        soc, shared, count = soc_named(self._job.options.soc), self._job.options.share_weights, len(self._parts)
        build(self._job.legal.graphs, self._parts, soc, shared, folder, progress)
        untried = [_NO_DEVICE, *([_SHARED] if shared else [])]
        return Written(
            details={"soc": soc.name},
            notes=[f"Qualcomm's compiler built it for {soc.name}{f', in {count} parts' * (count > 1)}.", *untried],
            checked=["Qualcomm's compiler took every node for the NPU, with CPU fallback off."],
            not_checked=untried,
        )


TARGETS = {"qnn": QnnTarget()}
