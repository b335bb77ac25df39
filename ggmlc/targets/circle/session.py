"""Runs an artefact in a child process, as onert can crash. The cache lives there too: only ids and logits cross."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import msgspec
import psutil

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import MANIFEST
from ggmlc.ir.graph import LOGITS
from ggmlc.ir.node import Array
from ggmlc.support.child import Child, ChildError
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.support.extras import install_command
from ggmlc.targets.circle.onert import OnertModel, library_path
from ggmlc.targets.host_cache import HostCacheSession
from ggmlc.targets.session import Session

FILES = "files"  # in the manifest's details: the Circle files, in the order in which they run
_TOLERANCE = 1e-2  # before each product with blocks, onert rounds the activations to eight bits


@contextmanager
def _with_reason() -> Iterator[None]:
    """onert returns a bare status, and prints what went wrong."""
    try:
        yield
    except ChildError as error:
        said = "".join(f" It said: {quoted(line, 200)}." for line in error.log[-1:])
        raise GgmlcError(error.cause + said, error.next_step) from error


class CircleSession(Session):
    """Its own runner."""

    prompt_then_singles = False
    tolerance = _TOLERANCE

    @_with_reason()
    def __init__(self, artifact: Artifact) -> None:
        library_path()
        # Its threads spin while they wait, so that one busy core among theirs makes it many times slower.
        threads = (psutil.cpu_count(logical=False) or 1) // 2 or 1
        defaults = {"NUM_THREADS": str(threads), "USE_MMAPED_DATA": "1"}
        self._child = Child(
            "onert",
            partial(_open, artifact),
            next_step=f"Install the tested version with {install_command('circle')}, and compile the model anew.",
            environment={name: os.environ.get(name, value) for name, value in defaults.items()},
        )

    def runner(self) -> "CircleSession":
        return self

    @_with_reason()
    def rewind(self, length: int) -> int:
        return self._child.call(HostCacheSession.rewind, length)

    @_with_reason()
    def feed(self, tokens: Sequence[int]) -> Array:
        return self._child.call(HostCacheSession.feed, tokens)

    @_with_reason()
    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        return self._child.call(HostCacheSession.probe, tokens)


def _open(artifact: Artifact) -> HostCacheSession:
    try:
        names = msgspec.convert(artifact.manifest.details.get(FILES), list[str])
    except msgspec.ValidationError:
        raise DamagedArtifactError(f"{MANIFEST} does not list the Circle files.") from None
    models = [OnertModel(artifact.file(name)) for name in names]
    # Ids are checked against the manifest's vocabulary, and onert would read past its table for a larger one.
    outputs = [port for model in models for _, ports in model.signatures.values() for port in ports]
    if {port.shape[-1] for port in outputs if port.name == LOGITS} != {artifact.manifest.model.vocabulary}:
        raise DamagedArtifactError(f"The Circle files do not give the logits that {MANIFEST} describes.")

    def execute(signature: str, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        values = dict(feeds)
        for model in models:
            values |= model.run(signature, values)
        return values

    return HostCacheSession(artifact, execute, tolerance=_TOLERANCE)
