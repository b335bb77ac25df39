"""Reads a chat template, adapts it to GenAI's Jinja engine, and explains that engine's errors."""

import re
from pathlib import Path

from ggmlc.support.errors import GgmlcError, quoted
from ggmlc.tokenizer.chat_formats import formats
from ggmlc.tokenizer.vocabulary import Vocabulary

TEMPLATE_FILE = "chat_template.jinja"
MAX_TEMPLATE_SIZE = 1_000_000  # characters
MAX_SECONDS = 20.0  # for one rendering; nearly all of it is for starting Python and OpenVINO on a busy machine
MAX_MEMORY = 512 << 20
TEMPLATE_ADVICE = "Compile with --chat-template FILE, or run with --raw."

_TAG = re.compile(r"\{%.*?(?:%\}|\Z)|\{\{.*?(?:\}\}|\Z)", re.DOTALL)
# Jinja that GenAI's engine lacks, and its equivalent: Qwen 3.5's test, SmolVLM's filter, and Gemma 4's literals on
# adjacent lines.
_REWRITES = {" is undefined": " is not defined", " is not undefined": " is defined", " | capitalize": ".capitalize()"}
# Calls that it lacks: `first` in unsloth's Qwen3, and an argument that only repeats the default.
_CALL_REWRITES = {
    re.compile(r"""(\.split\((?:'[^']{0,40}'|"[^"]{0,40}")\)) ?\| ?first\b"""): r"\1[0]",
    re.compile(r"(\| ?tojson)\(ensure_ascii=[Ff]alse\)"): r"\1",
}
_ANY_REWRITE = "|".join(rf"{re.escape(old)}\b" for old in _REWRITES)
_LITERAL_OR_REWRITE = re.compile(
    r"""'(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?(?P<gap>\s++(?="))?|""" + _ANY_REWRITE,
    re.DOTALL,
)

# GenAI adds no BOS to a chat, and llama.cpp adds one unless the template has written it.
# The line end and the empty text keep Jinja's trimming around tags away from the template's own white space.
_BEFORE = "{% set ggmlc_bos = bos_token %}{% set ggmlc_prompt %}\n"
_AFTER = (
    '{{ "" }}{% endset %}{% if not ggmlc_prompt.startswith(ggmlc_bos) %}{{ ggmlc_bos }}{% endif %}{{ ggmlc_prompt }}'
)


def read_template(path: Path) -> str:
    """A format's name stands for itself, unless a file has that name."""
    if str(path) in formats() and not path.is_file():
        return str(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            template = file.read(MAX_TEMPLATE_SIZE + 1)
    except UnicodeDecodeError:
        raise GgmlcError(f"{quoted(path.name)} is not UTF-8 text.", "Save the template as UTF-8.") from None
    if len(template) > MAX_TEMPLATE_SIZE:
        raise GgmlcError(
            f"{quoted(path.name)} has over {MAX_TEMPLATE_SIZE:,} characters, which is the limit.",
            "Give a Jinja chat template.",
        )
    if "messages" not in template:
        raise GgmlcError(f"{quoted(path.name)} never mentions `messages`.", "Give a Jinja chat template.")
    if template.lstrip().startswith('{"') or path.suffix == ".json":
        raise GgmlcError(f"{quoted(path.name)} is JSON.", "Save the text of its `chat_template` as a file of its own.")
    if template.rstrip().endswith("}"):  # blank lines that an editor left would become part of every prompt
        template = template.rstrip()
    return template


def saved_template(vocabulary: Vocabulary) -> str | None:
    """An equivalent template that GenAI can run. If the model takes BOS, its output starts with exactly one."""
    if not vocabulary.chat_template:
        return None
    template = _TAG.sub(_rewritten_tag, vocabulary.chat_template)
    template = template.replace("\r\n", "\n")  # as Jinja does, and GenAI's engine does not
    if vocabulary.adds_bos:
        return _BEFORE + template.removesuffix("\n") + _AFTER  # Jinja drops a template's last line end
    return template


def _rewritten_tag(tag: re.Match[str]) -> str:
    code = _LITERAL_OR_REWRITE.sub(_rewrite, tag[0])
    for call, equivalent in _CALL_REWRITES.items():
        code = call.sub(equivalent, code)
    return code


def _rewrite(match: re.Match[str]) -> str:
    return match[0] + "+ " if match["gap"] else _REWRITES.get(match[0], match[0])


def template_complaint(error: RuntimeError) -> str:
    """The line of GenAI's error that says what went wrong, without its source location and its advice."""
    _, found, complaint = str(error).partition("Minja's error: ")
    return (complaint if found else str(error)).strip().partition("\n")[0]
