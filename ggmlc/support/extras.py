"""The optional packages that a target needs, and how to install them."""

from ggmlc.support.errors import GgmlcError


def install_command(extra: str) -> str:
    """A command that lists the packages. Installing the extra itself would need ggmlc's source folder."""
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    requirements = map(Requirement, requires("ggmlc") or [])
    packages = [
        f'"{each.name}{each.specifier}"'
        for each in requirements
        if each.marker and each.marker.evaluate({"extra": extra})
    ]
    return f"python -m pip install {' '.join(packages)}"


def missing_extra(extra: str) -> GgmlcError:
    return GgmlcError(
        f"This needs the packages of ggmlc's `{extra}` extra, and some are not installed.",
        f"In ggmlc's environment, run: {install_command(extra)}",
    )
