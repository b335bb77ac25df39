"""The stream that hands an answer to the caller."""

import queue
import time
from collections.abc import Callable, Iterator
from threading import Event, Thread, current_thread, main_thread
from typing import Any, Literal

from ggmlc.runtime.chat.calls import ToolCall
from ggmlc.runtime.chat.replies import Part, Piece
from ggmlc.targets.session import Emit, Sampling


class Generation:
    """A reply as it is made. Iterate for the pieces of its answer; `str` waits for all of it.

    The work runs in a thread of its own, so that a caller who stops reading never keeps the model from others.
    """

    def __init__(
        self,
        produce: Callable[[Emit], None],
        read: Callable[[Iterator[int]], Iterator[Part]],
        sampling: Sampling,
        prompt_tokens: int,
        dropped_messages: int,
    ) -> None:
        self.prompt_tokens, self.dropped_messages = prompt_tokens, dropped_messages
        self._state = state = _State(sampling)
        self._unread = read(state.arrivals())
        self._read: list[Part] = []
        self._worker = Thread(target=state.run, args=[produce])
        self._worker.start()

    def parts(self) -> Iterator[Part]:
        """What has not been read yet, as it arrives: pieces of reasoning and of the answer, and whole tool calls."""
        for part in self._unread:
            self._read.append(part)
            yield part
        self._state.end()
        self.close()  # the next request's thread then reuses this one's heap, and does not grow another

    @property
    def reasoning(self) -> str:
        """Waits for the whole reply, as `tool_calls` and `message` do."""
        return self._text("reasoning")

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self._whole() if isinstance(part, ToolCall)]

    @property
    def message(self) -> dict[str, Any]:
        """The reply in OpenAI's shape, to append to the messages of the next request."""
        calls = [call.for_openai() for call in self.tool_calls]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        content = str(self) or (None if calls else "")
        return {"role": "assistant", "content": content} | {key: value for key, value in extras.items() if value}

    @property
    def tokens(self) -> list[int]:
        """The tokens so far, without a token that only ends the reply."""
        return self._state.tokens[: self._state.stopped_at]

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"] | None:
        """None until it ends, or if it was closed early."""
        reason = self._state.finish_reason if self._state.stopped_at is None else "stop"
        return "tool_calls" if reason == "stop" and any(isinstance(part, ToolCall) for part in self._read) else reason

    @property
    def tokens_per_second(self) -> float | None:
        """After the first token."""
        times = self._state.times
        return (len(times) - 1) / (times[-1] - times[0]) if times and times[-1] > times[0] else None

    def __iter__(self) -> Generation:
        return self

    def __next__(self) -> str:
        return next(part.text for part in self.parts() if isinstance(part, Piece) and part.kind == "answer")

    def __str__(self) -> str:
        return self._text("answer")

    def cancel(self) -> None:
        """Stop generating, without waiting for that. Any thread may call this."""
        self._state.cancelled.set()

    def close(self) -> None:
        """Stop generating."""
        self.cancel()
        self._worker.join()

    def __del__(self) -> None:
        self.cancel()

    def _whole(self) -> list[Part]:
        for _ in self.parts():
            pass
        return self._read

    def _text(self, kind: str) -> str:
        return "".join(part.text for part in self._whole() if isinstance(part, Piece) and part.kind == kind)


class _State:
    """What the worker shares with a `Generation`, kept apart so that dropping the latter stops the former."""

    def __init__(self, sampling: Sampling) -> None:
        self.cancelled = Event()
        self.tokens: list[int] = []
        self.times: list[float] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.stopped_at: int | None = None  # how many tokens had been read when a stop string ended the reply
        self._sampling = sampling
        self._for_main_thread = current_thread() is main_thread()
        self._queue: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()
        self._taken: int | None = 0  # None once there are no more to take

    def run(self, produce: Callable[[Emit], None]) -> None:
        try:
            produce(self._emit)
            if not self.cancelled.is_set():
                self.finish_reason = "length" if len(self.tokens) >= self._sampling.max_tokens else "stop"
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)

    def arrivals(self) -> Iterator[int]:
        while isinstance(item := self._queue.get(), int):
            self._taken = (self._taken or 0) + 1
            yield item
        self._taken = None
        if item:
            raise item

    def end(self) -> None:
        """The reply has been read. If tokens are left, it ended at a stop string."""
        self.stopped_at = self._taken

    def _emit(self, token: int) -> bool:
        if self._for_main_thread and not main_thread().is_alive():  # the program is only waiting for us to exit
            self.cancelled.set()
        if token not in self._sampling.stop_tokens:
            self.tokens.append(token)
            self.times.append(time.perf_counter())
            self._queue.put(token)
        return not self.cancelled.is_set()
