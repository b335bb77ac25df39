"""Chat templates for files that have none, and a default system prompt for any template."""

import json
import re

_SYSTEM_FIRST = """\
{% if messages[0].role == 'system' %}{% set system = messages[0].content + '\\n\\n' %}{% set turns = messages[1:] %}\
{% else %}{% set system = '' %}{% set turns = messages %}{% endif %}"""
_OPENING = "{{ (system if loop.first else '') + m.content }}"


def _turns(turn: str, assistant: str, messages: str = "messages") -> str:
    return f"{{% for m in {messages} %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{assistant}{{% endif %}}"


def _gemma(start: str, end: str, messages: str, content: str) -> str:
    turn = f"{start}{{{{ 'model' if m.role == 'assistant' else m.role }}}}\n{content}{end}\n"
    return _turns(turn, f"{start}model\n", messages)


# By a marker that only this format has.
_FORMATS = {
    "<|start_header_id|>": _turns(
        "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "<start_of_turn>": _SYSTEM_FIRST + _gemma("<start_of_turn>", "<end_of_turn>", "turns", _OPENING),
    "<|turn>": _gemma("<|turn>", "<turn|>", "messages", "{{ m.content }}"),
    "<|channel|>": _turns(
        "<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' else '' }}"
        "<|message|>{{ m.content }}<|end|>",
        "<|start|>assistant",
    ),
    "[SYSTEM_PROMPT]": _turns(
        "{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
        "{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}",
        "",
    ),
    "<|im_sep|>": _turns(
        "<|im_start|>{{ m.role }}<|im_sep|>{{ m.content }}<|im_end|>", "<|im_start|>assistant<|im_sep|>"
    ),
    "<|im_start|>": _turns("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", "<|im_start|>assistant\n"),
}
MARKERS = tuple(_FORMATS)


def template_with(marker: str) -> str:
    """The plain form of a chat format, without tools."""
    return _FORMATS[marker]


def with_system_prompt(template: str, prompt: str) -> str:
    """A template that adds the prompt to any chat which has none of its own."""
    if "System role not supported" in template:  # the prompt then opens the first message
        opening = _literal(f"{prompt}\n\n")
        added = f"[{{'role': messages[0].role, 'content': {opening} + messages[0].content}}] + messages[1:]"
    else:
        added = f"[{{'role': 'system', 'content': {_literal(prompt)} }}] + messages"
    return f"{{% if messages[0].role != 'system' %}}{{% set messages = {added} %}}{{% endif %}}{{{{ '' }}}}{template}"


def _literal(text: str) -> str:
    """A Jinja expression for the text. It is split at each brace, so that nothing in it looks like the end of a tag."""
    printable = re.sub(r"[\x00-\x08\x0b-\x1f]", "", text)
    return " + ".join(json.dumps(piece, ensure_ascii=False) for piece in re.split(r"(?=[{}])|(?<=[{}])", printable))
