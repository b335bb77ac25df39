"""Rendering: what a template lacks is made up for, and what it writes as a call is read back."""

import ctypes
import time

import pytest

from ggmlc.runtime.chat.messages import read_messages, read_tools
from ggmlc.runtime.chat.template import ChatTemplate
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai
from ggmlc.tokenizer.chat_formats import formats, named_template
from tests.helpers.tools import LLAMA, needs_llama_source
from tests.runtime.chat.test_replies import CALL, JSON, TOOLS, read

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
SYSTEM, QUESTION = {"role": "system", "content": " Be brief. "}, {"role": "user", "content": " Hi "}
CALLED = [
    QUESTION,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "call_long_enough", "type": "function", "function": {"name": "weather", "arguments": JSON}}
        ],
    },
    {"role": "tool", "tool_call_id": "call_long_enough", "content": [{"type": "text", "text": "Sleet"}]},
]


def rendered(source, messages, tools=()):
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    return template.render(read_messages(messages, lambda text, _: text), tools)


@pytest.mark.parametrize(
    "source",
    [
        TURNS.replace("messages", "messages if m.role != 'system'"),
        "{{ raise_exception('No') if messages[0].role == 'system' }}" + TURNS,
    ],
)
def test_a_template_without_system_messages_gets_their_text_in_the_question(source):
    assert rendered(source, [SYSTEM | {"role": "developer"}, QUESTION]) == "[user: Be brief. \n Hi ]"


def test_a_template_may_need_parts_and_mark_text_for_training():
    source = "{% generation %}{{ messages[0].content[0].text }}{%- endgeneration %}"
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert rendered(source, [{"role": "user", "content": parts}]) == "a\nb"


def test_a_template_without_tools_is_told_of_them():
    prompt = rendered(TURNS, [SYSTEM, *CALLED], TOOLS)
    assert prompt.startswith('[system: Be brief. \n\nYou can call these functions:\n{"name": "weather"')
    assert prompt.endswith("</tool_call>][user:<tool_response>\nSleet\n</tool_response>]")
    assert read([prompt.partition("[assistant:")[2]])[2] == [CALL]


@pytest.mark.slow
def test_a_runaway_chat_is_stopped_and_the_next_one_is_rendered():
    endless = "{% set r = range(9999 if messages[0].content == 'loop' else 0) %}" + "{% for i in r %}" * 4
    template = ChatTemplate(endless + "{% endfor %}" * 4 + TURNS, {}, seconds=1.5)
    with pytest.raises(GgmlcError, match="did not finish"):
        template.render([{"role": "user", "content": "loop"}])
    assert template.render([QUESTION]) == "[user: Hi ]"
    time.sleep(1.6)  # the limit is on a rendering, and not on the child's life
    assert template._child.alive


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "content": None}], "no content"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "input_audio"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}], "not a data URL"),
        (CALLED[2:], "no earlier tool call"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[1"}}]}], "not a JSON object"),
        ([QUESTION] * 20_001, "20000"),
    ],
)
def test_bad_messages(messages, cause):
    with pytest.raises(GgmlcError, match=cause):
        read_messages(messages, lambda text, _: text)


@pytest.mark.parametrize("tools", [[{"name": "f"}], [{"function": {"name": "a b"}}], TOOLS * 2, {"function": {}}])
def test_bad_tools(tools):
    with pytest.raises(GgmlcError, match=r"malformed|same name"):
        read_tools(tools)


@pytest.mark.slow
@needs_llama_source
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "<|im_end|>"),
        ("Qwen-Qwen3-0.6B", "<|im_end|>"),
        ("Qwen3-Coder", "<|im_end|>"),
        ("Qwen3.5-4B", "<|im_end|>"),
        ("meta-llama-Llama-3.1-8B-Instruct", "<|eot_id|>"),
        ("meta-llama-Llama-3.2-3B-Instruct", "<|eot_id|>"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "</s>"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "</s>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "</s>"),
        ("google-gemma-2-2b-it", "<end_of_turn>"),
        ("google-gemma-4-31B-it", "<|tool_response>"),
        ("openai-gpt-oss-120b", "<|call|>"),
    ],
)
def test_a_call_that_a_published_template_writes_is_read_back(name, end):
    path = LLAMA / f"source/models/templates/{name}.jinja"
    asked, whole = (rendered(path.read_text(encoding="utf-8"), chat, TOOLS) for chat in (CALLED[:1], CALLED))
    asked = asked.removesuffix("<|channel>thought\n<channel|>")  # Gemma 4 drops this from an earlier turn
    assert whole.startswith(asked) and "Sleet" in whole
    assert read([whole.removeprefix(asked).partition(end)[0]], asked) == ("", "", [CALL])


@pytest.mark.slow
def test_named_formats_are_llama_cpps(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    count = llama_cpp.llama_chat_builtin_templates(names := (ctypes.c_char_p * 200)(), 200)
    assert {name.decode() for name in names[:count]} == formats().keys() - {"gemma4"}
    engine, turns = genai.Tokenizer(tmp_path / "none"), [QUESTION, {"role": "assistant", "content": " Yes "}, QUESTION]
    for name in names[:count]:
        template, buffer = ChatTemplate(named_template(name.decode()), {}), ctypes.create_string_buffer(4096)
        for chat in [turns[:1], turns, [SYSTEM, *turns]][: {b"gpt-oss": 1, b"yandex": 2}.get(name)]:
            listed = (llama_cpp.llama_chat_message * len(chat))(*(tuple(map(str.encode, m.values())) for m in chat))
            size = llama_cpp.llama_chat_apply_template(name, listed, len(chat), True, buffer, len(buffer))
            prompt = template.render(chat)
            assert prompt.removeprefix("<s>") == buffer.raw[:size].decode().removeprefix("<s>"), name
            assert engine.apply_chat_template(chat, True, template.source) == prompt, name
