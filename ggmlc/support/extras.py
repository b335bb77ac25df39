"""The optional packages that a target needs, OpenVINO among them, and how to install them."""

import sys
from importlib.util import find_spec

from ggmlc.support.errors import GgmlcError

_WITH_ONNX_RUNTIME, _LAST_FOR_ONNX_RUNTIME = ("ascend", "qnn"), (3, 14)


def install_command(extra: str) -> str:
    """A command for ggmlc's own environment. It lists the packages, because the extra would need the source folder."""
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    requirements = map(Requirement, requires("ggmlc") or [])
    packages = [
        f'"{each.name}{each.specifier}"'
        for each in requirements
        if each.marker and each.marker.evaluate({"extra": extra}) and not each.marker.evaluate({"extra": ""})
    ]
    return " ".join([installer(), *packages])


def installer() -> str:
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"


def has_openvino() -> bool:
    return all(map(find_spec, ("openvino", "openvino_genai")))


def require_openvino(what: str, otherwise: str = "Use the qnn, ascend or circle target") -> None:
    """`what` starts a sentence, and `otherwise` is one, for where OpenVINO cannot be installed."""
    if not has_openvino():
        raise GgmlcError(
            f"{what} needs OpenVINO, which is not installed, and has no wheels for Windows on Arm, Intel Macs, "
            "Android, or AArch64 Linux before glibc 2.35.",
            f"{otherwise}, or on another platform run: {installer()} openvino-genai",
        )


def missing_extra(extra: str) -> GgmlcError:
    too_new = extra in _WITH_ONNX_RUNTIME and sys.version_info[:2] > _LAST_FOR_ONNX_RUNTIME
    caveat = " If ONNX Runtime has no wheel for this Python yet, install ggmlc with Python 3.14." * too_new
    return GgmlcError(
        f"This needs the packages of ggmlc's `{extra}` extra, and some are not installed.{caveat}",
        f"To install them, run: {install_command(extra)}",
    )
