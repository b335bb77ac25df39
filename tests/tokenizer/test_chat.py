"""Chat templates: BOS, the Jinja that GenAI lacks, and templates that cannot run."""

from pathlib import Path

import pytest

from ggmlc.runtime.chat.trial import try_template
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai
from tests.tokenizer.helpers import byte_level, saved

CHAT = [{"role": "user", "content": "Hi"}]
TURNS = "{% for message in messages %}[{{ message.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"


def with_template(template: str | None, folder: Path, adds_bos: bool = True) -> Tokenizer:
    return saved({**byte_level(add_bos_token=adds_bos), "tokenizer.chat_template": template}, folder)


@pytest.mark.parametrize(
    ("template", "adds_bos", "prompt"),
    [
        (TURNS, True, "<s>[Hi]>"),
        (TURNS, False, "[Hi]>"),
        ("{{ bos_token }}" + TURNS, True, "<s>[Hi]>"),
        ("{{ bos_token }}" + TURNS, False, "<s>[Hi]>"),
        ("<s>" + TURNS, True, "<s>[Hi]>"),
        ("{% if tools %}{{ bos_token }}{% endif %}" + TURNS, True, "<s>[Hi]>"),
        ("{% set bos_token = '[' %}" + TURNS, True, "<s>[Hi]>"),
        ("\n" + TURNS + "{{ eos_token }} ", True, "<s>\n[Hi]></s> "),
        (TURNS + ":\n", True, "<s>[Hi]>:"),
        ("{% if a is undefined and messages is not undefined %}" + TURNS + "{% endif %}", False, "[Hi]>"),
        ("{{ messages[0]['role'] | capitalize }}" + TURNS, False, "User[Hi]>"),
        ("{{ ('a/b'.split('/')|first).strip() }}" + TURNS, False, "a[Hi]>"),
        ("{{ ['é'] | tojson(ensure_ascii=False) }}" + TURNS, False, '["é"][Hi]>'),
        ("a is undefined{{ ' is undefined' }}" + TURNS, False, "a is undefined is undefined[Hi]>"),
        ('{{ ("a"\n  "b" + "\n") }}"\n"' + TURNS, False, 'ab\n"\n"[Hi]>'),
    ],
)
def test_prompt(template: str, adds_bos: bool, prompt: str, tmp_path: Path) -> None:
    ids = with_template(template, tmp_path, adds_bos).encode_chat(CHAT)
    plain = genai.Tokenizer(tmp_path)
    assert plain.apply_chat_template(CHAT, True) == prompt
    assert plain.decode(ids, skip_special_tokens=False) == prompt
    assert ids.count(0) == prompt.count("<s>")


def test_no_template(tmp_path: Path) -> None:
    tokenizer = with_template(None, tmp_path)
    assert not tokenizer.has_chat_template
    assert try_template(tmp_path) == (True, [])
    with pytest.raises(GgmlcError, match="no chat template"):
        tokenizer.encode_chat(CHAT)


def test_a_refused_chat_says_why(tmp_path: Path) -> None:
    with pytest.raises(GgmlcError, match="fails with 'Roles must alternate"):
        with_template("{{ raise_exception('Roles must alternate') }}", tmp_path).encode_chat(CHAT)


def test_a_template_cannot_write_to_the_terminal(tmp_path: Path, capfd: pytest.CaptureFixture[str]) -> None:
    probed = "{% for m in messages if 'tool_name' in m.content %}{{ raise_exception('\x1b[2J') }}{% endfor %}"
    tokenizer = with_template(probed + TURNS, tmp_path)
    assert tokenizer.encode_chat(CHAT) == tokenizer.encode_chat(CHAT)
    assert capfd.readouterr().err == ""
    genai.Tokenizer(tmp_path).apply_chat_template(CHAT, True)
    assert "\x1b[2J" in capfd.readouterr().err


def test_a_sound_template_has_no_fault(tmp_path: Path) -> None:
    with_template(TURNS, tmp_path)
    assert try_template(tmp_path) == (True, [])


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("{% for %}", 'fails with "Expected an expression'),
        ("{{ ''.__class__.mro() }}", "is unsafe"),
        ("Hello", "without the user's message"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% set n = namespace(s='x') %}{% for i in range(60) %}{% set n.s = n.s + n.s %}{% endfor %}", "memory"),
    ],
)
@pytest.mark.slow
def test_fault(template: str, fault: str, tmp_path: Path) -> None:
    with_template(template, tmp_path)
    runs, (note,) = try_template(tmp_path)
    assert (runs, fault in note, "--chat-template" in note) == (False, True, True)


@pytest.mark.parametrize(
    ("condition", "action", "note"),
    [
        ("'</think>' in m.content", "m.content.split('>', 1)", "with reasoning, GenAI reports 'split method"),
        ("m.role == 'tool' and tools", "tools[0].function.name + 1", "A chat with a tool's result will fail"),
    ],
)
def test_a_template_that_fails_only_later_is_noted(condition: str, action: str, note: str, tmp_path: Path) -> None:
    with_template(
        f"{{{{ tools }}}}{{% for m in messages if {condition} %}}{{{{ {action} }}}}{{% endfor %}}{TURNS}", tmp_path
    )
    verdict = try_template(tmp_path)
    assert verdict.runs and note in verdict.notes[0]


@pytest.mark.slow
def test_an_endless_template_is_stopped(tmp_path: Path) -> None:
    with_template("{% set r = range(9999) %}" + "{% for i in r %}" * 4 + "{% endfor %}" * 4, tmp_path)
    assert try_template(tmp_path, seconds=2).notes[0].startswith("The chat template did not finish within 2 seconds.")
