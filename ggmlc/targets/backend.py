"""What a target must offer so that its artefact can run. Sampling, chat and `verify` are built on this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ggmlc.errors import GgmlcError
from ggmlc.ir.node import Array


class Runner(Protocol):
    """Holds the cache of one text."""

    # True if only the first call after `reset` may feed several tokens, and it gives the last one's logits alone.
    prompt_then_singles: bool

    def reset(self) -> None: ...

    def feed(self, tokens: Sequence[int]) -> Array:
        """The logits after each token, as float32 [tokens, vocabulary]. The caller checks ids and limits."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    seed: int
    stop_tokens: tuple[int, ...]


@dataclass(frozen=True)
class Speculation:
    """Guess tokens from the prompt, or with a smaller model's artefact, and check several at once."""

    draft: Path | None = None


Emit = Callable[[int], bool]  # takes each new token, and says whether to go on
Generator = Callable[[Sequence[int], Sampling, Emit], None]


class Backend(ABC):
    """A loaded artefact. It serves one thread at a time."""

    notes: Sequence[str] = ()  # what the user should know of where and how it runs
    tolerance: float  # the mean KL divergence from float32 arithmetic that its arithmetic explains
    slow: bool = False  # an emulator, which `verify` spares

    @abstractmethod
    def runner(self) -> Runner:
        """The most precise way to run the artefact. Asked for once."""

    def generator(self, speculation: Speculation | None) -> Generator | None:
        """The runtime's own way to generate, if it has one. Asked for once."""
        if speculation:
            raise GgmlcError("This artefact cannot decode speculatively.", "Compile the model for cpu or gpu.")
        return None

    def first_choices(self, prompts: Sequence[Sequence[int]]) -> list[int] | None:
        """The likeliest token after each prompt, from a runtime that rewrites the graph before it generates."""
        return None

    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        """Inner values, by which `verify` finds a diverging layer: `layer.N`, or the caches by input name."""
        return {}
