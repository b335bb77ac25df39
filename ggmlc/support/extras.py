"""The optional packages that a target needs, and how to install them."""

import sys
from importlib.util import find_spec

from ggmlc.support.errors import GgmlcError


def install_command(extra: str) -> str:
    """A command for ggmlc's own environment. It lists the packages, because the extra would need the source folder."""
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    requirements = map(Requirement, requires("ggmlc") or [])
    packages = [
        f'"{each.name}{each.specifier}"'
        for each in requirements
        if each.marker and each.marker.evaluate({"extra": extra})
    ]
    return " ".join([installer(), *packages])


def installer() -> str:
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"


def missing_extra(extra: str) -> GgmlcError:
    return GgmlcError(
        f"This needs the packages of ggmlc's `{extra}` extra, and some are not installed.",
        f"To install them, run: {install_command(extra)}",
    )
