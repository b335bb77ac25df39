"""The boundary between the compiler and a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import HostCache, Interface, Limits, Port
from ggmlc.checksums import Checksum
from ggmlc.errors import GgmlcError
from ggmlc.ir.graph import Graph
from ggmlc.options import Options
from ggmlc.targets.backend import Backend
from ggmlc.targets.table import OpTable
from ggmlc.units import byte_size
from ggmlc.weights.form import Form
from ggmlc.weights.weight import StoredWeight, Weight

DEFAULT_STATIC_CONTEXT = 2048
DEFAULT_PREFILL_CHUNK = 32
_NOTABLE_GROWTH = 1.5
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


class Treatment(StrEnum):
    KEPT = "kept"
    WIDENED = "widened exactly"
    LOSSY = "converted with loss"


class Fate(NamedTuple):
    """What a target makes of a weight."""

    treatment: Treatment
    form: str

    @classmethod
    def exact(cls, weight: Weight, form: Form) -> "Fate":
        """Kept if it stays about as large as it is in the file."""
        size = sum(form.row_size(part, weight.columns) for part in form.parts)
        grew = isinstance(weight, StoredWeight) and size > 1.2 * weight.format.row_size(weight.columns)
        return cls(Treatment.WIDENED if grew else Treatment.KEPT, str(form))


@dataclass(frozen=True)
class Written:
    checksums: Mapping[str, Checksum] = field(default_factory=dict)  # of the files that were hashed as they streamed
    details: Mapping[str, Any] = field(default_factory=dict)  # for the manifest
    notes: Sequence[str] = ()  # for the summary
    checked: Sequence[str] = ()
    not_checked: Sequence[str] = ()
    relative_error: float = 0.0  # that the target's lossy conversions added to the weights


@dataclass(frozen=True)
class Plan:
    """An artefact that has been validated and laid out. No weight has been read, and nothing written."""

    size: int
    interface: Interface
    fates: Mapping[Weight, Fate]  # of the large weights of the graph that was given
    write: Callable[[Path, Progress], Written]  # into a folder that holds the tokenizer
    host_cache: HostCache | None = None

    def growth_note(self, file_size: int) -> str | None:
        if self.size < _NOTABLE_GROWTH * file_size:
            return None
        return (
            f"The weights grow from {byte_size(file_size)} to {byte_size(self.size)}: "
            "the target has no form as small as the file's that keeps their values."
        )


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
    def plan(self, graph: Graph, options: Options, limits: Limits) -> Plan:
        """`inspect` calls this too, without the options that only `write` needs."""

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

    def describe(self, path: Path) -> dict[str, Any]:
        """What `inspect` shows of the vendor's own file, given itself or the artefact folder that holds it."""
        return {}

    @abstractmethod
    def load(self, artifact: Artifact) -> Backend: ...


def interface_of(graph: Graph) -> Interface:
    """For a graph whose state is inputs and outputs."""
    return Interface(
        [Port(name, str(node.type)) for name, node in graph.inputs.items()],
        [Port(name, str(node.type)) for name, node in graph.outputs.items()],
        [],
    )
