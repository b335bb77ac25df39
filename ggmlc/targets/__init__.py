"""The targets, each imported when it is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

from ggmlc.support.choices import choose
from ggmlc.support.extras import missing_extra, require_openvino

if TYPE_CHECKING:
    from ggmlc.targets.base import Target

# For each name: the module that has the target in its TARGETS, and the extra that the module needs.
_DEVICES = {
    "cpu": ("openvino.target", None),
    "gpu": ("openvino.target", None),
    "npu": ("npu.target", None),
    "ascend": ("ascend.target", "ascend"),
    "qnn": ("qnn.target", "qnn"),
    "circle": ("circle.target", "circle"),
}
_EXPORTS = {"openvino": ("openvino.target", None), "onnx": ("onnx.target", "ascend")}
_HOMES = _DEVICES | _EXPORTS

DEVICE_NAMES = tuple(_DEVICES)
EXPORT_FORMATS = (*_EXPORTS, "text", "dot")


def get_target(name: str) -> Target:
    return _imported(name := choose(name, tuple(_HOMES), "target"), *_HOMES[name])


def runnable_target(name: str) -> Target:
    """For compiling and loading. Describing or exporting a model needs no runtime."""
    target = get_target(name)
    if runs_on_openvino(target):
        require_openvino(f"The {target.name} target")
    return target


def runs_on_openvino(target: Target) -> bool:
    """The others have an extra with their own runtime."""
    return _HOMES[target.name][1] is None


def export_target(format: str, *, static: bool) -> Target:
    return _imported(format, "npu.static_export", None) if static and format == "openvino" else get_target(format)


def _imported(name: str, module: str, extra: str | None) -> Target:
    try:
        target: Target = import_module(f"{__name__}.{module}").TARGETS[name]
    except ModuleNotFoundError:
        if extra is None:
            raise
        raise missing_extra(extra) from None
    return target
