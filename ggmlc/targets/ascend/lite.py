"""Runs a compiled bundle on an Ascend device, through MindSpore Lite."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import HostCache
from ggmlc.ir.node import Array
from ggmlc.ir.ops import MASKED
from ggmlc.support.child import Child
from ggmlc.support.errors import DamagedArtifactError, GgmlcError
from ggmlc.targets.ascend.atc import cache_lengths
from ggmlc.targets.ascend.bundle import Bundle
from ggmlc.targets.onnx.session import DEVICE_TOLERANCE, Float16Session
from ggmlc.targets.session import Device


class _LiteModel:
    def __init__(self, path: Path) -> None:
        import mindspore_lite as lite

        context = lite.Context()
        context.target = ["ascend"]
        self._model = lite.Model()
        self._model.build_from_file(path.as_posix(), lite.ModelType.MINDIR, context)

    def predict(self, inputs: Sequence[Array]) -> list[Array]:
        self._model.resize(self._model.get_inputs(), [list(x.shape) for x in inputs])  # chooses the gear
        outputs = self._model.predict(list(map(np.ascontiguousarray, inputs)))
        return [output.get_data_to_numpy() for output in outputs]


def lite_session(artifact: Artifact, bundle: Bundle, path: Path, cache: HostCache) -> Float16Session:
    if find_spec("mindspore_lite") is None:
        raise GgmlcError(
            "This bundle holds an OM, which runs only on an Ascend device, with CANN and the package mindspore_lite.",
            "Install MindSpore Lite for Ascend from mindspore.cn. To run the model here, compile it without --soc "
            "and --om.",
        )
    child = Child(
        "MindSpore Lite",
        partial(_LiteModel, path.resolve()),
        next_step="Check that `npu-smi info` shows the chip that the OM is for, and that CANN's set_env.sh is sourced.",
    )
    lengths = cache_lengths(cache, artifact.manifest.limits)

    def execute(graph: str, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        geared = _geared(feeds, cache, lengths)
        if set(geared) != {tensor.name for tensor in bundle.inputs}:
            raise DamagedArtifactError("The bundle's inputs are not those of the manifest.")
        outputs = child.call(_LiteModel.predict, [geared[tensor.name] for tensor in bundle.inputs])
        return {tensor.name: output for tensor, output in zip(bundle.outputs, outputs, strict=False)}

    note = "Running the OM through MindSpore Lite. ggmlc has been tested only with a mock of it."
    device = Device("NPU", artifact.manifest.options.soc or "Ascend")
    return Float16Session(
        artifact, execute, tolerance=DEVICE_TOLERANCE, notes=[note], packages=("mindspore-lite",), device=device
    )


def _geared(feeds: Mapping[str, Array], cache: HostCache, lengths: Sequence[int]) -> dict[str, Array]:
    """The inputs with the KV cache padded, by masked slots, to the next length that the OM has."""
    geared = dict(feeds)
    past = max((feeds[entry.input].shape[2] for entry in cache.entries), default=0)
    if spare := min(length for length in lengths if length >= past) - past:
        for entry in cache.entries:
            geared[entry.input] = np.pad(feeds[entry.input], [(0, 0), (0, 0), (0, spare), (0, 0)])
        for name in cache.masks:
            geared[name] = np.insert(feeds[name], [past] * spare, MASKED, axis=-1)
    return geared
