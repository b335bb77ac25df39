"""Runs an object in a child process, so that a crash in a vendor's library becomes an error.

`multiprocessing` would import the user's main script again, which breaks a script without a guard.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from threading import Event, Thread
from typing import Any, Concatenate, NamedTuple, Self

from ggmlc.support.errors import GgmlcError, OutOfMemoryError, is_out_of_memory, last_line, quoted

_KILLED = -9  # as Linux ends a process when memory runs out
_LOG_LINES = 200
_WATCH_INTERVAL = 0.02


class Budget(NamedTuple):
    """The time and the memory that a child may use for one call, or to start."""

    seconds: float
    memory: int


class ChildError(GgmlcError):
    """The child raised an error of another kind, or died."""


def log_ending(log: Iterable[str], lines: int = 20) -> str:
    """The end of a vendor's log, as text to append to the sentence that reports its failure."""
    last = [quoted(line, 400) for line in deque(filter(None, map(str.strip, log)), lines)]
    if len(last) > 1:
        return " Its log ends:\n" + "".join(f"  {line}\n" for line in last)
    return "".join(f" It said {line}." for line in last)


class Child[T]:
    """`make()` runs in the child. It, and everything that is passed or returned, must be picklable."""

    def __init__(
        self,
        what: str,
        make: Callable[[], T],
        *,
        next_step: str,
        environment: Mapping[str, str] = {},
        budget: Budget | None = None,
        explain: Callable[[list[str]], str] = lambda log: "",  # from what the child printed, more on why it failed
    ) -> None:
        self._what, self._next_step, self._explain = what, next_step, explain
        pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", __name__]
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._process: Any = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env={**os.environ, **paths, **environment}
        )
        self._log: deque[bytes] = deque(maxlen=_LOG_LINES)
        self._logger = Thread(target=self._log.extend, args=[self._process.stderr], daemon=True)
        self._logger.start()
        self.close = weakref.finalize(self, _stop, self._process, self._logger)
        self._stopped_because: str | None = None
        self._budget = budget
        self._exchange(make)

    @property
    def alive(self) -> bool:
        return self.close.alive and self._process.poll() is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call[R, **P](self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._exchange((method, args, kwargs))
        return result

    def _exchange(self, request: object) -> Any:
        answered = Event()
        if self._budget:
            Thread(target=self._enforce, args=[self._budget, answered], daemon=True).start()
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            failure, result = pickle.load(self._process.stdout)
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            failure = self._stopped_because or f"crashed with status {self._process.returncode}"
            if not self._stopped_because and self._process.returncode == _KILLED:
                failure = OutOfMemoryError(f"{self._what} was killed, most likely because memory ran out.")
        except KeyboardInterrupt:  # the next call would take this one's reply for its own
            self._stopped_because, self._next_step = "was interrupted", "Load the model again."
            self.close()
            raise
        finally:
            answered.set()
        if failure is None:
            return result
        if isinstance(failure, GgmlcError):
            raise failure
        self.close()
        log = [line.decode(errors="replace").rstrip() for line in self._log]
        raise ChildError(f"{self._what} {failure}.{self._explain(log)}", self._next_step)

    def _enforce(self, budget: Budget, answered: Event) -> None:
        import psutil

        deadline = time.monotonic() + budget.seconds
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            while not answered.wait(_WATCH_INTERVAL):
                # On Windows, the Python of a virtual environment is a launcher that starts the real one.
                family = [process, *process.children()] if psutil.WINDOWS else [process]
                if sum(member.memory_info().rss for member in family) > budget.memory:
                    self._stopped_because = f"needed over {budget.memory >> 20} MiB of memory"
                elif time.monotonic() > deadline:
                    self._stopped_because = f"did not finish within {budget.seconds:g} seconds"
                if self._stopped_because:
                    self._process.kill()


def _stop(process: Any, logger: Thread) -> None:
    process.kill()
    process.wait()
    logger.join(5)
    for stream in (process.stdin, process.stdout):
        with suppress(OSError):
            stream.close()
    if not logger.is_alive():
        process.stderr.close()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches us too, but a chat goes on after it
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the libraries print goes to the log
    served: list[object] = []
    while True:
        reply: tuple[object, object] = None, None
        try:
            request = pickle.load(sys.stdin.buffer)
            if served:
                method, args, kwargs = request
                reply = None, method(served[0], *args, **kwargs)
            else:
                served.append(request())
        except EOFError:
            return
        except GgmlcError as error:
            reply = error, None
        except Exception as error:
            reply = OutOfMemoryError() if is_out_of_memory(error) else f"failed: {quoted(last_line(error), 400)}", None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
