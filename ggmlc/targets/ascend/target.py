"""The ascend target: the ONNX graph in a bundle, which ATC finishes wherever CANN is installed."""

import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import HostCache, Limits
from ggmlc.artifact.options import Options
from ggmlc.formats.onnx import located
from ggmlc.ir.program import MAIN
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.targets.ascend import atc, states
from ggmlc.targets.ascend.bundle import COMPILED, DATA_FILE, PORTABLE, SPLIT_FILE, WHOLE_FILE, Bundle
from ggmlc.targets.ascend.lite import lite_session
from ggmlc.targets.ascend.om import om_fault, require_om
from ggmlc.targets.ascend.reader import read_bundle
from ggmlc.targets.base import OWN_FOLDER, Job, Plan, Progress, Written
from ggmlc.targets.onnx import files
from ggmlc.targets.onnx.builder import Models
from ggmlc.targets.onnx.session import onnx_runtime_session
from ggmlc.targets.onnx.storage import file_range
from ggmlc.targets.onnx.target import OnnxPlan, OnnxTarget
from ggmlc.targets.session import Session

_UNTRIED = "This target has been tested only with mocks of ATC and MindSpore Lite, and never on an Ascend device."


class AscendTarget(OnnxTarget):
    accepts = OnnxTarget.accepts | {"soc", "om"}

    def require_ready(self, options: Options) -> None:
        if options.soc is not None:
            atc.soc_version(options.soc)
        if options.om is not None:
            require_om(Path(options.om))

    def scratch_size(self, size: int, options: Options) -> int:
        if options.om:
            return Path(options.om).stat().st_size
        return 3 * size if options.soc and atc.find() else 0  # as ONNX, as the OM, and in the new bundle

    def plan(self, job: Job) -> Plan:
        return _Plan(job, self.table)

    def finish(self, artifact: Artifact, options: Options, folder: Path, progress: Progress) -> Written:
        bundle, _, cache = _open(artifact)
        if not bundle.is_in(PORTABLE):
            return super().finish(artifact, options, folder, progress)
        return _compile(bundle, cache, artifact.manifest.limits, options, folder, progress)

    def describe(self, path: Path) -> dict[str, Any]:
        bundle, path = _open(Artifact.open(path))[:2] if path.is_dir() else (read_bundle(path), path)
        file, offset, size = bundle.payload
        if bundle.is_in(PORTABLE):
            kind = "an ONNX graph"
        else:
            kind = f"no OM: {fault}" if (fault := om_fault(path.parent / file, offset, size)) else "an OM"
        return {
            "graph": bundle.name,
            "payload": {"name": bundle.payload_name, "holds": kind, **bundle.payload._asdict()},
            "attributes": dict(bundle.attributes),
            "inputs": list(map(str, bundle.inputs)),
            "outputs": list(map(str, bundle.outputs)),
            "zero_ref_data": [str(tensor) for tensor, location in bundle.ref_data if not location],
            "stored_ref_data": [str(tensor) for tensor, location in bundle.ref_data if location],
            "dynamic_kv_cache": bundle.dynamic_cache._asdict() if bundle.dynamic_cache else None,
        }

    def load(self, artifact: Artifact) -> Session:
        bundle, path, cache = _open(artifact)
        if bundle.is_in(COMPILED):
            return lite_session(artifact, bundle, path, cache)
        zeros = {tensor for tensor, location in bundle.ref_data if not location}
        for name, tensor in states.cache_tensors(cache, artifact.manifest.limits.context).items():
            if tensor not in zeros:
                raise DamagedArtifactError(f"The bundle has no zero-valued ref data for the cache {quoted(name)}.")
        model = states.portable_model(bundle, artifact.path)
        located(model, bundle.stored)
        return onnx_runtime_session(artifact, model)


class _Plan(OnnxPlan):
    def save(self, folder: Path, progress: Progress) -> Written:
        checksums, options = states.write_portable(self, folder, progress), self.job.options
        if options.om or (options.soc and atc.find()):
            bundle = read_bundle(folder / (WHOLE_FILE if WHOLE_FILE in checksums else SPLIT_FILE))
            return _compile(bundle, self.host_cache, self.job.limits, options, folder, progress)
        soc = atc.soc_version(options.soc or atc.EXAMPLE_SOC)
        arguments = atc.arguments(self.models.by_name[MAIN], self.host_cache, self.job.limits, soc)
        return Written(
            checksums,
            {"state": "portable", "atc_command": shlex.join(["atc", *arguments])},
            notes=[
                f"{'No --soc was given' if atc.find() else 'ATC is not on the PATH'}, so the bundle is portable: "
                "it holds the ONNX graph, which ONNX Runtime runs, and no OM.",
                f"Finish it on an Ascend machine{'' if options.soc else ', naming its chip'}: "
                f"ggmlc compile {OWN_FOLDER} --target ascend --soc {soc}",
                _UNTRIED,
            ],
            not_checked=["ATC has not compiled it.", _UNTRIED],
        )


def _open(artifact: Artifact) -> tuple[Bundle, Path, HostCache]:
    path = artifact.file(SPLIT_FILE if SPLIT_FILE in artifact.manifest.files else WHOLE_FILE)
    bundle, cache = read_bundle(path), artifact.manifest.host_cache
    for location in (bundle.payload, *bundle.stored.values()):
        artifact.file(location.file)
    if cache is None or not (bundle.is_in(PORTABLE) or bundle.is_in(COMPILED)):
        raise DamagedArtifactError("The bundle and its manifest are not as ggmlc writes them.")
    return bundle, path, cache


def _compile(
    portable: Bundle, cache: HostCache, limits: Limits, options: Options, folder: Path, progress: Progress
) -> Written:
    """Replace the portable bundle in `folder` by a compiled one."""
    model, details = states.portable_model(portable, folder), {"state": "compiled"}
    checked, not_checked = ["The OM's header is valid."], [_UNTRIED]
    with TemporaryDirectory(dir=folder) as scratch:
        if options.om:
            om = Path(options.om)
            not_checked.append("An OM's header cannot show that it was made of this model, with these limits.")
        else:
            compiler, soc = _require_atc(options)
            arguments = atc.arguments(model, cache, limits, soc)
            details["atc_command"] = shlex.join(["atc", *arguments])
            planes = {name: file_range(folder / file, *extent) for name, (file, *extent) in portable.stored.items()}
            files.save(Models({MAIN: model}, planes), Path(scratch), progress)
            progress.stage("Compiling with ATC")
            om = atc.run(compiler, arguments, Path(scratch))
            require_om(om)
        for name in (WHOLE_FILE, SPLIT_FILE):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree((folder / DATA_FILE).parent, ignore_errors=True)
        checksums = states.write_compiled(model, om, folder, progress)
    return Written(checksums, details, ["The bundle is compiled: it holds the OM.", *not_checked], checked, not_checked)


def _require_atc(options: Options) -> tuple[Path, str]:
    if (compiler := atc.find()) is None:
        raise GgmlcError(
            "Finishing the bundle needs CANN's compiler, atc, which is not on the PATH.",
            "Source CANN's set_env.sh, or give the OM that ATC made elsewhere with --om.",
        )
    if not options.soc:
        raise GgmlcError("ATC must know the chip.", f"Add --soc, such as --soc {atc.EXAMPLE_SOC}.")
    return compiler, atc.soc_version(options.soc)


TARGETS = {"ascend": AscendTarget("ascend", "Ascend")}
