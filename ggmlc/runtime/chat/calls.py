"""Tool calls, in the spellings of Qwen, Llama 3, Mistral, Gemma 4 and gpt-oss."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, field

from ggmlc.runtime.chat.messages import Tool

OPENERS = ("<tool_call>", "<|tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
MARKERS = (*OPENERS, "</tool_call>", "<tool_call|>", "[CALL_ID]", "[ARGS]", '<|"|>')

_BETWEEN = re.compile(rf"(?:{'|'.join(map(re.escape, OPENERS))}|</tool_call>|<tool_call\|>|[\s;])*+")
_MISTRAL = re.compile(r"([\w.-]++)(?:\[CALL_ID\]\w*+)?\[ARGS\]\s*")
_XML = re.compile(r"<function=([^>]++)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"\s*+<parameter=([^>]++)>\n?(.*?)\n?</parameter>\s*+", re.DOTALL)
_GEMMA = re.compile(r"call:([\w.-]++)(\{.*?)(?:<tool_call\|>|\Z)", re.DOTALL)
_GEMMA_TEXT_OR_KEY = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*+([^\s:,{}\[\]<"][^:,{}\[\]<]*+)(?=:)', re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)  # models write line ends in strings unescaped


class ToolCall(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")

    def for_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


def describe_tools(tools: Sequence[Tool]) -> str:
    """For a template that has no tools. It asks for Qwen's spelling, which the most models know."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = spelt_call({"name": "the function's name", "arguments": {"an argument": "its value"}})
    return f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}"


def spelt_call(function: Mapping[str, Any]) -> str:
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"


def spelt_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def call_schema(tools: Sequence[Tool]) -> dict[str, Any]:
    """The JSON schema of one call. Each function's schema moves, so its references have to move with it."""
    functions = [tool["function"] for tool in tools]
    homes = {f"f{index}": function for index, function in enumerate(functions)}
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": function["name"]}, "arguments": {"$ref": f"#/$defs/{home}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for home, function in homes.items()
    ]
    schemas = {
        home: {"type": "object", "additionalProperties": not function["parameters"].keys() & {"properties"}}
        | json.loads(json.dumps(function["parameters"]).replace('"$ref": "#', f'"$ref": "#/$defs/{home}'))
        for home, function in homes.items()
    }
    return {"anyOf": calls, "$defs": schemas}


def parse_calls(text: str, tools: Sequence[Tool]) -> tuple[list[ToolCall], str]:
    """The calls that a text starts with, and the rest. One that is malformed, or of an unknown tool, stays text."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    calls, end = [], 0
    with suppress(ValueError, RecursionError):
        while True:
            found, after = _next_calls(text, _past_markers(text, end), schemas)
            if not found or not all(isinstance(arguments, dict) and name in list(schemas) for name, arguments in found):
                break
            json.dumps(found, ensure_ascii=False, allow_nan=False).encode()  # no lone surrogate, and no infinity
            calls += [ToolCall(name, arguments) for name, arguments in found]
            end = after
    rest = text[end:]
    return calls, re.sub(r"\A\s*(</tool_call>|<tool_call\|>)?\s*", "", rest) if calls else rest


def _past_markers(text: str, start: int) -> int:
    markers = _BETWEEN.match(text, start)
    return markers.end() if markers else start


def _next_calls(text: str, start: int, schemas: Mapping[str, Any]) -> tuple[list[tuple[Any, Any]], int]:
    if match := _XML.match(text, start):
        return [(match[1], dict(_xml_arguments(match[2], schemas.get(match[1], {}))))], match.end()
    if match := _GEMMA.match(text, start):
        as_json = _GEMMA_TEXT_OR_KEY.sub(lambda each: json.dumps(each[1] if each[2] is None else each[2]), match[2])
        return [(match[1], _DECODER.decode(as_json))], match.end()
    if match := _MISTRAL.match(text, start):
        arguments, end = _DECODER.raw_decode(text, match.end())
        return [(match[1], arguments)], end
    value, end = _DECODER.raw_decode(text, start)
    listed = [each if isinstance(each, dict) else {} for each in (value if isinstance(value, list) else [value])]
    return [(each.get("name"), each.get("arguments", each.get("parameters", {}))) for each in listed], end


def _xml_arguments(body: str, schema: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A text has no quotes here, so only the schema tells it from a number."""
    properties, end = schema.get("properties"), 0
    while match := _XML_ARGUMENT.match(body, end):
        (name, value), end = match.groups(), match.end()
        if not _takes_text(properties.get(name) if isinstance(properties, dict) else None):
            with suppress(ValueError):
                value = _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(value, value))
        yield name, value
    if body[end:].strip():
        raise ValueError(body)


def _takes_text(schema: object) -> bool:
    match schema:
        case {"type": "string"}:
            return True
        case {"type": list(kinds)}:
            return "string" in kinds
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return any(map(_takes_text, options))
        case {"enum": list(values)}:
            return any(isinstance(value, str) for value in values)
    return False
