"""Compile GGUF language models for NPUs, GPUs and CPUs, with their weights exact.

Each name is imported when it is first used, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ggmlc.artifact.folder import Artifact
    from ggmlc.driver.api import compile, export_ir
    from ggmlc.driver.bench import bench
    from ggmlc.driver.inspection import inspect
    from ggmlc.driver.verify.verification import verify
    from ggmlc.runtime.model import Model, load
    from ggmlc.support.errors import GgmlcError

__version__ = "0.3.0"
__all__ = ["Artifact", "GgmlcError", "Model", "bench", "compile", "export_ir", "inspect", "load", "verify"]

_HOMES = {
    "Artifact": "artifact.folder",
    "GgmlcError": "support.errors",
    "Model": "runtime.model",
    "bench": "driver.bench",
    "compile": "driver.api",
    "export_ir": "driver.api",
    "inspect": "driver.inspection",
    "load": "runtime.model",
    "verify": "driver.verify.verification",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ggmlc' has no attribute {name!r}")
    return getattr(import_module(f"ggmlc.{_HOMES[name]}"), name)
