"""The one error that users see."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

# How C++, oneDNN, OpenVINO, ONNX Runtime, OpenCL and Level Zero word it.
_FAILED_ALLOCATION = re.compile(
    r"bad.alloc|(failed to|could not|cannot|can not|can't) allocate|out.of.(host.|device.)?memory|allocation.fail",
    re.IGNORECASE,
)


class GgmlcError(Exception):
    """A refusal or a failure: what went wrong, and what to do next. Both are whole sentences."""

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.cause} {self.next_step}"


class DamagedModelError(GgmlcError):
    """A GGUF file breaks the format or contradicts itself."""

    def __init__(
        self, cause: str, next_step: str = "Choose another conversion of the model, or convert it anew."
    ) -> None:
        super().__init__(cause, next_step)


class UnsupportedModelError(GgmlcError):
    """A valid file uses something that cannot be compiled correctly."""

    def __init__(self, cause: str, next_step: str = "Choose a model that docs/models.md lists.") -> None:
        super().__init__(cause, next_step)


class DamagedArtifactError(GgmlcError):
    """An artefact is incomplete, altered or malformed."""

    def __init__(self, cause: str, next_step: str = "Copy the whole folder again, or compile it anew.") -> None:
        super().__init__(cause, next_step)


class TooLongError(GgmlcError):
    """A text has more tokens than the artefact takes."""


class OutOfMemoryError(GgmlcError):
    def __init__(
        self,
        cause: str = "Memory ran out.",
        next_step: str = "Close other programs, or choose a smaller model or --context.",
    ) -> None:
        super().__init__(cause, next_step)


class ActivationOverflowError(GgmlcError):
    def __init__(
        self,
        cause: str = "The model's activations overflowed on this device, so it cannot answer.",
        next_step: str = "Compile it for the cpu target, which computes in float32.",
    ) -> None:
        super().__init__(cause, next_step)


def quoted(text: str, limit: int = 80) -> str:
    """Untrusted text for a message: short, on one line, with control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def last_line(error: Exception) -> str:
    """Native libraries put the trail of source locations first, and the reason last."""
    return str(error).strip().rpartition("\n")[2].strip() or type(error).__name__


@contextmanager
def system_errors() -> Iterator[None]:
    """Report what the operating system refuses as any other failure."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        where = f" at {quoted(str(error.filename), 300)}" if error.filename else ""
        next_step = "Free some space." if error.errno == errno.ENOSPC else "Check the path and its permissions."
        raise GgmlcError(f"{error.strerror or error}{where}.", next_step) from error
    except MemoryError as error:
        raise OutOfMemoryError from error


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_FAILED_ALLOCATION.search(str(error)))


@contextmanager
def vendor_errors(what: str, next_step: str) -> Iterator[None]:
    """Report the failure of a vendor's library. `what` is the start of a sentence: "onert could not load the model"."""
    try:
        yield
    except GgmlcError:
        raise
    except Exception as error:  # the libraries' errors share no base class
        if is_out_of_memory(error):
            raise OutOfMemoryError(f"{what}, because memory ran out.") from error
        raise GgmlcError(f"{what}: {quoted(last_line(error), 400)}.", next_step) from error
