"""However a reply is cut into pieces, it gives the same reasoning, answer and calls."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggmlc.runtime.chat.calls import ToolCall
from ggmlc.runtime.chat.messages import read_tools
from ggmlc.runtime.chat.replies import chat_reply, without_reasoning

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = read_tools([{"function": {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES}}}])
CALL, JSON = ("weather", {"city": "007", "days": 2}), '{"city": "007", "days": 2}'
NAMED = f'{{"name": "weather", "arguments": {JSON}}}'
XML = "<function=weather>\n<parameter=city>\n007\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
OSS, THOUGHT = "<|start|>assistant", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def read(pieces, prompt="", tools=TOOLS, stops=()):
    parts = list(chat_reply(pieces, prompt, tools, stops))
    texts = ("".join(p.text for p in parts if getattr(p, "kind", None) == kind) for kind in ("reasoning", "answer"))
    return *texts, [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("", " a < b <thin", ("", " a < b <thin", [])),
        ("", "Write <think>x</think>", ("", "Write <think>x</think>", [])),
        ("", "\n<think>\nHm.\n</think>\n\nOK", ("Hm.", "OK", [])),
        ("<think>\n", "Hm.</think>OK", ("Hm.", "OK", [])),
        ("<think>\n\n</think>\n\n", "OK", ("", "OK", [])),
        ("", "<think>Hm. <tool_call>", ("Hm. <tool_call>", "", [])),
        ("", "[THINK]Hm.[/THINK]OK", ("Hm.", "OK", [])),
        ("", "<|channel>thought\nHm.\n<channel|>OK", ("Hm.", "OK", [])),
        ("", f"So.\n<tool_call>\n{NAMED}\n</tool_call>\n<tool_call>{NAMED}</tool_call>\n", ("", "So.", [CALL] * 2)),
        ("", f"<tool_call>\n{XML}\n</tool_call>", ("", "", [CALL])),
        ("", NAMED.replace("arguments", "parameters"), ("", "", [CALL])),
        ("", f"<|python_tag|>{NAMED}; {NAMED}", ("", "", [CALL] * 2)),
        ("", f"[TOOL_CALLS][{NAMED}, {NAMED}]", ("", "", [CALL] * 2)),
        ("", f"[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{JSON}", ("", "", [CALL] * 2)),
        ("", '<|tool_call>call:weather{city:<|"|>007<|"|>,days:2}<tool_call|>', ("", "", [CALL])),
        (
            "",
            '<|tool_call>call:weather{a:[{b:<|"|>x,y:"z"<|"|>},true]}<tool_call|>',
            ("", "", [("weather", {"a": [{"b": 'x,y:"z"'}, True]})]),
        ),
        (OSS, f"{THOUGHT}<|channel|>final<|message|>OK", ("Hm.", "OK", [])),
        (
            OSS,
            f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
            ("Hm.", "", [CALL]),
        ),
        (OSS, f" to=functions.weather<|channel|>commentary json<|message|>{JSON}", ("", "", [CALL])),
        (OSS, f"{THOUGHT}<|channel|>fin", ("Hm.", "", [])),
    ],
)
def test_reply(prompt, reply, expected):
    for size in (1, 2, 5, len(reply)):
        assert read((reply[start : start + size] for start in range(0, len(reply), size)), prompt) == expected


@pytest.mark.parametrize(
    "reply",
    [
        f"<tool_call>{NAMED[:-2]}",
        f"<tool_call>{NAMED.replace('weather', 'other')}</tool_call>",
        '<tool_call>{"name": "weather", "arguments": {"days": NaN}}',
        r'{"name": "weather", "arguments": {"city": "\ud800"}}',
        '{"name": ["weather"]}',
        "<tool_call><function=weather><parameter=city>cut</function>",
        "<tool_call>" + "[" * 200_000,
    ],
    ids=range(7),
)
def test_what_is_no_whole_call_of_a_known_tool_stays_text(reply):
    assert read([reply]) == ("", reply, [])


def test_without_tools_a_call_is_text():
    assert read([f"<tool_call>{NAMED}"], tools=[]) == ("", f"<tool_call>{NAMED}", [])


@given(st.lists(st.text("ab \n", max_size=4)), st.text("ab\n", min_size=1, max_size=4))
def test_an_answer_ends_before_a_stop_string(pieces, stop):
    assert read(pieces, tools=[], stops=[stop])[1] == "".join(pieces).partition(stop)[0]


def test_a_stop_string_does_not_end_reasoning():
    assert read("<think>a.b</think>c.d", stops=["."]) == ("a.b", "c", [])


def test_a_piece_is_not_held_back_for_long():
    pieces = iter(["One", " two", " <", "3"])
    assert next(chat_reply(pieces, "", [], ["<end>"])).text == "One"
    assert list(pieces) == [" two", " <", "3"]


def test_a_prompt_can_be_led_past_the_reasoning():
    assert [without_reasoning(prompt) for prompt in ("a", "<think>", OSS)] == [
        "a",
        "<think>\n</think>\n\n",
        f"{OSS}<|channel|>final<|message|>",
    ]
