"""Tries a saved chat template on realistic chats, in ggmlc's engine and in GenAI's."""

import faulthandler
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ggmlc.runtime.chat.messages import Message, Tool
from ggmlc.runtime.chat.template import ChatTemplate
from ggmlc.support.child import Budget, Child, ChildError
from ggmlc.support.errors import GgmlcError, quoted
from ggmlc.tokenizer.chat_template import MAX_MEMORY, MAX_SECONDS, TEMPLATE_ADVICE, TEMPLATE_FILE, template_complaint
from ggmlc.tokenizer.files import Portability, portability

_QUESTION = {"role": "user", "content": "First question"}
_NEXT = {"role": "user", "content": "Second question"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A name"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": _CITY}}


class _Chat(NamedTuple):
    name: str
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()


_CHATS = [
    _Chat("a question", [_QUESTION]),
    _Chat("a second question", [_QUESTION, {"role": "assistant", "content": "First answer"}, _NEXT]),
    _Chat("a system message", [{"role": "system", "content": "Be brief."}, _QUESTION]),
    _Chat(
        "an answer with reasoning",
        [_QUESTION, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSo."}, _NEXT],
    ),
    _Chat(
        "a tool's result",
        [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "name": "weather", "content": "Sleet"},
        ],
        [_TOOL],
    ),
]


class Verdict(NamedTuple):
    runs: bool  # ggmlc can ask the model a question
    notes: list[str]


def try_template(folder: Path, seconds: float = MAX_SECONDS) -> Verdict:
    if not (folder / TEMPLATE_FILE).exists():
        return Verdict(True, [])
    if portability(folder) is not Portability.NONE:  # GenAI's pipelines do not run such an artefact
        return _own_verdict(folder, seconds)
    with ThreadPoolExecutor(1) as pool:
        in_genai = pool.submit(_genai_fault, folder / TEMPLATE_FILE, seconds)
        own = _own_verdict(folder, seconds)
    if own.notes or not (fault := in_genai.result()):
        return own
    return Verdict(True, [f"The chat template runs in ggmlc, but not in OpenVINO GenAI's own pipelines. {fault}"])


def _own_verdict(folder: Path, seconds: float) -> Verdict:
    template = ChatTemplate.of(folder, seconds)
    assert template
    for chat in _CHATS:
        try:
            if chat.messages[-1]["content"] not in template.render(chat.messages, chat.tools):
                return Verdict(True, [f"The chat template leaves out the last message of a chat with {chat.name}."])
        except GgmlcError as error:
            if chat is _CHATS[0]:
                return Verdict(False, [str(error)])
            return Verdict(True, [f"A chat with {chat.name} will fail. {error.cause} --chat-template replaces it."])
    return Verdict(True, [])


def _genai_fault(path: Path, seconds: float) -> str | None:
    make, budget = partial(_GenaiEngine, path, 4 * seconds), Budget(seconds, MAX_MEMORY)
    try:
        with Child("GenAI's template engine", make, next_step=TEMPLATE_ADVICE, budget=budget) as child:
            return child.call(_GenaiEngine.fault)
    except ChildError as error:
        return error.cause


class _GenaiEngine:
    def __init__(self, path: Path, seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds, exit=True)  # ends an endless loop if the parent was killed
        from ggmlc.support.openvino_library import genai

        # A path that is no folder holds no tokenizer, which the template does not need and which is slow to load.
        self._engine = genai.Tokenizer(path)
        self._template = path.read_text(encoding="utf-8")

    def fault(self) -> str | None:
        tokens = {"bos_token": "<", "eos_token": ">"}
        for chat in _CHATS:
            if chat.tools and "tools" not in self._template:
                continue
            try:
                self._engine.apply_chat_template(chat.messages, True, self._template, chat.tools or None, tokens)
            except RuntimeError as error:
                return f"For a chat with {chat.name}, GenAI reports {quoted(template_complaint(error), 200)}."
        return None
