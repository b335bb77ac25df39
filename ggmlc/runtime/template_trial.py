"""Tries a saved chat template. It is untrusted code, so it runs in a child process with limited time and memory."""

import faulthandler
from functools import partial
from pathlib import Path

from ggmlc.support.child import Budget, Child, ChildError
from ggmlc.support.errors import quoted
from ggmlc.tokenizer.chat_template import TEMPLATE_ADVICE, TEMPLATE_FILE, template_complaint

MAX_SECONDS = 20.0  # nearly all of it is for starting Python and OpenVINO on a busy machine
MAX_MEMORY = 512 << 20

_CHAT = [
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": "First answer"},
    {"role": "user", "content": "Second question"},
]


def template_fault(folder: Path, seconds: float = MAX_SECONDS) -> str | None:
    """Why GenAI cannot run the template, as a sentence; None if it can, or if there is none."""
    if not (path := folder / TEMPLATE_FILE).exists():
        return None
    make, budget = partial(_Trial, path, 2 * seconds), Budget(seconds, MAX_MEMORY)
    try:
        with Child("GenAI's template engine", make, next_step=TEMPLATE_ADVICE, budget=budget) as child:
            return child.call(_Trial.fault)
    except ChildError as error:
        return error.cause


class _Trial:
    def __init__(self, path: Path, seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds, exit=True)  # ends an endless loop if the parent was killed
        from ggmlc.support.openvino_library import genai

        # A path that is no folder holds no tokenizer, which the template does not need and which is slow to load.
        self._engine = genai.Tokenizer(path)
        self._template = path.read_text(encoding="utf-8")

    def fault(self) -> str | None:
        tokens = {"bos_token": "<", "eos_token": ">"}
        for chat in (_CHAT[:1], _CHAT):
            try:
                prompt = self._engine.apply_chat_template(chat, True, self._template, extra_context=tokens)
            except RuntimeError as error:
                return f"GenAI reports {quoted(template_complaint(error), 200)}."
            if chat[-1]["content"] not in prompt:
                return "It gives a prompt without the user's message."
        return None
