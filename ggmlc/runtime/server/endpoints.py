"""What each endpoint answers. These run in a model's own thread, and yield one JSON body or a stream of them."""

import base64
import secrets
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ggmlc.ir.program import Task
from ggmlc.runtime.chat.calls import ToolCall
from ggmlc.runtime.generation import Generation
from ggmlc.runtime.model import Model
from ggmlc.runtime.server import requests
from ggmlc.runtime.server.errors import ApiError
from ggmlc.runtime.server.lanes import Job

type Json = dict[str, Any]

_FIELDS = {"answer": "content", "reasoning": "reasoning_content"}


def chat(model: Model, body: requests.Chat, job: Job) -> Iterator[Json]:
    most_calls = None if body.parallel_tool_calls else 1
    with closing(job.started(model.generate(**body.arguments()))) as generation:
        if body.stream:
            choices = ({"delta": delta} for delta in _deltas(generation, most_calls))
            yield from _streamed(_header("chat.completion.chunk", body), body, generation, choices, {"delta": {}})
            return
        if "tool_calls" in (message := generation.message):
            message["tool_calls"] = message["tool_calls"][:most_calls]
        yield _whole(_header("chat.completion", body), generation, {"message": message})


def complete(model: Model, body: requests.Completion, job: Job) -> Iterator[Json]:
    with closing(job.started(model.generate(**body.arguments()))) as generation:
        header = _header("text_completion", body)
        if body.stream:
            yield from _streamed(header, body, generation, ({"text": piece} for piece in generation), {"text": ""})
        else:
            yield _whole(header, generation, {"text": str(generation)})


def embed(model: Model, body: requests.Embeddings, job: Job) -> Iterator[Json]:
    texts = [body.input] if isinstance(body.input, str) else body.input
    pooled, usage = model.artifact.manifest.pooled, _reading_usage(model, texts, None)
    if pooled and body.dimensions not in (None, pooled.width):
        raise ApiError(400, f"This model's vectors have {pooled.width} dimensions. Leave out `dimensions`.")
    vectors = (
        base64.b64encode(vector.astype("<f4")).decode() if body.encoding_format == "base64" else vector.tolist()
        for vector in model.embed(texts)
    )
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    yield {"object": "list", "model": body.model, "data": data, "usage": usage}


def rerank(model: Model, body: requests.Rerank, job: Job) -> Iterator[Json]:
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    scores = sorted(enumerate(model.rerank(body.query, texts).tolist()), key=lambda pair: -pair[1])
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in scores[: body.top_n]
    ]
    yield {"object": "list", "model": body.model, "results": results, "usage": _reading_usage(model, texts, body.query)}


# By path: the task that a model needs, the body, and the work.
ENDPOINTS: dict[str, tuple[Task, type[requests.Body], Any]] = {
    "/v1/chat/completions": (Task.GENERATE, requests.Chat, chat),
    "/v1/completions": (Task.GENERATE, requests.Completion, complete),
    "/v1/embeddings": (Task.EMBED, requests.Embeddings, embed),
    "/v1/rerank": (Task.RANK, requests.Rerank, rerank),
}


def _deltas(generation: Generation, most_calls: int | None) -> Iterator[Json]:
    yield {"role": "assistant", "content": ""}
    calls = 0
    for part in generation.parts():
        if not isinstance(part, ToolCall):
            yield {_FIELDS[part.kind]: part.text}
        elif calls != most_calls:
            yield {"tool_calls": [{"index": calls} | part.for_openai()]}
            calls += 1


def _header(kind: str, body: requests.Body) -> Json:
    prefix = "chatcmpl" if kind.startswith("chat") else "cmpl"
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": body.model}


def _whole(header: Json, generation: Generation, choice: Json) -> Json:
    return header | _only_choice(choice, generation.finish_reason) | _usage(generation)


def _streamed(
    header: Json, body: requests.Generating, generation: Generation, choices: Iterator[Json], last: Json
) -> Iterator[Json]:
    yield from (header | _only_choice(choice, None) for choice in choices)
    yield header | _only_choice(last, generation.finish_reason)
    if body.stream_options.include_usage:
        yield header | {"choices": []} | _usage(generation)


def _only_choice(choice: Json, finish_reason: str | None) -> Json:
    return {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}]}


def _usage(generation: Generation) -> Json:
    prompt, reply = generation.prompt_tokens, len(generation.tokens)
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}}


def _reading_usage(model: Model, texts: list[str], query: str | None) -> Json:
    count = sum(map(len, model.read(texts, query, truncate=False)))
    return {"prompt_tokens": count, "total_tokens": count}
