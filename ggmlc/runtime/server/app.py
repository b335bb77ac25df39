"""The routes, and the exchange of one request with its client."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ggmlc.runtime.server.access import require_key, require_local
from ggmlc.runtime.server.endpoints import ENDPOINTS, Json
from ggmlc.runtime.server.errors import ApiError
from ggmlc.runtime.server.lanes import Job, Lane
from ggmlc.runtime.server.requests import Generating, parse
from ggmlc.support.errors import quoted

MAX_BODY = 32_000_000  # bytes
_HEALTH = "/health"


def application(lanes: Mapping[str, Lane], api_key: str | None, local: bool) -> ASGIApp:
    """`local` says that it listens on loopback."""
    created = int(time.time())

    def lane_of(name: str) -> Lane:
        if name not in lanes:
            known = ", ".join(map(quoted, lanes))
            raise ApiError(404, f"There is no model {quoted(name)}. Choose from {known}.", "model_not_found")
        return lanes[name]

    def card(name: str) -> Json:
        manifest = lane_of(name).model.artifact.manifest
        facts = {"task": manifest.task, "context_length": manifest.limits.context}
        return {"id": name, "object": "model", "created": created, "owned_by": "ggmlc"} | facts

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def models(request: Request) -> Response:
        name = request.path_params.get("name")
        return JSONResponse(card(name) if name else {"object": "list", "data": list(map(card, lanes))})

    async def work(path: str, request: Request) -> Response:
        task, kind, endpoint = ENDPOINTS[path]
        body = parse(await _read_body(request), kind)
        lane = lane_of(body.model)
        if (own := lane.model.artifact.manifest.task) != task:
            right = next(each for each, (needed, *_) in ENDPOINTS.items() if needed == own)
            raise ApiError(400, f"The model {quoted(body.model)} is not made for {path}. Use {right}.")
        job = lane.submit(partial(endpoint, lane.model, body))
        return _JobResponse(job, isinstance(body, Generating) and body.stream)

    routes = [Route(_HEALTH, health), Route("/v1/models", models), Route("/v1/models/{name}", models)]
    routes += [Route(path, partial(work, path), methods=["POST"]) for path in ENDPOINTS]
    routed = Starlette(routes=routes, exception_handlers={ApiError: _refusal, HTTPException: _no_route})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        respond: ASGIApp = routed
        try:
            if local:
                require_local(Headers(scope=scope))
            if api_key and scope["path"] != _HEALTH:
                require_key(Headers(scope=scope), api_key)
        except ApiError as error:
            respond = _error_response(error)
        await respond(scope, receive, send)

    return guarded


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY:
                raise ApiError(413, f"The body has over {MAX_BODY:,} bytes, which is the limit. Send less at once.")
    except ClientDisconnect:
        raise ApiError(400, "The body is incomplete.") from None
    return bytes(body)


class _JobResponse(Response):
    """Its status waits for the job's first result. A client that leaves cancels the job."""

    def __init__(self, job: Job, streams: bool) -> None:
        super().__init__()
        self._job, self._streams = job, streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        left = asyncio.ensure_future(receive())  # after the body, the only message is that the client has gone
        left.add_done_callback(lambda _: self._job.cancel())
        try:
            result = await self._job.next()
            if self._streams:
                await self._stream(result, send)
            else:
                await Response(msgspec.json.encode(result), media_type="application/json")(scope, receive, send)
        except ApiError as error:
            await _error_response(error)(scope, receive, send)
        finally:
            left.cancel()

    async def _stream(self, result: Any, send: Send) -> None:
        async def event(data: bytes, more: bool) -> None:
            await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-store")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while result is not None:
                await event(msgspec.json.encode(result), more=True)
                result = await self._job.next()
            await event(b"[DONE]", more=False)
        except ApiError as error:
            await event(msgspec.json.encode(error.body), more=False)


def _error_response(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status)


async def _refusal(request: Request, error: Any) -> Response:
    return _error_response(error)


async def _no_route(request: Request, error: Any) -> Response:
    known = ", ".join(["GET /v1/models", *(f"POST {path}" for path in ENDPOINTS)])
    return _error_response(ApiError(error.status_code, f"There is no such endpoint. The endpoints are {known}."))
