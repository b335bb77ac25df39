"""The targets, each imported when it is asked for."""

from difflib import get_close_matches
from importlib import import_module
from typing import TYPE_CHECKING

from ggmlc.support.errors import GgmlcError, quoted
from ggmlc.support.extras import missing_extra

if TYPE_CHECKING:
    from ggmlc.targets.base import Target

# Each name's module, whose TARGETS holds it, and the extra that installs what the module imports.
_DEVICES = {
    "cpu": ("openvino.target", None),
    "gpu": ("openvino.target", None),
    "npu": ("openvino.npu.target", None),
    "ascend": ("ascend.target", "ascend"),
    "qnn": ("qnn.target", "qnn"),
    "circle": ("circle.target", "circle"),
}
_EXPORTS = {"openvino": ("openvino.target", None), "onnx": ("onnx.target", "ascend")}

DEVICE_NAMES = tuple(_DEVICES)
EXPORT_FORMATS = (*_EXPORTS, "text", "dot")


def choose(name: str, known: tuple[str, ...], what: str) -> str:
    """The known name that a user means, in any letter case."""
    if (plain := name.strip().lower()) in known:
        return plain
    hint = "".join(f"Did you mean {near}? " for near in get_close_matches(plain, known, 1, 0.5))
    raise GgmlcError(f"There is no {what} {quoted(name)}.", f"{hint}Choose from {', '.join(known)}.")


def get_target(name: str) -> "Target":
    homes = _DEVICES | _EXPORTS
    module, extra = homes[name := choose(name, tuple(homes), "target")]
    try:
        target: Target = import_module(f"{__name__}.{module}").TARGETS[name]
    except ModuleNotFoundError:
        if extra is None:
            raise
        raise missing_extra(extra) from None
    return target
