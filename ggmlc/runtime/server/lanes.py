"""Each model serves its requests one at a time, in the order of their arrival."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ggmlc.runtime.generation import Generation
from ggmlc.runtime.model import Model
from ggmlc.runtime.server.errors import ApiError

MAX_WAITING = 64  # requests for each model, with the one that is being served


class Job:
    """Carries results from a model's thread to the event loop. The thread never waits for a slow client."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[Any] = asyncio.Queue()
        self._generation: Generation | None = None
        self._cancelled = False

    def started(self, generation: Generation) -> Generation:
        self._generation = generation
        if self._cancelled:
            generation.cancel()
        return generation

    def run(self, work: Callable[[Job], Iterator[Any]]) -> None:
        try:
            for result in () if self._cancelled else work(self):
                self._post(result)
            self._post(None)
        except Exception as error:
            self._post(ApiError.of(error, by_client=self._generation is None))

    async def next(self) -> Any:
        """None after the last result."""
        if isinstance(result := await self._results.get(), ApiError):
            raise result
        return result

    def cancel(self) -> None:
        self._post(ApiError(503, "The server is shutting down. Try again when it is back."))
        self._cancelled = True
        if self._generation:
            self._generation.cancel()

    def _post(self, result: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)


class Lane:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._thread = ThreadPoolExecutor(1)
        self._jobs: set[Job] = set()

    def submit(self, work: Callable[[Job], Iterator[Any]]) -> Job:
        if len(self._jobs) >= MAX_WAITING:
            raise ApiError(429, f"{MAX_WAITING} requests are waiting for this model already. Try again later.", "busy")
        self._jobs.add(job := Job())
        self._thread.submit(job.run, work).add_done_callback(lambda _: self._jobs.discard(job))
        return job

    def cancel(self) -> None:
        for job in self._jobs.copy():
            job.cancel()
