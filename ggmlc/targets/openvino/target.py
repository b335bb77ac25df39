"""The cpu and gpu targets, and plain OpenVINO IR."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Limits
from ggmlc.artifact.options import Options
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.program import Task
from ggmlc.passes import Pass
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.weights import merge_projections, split_offsets
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.base import Job, Plan, Progress, Target, Written, interface_of
from ggmlc.targets.openvino import xmx
from ggmlc.targets.openvino.dense_experts import merge_experts
from ggmlc.targets.openvino.head import hide_summed_head, scale_before_head
from ggmlc.targets.openvino.lowerings import TABLE
from ggmlc.targets.openvino.paging import forbid_paging_where_wrong
from ggmlc.targets.openvino.pictures import in_networks
from ggmlc.targets.openvino.positions import tabulate_rotary_digits
from ggmlc.targets.openvino.ranks import match_ranks
from ggmlc.targets.openvino.serving import save_pooled_server_graph, save_server_graph
from ggmlc.targets.openvino.traits import Traits
from ggmlc.targets.openvino.weights import for_gpu
from ggmlc.targets.openvino.whole_text import repeat_pooled
from ggmlc.targets.openvino.writer import Networks, stateful_interface
from ggmlc.targets.session import Session
from ggmlc.weights.views import in_plain_integers
from ggmlc.weights.weight import Weight

_CHOSEN_EXPERTS = f"It needs a GPU with XMX. For Iris Xe or Meteor Lake, give --platform {xmx.WITHOUT_XMX}."
_ALL_EXPERTS = (
    "Every expert runs for every token, as a GPU without XMX requires. The cpu target runs only the chosen ones, "
    f"and so does --platform {xmx.WITH_XMX}, for Arc cards, Lunar Lake and Panther Lake."
)


class OpenVinoTarget(Target):
    """A stateful model of dynamic shapes, for GenAI."""

    table = TABLE
    accepts: frozenset[str] = frozenset({"mmproj"})
    computes_in_float16 = False

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self.device = device

    def limits(self, options: Options, trained_context: int) -> Limits:
        context = options.context or trained_context
        return Limits(context, context)

    def whole_text_limits(self, options: Options, trained_context: int) -> Limits:
        return self.limits(options, trained_context)

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        """The plugins would expand a table of 2-bit or float codes to floats before they look rows up in it."""
        return [Layout.of(in_plain_integers(weight) if Use.LOOKUP in use else weight)]

    def passes(self, options: Options, limits: Limits) -> Sequence[Pass]:
        return [
            scale_before_head,
            *self.device_passes(options),
            split_offsets,
            *([] if options.stateless else [forbid_paging_where_wrong]),
            hide_summed_head,
            repeat_pooled,
            TABLE.legalize,
        ]

    def device_passes(self, options: Options) -> Sequence[Pass]:
        return [merge_projections]

    def plan(self, job: Job) -> Plan:
        return _Plan(job, self.device)

    def load(self, artifact: Artifact) -> Session:
        from ggmlc.targets.openvino.session import open_session

        return open_session(artifact, self.device)


class GpuTarget(OpenVinoTarget):
    accepts = OpenVinoTarget.accepts | {"platform"}
    computes_in_float16 = True

    def require_ready(self, options: Options) -> None:
        xmx.named_platform(options)

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        return [Layout.of(for_gpu(weight, use))]

    def device_passes(self, options: Options) -> Sequence[Pass]:
        """The plugin merges projections itself."""

        def merge_experts_without_xmx(graph: Graph) -> Graph:
            return merge_experts(graph) if graph.has(ops.ExpertLinear) and not xmx.compiles_for_xmx(options) else graph

        return [tabulate_rotary_digits, merge_experts_without_xmx, match_ranks]


class Export(OpenVinoTarget):
    """OpenVINO IR for no device in particular."""

    accepts = frozenset({"stateless", "prefill_chunk"})

    def limits(self, options: Options, trained_context: int) -> Limits:
        if options.prefill_chunk:
            raise GgmlcError("--prefill-chunk applies only to static graphs.", "Add --context to get those.")
        return super().limits(options, trained_context)


class _Plan(Plan):
    def __init__(self, job: Job, device: str) -> None:
        program = in_networks(job.legal, TABLE, float16=device == "GPU")
        graph, self._task, self._device = next(iter(program.graphs.values())), program.task, device
        self._sees = bool(program.vision)
        self._stateful = bool(graph.states) and not job.options.stateless
        self._networks = Networks.build(program, TABLE, stateful=self._stateful)
        self._traits = Traits.of_graph(graph)
        self._notes = []
        if device == "GPU" and job.traced.main.has(ops.ExpertLinear):
            self._notes.append(_CHOSEN_EXPERTS if graph.has(ops.ExpertLinear) else _ALL_EXPERTS)
        self.size = self._networks.size
        self.interface = stateful_interface(graph) if self._stateful else interface_of(graph)

    def write(self, folder: Path, progress: Progress) -> Written:
        device, traits = self._device, self._traits
        if self._stateful:
            save_server_graph(folder, device, traits.paged_attention, traits.plugin_properties(device), self._sees)
        elif self._task is not Task.GENERATE:
            save_pooled_server_graph(folder, device, self._task)
        details = msgspec.structs.asdict(traits) if self._stateful else {}
        files = self._networks.write(folder, progress)
        return Written(files, details, self._notes, not_checked=[f"It has not run on a {device}."])


TARGETS = {
    target.name: target for target in (OpenVinoTarget("cpu", "CPU"), GpuTarget("gpu", "GPU"), Export("openvino", "CPU"))
}
