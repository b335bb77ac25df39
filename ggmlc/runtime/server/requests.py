"""The bodies of requests. A parameter that is not listed here is refused."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ggmlc.runtime.model import DEFAULT_MAX_TOKENS
from ggmlc.runtime.server.errors import ApiError
from ggmlc.support.errors import quoted

MAX_TEXTS = 2048
type _Texts = Annotated[list[str], Meta(min_length=1, max_length=MAX_TEXTS)]

# Clients send these unasked. At these values they change nothing.
_NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "top_logprobs": [0],
    "echo": [False],
    "suffix": [""],
    "store": [False],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
}
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # they ask for nothing


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True): ...


class Body(_Strict, kw_only=True):
    model: str


class _StreamOptions(_Strict):
    include_usage: bool = False


class Generating(Body, kw_only=True):
    max_tokens: int = DEFAULT_MAX_TOKENS
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)

    def arguments(self) -> dict[str, Any]:
        """For `Model.generate`."""
        same = {name: getattr(self, name) for name in ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")}
        return same | {"repeat_penalty": self.repetition_penalty}


class Completion(Generating, kw_only=True):
    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=1)]

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"prompt": "".join(self.prompt), "raw": True}


class _NamedSchema(_Strict):
    schema: dict[str, Any] = {}
    name: str = ""
    description: str | None = None
    strict: bool | None = None  # every schema is kept strictly


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @property
    def schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(400, "`response_format` has a `json_schema` if, and only if, that is its type.")
        return self.json_schema.schema if self.json_schema else {"type": "object"} if self.type != "text" else None


class _Message(_Strict):
    """Unlike `Model.generate`, it takes no `images`, which may be paths."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    # OpenAI's client adds these to a reply that it hands back.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: Any = None
    parsed: Any = None


class Chat(Generating, kw_only=True):
    messages: list[_Message]
    max_completion_tokens: int | None = None
    response_format: _ResponseFormat | None = None
    tools: list[Any] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {
            "prompt": [msgspec.structs.asdict(message) for message in self.messages],
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "json_schema": self.response_format.schema if self.response_format else None,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
        }


class Embeddings(Body, kw_only=True):
    input: str | _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class _Document(_Strict):
    text: str


class Rerank(Body, kw_only=True):
    query: str
    documents: Annotated[list[str | _Document], Meta(max_length=MAX_TEXTS)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False


def parse[Kind: Body](data: bytes, kind: type[Kind]) -> Kind:
    try:
        given = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        raise ApiError(400, "The body is not a JSON object in UTF-8. Check its quotes and brackets.") from None
    asked = {
        name: value
        for name, value in given.items()
        if value is not None and name not in _LABELS and not _is_neutral(name, value)
    }
    for name in sorted(asked.keys() - set(kind.__struct_fields__)):
        raise ApiError(400, f"ggmlc cannot honour the parameter {quoted(name)}. Leave it out.", "unsupported_parameter")
    try:
        return msgspec.convert(asked, kind)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The request is malformed: {quoted(str(error), 300)}. Correct that field.") from None


def _is_neutral(name: str, value: object) -> bool:
    """A `logprobs` of 0, unlike false, asks for those of the chosen tokens."""
    return value is False if name == "logprobs" else value in _NEUTRAL.get(name, ())
