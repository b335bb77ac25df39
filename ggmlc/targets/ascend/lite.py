"""Runs a compiled bundle on an Ascend device, through MindSpore Lite."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import HostCache
from ggmlc.ir.node import Array
from ggmlc.support.child import Child
from ggmlc.support.errors import DamagedArtifactError, GgmlcError
from ggmlc.targets.ascend.atc import cache_lengths
from ggmlc.targets.ascend.bundle import Bundle
from ggmlc.targets.child_session import ChildSession
from ggmlc.targets.host_cache import HostCacheSession
from ggmlc.targets.onnx.session import Float16Session
from ggmlc.targets.session import FLOAT16_TOLERANCE, Device


def lite_session(artifact: Artifact, bundle: Bundle, path: Path, cache: HostCache) -> ChildSession:
    if find_spec("mindspore_lite") is None:
        raise GgmlcError(
            "This bundle holds an OM, which runs only on an Ascend device, with CANN and the package mindspore_lite.",
            "Install MindSpore Lite for Ascend from mindspore.cn. To run the model here, compile it without --soc "
            "and --om.",
        )
    next_step = "Check that `npu-smi info` shows the chip that the OM is for, and that CANN's set_env.sh is sourced."
    make = partial(_open, artifact, bundle, path.resolve(), cache)
    return ChildSession(Child("MindSpore Lite", make, next_step=next_step))


def _open(artifact: Artifact, bundle: Bundle, path: Path, cache: HostCache) -> HostCacheSession:
    return Float16Session(
        artifact,
        _LiteModel(bundle, path).execute,
        tolerance=FLOAT16_TOLERANCE,
        notes=["Running the OM through MindSpore Lite. ggmlc has been tested only with a mock of it."],
        packages=("mindspore-lite",),
        device=Device("NPU", artifact.manifest.options.soc or "Ascend"),
        lengths=cache_lengths(cache, artifact.manifest.limits),
    )


class _LiteModel:
    def __init__(self, bundle: Bundle, path: Path) -> None:
        import mindspore_lite as lite

        context = lite.Context()
        context.target = ["ascend"]
        self._bundle, self._model = bundle, lite.Model()
        self._model.build_from_file(path.as_posix(), lite.ModelType.MINDIR, context)
        self._gear: list[list[int]] = []

    def execute(self, graph: str, feeds: Mapping[str, Array]) -> dict[str, Array]:
        if set(feeds) != {tensor.name for tensor in self._bundle.inputs}:
            raise DamagedArtifactError("The bundle's inputs are not those of the manifest.")
        inputs = [np.ascontiguousarray(feeds[tensor.name]) for tensor in self._bundle.inputs]
        if (gear := [list(x.shape) for x in inputs]) != self._gear:
            self._model.resize(self._model.get_inputs(), gear)
            self._gear = gear
        outputs = zip(self._bundle.outputs, self._model.predict(inputs), strict=False)
        return {tensor.name: output.get_data_to_numpy() for tensor, output in outputs}
