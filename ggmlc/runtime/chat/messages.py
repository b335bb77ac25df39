"""Reads messages and tools in OpenAI's shapes, into the plain form that chat templates take."""

import binascii
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ggmlc.support.errors import GgmlcError, quoted

type Message = dict[str, Any]  # its `content` is text, and a call's `arguments` are a dict
type Tool = dict[str, Any]  # as OpenAI has it: a `type`, and a `function` with a `name`
type Mark = Callable[[str, Any], str]  # gives a text, after a marker for each of some pictures

MAX_MESSAGES, MAX_TOOLS = 20_000, 512
_CONSUMED = ("images", "tool_calls")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)


class _Text(Struct, tag="text"):
    text: str


class _Url(Struct):
    url: str


class _Picture(Struct, tag="image_url"):
    image_url: _Url | str


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] = {}


class _Call(Struct):
    function: _Called
    id: str | None = None


class _Message(Struct):
    role: str
    content: str | list[_Text | _Picture] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


def read_messages(messages: object, mark: Mark) -> list[Message]:
    """Keys that OpenAI lacks go on to the template, except for `images`."""
    example = 'Give a list like [{"role": "user", "content": "Hello"}].'
    given = _converted(messages, Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)], "messages", example)
    read: list[Message] = []
    calls: dict[str | None, tuple[str, str]] = {}  # by the caller's id: ours, and the function's name
    count = 0
    for whole, message in zip(given, _converted(given, list[_Message], "messages", example), strict=True):
        if message.content is None and message.role != "assistant":
            raise GgmlcError(f"The messages are malformed: message {len(read)} has no content.", example)
        plain = {key: value for key, value in whole.items() if value is not None and key not in _CONSUMED}
        plain["role"] = "system" if message.role == "developer" else message.role
        plain["content"] = mark("", whole.get("images") or ()) + _text(message.content or "", mark)
        for call in message.tool_calls or ():
            count += 1
            calls[call.id] = own_id, name = f"call{count:05}", call.function.name  # Mistral takes only nine characters
            function = {"name": name, "arguments": _arguments(call.function)}
            plain.setdefault("tool_calls", []).append({"id": own_id, "type": "function", "function": function})
        if message.role == "tool":
            if message.tool_call_id not in calls:
                raise GgmlcError(
                    f"Message {len(read)} is the result of no earlier tool call.",
                    "Put the assistant's message with the call before it, and give the call's id as `tool_call_id`.",
                )
            plain["tool_call_id"], plain["name"] = calls[message.tool_call_id]
        read.append(plain)
    return read


def read_tools(tools: object) -> list[Tool]:
    example = 'Give a list like [{"type": "function", "function": {"name": "add", "parameters": {...}}}].'
    listed = _converted(tools, Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)], "tools", example)
    functions = [tool.function for tool in listed]
    if len({function.name for function in functions}) < len(functions):
        raise GgmlcError("Two tools have the same name.", "Rename one.")
    return [
        {
            "type": "function",
            "function": {
                "name": function.name,
                "description": function.description or "",
                "parameters": function.parameters or {"type": "object", "properties": {}},
            }
            | ({"strict": True} if function.strict else {}),
        }
        for function in functions
    ]


def with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    """The text ends the system message, or becomes one."""
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _converted(value: object, kind: Any, what: str, example: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise GgmlcError(f"The {what} are malformed: {quoted(str(error), 300)}.", example) from None


def _text(content: str | Sequence[_Text | _Picture], mark: Mark) -> str:
    """Neighbouring texts are joined by a line end, as llama.cpp joins them."""
    if isinstance(content, str):
        return mark(content, ())
    pieces, previous = [], None
    for part in content:
        if isinstance(part, _Picture):
            pieces.append(mark("", [_data(part.image_url if isinstance(part.image_url, str) else part.image_url.url)]))
        else:
            pieces.append("\n" * isinstance(previous, _Text) + mark(part.text, ()))
        previous = part
    return "".join(pieces)


def _data(url: str) -> bytes:
    next_step = "Give the picture itself, as data:image/png;base64,..."
    if not (header := _DATA_URL.match(url)):
        raise GgmlcError(f"The picture {quoted(url)} is not a data URL, and ggmlc fetches nothing.", next_step)
    try:
        return binascii.a2b_base64(url[header.end() :])
    except ValueError:
        raise GgmlcError("A picture's data is not valid base64.", next_step) from None


def _arguments(function: _Called) -> Mapping[str, Any]:
    if not isinstance(function.arguments, str):
        return function.arguments
    try:
        if isinstance(arguments := json.loads(function.arguments or "{}"), dict):
            return arguments
    except ValueError, RecursionError:
        pass
    raise GgmlcError(
        f"The arguments of a call of {quoted(function.name)} are not a JSON object.", "Give them as the model did."
    )
