import io
import json
import os
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path
from types import SimpleNamespace

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from typer.testing import CliRunner

import ggmlc
from ggmlc.cli import app
from ggmlc.targets.openvino.session import reported
from ggmlc.terminal import output
from ggmlc.terminal.chat import Conversation, typed_messages
from ggmlc.terminal.piped import piped_prompt
from tests.helpers import cases
from tests.helpers.tiny import TEMPLATE, Type

HOSTILE = '[bold red]x[/] \x1b]0;title\x07\x1b[2J\x9b \u202e "><a b="'


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_compile_run_and_verify(cli, case_file, tmp_path):
    compiled = cli("compile", case_file("mixed"), "--target", "CPU")
    assert (compiled.returncode, compiled.stderr) == (0, "")
    assert [line.split()[0] for line in compiled.stdout.splitlines()] == ["Wrote", "Weights", "Context", "Run"]
    assert "exact" in compiled.stdout and compiled.stdout.endswith("ggmlc run mixed-cpu\n")
    asked = cli("run", "mixed-cpu", "--prompt", "Hi\nthere", "--max-tokens", 8)
    piped = cli("run", "mixed-cpu", "--max-tokens", 8, input="\ufeffHi\r\nthere\r\n")
    assert (asked.returncode, asked.stderr) == (0, "note: Stopped after 8 tokens, at --max-tokens.\n")
    assert asked.stdout == piped.stdout != "\n"
    assert json.loads(cli("verify", "mixed-cpu", "--json").stdout)["verdict"] == "match"


def test_a_refusal_is_one_line_and_status_one(cli):
    result = cli("compile", "absent.gguf", "--target", "npu")
    assert (result.returncode, result.stdout, result.stderr) == (
        1,
        "",
        "error: There is no file 'absent.gguf'. Check the path.\n",
    )


def test_wrong_usage_is_status_two_with_a_hint():
    result = invoke("compile", "model.gguf", "--target", "acsend")
    assert (result.exit_code, "Did you mean ascend?" in result.output) == (2, True)
    for stray in ([], ["npu"]):
        result = invoke("compile", "model.gguf", *stray)
        assert (result.exit_code, "--target cpu|gpu|npu" in result.output) == (2, True)
    result = invoke("compile", "my", "model.gguf", "--target", "npu")
    assert (result.exit_code, "in quotes if its path has spaces" in result.output) == (2, True)


@pytest.mark.parametrize("count", ["1024", "1,024", "1k", "1K"])
def test_a_count_of_tokens_is_taken_as_people_write_it(tmp_path, count):
    path = cases.ARCHITECTURES["llama"].with_keys({"context_length": 4096}).write(tmp_path / "model.gguf")
    assert invoke("compile", path, "--target", "cpu", "--context", count, "-o", tmp_path / "out").exit_code == 0
    assert ggmlc.inspect(tmp_path / "out").manifest.limits.context == 1024


@pytest.mark.parametrize("count", ["1", "0k", "-8", "1.024", "10,24", "4m", ""])
def test_an_unclear_count_of_tokens_is_refused(count):
    result = invoke("inspect", "model.gguf", "--context", count)
    assert (result.exit_code, "such as 4096 or 4k" in result.output) == (2, True)


def test_an_option_of_another_target_is_refused(case_file, tmp_path):
    with pytest.raises(ggmlc.GgmlcError, match="--soc does not apply to cpu"):
        ggmlc.compile(case_file("llama"), "cpu", tmp_path / "out", soc="SM8650")


@pytest.mark.parametrize("command", ["compile", "export-ir", "inspect", "run", "verify"])
def test_each_help_has_examples(command):
    assert f"Examples:\n    ggmlc {command} " in invoke(command, "--help").output


def test_version_and_completion(cli):
    assert invoke("--version").output == f"ggmlc {ggmlc.__version__}\n"
    words = {"_GGMLC_COMPLETE": "complete_bash", "COMP_WORDS": "ggmlc compile m --target c", "COMP_CWORD": "4"}
    assert cli(env=os.environ | words).stdout.split() == ["cpu", "circle"]


def test_inspect_a_file(case_file):
    report = json.loads(invoke("inspect", case_file("mixed"), "--json", "--tensors", "--target", "cpu").output)
    assert (report["architecture"], report["blockers"], len(report["tensors"])) == ("llama", [], 11)
    assert report["parameters"] == 272 * 256 + 5 * 256 * 256 + 2 * 128 * 256 + 3 * 256
    assert sum(share["share"] for share in report["types"]) == pytest.approx(1)
    assert report["memory"]["cache_per_token"] == 2 * 128 * 2
    treatments = {row["type"]: row["treatment"] for row in report["target"]["weights"]}
    assert (treatments["Q4_0"], treatments["Q6_K"]) == ("kept", "widened exactly")
    shown = invoke("inspect", case_file("gemma2"), "--target", "cpu").output
    assert all(
        word in shown for word in ("gemma2", "byte-level BPE", "of KV cache", "native", "decomposed", "Expected size")
    )


def test_inspect_an_artefact(case_file, tmp_path):
    artifact = ggmlc.export_ir(case_file("llama"), tmp_path / "out")
    shown = invoke("inspect", artifact.path).output
    assert all(
        word in shown for word in ("beam_idx", "logits", "past_key_values.1.valuepresent.1.value", "Not checked")
    )
    assert ggmlc.inspect(case_file("llama")).memory.weights == artifact.manifest.files["openvino_model.bin"].size


def test_growth_is_announced(cli, tmp_path):
    path = cases.WIDE.quantized(Type.IQ2_XXS).write(tmp_path / "small.gguf")
    assert "The weights grow from" in invoke("inspect", path).output
    assert "The weights grow from" in cli("export-ir", path).stderr


def test_a_models_text_stays_text(cli, tmp_path):
    path = cases.LLAMA.with_general({"general.name": HOSTILE}).write(tmp_path / "model.gguf")
    unknown = cases.LLAMA.with_keys({HOSTILE: 1}).write(tmp_path / "unknown.gguf")
    artifact = ggmlc.export_ir(path, tmp_path / "out")
    for shown in (invoke("inspect", path), invoke("inspect", artifact.path), invoke("inspect", unknown)):
        assert "[bold red]x[/] \\x1b]0;title" in shown.output
        assert not set(shown.output) & set("\x1b\x07\x9b\u202e")
    assert invoke("inspect", path, "--json").output.isascii()
    assert [ET.parse(file).getroot().tag for file in artifact.path.glob("*.xml")] == ["net"] * 3


def test_a_template_that_does_not_run_is_reported_and_can_be_replaced(tmp_path):
    path = cases.LLAMA.with_general({"tokenizer.chat_template": "{% bogus %}"}).write(tmp_path / "model.gguf")
    assert "--chat-template" in ggmlc.compile(path, "cpu", tmp_path / "bad").notes[0]
    with pytest.raises(ggmlc.GgmlcError, match="--chat-template"):
        ggmlc.load(ggmlc.export_ir(path, tmp_path / "untried")).generate("Hi")
    (template := tmp_path / "mine.jinja").write_bytes(
        b"\xef\xbb\xbf" + f"{TEMPLATE}\n \n".replace("\n", "\r\n").encode()
    )
    artifact = ggmlc.compile(path, "cpu", tmp_path / "good", chat_template=template)
    assert (artifact.notes, (artifact.path / "chat_template.jinja").read_bytes()) == ((), TEMPLATE.encode())


def test_text_past_the_limits_is_refused(cli, case_file, tmp_path):
    (template := tmp_path / "long.jinja").write_text("messages" * 125_001)
    with pytest.raises(ggmlc.GgmlcError, match="over 1,000,000 characters"):
        ggmlc.export_ir(case_file("llama"), tmp_path / "out", chat_template=template)
    model, prompt = ggmlc.load(ggmlc.export_ir(case_file("llama"), tmp_path / "out")), "x " * 4_000_001
    with pytest.raises(ggmlc.GgmlcError, match="over 8,000,000 characters"):
        model.generate(prompt)
    assert "over 8,000,000 characters" in cli("run", "out", input=prompt).stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_is_one_error(case_file):
    with Path("/dev/full").open("wb") as full:
        command = [sys.executable, "-m", "ggmlc", "inspect", case_file("llama")]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, "error: No space left on device. Free some space.\n")


def test_a_chat_remembers_until_told_not_to_and_outlives_a_long_message(case_file, tmp_path, capsys):
    model, asked = ggmlc.load(ggmlc.compile(case_file("llama"), "cpu", tmp_path / "out", context=200)), []
    lines = ["one", "x" * 300, "/help", " ", "two", "/NEW", "three", "/exit", "four"]

    def generate(messages, **options):
        asked.append(len(messages))
        return model.generate(messages, max_tokens=3, **options)

    Conversation(generate, 3, True, None, ()).hold(lines)
    assert asked == [1, 3, 3, 1]
    assert "prompt limit" in capsys.readouterr().err


def test_an_unknown_command_is_not_sent_to_the_model(case_file, tmp_path, capsys):
    model, sent = ggmlc.load(ggmlc.export_ir(case_file("llama"), tmp_path / "out")), []
    lines = ["/set x", "/clear", "/new topic", "//no_think Hi", "/etc/hosts is what?", "// a comment"]
    Conversation(lambda text, **_: sent.append(text) or model.generate(text, max_tokens=1), 1, False, None, ()).hold(
        lines
    )
    assert sent == ["/no_think Hi", "/etc/hosts is what?", "// a comment"]
    assert capsys.readouterr().err.count("is not a command") == 3


def test_a_piped_document_comes_before_the_prompt_and_a_full_context_is_reported(cli, case_file, tmp_path):
    ggmlc.compile(case_file("llama"), "cpu", tmp_path / "out", context=48)
    both = cli("run", "out", "--prompt", "Sum it up.", input="A letter.\r\n")
    assert both.stdout == cli("run", "out", "--prompt", "A letter.\n\nSum it up.").stdout != "\n"
    assert (both.returncode, "because the context is full" in both.stderr) == (0, True)


@pytest.mark.parametrize(
    ("piped", "question", "raw", "prompt"),
    [(b"", "Q", False, "Q"), (b" \n", "Q", True, "Q"), (b"a\n", "b", True, "a\nb"), (b"a\n", None, True, "a")],
)
def test_how_a_pipe_and_a_prompt_are_joined(monkeypatch, piped, question, raw, prompt):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(piped)))
    assert piped_prompt(question, raw) == prompt


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_piped_text_in_another_encoding_is_refused(monkeypatch, encoding):
    text = "caf\xe9" if encoding == "cp1252" else "tea"
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(text.encode(encoding))))
    with pytest.raises(ggmlc.GgmlcError, match="not UTF-8"):
        piped_prompt("Q", raw=False)


def test_the_summary_says_which_longrope_factors_were_taken(tmp_path):
    path = cases.longrope(original=1024).write(tmp_path / "model.gguf")
    long, short = (ggmlc.compile(path, "cpu", tmp_path / "out", context=n, force=True).notes[0] for n in (None, 1024))
    assert "its long factors" in long and "--context 1024 or less" in long
    assert "its short factors" in short and "--context above 1024" in short


@pytest.mark.parametrize("text", ["std::bad_alloc", "Failed to allocate 8 bytes of memory", "CL_OUT_OF_HOST_MEMORY"])
def test_a_runtime_out_of_memory_does_not_blame_the_driver(text):
    with pytest.raises(ggmlc.GgmlcError, match=r"memory ran out\. Close other programs"), reported("load it", "GPU"):
        raise RuntimeError(f"Exception from core.cpp:\n{text}\n")


def test_a_paste_is_one_message_and_ctrl_c_drops_a_line():
    with create_pipe_input() as keys, create_app_session(keys):
        keys.send_text("\x1b[200~one\rtwo\x1b[201~\r" + "dropped\x03" + "three\r" + "\x04")
        assert list(typed_messages()) == ["one\ntwo", "three"]


def test_a_narrow_terminal_gets_whole_words(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    output.error("It exists. Add --force.")
    assert capsys.readouterr().err == "error: It exists.\n       Add --force.\n"


def test_ordinary_mistakes_get_their_next_step(case_file, tmp_path):
    artifact = ggmlc.compile(case_file("llama"), "npu", tmp_path / "out", context=64, prompt_limit=100)
    assert "raise --context too" in artifact.notes[-1]
    assert (
        "--prompt 'hello there'".replace("'", output.command("a b")[0]) in invoke("run", "out", "hello", "there").output
    )
    archive = shutil.make_archive(tmp_path / "packed", "zip", artifact.path)
    for act, next_step in [
        (lambda: ggmlc.inspect(archive), "Unpack it"),
        (lambda: ggmlc.load(archive), "unpacked"),
        (lambda: ggmlc.inspect(artifact.path / "ggmlc.json"), "Give its folder"),
        (lambda: ggmlc.export_ir(case_file("llama"), Path(archive) / "out"), "another --output"),
        (lambda: ggmlc.inspect(case_file("llama"), context=5000), "at most 4096"),
    ]:
        with pytest.raises(ggmlc.GgmlcError, match=next_step):
            act()


def test_inspect_counts_memory_for_a_given_context(case_file):
    assert (
        "of KV cache for 3,000 tokens" in invoke("inspect", case_file("llama"), "-t", "npu", "--context", 3000).output
    )
    assert ggmlc.inspect(case_file("llama"), target="npu", context=3000).target.context == 3000


@pytest.mark.skipif(sys.platform == "win32", reason="closes a descriptor as only POSIX can")
def test_closed_standard_input_is_an_empty_one(cli, case_file, tmp_path):
    ggmlc.compile(case_file("llama"), "cpu", tmp_path / "out")
    assert cli("run", "out", preexec_fn=lambda: os.close(0)).stderr.startswith("error: Standard input holds no prompt")


# Stops every connection and look-up in this process and its Python children, and notes each attempt.
WATCH = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request") or (
        event == "import" and arguments[0] == "openvino_telemetry"
    ):
        with open(os.environ["ATTEMPTS"], "a") as log:
            log.write(event + "\\n")
        raise OSError("no network in this test")
sys.addaudithook(watch)
"""


@pytest.mark.slow
def test_no_command_opens_a_connection_or_touches_telemetry_settings(cli, case_file, tmp_path):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    attempts = tmp_path / "attempts"
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    environment |= dict.fromkeys(["HOME", "USERPROFILE", "LOCALAPPDATA"], str(home))
    environment |= {"PYTHONPATH": str(tmp_path), "ATTEMPTS": str(attempts)}
    for arguments in (
        ["inspect", case_file("IQ4_NL")],
        ["export-ir", case_file("llama")],
        ["compile", case_file("llama"), "-t", "npu", "-o", "out"],
        ["run", "out", "-p", "Hi", "--max-tokens", 2],
        ["verify", "out"],
    ):
        assert cli(*arguments, env=environment).returncode == 0
    assert not attempts.exists()
    assert not list(home.iterdir())
    subprocess.run([sys.executable, "-c", "import openvino"], env=environment, capture_output=True)
    assert attempts.exists(), "a plain import of OpenVINO shows that the watch works"


def test_a_folder_is_not_named_like_a_gguf_file(case_file, tmp_path):
    with pytest.raises(ggmlc.GgmlcError, match=r"another --output, without \.gguf"):
        ggmlc.compile(case_file("llama"), "cpu", tmp_path / "small.gguf")
