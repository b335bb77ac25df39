"""Chat templates for files that only name a format or have none, and a default system prompt for any template."""

import json
import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

# Each of these formats by a marker that those after it lack.
FORMAT_WITH_MARKER = {
    "<|start_header_id|>": "llama3",
    "<start_of_turn>": "gemma",
    "<|turn>": "gemma4",
    "<|channel|>": "gpt-oss",
    "[SYSTEM_PROMPT]": "mistral-v7-tekken",
    "<|im_sep|>": "phi4",
    "<|im_start|>": "chatml",
}
_ROLES = ("system", "user", "assistant")


@cache
def formats() -> dict[str, dict[str, Any]]:
    listed = tomllib.loads(files(__package__).joinpath("chat_formats.toml").read_text(encoding="utf-8"))

    def whole(entries: dict[str, Any]) -> dict[str, Any]:
        return whole(listed[entries["like"]]) | entries if "like" in entries else entries

    return {name: whole(entries) for name, entries in listed.items()}


def named_template(name: str) -> str | None:
    """The plain form of a chat format, without tools. None if `name` is no format's."""
    if "{" in name or not (entries := formats().get(name.strip())):
        return None

    def message(role: str, content: str = "m.content", before: str = "") -> str:
        opening, closing = (entries.get(role) or entries["turn"]).replace("{role}", role).split("{text}")
        text = f"({content} | trim)" if role in entries.get("trims", "") else content
        return f"{_literal(opening)} + {before}{text} + {_literal(closing)}"

    template = _printed(entries.get("opening", "")) + "{% set system = '' %}{% set turns = messages %}"
    template += "{% if messages[0].role != 'system' %}" + _printed(entries.get("no_system", ""))
    if entries.get("inner_system"):
        system = message("system", "messages[0].content")
        template += f"{{% else %}}{{% set system = {system} %}}{{% set turns = messages[1:] %}}"
    template += "{% endif %}{% for m in turns %}"
    for role in _ROLES:
        written = message(role, before="(system if loop.first else '') + " * (role == "user"))
        template += f"{{% if m.role == '{role}' %}}{{{{ {written} }}}}{{% endif %}}"
    return (
        template + f"{{% endfor %}}{{% if add_generation_prompt %}}{_printed(entries.get('prompt', ''))}{{% endif %}}"
    )


def with_system_prompt(template: str, prompt: str) -> str:
    """A template that adds the prompt to any chat which has none of its own."""
    if "System role not supported" in template:  # the prompt then opens the first message
        opening = _literal(f"{prompt}\n\n")
        added = f"[{{'role': messages[0].role, 'content': {opening} + messages[0].content}}] + messages[1:]"
    else:
        added = f"[{{'role': 'system', 'content': {_literal(prompt)} }}] + messages"
    return f"{{% if messages[0].role != 'system' %}}{{% set messages = {added} %}}{{% endif %}}{{{{ '' }}}}{template}"


def _printed(text: str) -> str:
    return f"{{{{ {_literal(text)} }}}}"


def _literal(text: str) -> str:
    """A Jinja expression for the text. It is split at each brace, so that nothing in it looks like the end of a tag."""
    printable = re.sub(r"[\x00-\x08\x0b-\x1f]", "", text)
    return " + ".join(json.dumps(piece, ensure_ascii=False) for piece in re.split(r"(?=[{}])|(?<=[{}])", printable))
