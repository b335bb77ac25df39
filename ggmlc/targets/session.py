"""A session is a loaded artefact. Sampling, chat and `verify` are written once, on top of this interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from ggmlc.ir.node import Array
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.targets.feeds import Execute

FLOAT16_TOLERANCE = 1e-2  # a device rounds every result to float16, where the CPU keeps most in float32


class Runner(Protocol):
    """Feeds tokens to a model, and holds the state of one text."""

    # True if only the first call after `rewind` may feed several tokens, and gives a result for the last alone.
    prompt_then_singles: bool

    def rewind(self, length: int) -> int:
        """Keep at most the first `length` tokens of the text. Returns how many were kept, which may be none."""

    def feed(self, tokens: Sequence[int]) -> Array:
        """The model's result for each token, as float32 [tokens, width]. The caller checks ids and limits."""

    def feed_for_last(self, tokens: Sequence[int]) -> Array:
        """As `feed`, but only the last token's result. A long prompt's results could take gigabytes."""


Encoder = Callable[[Sequence[Sequence[int]]], Array]  # gives float32 [texts, width]. The caller checks ids and limits.


class Sampling(Struct, frozen=True):
    max_tokens: int
    temperature: float
    seed: int
    stop_tokens: tuple[int, ...]
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0  # for each token that is in the prompt or the answer


class Speculation(Struct, frozen=True):
    """Guess tokens from the prompt, or with a smaller model's artefact, and check several at once."""

    draft: Path | None = None


class Device(Struct, frozen=True):
    kind: str  # such as CPU, GPU or NPU
    name: str
    driver: str | None = None  # its version, where the runtime tells it


Emit = Callable[[int], bool]  # takes each new token, and says whether to go on
Generator = Callable[[Sequence[int], Sampling, Emit], None]


class Session(ABC):
    """A loaded artefact. It serves one thread at a time."""

    notes: Sequence[str] = ()  # what the user should know of where and how it runs
    tolerance: float  # the mean KL divergence from float32 that the runtime's rounding can explain
    slow: bool = False  # an emulator, to which `verify` feeds few tokens
    packages: tuple[str, ...] = ("openvino", "openvino-genai")  # those whose versions matter to its speed

    @abstractmethod
    def runner(self) -> Runner:
        """The most precise way to run the artefact."""

    @abstractmethod
    def encoder(self) -> Encoder:
        """Takes the place of `runner` for a model that embeds or ranks."""

    def towers(self, precise: bool = False) -> Execute:
        """Runs the graphs that make vectors of pictures and of tokens."""
        raise DamagedArtifactError("The manifest says that the model reads pictures, which its target cannot.")

    def hardware(self) -> Device | None:
        """What runs the artefact. None stands for this machine's processor."""
        return None

    def choose_device(self, name: str) -> None:
        """Asked for before anything runs. Most sessions have one device, and take only its name."""
        own = device.kind if (device := self.hardware()) else "CPU"
        if name.strip().upper() != own.upper():
            raise GgmlcError(
                f"This artefact cannot run on {quoted(name)}: its only device here is {own}.",
                "Leave out --device, which chooses among GPUs for a gpu artefact.",
            )

    def fast_runner(self) -> Runner | None:
        """The runner for ggmlc's own loop, if the runtime's default precision is lower than that of `runner`."""
        return None

    def generator(self, speculation: Speculation | None) -> Generator | None:
        """The runtime's own way to generate, if it has one. Asked for once."""
        return None

    def require_speculation(self, speculation: Speculation) -> None:
        raise GgmlcError(
            "This artefact cannot decode speculatively.",
            "Leave out --draft and --prompt-lookup, or compile the model for cpu or gpu.",
        )

    def first_choices(self, prompts: Sequence[Sequence[int]], precise: bool) -> list[int] | None:
        """The likeliest token after each prompt in turn, if the vendor's pipeline rewrites the graph to generate."""
        return None

    def vendor_results(self, texts: Sequence[str], query: str | None) -> Array | None:
        """Unit vectors, or with a query probabilities, if the vendor has a pipeline that embeds or ranks by itself."""
        return None

    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        """Inner values, by which `verify` finds a diverging layer: `layer.N`, or the caches by input name."""
        return {}
