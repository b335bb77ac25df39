"""The files that Model Server reads. With GGMLC_OVMS set to its program, the slow tests ask the server itself."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import pytest

import ggmlc
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.openvino.session import PRECISE_CPU
from tests.helpers import cases

SERVER = os.environ.get("GGMLC_OVMS")
CHAT = [{"role": "user", "content": "A question that is longer than any of the sliding windows"}]


def settings(folder):
    return dict(re.findall(r"""^ +(\w+): ["']?(.*?)["']?$""", (folder / "graph.pbtxt").read_text(), re.MULTILINE))


@pytest.mark.parametrize(
    ("name", "target", "pipeline"),
    [
        ("llama", "cpu", "LM_CB"),
        ("llama", "gpu", "LM_CB"),
        ("gemma2", "cpu", "LM"),
        ("qwen35", "gpu", "LM"),
        ("llama", "npu", "LM"),
    ],
)
def test_the_graph_names_the_device_and_a_pipeline_that_takes_the_model(case_file, tmp_path, name, target, pipeline):
    folder = ggmlc.compile(case_file(name), target, tmp_path / "out").path
    chosen = settings(folder)
    assert (chosen["device"], chosen["pipeline_type"]) == (target.upper(), pipeline)
    expected = (
        json.loads((folder / "npu_config.json").read_bytes()) | {"MAX_PROMPT_LEN": 2048} if target == "npu" else {}
    )
    assert json.loads(chosen["plugin_config"]) == expected | (
        {"CPU_RUNTIME_CACHE_CAPACITY": "64"} if name == "gemma2" else {}
    )
    assert chosen["enable_prefix_caching"] == ("true" if pipeline == "LM_CB" else "false")


def test_the_config_says_that_it_generates_text(exported):
    assert json.loads((exported("gpt-oss") / "config.json").read_bytes())["architectures"] == ["GptOssForCausalLM"]


@pytest.mark.parametrize("options", [{"stateless": True}, {"context": 32}])
def test_what_the_server_cannot_run_has_no_graph(case_file, tmp_path, options):
    assert not (ggmlc.export_ir(case_file("llama"), tmp_path / "out", **options).path / "graph.pbtxt").exists()


def test_the_graph_is_the_users_to_edit_or_delete(case_file, tmp_path):
    folder = ggmlc.export_ir(case_file("llama"), tmp_path / "out").path
    (folder / "graph.pbtxt").write_text("mine")
    assert ggmlc.verify(folder).verdict == "match"
    with pytest.raises(GgmlcError, match=r"'graph\.pbtxt', which has been edited"):
        ggmlc.export_ir(case_file("llama"), folder, force=True)
    (folder / "graph.pbtxt").rename(tmp_path / "mine")
    assert ggmlc.verify(folder).verdict == "match"
    assert ggmlc.export_ir(case_file("llama"), folder, force=True).file("graph.pbtxt").exists()


@contextmanager
def served(folder):
    """Yields a function that posts to the server, and returns its answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()

    def request(method, path, **body):
        with closing(HTTPConnection(host, port, timeout=120)) as connection:
            connection.request(method, path, json.dumps(body) if body else None, {"Content-Type": "application/json"})
            return connection.getresponse().read().decode()

    command = [SERVER, "--model_path", folder, "--model_name", "m", "--rest_port", port, "--rest_bind_address", host]
    with subprocess.Popen(list(map(str, command))) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with suppress(ConnectionError):
                    if "AVAILABLE" in request("GET", "/v1/config"):
                        break
                time.sleep(0.1)
            yield lambda api="chat/completions", **body: request("POST", f"/v3/{api}", model="m", temperature=0, **body)
        finally:
            server.kill()


def streamed(events):
    chunks = [json.loads(data) for data in re.findall(r"^data: (\{.*)$", events, re.MULTILINE)]
    return "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])


def add_properties(folder, properties):
    graph, old = folder / "graph.pbtxt", settings(folder)["plugin_config"]
    graph.write_text(graph.read_text().replace(f"'{old}'", f"'{json.dumps(json.loads(old) | properties)}'"))


@pytest.mark.slow
@pytest.mark.skipif(not SERVER, reason="needs OpenVINO Model Server")
@pytest.mark.parametrize("name", [*cases.ARCHITECTURES, "Q4_K", "lora-llama"])
def test_the_server_answers_as_the_logits_say(case_file, case_lora, tmp_path, name):
    model = ggmlc.load(ggmlc.compile(case_file(name), "cpu", tmp_path / "out", lora=case_lora(name)))
    add_properties(tmp_path / "out", PRECISE_CPU)
    prompt, answer = model.tokenizer.encode_chat(CHAT), []
    while len(answer) < 12 and not set(answer) & set(model.tokenizer.stop_tokens):
        answer.append(int(model.logits(prompt + answer)[-1].argmax()))
    with served(tmp_path / "out") as chat:
        reply = json.loads(chat(messages=CHAT, max_tokens=12))
        assert reply["usage"]["prompt_tokens"] == len(prompt)
        assert reply["choices"][0]["message"]["content"] == model.tokenizer.decode(answer)
        assert streamed(chat(messages=CHAT, max_tokens=12, stream=True)) == model.tokenizer.decode(answer)


@pytest.mark.slow
@pytest.mark.skipif(not SERVER, reason="needs OpenVINO Model Server")
@pytest.mark.parametrize("target", ["cpu", "npu"])
def test_the_server_answers_with_smollm2(smollm2, tmp_path, target):
    folder = ggmlc.compile(smollm2("Q8_0"), target, tmp_path / "out").path
    if target == "npu":
        add_properties(folder, {"NPUW_DEVICES": "CPU"})
    with served(folder) as chat:
        assert "Paris" in chat(messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=12)
        lone = json.loads(chat("completions", prompt="Hello", max_tokens=12))["choices"]
        chat("completions", prompt="Once upon a time", max_tokens=12)
        assert json.loads(chat("completions", prompt="Hello", max_tokens=12))["choices"] == lone
        assert "exceeds" in chat(messages=[{"role": "user", "content": "Hello. " * 9000}])
