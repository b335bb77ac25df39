"""An artefact's chat template. It is untrusted code, so it runs in a child process with limited time and memory."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from threading import Lock
from typing import Any

from ggmlc.runtime.chat.calls import describe_tools, spelt_call, spelt_result
from ggmlc.runtime.chat.messages import Message, Tool, with_instruction
from ggmlc.runtime.chat.sandbox import Sandbox, TemplateFailure
from ggmlc.support.child import Budget, Child
from ggmlc.support.errors import GgmlcError
from ggmlc.tokenizer.chat_template import MAX_MEMORY, MAX_SECONDS, TEMPLATE_ADVICE, TEMPLATE_FILE

_NEEDLE = "ggmlc_needle"
_QUESTION = {"role": "user", "content": "A question"}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _NEEDLE, "description": "", "parameters": {"type": "object", "properties": {}}},
}


class ChatTemplate:
    """Makes up for what a template lacks: system messages, tools, or content that is plain text.

    Safe to share between threads.
    """

    def __init__(self, source: str, tokens: Mapping[str, str], seconds: float = MAX_SECONDS) -> None:
        self.source, self._tokens, self._seconds = source, tokens, seconds
        self._child: Child[Sandbox] | None = None
        self._lock = Lock()

    @classmethod
    def of(cls, folder: Path, seconds: float = MAX_SECONDS) -> ChatTemplate | None:
        if not (path := folder / TEMPLATE_FILE).exists():
            return None
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        tokens = {role: config.get(role, "") for role in ("bos_token", "eos_token", "pad_token")}
        return cls(path.read_text(encoding="utf-8"), tokens, seconds)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **settings: object) -> str:
        """The prompt for the assistant's next turn. It starts with BOS, if the model takes one."""
        parts = self._needs_parts
        if (tools or any("tool_calls" in message for message in messages)) and not self.has_tools:
            messages = _without_tool_roles(with_instruction(messages, describe_tools(tools)) if tools else messages)
            tools = ()
        if any(message["role"] == "system" for message in messages) and not self._has_system:
            messages = _without_system_role(messages)
        return self._render(list(map(_with_thinking, messages)), parts, **settings, **{"tools": tools} if tools else {})

    @cached_property
    def has_tools(self) -> bool:
        return self._shows_needle([_QUESTION], self._needs_parts, tools=[_PROBE_TOOL])

    @cached_property
    def _has_system(self) -> bool:
        return self._shows_needle([{"role": "system", "content": _NEEDLE}, _QUESTION], self._needs_parts)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of parts. A template that shows a question in neither way is refused."""
        question, cause = [{"role": "user", "content": _NEEDLE}], "It gives a prompt without the user's message."
        try:
            if _NEEDLE in self._render(question, parts=False):
                return False
        except TemplateFailure as failure:
            cause = failure.cause
        if self._shows_needle(question, parts=True):
            return True
        raise GgmlcError(f"The chat template does not run. {cause}", TEMPLATE_ADVICE)

    def _shows_needle(self, messages: Sequence[Message], parts: bool, **variables: object) -> bool:
        with suppress(TemplateFailure):
            return _NEEDLE in self._render(messages, parts, **variables)
        return False

    def _render(self, messages: Sequence[Message], parts: bool, **variables: object) -> str:
        if parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        variables |= {**self._tokens, "messages": messages, "add_generation_prompt": True}
        try:
            encoded = json.dumps(variables)
        except TypeError, ValueError, RecursionError:
            raise GgmlcError("A message or a tool is not JSON data.", "Give texts, numbers, lists and dicts.") from None
        with self._lock:
            if not (self._child and self._child.alive):
                make, budget = partial(Sandbox, self.source, 2 * self._seconds), Budget(self._seconds, MAX_MEMORY)
                self._child = Child("The chat template", make, next_step=TEMPLATE_ADVICE, budget=budget)
            return self._child.call(Sandbox.render, encoded)


def _with_thinking(message: Message) -> Message:
    """gpt-oss has its own name for reasoning, and refuses it beside both a call and a text."""
    if "reasoning_content" not in message or ("tool_calls" in message and message["content"]):
        return message
    return {"thinking": message["reasoning_content"]} | message


def _without_tool_roles(messages: Sequence[Message]) -> list[Message]:
    plain: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            plain.append({"role": "user", "content": "\n".join(spelt_result(each["content"]) for each in run)})
            continue
        for message in run:
            calls = (spelt_call(call["function"]) for call in message.get("tool_calls", ()))
            rest: dict[str, Any] = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    return plain


def _without_system_role(messages: Sequence[Message]) -> list[Message]:
    """As GenAI does it: a system message's text opens the next user's message."""
    plain: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message["content"])
            continue
        if message["role"] == "user":
            message = message | {"content": "\n".join([*waiting, message["content"]])}
        elif waiting:
            plain.append({"role": "user", "content": "\n".join(waiting)})
        plain.append(message)
        waiting = []
    return plain + [{"role": "user", "content": "\n".join(waiting)}] * bool(waiting)
