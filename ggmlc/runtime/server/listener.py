"""Loads artefacts, and serves them until it is interrupted."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

import uvicorn

from ggmlc.runtime.model import load, open_artifact
from ggmlc.runtime.server.access import is_loopback
from ggmlc.runtime.server.app import application
from ggmlc.runtime.server.lanes import Lane
from ggmlc.support.errors import GgmlcError, quoted

_MAX_CONNECTIONS = 256
_PATIENCE = 3  # seconds for which a client may keep the server from ending


def serve(
    paths: Sequence[Path],
    host: str,
    port: int,
    api_key: str | None,
    device: str | None,
    note: Callable[[str], None],
    ready: Callable[[str, Sequence[str]], None],
) -> None:
    """`ready` gets the API's address and the models' names. `device` is for the gpu artefacts, if there are any."""
    local, names = is_loopback(host), [Path(os.path.abspath(path)).name for path in paths]  # noqa: PTH100 (keeps links)
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable() and " " not in api_key):
        raise GgmlcError("The API key is empty, or has a space or a character outside ASCII.", "Choose another.")
    if not (local or api_key):
        raise GgmlcError(
            f"On {quoted(host)}, other machines could use the server.", "Give it a key with --api-key or GGMLC_API_KEY."
        )
    if len(set(names)) < len(names):
        raise GgmlcError("Two folders have the same name, which is a model's id.", "Rename one.")
    with _listening(host, port) as listener:
        placed = [path for path in paths if open_artifact(path).manifest.target == "gpu"] or paths
        models = (load(path, device=device if path in placed else None) for path in paths)
        lanes = dict(zip(names, map(Lane, models), strict=True))
        for name, lane in lanes.items():
            for text in lane.model.notes:
                note(f"{name}: {text}")
            lane.model.prepare()
        settings = uvicorn.Config(
            application(lanes, api_key, local),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=_PATIENCE,
        )
        ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1", names)
        with suppress(KeyboardInterrupt):
            _Server(settings, list(lanes.values())).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise GgmlcError(
            f"Cannot listen on port {port} of {quoted(host)}: {reason}.", "Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer waits 40 ms behind its headers
    return listener


class _Server(uvicorn.Server):
    """uvicorn would wait for every answer to end."""

    def __init__(self, settings: uvicorn.Config, lanes: Sequence[Lane]) -> None:
        super().__init__(settings)
        self._lanes = lanes

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        for lane in self._lanes:
            lane.cancel()
