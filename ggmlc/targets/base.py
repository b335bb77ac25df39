"""The boundary between the compiler and a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import HostCache, Interface, Limits, Port
from ggmlc.artifact.options import Options
from ggmlc.ir.graph import Graph
from ggmlc.passes.layout import Layout, Use
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.estimate import Estimate
from ggmlc.targets.session import Session
from ggmlc.targets.table import OpTable
from ggmlc.weights.weight import Weight

DEFAULT_STATIC_CONTEXT = 2048
DEFAULT_PREFILL_CHUNK = 32
OWN_FOLDER = "ARTEFACT"  # in a note, the command line puts the artefact's path in its place


class Progress(Protocol):
    def stage(self, title: str, total: int | None = None) -> None:
        """Further work begins: `total` bytes of it, or an unknown amount."""

    def advance(self, done: int) -> None:
        """Called from any thread."""

    def note(self, text: str) -> None:
        """Something that the user should know before the work is done."""


class Silent:
    def stage(self, title: str, total: int | None = None) -> None: ...

    def advance(self, done: int) -> None: ...

    def note(self, text: str) -> None: ...


@dataclass(frozen=True)
class Written:
    checksums: Mapping[str, Checksum] = field(default_factory=dict)  # of the files that were hashed as they streamed
    details: Mapping[str, Any] = field(default_factory=dict)  # for the manifest
    notes: Sequence[str] = ()  # for the summary
    checked: Sequence[str] = ()
    not_checked: Sequence[str] = ()


@dataclass(frozen=True)
class Plan:
    """An artefact that has been validated and laid out. No weight has been read, and nothing written."""

    size: int
    interface: Interface
    write: Callable[[Path, Progress], Written]  # into a folder that holds the tokenizer
    host_cache: HostCache | None = None


class Target(ABC):
    name: str
    table: OpTable[Any, Any]
    accepts: frozenset[str]  # names of options, beside `weights` and `context`
    computes_in_float16 = True

    def limits(self, options: Options, trained_context: int) -> Limits:
        """By default those of static graphs."""
        context = options.context or min(DEFAULT_STATIC_CONTEXT, trained_context)
        chunk = min(options.prefill_chunk or DEFAULT_PREFILL_CHUNK, context)
        return Limits(context, min(options.prompt_limit or context, context), chunk)

    @abstractmethod
    def layouts(self, weight: Weight, use: Use, options: Options) -> Sequence[Layout]:
        """The ways to store a weight that the target can run: the most compact first, then any faster exact ones."""

    @abstractmethod
    def plan(self, graph: Graph, options: Options, limits: Limits) -> Plan:
        """The weights have their layouts. `inspect` calls this too, without the options that only `write` needs."""

    def token_ms(self, graph: Graph, options: Options, limits: Limits) -> dict[str, float]:
        """The time for a token on each platform, if the target can estimate that without its vendor's compiler."""
        return {}

    def require_ready(self, options: Options) -> None:
        """Refuse, before any work, options that are missing or that this machine cannot honour."""
        return

    def scratch_size(self, size: int, options: Options) -> int:
        """The further room that the vendor's compiler needs, on the way to an artefact of this size."""
        return 0

    def finish(self, artifact: Artifact, options: Options, folder: Path, progress: Progress) -> Written:
        """Have the vendor's compiler build an artefact that was made without it.

        `folder` starts with hard links to, or copies of, the artefact's files: unlink one before rewriting it.
        """
        raise GgmlcError(
            f"A {self.name} artefact has nothing left to finish.", "Run it, or compile the GGUF file anew."
        )

    def estimates(self, artifact: Artifact) -> list[Estimate]:
        """What the vendor's compiler estimated as it built the artefact."""
        return []

    def describe(self, path: Path) -> dict[str, Any]:
        """What `inspect` shows of the vendor's own file, given itself or the artefact folder that holds it."""
        return {}

    @abstractmethod
    def load(self, artifact: Artifact) -> Session: ...


def interface_of(graph: Graph) -> Interface:
    """For a graph whose state is inputs and outputs."""
    return Interface(
        [Port(name, str(node.type)) for name, node in graph.inputs.items()],
        [Port(name, str(node.type)) for name, node in graph.outputs.items()],
        [],
    )
