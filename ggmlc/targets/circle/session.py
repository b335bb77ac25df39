"""Runs a Circle artefact in onert."""

import os
from collections.abc import Mapping
from functools import partial

import msgspec
import psutil

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import MANIFEST
from ggmlc.ir.node import Array
from ggmlc.support.child import Child, log_ending
from ggmlc.support.errors import DamagedArtifactError
from ggmlc.targets.child_session import ChildSession
from ggmlc.targets.circle.onert import OnertModel, install_command, library_path
from ggmlc.targets.host_cache import HostCacheSession

FILES = "files"  # in the manifest's details: the Circle files, in the order in which they run
_TOLERANCE = 1e-2  # before each product with blocks, onert rounds the activations to eight bits


def open_session(artifact: Artifact) -> ChildSession:
    library_path()
    # Its threads spin while they wait, so that one busy core among theirs makes it many times slower.
    threads = (psutil.cpu_count(logical=False) or 1) // 2 or 1
    defaults = {"NUM_THREADS": str(threads), "USE_MMAPED_DATA": "1"}
    child = Child(
        "onert",
        partial(_open, artifact),
        next_step=f"Install the tested version with {install_command()}, and compile the model anew.",
        explain=partial(log_ending, lines=1),  # onert returns a bare status, and prints what went wrong
        environment={name: os.environ.get(name, value) for name, value in defaults.items()},
    )
    return ChildSession(child)


def _open(artifact: Artifact) -> HostCacheSession:
    try:
        names = msgspec.convert(artifact.manifest.details.get(FILES), list[str])
    except msgspec.ValidationError:
        raise DamagedArtifactError(f"{MANIFEST} does not list the Circle files.") from None
    models = [OnertModel(artifact.file(name)) for name in names]
    # Ids are checked against the manifest's vocabulary, and onert would read past its table for a larger one.
    result = artifact.manifest.result
    outputs = [port for model in models for _, ports in model.signatures.values() for port in ports]
    if {port.shape[-1] for port in outputs if port.name == result.name} != {result.width}:
        raise DamagedArtifactError(f"The Circle files do not give the output that {MANIFEST} describes.")

    def execute(signature: str, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        values = dict(feeds)
        for model in models:
            values |= model.run(signature, values)
        return values

    return HostCacheSession(artifact, execute, tolerance=_TOLERANCE, packages=("onert",))
