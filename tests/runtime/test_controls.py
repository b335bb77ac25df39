"""The controls of `generate` and `run`. `cpu` samples in GenAI, and a static export in ggmlc's own loop."""

import io
import json
import os
from collections import Counter

import jsonschema
import numpy as np
import pytest

import ggmlc
from ggmlc.support.errors import GgmlcError, TooLongError
from ggmlc.terminal.chat import Conversation
from ggmlc.terminal.streaming import Printer
from tests.helpers.marks import VARIED
from tests.helpers.talkers import saying, scripted
from tests.helpers.tiny import TEMPLATE, decoder
from tests.runtime.chat.test_replies import CALL, JSON, TOOLS
from tests.runtime.test_isolation import NEAR_TIE
from tests.tokenizer.helpers import BYTE_TOKENS

FORMS = {"genai": {}, "loop": {"context": 512, "prefill_chunk": 64}}
CHANCES = {"a": 0.4, "b": 0.3, "c": 0.15, "d": 0.1, "f": 0.05}
SCHEMA = {
    "type": "object",
    "properties": {
        "name <s>": {"type": "string", "minLength": 1, "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name <s>", "age", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", None, 1.5]}},
}


def loaded(model, folder, **options):
    return ggmlc.load(ggmlc.export_ir(model.write(folder / "model.gguf"), folder / "out", **options))


@pytest.fixture(scope="module", params=FORMS)
def dice(request, tmp_path_factory):
    logits = {token: 20 + np.log(chance) for token, chance in CHANCES.items()}
    keys = {"general.sampling.temp": 2.0, "general.sampling.top_k": 4, "general.sampling.min_p": 0.2}
    return loaded(scripted({}, logits, keys=keys), tmp_path_factory.mktemp("dice"), **FORMS[request.param])


@pytest.fixture(scope="module", params=FORMS)
def noise(request, case_file, tmp_path_factory):
    return ggmlc.load(ggmlc.export_ir(case_file("llama"), tmp_path_factory.mktemp("noise"), **FORMS[request.param]))


@pytest.mark.parametrize(
    ("options", "kept", "temperature"),
    [
        ({}, "a", 1),
        ({"temperature": 0, "top_k": 3, "top_p": 0.9}, "a", 1),
        ({"temperature": 1}, "abcd", 1),
        ({"top_k": 0}, "abcdf", 2),
        ({"temperature": 1, "top_k": 0}, "abcd", 1),
        ({"temperature": 1, "top_k": 3}, "abc", 1),
        ({"temperature": 1, "top_p": 0.6}, "ab", 1),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, "ab", 1),
        ({"temperature": 1, "top_k": 0, "top_p": 0.72}, "abc", 1),
        ({"top_p": 0.7}, "abc", 2),
    ],
)
def test_what_is_drawn_and_how_the_files_defaults_fill_in(dice, options, kept, temperature):
    drawn = Counter(str(dice.generate("x", raw=True, max_tokens=400, seed=1, **options)))
    weights = np.array([CHANCES[token] for token in kept]) ** (1 / temperature)
    assert drawn.keys() == set(kept)
    np.testing.assert_allclose([drawn[token] / 400 for token in kept], weights / weights.sum(), atol=0.08)


def test_the_penalty_covers_the_prompt_and_the_answer(dice):
    assert str(dice.generate("b", raw=True, max_tokens=6, repeat_penalty=1.5)) == "acdfaa"


def test_a_stop_string_ends_the_answer_and_its_tokens(dice):
    answer = dice.generate("b", raw=True, max_tokens=200, repeat_penalty=1.5, stop=["zz", "df"])
    assert (str(answer), answer.finish_reason, len(answer.tokens)) == ("ac", "stop", 4)


def test_a_schema_holds_even_for_a_random_model(noise):
    answers = [str(noise.generate("Hi", json_schema=SCHEMA, temperature=1.0, seed=seed)) for seed in range(8)]
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert len(set(answers)) > 4
    assert str(noise.generate("Hi", json_schema={"const": [1]})) == "[1]"


def test_a_forced_call_keeps_its_tools_schema(noise):
    small = {
        "function": {
            "name": "person",
            "parameters": {"$defs": SCHEMA["$defs"], "properties": {"t": {"$ref": "#/$defs/tag"}}, "required": ["t"]},
        }
    }
    answer = noise.generate("Hi", tools=[small], tool_choice={"type": "function", "function": {"name": "person"}})
    ((call,), text) = answer.tool_calls, str(answer)
    assert (call.name, text, answer.finish_reason) == ("person", "", "tool_calls")
    assert call.arguments in ({"t": "é"}, {"t": None}, {"t": 1.5})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_p": 0}, "--top-p"),
        ({"top_k": -1}, "--top-k"),
        ({"repeat_penalty": float("nan")}, "--repeat-penalty"),
        ({"stop": [""]}, "empty"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced.*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": [1]}, "not a JSON object"),
        ({"json_schema": SCHEMA, "stop": "}"}, "cut the JSON"),
        ({"json_schema": SCHEMA, "tools": TOOLS}, "both"),
        ({"tool_choice": "required"}, "not among"),
        ({"tools": [{"function": {"name": "f", "strict": True}}]}, "forced"),
        ({"system": "Be brief.", "raw": True}, "--raw"),
    ],
)
def test_what_cannot_be_honoured_is_refused(noise, options, cause):
    with pytest.raises(GgmlcError, match=cause):
        noise.generate("Hi", **options)


def test_the_oldest_turns_make_room_and_the_system_prompt_stays(case_file, tmp_path, capsys):
    model = ggmlc.load(ggmlc.compile(case_file("llama"), "cpu", tmp_path / "out", context=128))
    turns = [
        {"role": role, "content": f"{index}" * 8} for index, role in enumerate(["user", "assistant"] * 4 + ["user"])
    ]
    with pytest.raises(TooLongError):
        model.generate(turns, system="Be brief.")
    cut, short = (model.generate(each, system="Be brief.", truncate=True) for each in (turns, turns[6:]))
    assert (cut.dropped_messages, short.dropped_messages, str(cut)) == (6, 0, str(short))
    assert cut.prompt_tokens == len(
        model.tokenizer.encode_chat([{"role": "system", "content": "Be brief."}, *turns[6:]])
    )

    systems = []

    def generate(messages, **options):
        systems.append(options["system"])
        return model.generate(messages, max_tokens=4, **options)

    Conversation(generate, 4, True, "First", ()).hold(["one", "/system  Second", *["more"] * 8, "/system", "last"])
    assert systems == ["First", *["Second"] * 8, ""]
    assert "oldest messages" in (said := capsys.readouterr().err) and "error" not in said


HARMONY = (
    "{% for m in messages %}{{ raise_exception('No channels') if '<|channel|>' in m.content }}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)
UNSLOTH = "{% for m in messages if '</think>' in m.content %}{{ m.content.split('</think>')|first }}{% endfor %}"
THINKERS = {
    "qwen3": saying("<think>", "Hm.", "</think>", "OK", template=UNSLOTH + TEMPLATE),
    "gemma4": saying("<|channel>", "thought\nHm.", "<channel|>", "OK", control=("<|channel>", "<channel|>")),
    "gpt-oss": saying(
        "<|channel|>analysis<|message|>",
        "Hm.",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "OK",
        template=HARMONY,
    ),
}


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_is_told_apart_and_a_second_message_is_answered(name, tmp_path, capsys):
    model = loaded(THINKERS[name], tmp_path)
    answer = model.generate("Hi")
    assert (list(answer), answer.message) == (
        ["OK"],
        {"role": "assistant", "content": "OK", "reasoning_content": "Hm."},
    )
    Conversation(model.generate, 99, True, None, ()).hold(["one", "two"])
    assert (said := capsys.readouterr()).out == "OK\nOK\n" and said.err.endswith("\nHm.\nHm.\n")


def test_a_call_whose_markers_are_control_tokens_and_the_command_line(cli, tmp_path):
    markers = "[TOOL_CALLS]", "[ARGS]"
    model = saying("So. ", markers[0], "weather", markers[1], JSON, control=markers, template="mistral-v7-tekken")
    model.write(tmp_path / "model.gguf")
    compiled = json.loads(cli("compile", "model.gguf", "-t", "cpu", "-o", "out", "--json").stdout)
    assert (compiled["path"], compiled["notes"], compiled["manifest"]["target"]) == ("out", [], "cpu")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-16")
    report = json.loads(
        cli("run", "out", "-p", "Hi", "--system", "Be brief.", "--tools", "tools.json", "--json").stdout
    )
    assert (report["text"], report["finish_reason"], report["answer_tokens"]) == ("So.", "tool_calls", 5)
    assert [(call["name"], call["arguments"]) for call in report["tool_calls"]] == [CALL]
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    cut = cli("run", "out", "-p", "Hi", "--json-schema", "schema.json", "--max-tokens", "3")
    assert (cut.returncode, cut.stdout[:2], "cut short" in cut.stderr) == (1, '{"', True)


@pytest.mark.parametrize("size", [1, 3, 99])
def test_a_terminal_breaks_lines_between_words(monkeypatch, size):
    monkeypatch.setattr("shutil.get_terminal_size", lambda: os.terminal_size((10, 24)))
    screen, text = io.StringIO(), "one two three four\n  code 今天天气很好"
    screen.isatty = lambda: True
    printer = Printer(screen)
    for start in range(0, len(text), size):
        printer.write(text[start : start + size])
    printer.end_line()
    assert screen.getvalue() == "one two\nthree four\n  code 今\n天天气很好\n"


def test_a_schema_holds_with_sentencepiece(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *BYTE_TOKENS, *'▁{}"a', "▁{", '▁"', "▁a", '{"', '":', "▁1", "▁[", "é"]
    keys = {"model": "llama", "pre": None, "merges": None, "tokens": tokens, "scores": [0.0] * len(tokens)}
    keys |= {"token_type": [2, 3, 3] + [6] * 256 + [1] * 13, "bos_token_id": 1, "eos_token_id": 2}
    model = loaded(decoder("llama").with_general({f"tokenizer.ggml.{key}": keys[key] for key in keys}), tmp_path)
    for seed in range(6):
        answer = model.generate("a", raw=seed % 2, json_schema=SCHEMA, temperature=1.0, seed=seed)
        jsonschema.validate(json.loads(str(answer)), SCHEMA)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*VARIED, "lora-llama", "Q4_K"])
def test_a_schema_that_rules_little_out_follows_the_logits(name, case_file, case_lora, tmp_path):
    """On `cpu`, such a request runs a second copy of the graph, rewritten to give only the last logits."""
    model = ggmlc.load(ggmlc.compile(case_file(name), "cpu", tmp_path / "out", lora=case_lora(name)))
    digits = [model.tokenizer.encode(digit, whole=False)[0] for digit in "0123456789"]
    for prompt in ("one", "two words", "one"):
        answer = model.generate(prompt, raw=True, json_schema={"type": "string", "pattern": "^[0-9]{6}$"})
        assert len(json.loads(str(answer))) == 6
        logits = model.logits(model.tokenizer.encode(prompt) + answer.tokens)[-8:-2]
        np.testing.assert_array_less(logits[:, digits].max(1) - logits[range(6), answer.tokens[1:7]], NEAR_TIE)
