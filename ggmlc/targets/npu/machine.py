"""Intel's NPU and its compiler, as far as this machine has them. The compiler runs in a child process."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ggmlc.support.child import Child, ChildError, log_ending
from ggmlc.support.choices import choose
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.npu.costs import PLATFORMS
from ggmlc.targets.npu.pipeline import COMPRESSED_WEIGHTS, Properties, alternatives, generates

_PRODUCTS = {"meteor-lake": "3720", "arrow-lake": "3720", "lunar-lake": "4000", "panther-lake": "5010"}
# For prefill and for decoding. By Intel's estimate, the 4000 decodes a seventh faster on four tiles than on six.
_TILES = {"3720": (2, 2), "4000": (6, 4), "5010": (3, 3)}
_FLOAT32_NORMS = "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm"
_PREFILL_CONFIG = "++NPUW_LLM_PREFILL_CONFIG"


def platform_named(name: str) -> str:
    spelled = re.sub(r"[\s_-]*lake$", "-lake", name.strip().lower()).removeprefix("npu").strip()
    known = choose(spelled, (*PLATFORMS, *_PRODUCTS), "NPU platform")
    return _PRODUCTS.get(known, known)


@dataclass(frozen=True)
class Machine:
    openvino: str  # its version, to the build
    device: str | None = None  # the platform of the NPU that is installed
    cross_compiles: bool = False  # OpenVINO brings the compiler, which builds for any platform
    offered: frozenset[str] = frozenset()  # the properties that the plugin takes with its default compiler
    tiles: int | None = None  # of the NPU that is installed

    def builds_for(self, platform: str) -> bool:
        return platform == self.device or self.cross_compiles

    def compiler_properties(self, properties: Properties, platform: str) -> dict[str, str]:
        """NPUW tunes itself only when it sees a device. Setting everything here gives the same blob without one."""
        chosen = self._tuning(platform, generates(properties)) | dict(properties)
        # An older driver rejects the property. The pipeline itself keeps weights out of a blob, so it needs none.
        if platform != self.device or "CACHE_MODE" in self.offered:
            chosen["CACHE_MODE"] = "OPTIMIZE_SIZE"
        if platform != self.device:
            return chosen | {"NPU_PLATFORM": platform, "NPU_COMPILER_TYPE": "PLUGIN"}
        if "NPU_COMPILER_DYNAMIC_QUANTIZATION" not in self.offered:
            return {name: value for name, value in chosen.items() if name not in COMPRESSED_WEIGHTS}
        return chosen

    def build(
        self, model: Path, properties: Properties, platform: str, blob: Path, length: int | None = None
    ) -> Properties:
        """Write the blob, for texts of `length` tokens if that is given.

        Returns the first of the properties and their alternatives that the compiler accepted.
        """
        failures = []
        for attempt in self._attempts(properties, platform):
            try:
                with _openvino() as child:
                    child.call(_Plugin.build, model, self.compiler_properties(attempt, platform), blob, length)
                return {name: value for name, value in attempt.items() if name != _PREFILL_CONFIG}
            except ChildError as failure:
                failures.append(failure)
        raise GgmlcError(
            failures[0].cause,
            f"Compile for the NPU {platform} with another --context, --prefill-chunk or --weights, or for gpu or cpu.",
        )

    def _attempts(self, properties: Properties, platform: str) -> list[Properties]:
        """Some shapes fail only when prefill has all the tiles, so the later attempts give it those of decoding."""
        prefill_tiles, decode_tiles = _TILES.get(platform, (0, 0))
        if prefill_tiles == decode_tiles or not generates(properties):
            return alternatives(properties)
        return [properties, *alternatives({**properties, _PREFILL_CONFIG: f"{{NPU_TILES:{decode_tiles}}}"})]

    def _tuning(self, platform: str, decodes: bool = True) -> dict[str, str]:
        if platform not in _TILES:  # an NPU that is newer than ggmlc
            return {}
        prefill_tiles, decode_tiles = _TILES[platform]
        most = self.tiles if platform == self.device and self.tiles else prefill_tiles  # cheaper models have fewer
        return {
            "NPU_TILES": str(min(decode_tiles if decodes else prefill_tiles, most)),
            **({_PREFILL_CONFIG: f"{{NPU_TILES:{min(prefill_tiles, most)}}}"} if decodes else {}),
            "NPU_COMPILATION_MODE_PARAMS": _FLOAT32_NORMS + " optimization-level=3" * (platform == "4000"),
        }


def with_length(model: Any, length: int | None) -> Any:
    """The model, reshaped for one text of that many tokens. None leaves it as it is."""
    if length:
        model.reshape({port: [1, length] for port in model.inputs})
    return model


@cache
def survey() -> Machine:
    with _openvino() as child:
        return child.call(_Plugin.survey)


def _openvino() -> Child[_Plugin]:
    def first_failure(log: list[str]) -> str:
        return log_ending([line.partition(" failed : ")[2] for line in log if " failed : " in line][:1])

    next_step = "Update the NPU's driver, or compile for gpu or cpu."
    return Child("Intel's NPU compiler", _Plugin, next_step=next_step, explain=first_failure)


class _Plugin:
    def __init__(self) -> None:
        from ggmlc.support.openvino_library import ov

        self._core, self._version = ov.Core(), ov.get_version()

    def survey(self) -> Machine:
        device, cross_compiles, offered, tiles = None, False, frozenset[str](), None
        with suppress(RuntimeError):  # some builds of OpenVINO have no NPU plugin
            if self._core.get_property("NPU", "AVAILABLE_DEVICES"):
                device = self._core.get_property("NPU", "DEVICE_ARCHITECTURE")
                offered = frozenset(self._core.get_property("NPU", "SUPPORTED_PROPERTIES"))
                tiles = self._core.get_property("NPU", "NPU_MAX_TILES") if "NPU_MAX_TILES" in offered else None
            # Without an NPU, OpenVINO 2026.5 compiles a model and then fails to export it.
            cross_compiles = bool(device or self._version.startswith("2026.4")) and bool(
                self._core.get_property("NPU", "NPU_COMPILER_VERSION", {"NPU_COMPILER_TYPE": "PLUGIN"})
            )
        return Machine(self._version, device, cross_compiles, offered, tiles)

    def build(self, model: Path, properties: Properties, blob: Path, length: int | None = None) -> None:
        stream, network = io.BytesIO(), with_length(self._core.read_model(model), length)
        self._core.compile_model(network, "NPU", properties).export_model(stream)
        try:
            blob.write_bytes(stream.getbuffer())
        except OSError as error:  # which no other properties would mend
            raise GgmlcError(f"The blob could not be written: {error.strerror}.", "Free some space.") from None
