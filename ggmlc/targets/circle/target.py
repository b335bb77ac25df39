"""The circle target: static graphs for prefill and decoding, in files that onert can load."""

import math
from collections.abc import Mapping
from pathlib import Path

from ggmlc.artifact.datafile import DataFile
from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Limits
from ggmlc.artifact.options import Options
from ggmlc.formats.circle.container import FILE_LIMIT, Container
from ggmlc.ir.graph import Graph
from ggmlc.ir.types import TOKENS
from ggmlc.passes import run_passes
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.split_layers import split_layers
from ggmlc.passes.static import DECODE, PREFILL, bind_lengths, host_cache_graph
from ggmlc.passes.weights import split_offsets
from ggmlc.support.errors import GgmlcError
from ggmlc.support.units import byte_size
from ggmlc.targets.base import Plan, Progress, Target, Written, interface_of
from ggmlc.targets.circle.blocks import block_format, stored_size
from ggmlc.targets.circle.builder import Builder, shape_of
from ggmlc.targets.circle.digits import Digits, needs_digits, split_digits
from ggmlc.targets.circle.lowerings import TABLE
from ggmlc.targets.circle.session import FILES, CircleSession
from ggmlc.targets.host_cache import describe_host_cache
from ggmlc.targets.session import Session
from ggmlc.targets.table import Support
from ggmlc.weights.form import Element
from ggmlc.weights.views import Offsets, Widened
from ggmlc.weights.weight import Weight

WEIGHT_LIMIT = FILE_LIMIT - (64 << 20)  # of one file. The rest is room for its graphs, which take a few megabytes.
_VALUE_LIMIT = 1 << 30  # onert places the values that are alive together by 32-bit offsets
_NODE_SIZE = 320  # about what a node adds to a file, over both subgraphs


class CircleTarget(Target):
    name = "circle"
    table = TABLE
    accepts = frozenset({"prefill_chunk"})
    computes_in_float16 = False

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        """ggml's blocks where the codes fit them, and float32 elsewhere. Offsets are a float32 matrix of their own."""
        weight = Widened(weight, Element.I8) if weight.form.code is Element.E2M1 else weight
        codes = Digits(weight) if needs_digits(weight) else weight
        format = block_format(codes)
        form, size = (format.name if format else "F32") + " digits" * (codes is not weight), stored_size(codes)
        if weight.form.has_offsets:
            form, size = f"{form}+offset", size + stored_size(Offsets(weight))
        return [Layout(weight, form, size)]

    def plan(self, graph: Graph, options: Options, limits: Limits) -> Plan:
        assert limits.prefill_chunk is not None
        steps = {PREFILL: limits.prefill_chunk, DECODE: 1}
        TABLE.validate(graph, Support.NATIVE, Support.DECOMPOSED)
        legal = legalized(host_cache_graph(graph, limits.context, limits.context))
        prefill = bind_lengths(legal, {TOKENS: steps[PREFILL]})
        _require_small_values(prefill)
        parts = split_layers(legal, stored_size, WEIGHT_LIMIT)
        size = sum(sum(map(stored_size, part.weights)) + _NODE_SIZE * len(part.nodes) for part in parts)

        def write(folder: Path, progress: Progress) -> Written:
            progress.stage("Writing weights", size)
            checksums = {
                name: lay_out(part, steps).write(folder / name, progress.advance)
                for name, part in zip(_file_names(len(parts)), parts, strict=True)
            }
            notes = [f"onert loads files under 2 GiB, so the model is in {len(parts)} files."] if parts[1:] else []
            return Written(checksums, {FILES: list(checksums)}, notes, not_checked=["It has not run on a device."])

        return Plan(size, interface_of(prefill), write, describe_host_cache(graph, prefill, limits.context))

    def load(self, artifact: Artifact) -> Session:
        return CircleSession(artifact)


def legalized(graph: Graph) -> Graph:
    return run_passes(graph, split_offsets, split_digits, TABLE.legalize)


def lay_out(graph: Graph, steps: Mapping[str, int]) -> DataFile:
    """A file with a named subgraph for each count of tokens, all over the same buffers."""
    container, subgraphs = Container(), []
    for name, tokens in steps.items():
        static, net = bind_lengths(graph, {TOKENS: tokens}), Builder(container)
        for node in static.nodes:
            net.values[node] = TABLE.lower(net, node)
        subgraphs.append(net.subgraph(name, static))
    return container.lay_out(subgraphs)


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
