"""The cpu and gpu targets, and plain OpenVINO IR."""

from pathlib import Path

import msgspec

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Limits
from ggmlc.artifact.options import Options
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.passes import Pass, run_passes
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.weights import merge_projections, split_offsets
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.base import Plan, Progress, Target, Written, interface_of
from ggmlc.targets.openvino.head import hide_summed_head
from ggmlc.targets.openvino.lowerings import TABLE
from ggmlc.targets.openvino.paging import forbid_paging
from ggmlc.targets.openvino.positions import tabulate_rotary_digits
from ggmlc.targets.openvino.serving import save_server_graph
from ggmlc.targets.openvino.traits import Traits
from ggmlc.targets.openvino.writer import MODEL, Networks, stateful_interface
from ggmlc.targets.session import Session
from ggmlc.weights.views import in_plain_integers
from ggmlc.weights.weight import Weight

_STATIC_CHUNK = 128


class OpenVinoTarget(Target):
    """A stateful model of open shapes, for GenAI."""

    table = TABLE
    accepts: frozenset[str] = frozenset()

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self.device = device
        self.computes_in_float16 = device == "GPU"

    def limits(self, options: Options, trained_context: int) -> Limits:
        context = options.context or trained_context
        return Limits(context, context)

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        """The plugins would expand a table of 2-bit or float codes to floats before they look rows up in it."""
        return [Layout.of(in_plain_integers(weight) if Use.LOOKUP in use else weight)]

    def plan(self, graph: Graph, options: Options, limits: Limits) -> Plan:
        # The GPU plugin merges projections itself.
        passes: list[Pass] = [merge_projections] if self.device == "CPU" else [tabulate_rotary_digits]
        passes.append(split_offsets)
        if not options.stateless and any(isinstance(node, ops.DeltaStep) for node in graph.nodes):
            passes.append(forbid_paging)
        legal = run_passes(graph, *passes, hide_summed_head, TABLE.legalize)
        networks = Networks.build({MODEL: legal}, stateful=not options.stateless)
        traits = Traits.of_graph(legal)

        def write(folder: Path, progress: Progress) -> Written:
            if not options.stateless:
                save_server_graph(folder, self.device, traits.paged_attention, traits.plugin_properties(self.device))
            details = {} if options.stateless else msgspec.structs.asdict(traits)
            return Written(
                networks.write(folder, progress), details, not_checked=[f"It has not run on a {self.device}."]
            )

        interface = interface_of(legal) if options.stateless else stateful_interface(legal)
        return Plan(networks.data.size, interface, write)

    def load(self, artifact: Artifact) -> Session:
        from ggmlc.targets.openvino.session import open_session

        return open_session(artifact, self.device)


class Export(OpenVinoTarget):
    """IR for no device in particular. With a context, it is a static graph for prefill and one for decoding."""

    accepts = frozenset({"stateless", "prefill_chunk"})

    def limits(self, options: Options, trained_context: int) -> Limits:
        if options.context:
            return Limits(
                options.context, options.context, min(options.prefill_chunk or _STATIC_CHUNK, options.context)
            )
        if options.prefill_chunk:
            raise GgmlcError("--prefill-chunk applies to static graphs.", "Add --context.")
        return super().limits(options, trained_context)

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        if not options.context:
            return super().layouts(weight, use, options)
        from ggmlc.targets.npu.weights import compact

        return [Layout.of(compact(weight))]

    def plan(self, graph: Graph, options: Options, limits: Limits) -> Plan:
        if limits.prefill_chunk is None:
            return super().plan(graph, options, limits)
        from ggmlc.targets.npu.static_export import plan_static

        return plan_static(graph, limits.context, limits.prefill_chunk)


TARGETS = {
    target.name: target
    for target in (OpenVinoTarget("cpu", "CPU"), OpenVinoTarget("gpu", "GPU"), Export("openvino", "CPU"))
}
