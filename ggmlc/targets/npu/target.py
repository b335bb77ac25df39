"""The npu target."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Limits
from ggmlc.artifact.options import Options
from ggmlc.ir.program import Program
from ggmlc.passes import Pass
from ggmlc.passes.experts import run_all_experts
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.padding import skip_padding
from ggmlc.passes.static import tabulate_positions
from ggmlc.passes.weights import merge_projections, split_offsets
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.base import Job, Plan, Progress, Target, Written
from ggmlc.targets.estimate import Estimate
from ggmlc.targets.npu import costs, machine, pipeline
from ggmlc.targets.npu.blobs import (
    BLOB_FILE,
    Details,
    model_files,
    require_fit,
)
from ggmlc.targets.npu.building import blob_estimate, build_blobs
from ggmlc.targets.npu.isolation import forget_last_request
from ggmlc.targets.npu.lowerings import TABLE
from ggmlc.targets.npu.partitioning import unshare_gains
from ggmlc.targets.npu.routing import Routing, grouped_weights, route_experts
from ggmlc.targets.npu.weights import NO_4_BIT_LOOKUP, four_bit_lookups, look_up_bytes, npu_layouts
from ggmlc.targets.openvino.head import hide_summed_head, scale_before_head
from ggmlc.targets.openvino.paging import forbid_paging
from ggmlc.targets.openvino.pictures import in_networks
from ggmlc.targets.openvino.serving import save_pooled_server_graph
from ggmlc.targets.openvino.whole_text import repeat_pooled
from ggmlc.targets.openvino.writer import Networks, stateful_interface, xml_name
from ggmlc.targets.session import Session
from ggmlc.weights.weight import Weight

_GROUPED_EXPERTS = (
    "Only the chosen experts run from OpenVINO 2026.5 on. For 2026.4, which ggmlc has on Windows with Python 3.14, "
    "they need a scale for each row, as --weights int8 and int4 give them."
)
_WHERE_TO_GET = (
    "It comes with the NPU's driver. On Windows with Python 3.14, it also comes with ggmlc and needs no NPU."
)
# It admits queries, keys and values. By Intel's estimate, slicing a merged gate and up projection slows prefill by 15%.
_WIDEST_MERGE = 4
_PLATFORM_CHOICES = f"--platform {'|'.join(costs.PLATFORMS)}"


class NpuTarget(Target):
    name = "npu"
    table = TABLE
    accepts = frozenset({"platform", "prompt_limit", "prefill_chunk", "mmproj"})

    def limits(self, options: Options, trained_context: int) -> Limits:
        static = super().limits(options, trained_context)
        return pipeline.aligned_limits(static.context, static.prompt, options.prefill_chunk)

    def require_ready(self, options: Options) -> None:
        for platform in _named_platforms(options):
            if not machine.survey().builds_for(platform):
                raise GgmlcError(
                    f"Intel's compiler for the NPU {platform} is not on this machine.",
                    f"{_WHERE_TO_GET} Or leave out --platform, and run `ggmlc compile` on the folder there.",
                )

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        return npu_layouts(weight, use, _named_platforms(options) or costs.PLATFORMS)

    def token_ms(self, program: Program, options: Options, limits: Limits) -> dict[str, float]:
        platforms = _named_platforms(options) or costs.PLATFORMS if program.main.states else ()
        routed = Routing(program.main, limits.prefill_chunk).applied()
        return {platform: costs.token_ms(routed, pipeline.capacity(limits), platform) for platform in platforms}

    def passes(self, options: Options, limits: Limits) -> Sequence[Pass]:
        # GenAI lets a text fill NPUW's whole KV cache, so the tables go that far.
        slots = max(pipeline.capacity(limits), pipeline.DEFAULT_CAPACITY)
        return [
            scale_before_head,
            partial(merge_projections, widest=_WIDEST_MERGE),
            partial(route_experts, chunk=limits.prefill_chunk),
            split_offsets,
            partial(look_up_bytes, host_gathers=True),
            run_all_experts,
            skip_padding,
            unshare_gains,
            partial(tabulate_positions, length=slots),
            partial(forbid_paging, slots=slots),
            forget_last_request,
            hide_summed_head,
            repeat_pooled,
            TABLE.legalize,
        ]

    def plan(self, job: Job) -> Plan:
        return _Plan(job)

    def finish(self, artifact: Artifact, options: Options, folder: Path, progress: Progress) -> Written:
        manifest, details = artifact.manifest, artifact.details(Details)
        earlier = sorted(details.blobs, key=lambda platform: details.blobs[platform].file != BLOB_FILE)
        if not (platforms := _platforms(options) or list(filter(machine.survey().builds_for, earlier))):
            if machine.survey().cross_compiles:
                raise GgmlcError("There is no NPU here to build the blob for.", f"Name one with {_PLATFORM_CHOICES}.")
            raise GgmlcError("Intel's NPU compiler is not on this machine.", _WHERE_TO_GET)
        for name in (*model_files(manifest.files), *(blob.file for blob in details.blobs.values())):
            artifact.file(name)
        properties = pipeline.read_properties(artifact)
        return build_blobs(folder, manifest.files, details, properties, platforms, manifest.limits, progress)

    def estimates(self, artifact: Artifact) -> list[Estimate]:
        blobs = (artifact.file(blob.file) for blob in artifact.details(Details).blobs.values())
        return [estimate for blob in blobs if (estimate := blob_estimate(blob, artifact.manifest.limits))]

    def load(self, artifact: Artifact) -> Session:
        from ggmlc.targets.npu.session import open_session

        return open_session(artifact)


class _Plan(Plan):
    def __init__(self, job: Job) -> None:
        program = in_networks(job.legal, TABLE, float16=False)  # the towers run on the CPU, as in GenAI
        self._job, self._networks = job, Networks.build(program, TABLE, stateful=True)
        self._name, self._graph = next(iter(program.graphs.items()))
        self.size, self.interface = self._networks.size, stateful_interface(self._graph)

    def write(self, folder: Path, progress: Progress) -> Written:
        job, xml = self._job, xml_name(self._name)
        routing = Routing(job.traced.main, job.limits.prefill_chunk)
        details = Details(
            unfit_for_platform=NO_4_BIT_LOOKUP if four_bit_lookups(self._graph, host_gathers=True) else None,
            grouped_expert_weights=grouped_weights(self._graph),
        )
        for platform in (platforms := _platforms(job.options)):
            require_fit(details, platform, machine.survey())
        files = self._networks.write(folder, progress) | {xml: Checksum.of_file(folder / xml)}
        if not job.legal.main.states:
            save_pooled_server_graph(folder, "NPU", job.legal.task)
        properties = pipeline.properties_for(job.traced.main, job.limits, routed=bool(routing.layers))
        written = build_blobs(folder, files, details, properties, platforms, job.limits, progress)
        notes = [*(written.notes or [_no_blob_note()])]
        if obstacle := routing.obstacle:
            where = "In some layers" if routing.layers else "On the NPU"
            remedy = f" To avoid that, give {obstacle.option}." if obstacle.option else ""
            notes.append(f"{where} every expert runs for every token, because {obstacle}.{remedy}")
        if details.grouped_expert_weights:
            notes.append(_GROUPED_EXPERTS)
        return replace(written, notes=notes)


def _named_platforms(options: Options) -> list[str]:
    names = [] if options.platform is None else options.platform.split(",")
    return list(dict.fromkeys(map(machine.platform_named, names)))


def _platforms(options: Options) -> list[str]:
    """The platforms to build blobs for: those that were named, or else this machine's."""
    return _named_platforms(options) or [platform for platform in [machine.survey().device] if platform]


def _no_blob_note() -> str:
    if machine.survey().cross_compiles:
        return f"No NPU was found: the device blob will be built on first load, or now with {_PLATFORM_CHOICES}."
    return "Intel's NPU compiler is not on this machine: the device blob will be built on first load."


TARGETS = {"npu": NpuTarget()}
