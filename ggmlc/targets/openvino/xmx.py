"""Whether a GPU has XMX, Intel's matrix engines. The plugin's kernel that runs only the chosen experts needs them."""

from functools import cache

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.options import Options
from ggmlc.support.child import Child
from ggmlc.support.choices import choose
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.openvino.writer import language_name, xml_name

WITH_XMX, WITHOUT_XMX = "xmx", "no-xmx"
_NEEDS_XMX = b'type="GroupedMatMul"'


def named_platform(options: Options) -> str | None:
    return options.platform and choose(options.platform, (WITH_XMX, WITHOUT_XMX), "GPU platform")


def compiles_for_xmx(options: Options) -> bool:
    """Unless the options say, this machine decides. What is compiled without XMX runs on every GPU."""
    return platform == WITH_XMX if (platform := named_platform(options)) else _any_gpu_has_xmx()


def require_fit(artifact: Artifact, device: str) -> None:
    """Without XMX, OpenVINO 2026.4 fails to load such a mixture, and 2026.5 computes it wrongly."""
    graph = artifact.file(xml_name(language_name(artifact.manifest.files)))
    if device != "CPU" and _NEEDS_XMX in graph.read_bytes() and not _has_xmx(device):
        raise GgmlcError(
            "This mixture of experts was compiled for a GPU with XMX, which this one lacks.",
            f"Compile it again with --platform {WITHOUT_XMX}, or for cpu.",
        )


def _has_xmx(gpu: str) -> bool:
    from ggmlc.support.openvino_library import ov

    return "GPU_HW_MATMUL" in ov.Core().get_property(gpu, "OPTIMIZATION_CAPABILITIES")


@cache
def _any_gpu_has_xmx() -> bool:
    with Child("OpenVINO's GPU plugin", _Plugin, next_step=f"Give --platform {WITH_XMX} or {WITHOUT_XMX}.") as child:
        return child.call(_Plugin.finds_xmx)


class _Plugin:
    def finds_xmx(self) -> bool:
        from ggmlc.targets.openvino.devices import device_names

        return any(map(_has_xmx, device_names("GPU")))
