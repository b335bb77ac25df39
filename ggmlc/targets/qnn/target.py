"""The qnn target: a context binary for prefill and one for decoding, compiled for one Snapdragon."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.options import Options
from ggmlc.formats.onnx import external_tensors, read_model
from ggmlc.ir.node import Array
from ggmlc.ir.program import MAIN
from ggmlc.passes.layout import Layout, Use
from ggmlc.passes.static import DECODE, PREFILL
from ggmlc.passes.weights import split_offsets
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.targets.base import Job, Plan, Progress, Written
from ggmlc.targets.onnx import files
from ggmlc.targets.onnx.builder import Models, interface_of_model
from ggmlc.targets.onnx.session import DEVICE_TOLERANCE, Float16Session
from ggmlc.targets.qnn import blocks, hexagon
from ggmlc.targets.qnn.hexagon import Hexagon
from ggmlc.targets.qnn.lowerings import OPSET, TABLE
from ggmlc.targets.session import Device, Session
from ggmlc.targets.static import StaticTarget, describe_host_cache
from ggmlc.weights.form import Element
from ggmlc.weights.weight import Weight

SOCS = ("SM8450", "SM8550", "SM8650", "SM8750", "SM8850", "SC8380XP")
_NO_DEVICE = "It has not run on a Snapdragon."
_SHARED = "Prefill and decode share their weights. Only a Snapdragon can load such a binary, so it is unchecked."
_EMULATOR = (
    "Running on Qualcomm's x86 emulator, which is slow: half a minute a token for 135M parameters. "
    "Full speed needs the Snapdragon itself."
)


class QnnTarget(StaticTarget):
    name = "qnn"
    table = TABLE
    accepts = frozenset({"soc", "share_weights", "prefill_chunk", "prompt_limit"})
    weight_passes = (split_offsets,)
    blocks = blocks.LARGEST_BLOCKS
    position_tables = Element.F16

    def require_ready(self, options: Options) -> None:
        _known_soc(options.soc)
        hexagon.require_installed()

    def scratch_size(self, size: int, options: Options) -> int:
        return size if options.share_weights else size // 2  # the weights once, as ONNX

    def layouts(self, weight: Weight, use: Use, options: Options) -> list[Layout]:
        return [blocks.layout(weight, use)]

    def plan(self, job: Job) -> Plan:
        return _Plan(job)

    def load(self, artifact: Artifact) -> Session:
        hexagon.require_installed()
        options = artifact.manifest.options
        if options.share_weights and hexagon.EMULATED:
            raise GgmlcError(
                "Qualcomm's x86 emulator cannot load a binary whose graphs share their weights.",
                "Run it on the Snapdragon, or compile the model without --share-weights to check it here.",
            )
        graphs = [MAIN] if artifact.manifest.pooled else [PREFILL, DECODE]
        wrappers = {name: _checked_wrapper(artifact, name) for name in graphs}
        next_step = "Check that there is memory enough and that onnxruntime-qnn is no older than the one that built it."
        child = hexagon.start("Qualcomm's runtime", _known_soc(options.soc), options.share_weights, next_step)

        def execute(name: str, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
            return child.call(Hexagon.run, wrappers[name], feeds)

        notes = [_EMULATOR] if hexagon.EMULATED else []
        device = None if hexagon.EMULATED else Device("NPU", f"Hexagon, compiled for {options.soc}")
        return Float16Session(
            artifact,
            execute,
            tolerance=DEVICE_TOLERANCE,
            notes=notes,
            slow=hexagon.EMULATED,
            packages=("onnxruntime", "onnxruntime-qnn"),
            device=device,
        )


class _Plan(Plan):
    def __init__(self, job: Job) -> None:
        self._options, self._models = job.options, Models.build(job.legal.graphs, TABLE, OPSET)
        models = list(self._models.by_name.values())
        self.size = self._models.size * (1 if job.options.share_weights else len(models))
        self.interface, self.host_cache = interface_of_model(models[0]), describe_host_cache(job)

    def write(self, folder: Path, progress: Progress) -> Written:
        soc, shared = _known_soc(self._options.soc), self._options.share_weights
        compile_models(self._models, soc, shared, folder, progress)
        untried = [_NO_DEVICE, *([_SHARED] if shared else [])]
        return Written(
            details={"soc": soc},
            notes=[f"Qualcomm's compiler built it for {soc}.", *untried],
            checked=["Qualcomm's compiler took every node for the NPU, with CPU fallback off."],
            not_checked=untried,
        )


def compile_models(models: Models, soc: str, shared: bool, folder: Path, progress: Progress) -> None:
    """Graphs that share weights are compiled in one process. Others get one each, which lowers the peak memory."""
    names, next_step = list(models.by_name), "Try a smaller --context or --prefill-chunk, or a smaller model."
    with TemporaryDirectory(dir=folder) as scratch:
        files.save(models, Path(scratch), progress)
        for together in [names] if shared else [[name] for name in names]:
            with hexagon.start("Qualcomm's compiler", soc, shared, next_step) as child:
                for name in together:
                    progress.stage(f"Compiling the {name} graph for {soc}")
                    file = files.onnx_name(name)
                    child.call(Hexagon.compile, Path(scratch, file), folder / file, last=name == together[-1])


def _known_soc(name: str | None) -> str:
    if (soc := (name or "").strip().upper()) not in SOCS:
        cause = f"{quoted(name)} is not an SoC that ggmlc knows." if name else "A QNN binary is compiled for one SoC."
        raise GgmlcError(cause, f"Give --soc with one of {', '.join(SOCS)}.")
    return soc


def _checked_wrapper(artifact: Artifact, name: str) -> Path:
    """The ONNX graph that names a context binary, after a check that it refers only to files of the artefact."""
    path = artifact.file(files.onnx_name(name))
    model = read_model(path)
    if model.functions or any(external_tensors(model)) or {n.op_type for n in model.graph.node} != {"EPContext"}:
        raise DamagedArtifactError(f"{quoted(path.name)} holds more than the name of a context binary.")
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "ep_cache_context":
            artifact.file(attribute.s.decode(errors="replace"))
    return path.absolute()


TARGETS = {"qnn": QnnTarget()}
