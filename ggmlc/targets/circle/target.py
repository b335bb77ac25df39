"""The circle target: static graphs for prefill and decoding, in files that onert can load."""

import math
from collections.abc import Mapping
from pathlib import Path

from ggmlc.artifact.datafile import DataFile
from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.options import Options
from ggmlc.formats.circle.container import FILE_LIMIT, Container
from ggmlc.ir.graph import Graph
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.split_layers import split_together
from ggmlc.passes.weights import split_offsets
from ggmlc.support.errors import GgmlcError
from ggmlc.support.units import byte_size
from ggmlc.targets.base import Job, Plan, Progress, Written, interface_of
from ggmlc.targets.circle.blocks import BLOCK, as_stored, block_format, stored_size
from ggmlc.targets.circle.builder import Builder, shape_of
from ggmlc.targets.circle.digits import Digits, needs_digits, split_digits
from ggmlc.targets.circle.lowerings import TABLE
from ggmlc.targets.circle.session import FILES, open_session
from ggmlc.targets.session import Session
from ggmlc.targets.static import StaticTarget, describe_host_cache, first_graph
from ggmlc.weights.form import Element
from ggmlc.weights.views import Offsets, Widened
from ggmlc.weights.weight import Weight

WEIGHT_LIMIT = FILE_LIMIT - (64 << 20)  # of one file. The rest is room for its graphs, which take a few megabytes.
_VALUE_LIMIT = 1 << 30  # onert places the values that are alive together by 32-bit offsets
_NODE_SIZE = 160  # about what a node adds to a file


class CircleTarget(StaticTarget):
    name = "circle"
    table = TABLE
    accepts = frozenset({"prefill_chunk"})
    computes_in_float16 = False
    blocks = dict.fromkeys((Element.I4, Element.I8), BLOCK)
    weight_passes = (split_offsets, split_digits)

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        """ggml's blocks where the codes fit them, and float32 elsewhere. Offsets are a float32 matrix of their own."""
        weight = Widened(weight, Element.I8) if weight.form.code is Element.E2M1 else weight
        codes = Digits(weight) if needs_digits(weight) else weight
        format = block_format(codes)
        form, size = (format.name if format else "F32") + " digits" * (codes is not weight), stored_size(codes)
        if weight.form.has_offsets:
            form, size = f"{form}+offset", size + stored_size(Offsets(weight))
        return [Layout(weight, form, size)]

    def plan(self, job: Job) -> Plan:
        return _Plan(job)

    def load(self, artifact: Artifact) -> Session:
        return open_session(artifact)


class _Plan(Plan):
    def __init__(self, job: Job) -> None:
        for graph in job.legal.graphs.values():
            _require_small_values(graph)
        self._files = split_together(job.legal.graphs, stored_size, WEIGHT_LIMIT, WEIGHT_LIMIT)
        self.size = sum(map(_file_size, self._files))
        self.interface, self.host_cache = interface_of(first_graph(job)), describe_host_cache(job)

    def write(self, folder: Path, progress: Progress) -> Written:
        progress.stage("Writing weights", self.size)
        count = len(self._files)
        checksums = {
            name: lay_out(graphs).write(folder / name, progress.advance)
            for name, graphs in zip(_file_names(count), self._files, strict=True)
        }
        notes = [f"onert loads only files under 2 GiB, so the model is in {count} files."] if count > 1 else []
        return Written(checksums, {FILES: list(checksums)}, notes, not_checked=["It has not run on a device."])


def lay_out(graphs: Mapping[str, Graph]) -> DataFile:
    """A file with a subgraph for each graph. They share their buffers."""
    container, subgraphs = Container(as_stored, len(graphs)), []
    for name, graph in graphs.items():
        TABLE.lower(net := Builder(container), graph)
        subgraphs.append(net.subgraph(name, graph))
    return container.lay_out(subgraphs)


def _file_size(graphs: Mapping[str, Graph]) -> int:
    weights = {weight for graph in graphs.values() for weight in graph.weights}
    return sum(map(stored_size, weights)) + _NODE_SIZE * sum(len(graph.nodes) for graph in graphs.values())


def _require_small_values(graph: Graph) -> None:
    largest = max(Element.F32.size(math.prod(shape_of(node))) for node in graph.nodes)
    if largest >= _VALUE_LIMIT:
        raise GgmlcError(
            f"One step would compute a value of {byte_size(largest)}, which is more than onert can lay out.",
            "Choose a smaller --context or --prefill-chunk.",
        )


def _file_names(count: int) -> list[str]:
    return ["model.circle"] if count == 1 else [f"model-{index + 1}-of-{count}.circle" for index in range(count)]


TARGETS = {CircleTarget.name: CircleTarget()}
