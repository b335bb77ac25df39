"""The boundary between the compiler and a target."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import HostCache, Interface, Limits, Port
from ggmlc.artifact.options import Options
from ggmlc.ir.graph import Graph
from ggmlc.ir.program import Program
from ggmlc.passes import Pass
from ggmlc.passes.layout import Layout, Use
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.estimate import Estimate
from ggmlc.targets.session import Session
from ggmlc.targets.table import OpTable
from ggmlc.weights.form import Element
from ggmlc.weights.weight import Weight

OWN_FOLDER = "ARTEFACT"  # in a note, the command line puts the artefact's path in its place


class Progress(Protocol):
    def stage(self, title: str, total: int | None = None) -> None:
        """A new stage of the work begins. `total` is its size in any unit, if that is known."""

    def advance(self, done: int) -> None:
        """`done` more of those units are finished. Any thread may call this."""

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
class Job:
    """What a target is asked to write."""

    options: Options
    limits: Limits
    traced: Program  # its weights have their layouts
    legal: Program  # the same, after the target's passes


class Plan(ABC):
    """An artefact that has been lowered and laid out. No weight has been read, and nothing has been written."""

    size: int
    interface: Interface
    host_cache: HostCache | None = None

    @abstractmethod
    def write(self, folder: Path, progress: Progress) -> Written:
        """Write the model into a folder that already holds its tokenizer."""


class Target(ABC):
    name: str
    table: OpTable[Any]
    accepts: frozenset[str]  # the options that apply to this target and not to all
    computes_in_float16 = True
    # How many requantised weights share a scale in the target's fastest layout, for each code that needs blocks.
    blocks: Mapping[Element, int] = MappingProxyType({})
    default_context, default_chunk, default_text_length = 2048, 32, 512  # in tokens, for static shapes

    def limits(self, options: Options, trained_context: int) -> Limits:
        """By default, those of static graphs."""
        context = options.context or min(self.default_context, trained_context)
        chunk = min(options.prefill_chunk or self.default_chunk, context)
        return Limits(context, min(options.prompt_limit or context, context), chunk)

    def whole_text_limits(self, options: Options, trained_context: int) -> Limits:
        """For a model that embeds or ranks. A static graph takes each text in one step, padded to the context."""
        context = options.context or min(self.default_text_length, trained_context)
        return Limits(context, context, context)

    @abstractmethod
    def layouts(self, weight: Weight, use: Use, options: Options) -> Sequence[Layout]:
        """The ways to store a weight that the target can run: the most compact first, then any faster exact ones."""

    @abstractmethod
    def passes(self, options: Options, limits: Limits) -> Sequence[Pass]:
        """The passes that leave only ops which the target's table lowers."""

    @abstractmethod
    def plan(self, job: Job) -> Plan:
        """`inspect` calls this too, without the options that only writing needs."""

    def token_ms(self, program: Program, options: Options, limits: Limits) -> dict[str, float]:
        """The time for a token on each platform, if the target can estimate that without its vendor's compiler."""
        return {}

    def require_ready(self, options: Options) -> None:
        """Refuse, before any work, options that are missing or that this machine cannot honour."""
        return

    def scratch_size(self, size: int, options: Options) -> int:
        """The temporary disk space that the vendor's compiler needs for an artefact of this size."""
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
        """What `inspect` shows of the vendor's own file. `path` is that file, or the artefact that holds it."""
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
