"""The npu target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Limits
from ggmlc.artifact.options import Options
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.passes import run_passes
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.static import tabulate_positions
from ggmlc.passes.weights import merge_projections, split_offsets
from ggmlc.support.errors import GgmlcError
from ggmlc.support.units import byte_size
from ggmlc.targets.base import Plan, Progress, Target, Written
from ggmlc.targets.estimate import Estimate
from ggmlc.targets.npu import costs, machine, pipeline
from ggmlc.targets.npu.blobs import (
    BLOB_FILE,
    MODEL_FILE,
    Blob,
    Details,
    inputs_digest,
    is_fresh,
    other_blob_file,
    require_fit,
)
from ggmlc.targets.npu.estimate import read_estimate
from ggmlc.targets.npu.isolation import forget_last_text
from ggmlc.targets.npu.lowerings import TABLE
from ggmlc.targets.npu.passes import hold_state_over_padding, run_all_experts, unshare_gains
from ggmlc.targets.npu.weights import NO_4_BIT_LOOKUP, four_bit_lookups, look_up_bytes, npu_layouts
from ggmlc.targets.openvino.head import hide_summed_head
from ggmlc.targets.openvino.paging import forbid_paging
from ggmlc.targets.openvino.writer import MODEL, WEIGHTS_FILE, Networks, stateful_interface
from ggmlc.targets.session import Session
from ggmlc.weights.weight import Weight

_NOT_RUN = "It has not run on an NPU."
_ALL_EXPERTS = "On the NPU every expert runs for every token. The cpu and gpu targets run only the chosen ones."
_WHERE_TO_GET = "It comes with the NPU's driver, and with the Windows wheel of openvino, which needs no NPU."
_PLATFORM_CHOICES = f"--platform {'|'.join(costs.PLATFORMS)}"
_ESTIMATED_PROMPT = 1024  # tokens


class NpuTarget(Target):
    name = "npu"
    table = TABLE
    accepts = frozenset({"platform", "prompt_limit", "prefill_chunk"})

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
        return npu_layouts(weight, use, partial(_platforms, options))

    def token_ms(self, graph: Graph, options: Options, limits: Limits) -> dict[str, float]:
        platforms = _named_platforms(options) or costs.PLATFORMS
        return {platform: costs.token_ms(graph, pipeline.capacity(limits), platform) for platform in platforms}

    def plan(self, graph: Graph, options: Options, limits: Limits) -> Plan:
        # GenAI lets a text fill the pipeline's whole KV cache, so the tables go that far.
        slots = max(pipeline.capacity(limits), pipeline.DEFAULT_CAPACITY)
        legal = run_passes(
            graph,
            merge_projections,
            split_offsets,
            partial(look_up_bytes, host_gathers=True),
            run_all_experts,
            hold_state_over_padding,
            unshare_gains,
            partial(tabulate_positions, length=slots),
            partial(forbid_paging, slots=slots),
            hide_summed_head,
            TABLE.legalize,
        )
        networks = Networks.build({MODEL: legal}, stateful=True, table=TABLE, adjust_inputs=forget_last_text)
        properties = pipeline.properties_for(graph, limits)
        details = Details(unfit_for_platform=NO_4_BIT_LOOKUP if four_bit_lookups(legal, host_gathers=True) else None)
        hints = [_ALL_EXPERTS] if any(isinstance(node, ops.ExpertLinear) for node in graph.nodes) else []

        def write(folder: Path, progress: Progress) -> Written:
            files = networks.write(folder, progress) | {MODEL_FILE: Checksum.of_file(folder / MODEL_FILE)}
            written = _with_blobs(folder, files, details, properties, _platforms(options), limits, progress)
            return replace(written, notes=[*(written.notes or [_no_blob_note()]), *hints])

        return Plan(networks.data.size, stateful_interface(legal), write)

    def finish(self, artifact: Artifact, options: Options, folder: Path, progress: Progress) -> Written:
        manifest, details = artifact.manifest, artifact.details(Details)
        earlier = sorted(details.blobs, key=lambda platform: details.blobs[platform].file != BLOB_FILE)
        if not (platforms := _platforms(options) or list(filter(machine.survey().builds_for, earlier))):
            if machine.survey().cross_compiles:
                raise GgmlcError("There is no NPU here to build the blob for.", f"Name one with {_PLATFORM_CHOICES}.")
            raise GgmlcError("Intel's NPU compiler is not on this machine.", _WHERE_TO_GET)
        for name in (MODEL_FILE, WEIGHTS_FILE, *(blob.file for blob in details.blobs.values())):
            artifact.file(name)
        properties = pipeline.read_properties(artifact)
        return _with_blobs(folder, manifest.files, details, properties, platforms, manifest.limits, progress)

    def estimates(self, artifact: Artifact) -> list[Estimate]:
        blobs = (artifact.file(blob.file) for blob in artifact.details(Details).blobs.values())
        return [estimate for blob in blobs if (estimate := _estimate(blob, artifact.manifest.limits))]

    def load(self, artifact: Artifact) -> Session:
        from ggmlc.targets.npu.session import open_session

        return open_session(artifact)


def _named_platforms(options: Options) -> list[str]:
    names = [] if options.platform is None else options.platform.split(",")
    return list(dict.fromkeys(map(machine.platform_named, names)))


def _platforms(options: Options) -> list[str]:
    """The platforms to build blobs for: those that were named, or else this machine's."""
    return _named_platforms(options) or [platform for platform in [machine.survey().device] if platform]


def _with_blobs(
    folder: Path,
    files: Mapping[str, Checksum],
    details: Details,
    properties: pipeline.Properties,
    platforms: Sequence[str],
    limits: Limits,
    progress: Progress,
) -> Written:
    """Build the blobs that are missing or stale, and keep those of other platforms. The first is `BLOB_FILE`."""
    for platform in platforms:
        require_fit(details, platform)
    blobs = {platform: _renamed(blob, other_blob_file(platform), folder) for platform, blob in details.blobs.items()}
    notes = []
    for platform in platforms:
        here, path = machine.survey(), folder / other_blob_file(platform)
        if is_fresh(details.blobs.get(platform), files, here):
            notes.append(f"The blob for the NPU {platform} is up to date.")
        else:
            progress.stage(f"Compiling for the NPU {platform}")
            path.unlink(missing_ok=True)
            properties = here.build(folder / MODEL_FILE, properties, platform, path)
            blobs[platform] = Blob(path.name, here.openvino, inputs_digest(files))
            notes.append(f"Built the weightless blob for the NPU {platform} ({byte_size(path.stat().st_size)}).")
        if estimate := _estimate(path, limits):
            notes.append(f"Intel's estimate for the NPU {platform}, not a measurement: {estimate}.")
    for platform in platforms[:1]:
        blobs[platform] = _renamed(blobs[platform], BLOB_FILE, folder)
    pipeline.save_properties(properties, folder)
    return Written(
        {name: files[name] for name in (MODEL_FILE, WEIGHTS_FILE)},
        msgspec.to_builtins(msgspec.structs.replace(details, blobs=blobs)),
        notes,
        checked=[f"Intel's compiler accepted it for the NPU {platform}." for platform in blobs],
        not_checked=[_NOT_RUN],
    )


def _renamed(blob: Blob, name: str, folder: Path) -> Blob:
    (folder / blob.file).replace(folder / name)
    return msgspec.structs.replace(blob, file=name)


def _estimate(blob: Path, limits: Limits) -> Estimate | None:
    return read_estimate(blob, min(_ESTIMATED_PROMPT, limits.prompt), limits.prefill_chunk or limits.prompt)


def _no_blob_note() -> str:
    if machine.survey().cross_compiles:
        return f"No NPU was found: the device blob will be built on first load, or now with {_PLATFORM_CHOICES}."
    return "Intel's NPU compiler is not on this machine: the device blob will be built on first load."


TARGETS = {"npu": NpuTarget()}
