"""What a caller demands of a reply's form: a schema, tool calls, or stop strings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ggmlc.runtime.chat import calls, replies
from ggmlc.runtime.chat.messages import Tool, read_tools
from ggmlc.support.errors import GgmlcError, quoted

MAX_STOPS, MAX_STOP_SIZE = 64, 1000


@dataclass(frozen=True)
class Demands:
    tools: Sequence[Tool]  # those that the model is told of
    schema: Mapping[str, Any] | None  # of the whole reply, which is a call if there are tools
    stops: Sequence[str]

    @classmethod
    def checked(
        cls,
        tools: object,
        tool_choice: str | Mapping[str, Any],
        schema: Mapping[str, Any] | None,
        stop: str | Iterable[str] | None,
        default_stops: Sequence[str],
    ) -> Demands:
        offered = read_tools(tools or [])
        offered, forced = [] if tool_choice == "none" else offered, _forced(offered, tool_choice)
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if len(stops) > MAX_STOPS or not all(
            isinstance(each, str) and 0 < len(each) <= MAX_STOP_SIZE for each in stops
        ):
            raise GgmlcError(
                "A stop string is empty or too long, or there are too many.",
                f"Give at most {MAX_STOPS} texts, each of 1 to {MAX_STOP_SIZE:,} characters.",
            )
        if schema is not None and offered:
            raise GgmlcError("An answer cannot both keep a schema and call tools.", "Leave one of them out.")
        if not forced and any(tool["function"].get("strict") for tool in offered):
            raise GgmlcError(
                "A strict tool's arguments can be held to its schema only if the call is forced.",
                'Leave out `strict`, or give a `tool_choice` of "required".',
            )
        if forced:
            schema = calls.call_schema(forced)
        if schema is not None and stops:
            raise GgmlcError("A stop string could cut the JSON short.", "Leave out the stop strings.")
        return cls(offered, schema, () if schema is not None else (*stops, *default_stops))

    def markers(self, is_chat: bool) -> Sequence[str]:
        """The control tokens that `parts` has to see."""
        if not is_chat or self.schema is not None:
            return ()
        return (*replies.REASONING_MARKERS, *(calls.MARKERS if self.tools else ()))

    def parts(self, pieces: Iterable[str], chat_prompt: str | None) -> Iterator[replies.Part]:
        if self.schema is not None and self.tools:
            return replies.forced_call(pieces, self.tools)
        if self.schema is not None or chat_prompt is None:
            return replies.plain_reply(pieces, self.stops)
        return replies.chat_reply(pieces, chat_prompt, self.tools, self.stops)


def _forced(tools: Sequence[Tool], choice: object) -> Sequence[Tool]:
    """The tools of which one must be called."""
    match choice:
        case "auto" | "none":
            return ()
        case "required":
            chosen = tools
        case {"function": {"name": str(name)}}:
            chosen = [tool for tool in tools if tool["function"]["name"] == name]
        case _:
            raise GgmlcError(
                f"`tool_choice` is {quoted(str(choice))}.",
                'Give "auto", "none", "required" or {"type": "function", "function": {"name": ...}}.',
            )
    if not chosen:
        raise GgmlcError("`tool_choice` asks for a tool that is not among the tools.", "Add it to them.")
    return chosen
