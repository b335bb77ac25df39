"""The npu target."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Limits
from ggmlc.checksums import Checksum
from ggmlc.errors import GgmlcError
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.options import Options
from ggmlc.passes import Pass
from ggmlc.passes.static import tabulate_positions
from ggmlc.passes.weights import split_offsets
from ggmlc.targets.backend import Backend
from ggmlc.targets.base import Plan, Progress, Target, Written
from ggmlc.targets.openvino.head import hide_summed_head
from ggmlc.targets.openvino.npu import machine, pipeline
from ggmlc.targets.openvino.npu.blobs import BLOB_FILE, INPUT_FILES, MODEL_FILE, UNFIT_FOR, own_blob, require_fit, stamp
from ggmlc.targets.openvino.npu.isolation import forget_last_text
from ggmlc.targets.openvino.npu.lowerings import TABLE
from ggmlc.targets.openvino.npu.passes import hold_state_over_padding, run_all_experts, unshare_gains
from ggmlc.targets.openvino.npu.weights import NO_4_BIT_LOOKUP, is_4_bit_lookup, look_up_bytes, storage
from ggmlc.targets.openvino.paging import forbid_paging
from ggmlc.targets.openvino.preparation import prepare
from ggmlc.targets.openvino.writer import MODEL, WEIGHTS_FILE, Networks, stateful_interface
from ggmlc.units import byte_size

_NOT_RUN = "It has not run on an NPU."
_INT4_HINT = "Intel documents int4 in groups of 128 as fastest on the NPU: --weights int4 is the faster, lossy choice."
_ALL_EXPERTS = "On the NPU every expert runs for every token. The cpu and gpu targets run only the chosen ones."
_WHERE_TO_GET = "It comes with the NPU's driver, and with the Windows wheel of openvino, which needs no NPU."


class NpuTarget(Target):
    name = "npu"
    table = TABLE
    accepts = frozenset({"platform", "prompt_limit", "prefill_chunk"})

    def limits(self, options: Options, trained_context: int) -> Limits:
        static = super().limits(options, trained_context)
        return pipeline.aligned_limits(static.context, static.prompt, options.prefill_chunk)

    def require_ready(self, options: Options) -> None:
        if options.platform is not None:
            _platform(options)

    def plan(self, graph: Graph, options: Options, limits: Limits) -> Plan:
        # GenAI lets a text fill the pipeline's whole cache, so the tables go that far.
        slots = max(pipeline.capacity(limits), pipeline.DEFAULT_CAPACITY)
        tabulate = partial(tabulate_positions, length=slots)
        passes: list[Pass] = [look_up_bytes, run_all_experts, hold_state_over_padding, unshare_gains, tabulate]
        passes.append(partial(forbid_paging, slots=slots))
        legal, fates = prepare(
            graph,
            [split_offsets, *passes, hide_summed_head, TABLE.legalize],
            storage(graph, partial(_platform, options)),
        )
        networks = Networks.build({MODEL: legal}, stateful=True, table=TABLE, adjust_inputs=forget_last_text)
        properties = pipeline.properties_for(legal, limits)
        unfit = any(map(is_4_bit_lookup, legal.nodes))
        hints = [_ALL_EXPERTS] if any(isinstance(node, ops.ExpertLinear) for node in graph.nodes) else []
        hints += [_INT4_HINT] if options.weights == "exact" else []

        def write(folder: Path, progress: Progress) -> Written:
            checksums = networks.write(folder, progress)
            written = Written(checksums, {UNFIT_FOR: NO_4_BIT_LOOKUP} if unfit else {}, not_checked=[_NOT_RUN])
            if platform := _platform(options):
                written = _with_blob(written, folder, properties, platform, progress)
            else:
                pipeline.save_properties(properties, folder)
                written = replace(written, notes=[_no_blob_note()])
            return replace(written, notes=[*written.notes, *hints])

        return Plan(networks.data.size, stateful_interface(legal), fates, write)

    def finish(self, artifact: Artifact, options: Options, folder: Path, progress: Progress) -> Written:
        if not (platform := _platform(options)):
            if machine.survey().cross_compiles:
                raise GgmlcError("There is no NPU here to build the blob for.", f"Name one with {_platform_choices()}.")
            raise GgmlcError("Intel's NPU compiler is not on this machine.", _WHERE_TO_GET)
        require_fit(artifact, platform)
        properties, manifest = pipeline.read_properties(artifact), artifact.manifest
        if own_blob(artifact, platform, machine.survey()):
            notes = [f"The blob for the NPU {platform} is up to date."]
            return Written(manifest.files, manifest.details, notes, [_accepted(platform)], [_NOT_RUN])
        artifact.file(WEIGHTS_FILE)
        kept = {name: manifest.files[name] for name in (MODEL_FILE, WEIGHTS_FILE) if name in manifest.files}
        return _with_blob(
            Written(kept, manifest.details, not_checked=[_NOT_RUN]), folder, properties, platform, progress
        )

    def load(self, artifact: Artifact) -> Backend:
        from ggmlc.targets.openvino.npu.backend import open_backend

        return open_backend(artifact)


def _platform(options: Options) -> str | None:
    """The platform to build a blob for."""
    if options.platform is None:
        return machine.survey().device
    platform, here = machine.platform_named(options.platform), machine.survey()
    if not here.builds_for(platform):
        raise GgmlcError(
            f"Intel's compiler for the NPU {platform} is not on this machine.",
            f"{_WHERE_TO_GET} Or leave out --platform, and give the folder to `ggmlc compile` on such a machine.",
        )
    return platform


def _with_blob(
    written: Written, folder: Path, properties: pipeline.Properties, platform: str, progress: Progress
) -> Written:
    here, blob = machine.survey(), folder / BLOB_FILE
    progress.stage(f"Compiling for the NPU {platform}")
    blob.unlink(missing_ok=True)
    pipeline.save_properties(here.build(folder / MODEL_FILE, properties, platform, blob), folder)
    checksums = {name: written.checksums.get(name) or Checksum.of_file(folder / name) for name in INPUT_FILES}
    note = f"Built the weightless blob for the NPU {platform} ({byte_size(blob.stat().st_size)})."
    details = {**written.details, **stamp(checksums, platform, here)}
    return replace(written, checksums=checksums, details=details, notes=[note], checked=[_accepted(platform)])


def _accepted(platform: str) -> str:
    return f"Intel's compiler accepted it for the NPU {platform}."


def _no_blob_note() -> str:
    if machine.survey().cross_compiles:
        return f"No NPU was found: the device blob will be built on first load, or now with {_platform_choices()}."
    return "Intel's NPU compiler is not on this machine: the device blob will be built on first load."


def _platform_choices() -> str:
    return f"--platform {'|'.join(machine.PLATFORMS)}"


TARGETS = {"npu": NpuTarget()}
