"""Renders a chat template as Hugging Face's library does. This module runs in a child process."""

import faulthandler
import json
import re
import time
from typing import Any, NoReturn

from ggmlc.support.errors import GgmlcError, last_line, quoted
from ggmlc.tokenizer.limits import MAX_PROMPT_SIZE, too_long_prompt

_GENERATION_TAG = re.compile(r"(?<=\{%)([-+]?\s*)(end)?generation\b")  # marks text for training, and prints it


class TemplateFailure(GgmlcError):
    def __init__(self, cause: str, next_step: str = "Change the messages, or compile the model with another template."):
        super().__init__(cause, next_step)


class Sandbox:
    def __init__(self, source: str, seconds: float) -> None:
        from jinja2.sandbox import SandboxedEnvironment  # the parent, which only names this class, need not load it

        self._seconds = seconds
        self._source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
        self._environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._environment.filters["tojson"] = _to_json
        self._environment.globals |= {"raise_exception": _raise, "strftime_now": time.strftime}
        self._template: Any = None

    def render(self, variables: str) -> str:
        """`variables` is a JSON object."""
        faulthandler.dump_traceback_later(self._seconds, exit=True)  # ends an endless loop if the parent was killed
        try:
            self._template = self._template or self._environment.from_string(self._source)
            prompt: str = self._template.render(json.loads(variables))
        except Exception as error:  # a template's own arithmetic may raise anything
            raise TemplateFailure(f"The chat template fails with {quoted(last_line(error), 200)}.") from None
        finally:
            faulthandler.cancel_dump_traceback_later()
        if len(prompt) > MAX_PROMPT_SIZE:
            raise too_long_prompt()
        return prompt


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
