"""`ggmlc serve` as a process, through OpenAI's own client."""

import base64
import io
import json
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import ggmlc
from tests.helpers import projectors
from tests.helpers.extras import skip_without
from tests.helpers.talkers import saying, scripted
from tests.runtime.chat.test_replies import CALL, NAMED, TOOLS

pytest.importorskip("starlette")
openai = pytest.importorskip("openai")
from tests.runtime.server.helpers import served, user  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

ENDLESS = {"model": "endless", "messages": user("private words"), "max_tokens": 1_000_000}
CHAT = "/v1/chat/completions"
VERDICT = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Paris"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "A forecast.", "parameters": VERDICT}}


@pytest.fixture(scope="module")
def folders(case_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    caller = saying(
        "<think>", "Hm.", "</think>", "So. ", *(f"<tool_call>{NAMED}</tool_call>{gap}" for gap in ("\n", ""))
    )
    endless = scripted({}, {"a": 9}).with_keys({"context_length": 1_000_000})
    files = {"noise": case_file("llama"), "vectors": case_file("bert"), "scores": case_file("bert-ranker")}
    files |= {"caller": caller.write(folder / "caller.gguf"), "endless": endless.write(folder / "endless.gguf")}
    return {name: ggmlc.export_ir(file, folder / name).path for name, file in files.items()}


@pytest.fixture(scope="module")
def server(folders):
    with served(*folders.values()) as running:
        yield running


def send(server, path, body=None, headers=()):
    connection = HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, dict(headers))
    return connection


def status(server, *arguments, **options):
    response = send(server, *arguments, **options).getresponse()
    return response.status, json.loads(response.read())


def use_everything(client, model, embedder, tokens=12):
    """What an application does. Returns the text of a plain answer."""
    asked = {"model": model, "messages": user("What is the capital of France?"), "max_tokens": tokens}
    whole = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    text = whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text != ""
    assert (chunks[-1].choices[0].finish_reason, last.usage) == (whole.choices[0].finish_reason, whole.usage)
    stopped = client.chat.completions.create(**asked, stop=text[-2:]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(text[-2:])[0], "stop")

    asked |= {"messages": user("Weather in Oslo, 2 days?"), "max_tokens": 80}
    form = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": VERDICT, "strict": True}}
    verdict = json.loads(client.chat.completions.create(**asked, response_format=form).choices[0].message.content)
    assert verdict["city"] in ("Oslo", "Paris") and 1 <= verdict["days"] <= 9

    called = client.chat.completions.create(**asked, tools=[WEATHER], tool_choice="required")
    (call,) = (message := called.choices[0].message).tool_calls
    assert (called.choices[0].finish_reason, json.loads(call.function.arguments).keys()) == (
        "tool_calls",
        {"city", "days"},
    )
    chat = [*asked["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "Sleet"}]
    after = client.chat.completions.create(model=model, messages=chat, tools=[WEATHER], max_tokens=4)
    assert after.usage.prompt_tokens > called.usage.total_tokens

    (vector,) = client.embeddings.create(model=embedder, input="A text").data
    assert np.linalg.norm(vector.embedding) == pytest.approx(1, abs=1e-3)
    return text


def test_an_application(server, folders):
    text = use_everything(server.client, "noise", "vectors")
    assert text == str(ggmlc.load(folders["noise"]).generate("What is the capital of France?", max_tokens=12))
    assert [model.id for model in server.client.models.list()] == list(folders)
    assert status(server, "/health") == (200, {"status": "ok"})


def test_reasoning_and_calls_whole_and_streamed(server):
    asked = {"model": "caller", "messages": user("Hi"), "tools": TOOLS}
    with server.client.chat.completions.stream(**asked, parallel_tool_calls=False) as stream:
        streamed = stream.get_final_completion()
    for count, reply in ((2, server.client.chat.completions.create(**asked)), (1, streamed)):
        message = reply.choices[0].message
        assert (message.content, message.reasoning_content, reply.choices[0].finish_reason) == (
            "So.",
            "Hm.",
            "tool_calls",
        )
        assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == [
            CALL
        ] * count
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Sleet"} for call in message.tool_calls]
        assert server.client.chat.completions.create(**asked | {"messages": [*user("Hi"), message, *results]}).choices


def test_completions(server):
    asked = {"model": "endless", "prompt": "xyz", "max_tokens": 3, "n": 1, "presence_penalty": 0.0, "user": "me"}
    whole = server.client.completions.create(**asked)
    assert (whole.choices[0].text, whole.choices[0].finish_reason, whole.usage.total_tokens) == ("aaa", "length", 6)
    assert [chunk.choices[0].text for chunk in server.client.completions.create(**asked, stream=True)] == [*"aaa", ""]


def test_vectors_and_scores_are_the_models(server, folders):
    texts = ["one", "two words", "three more words"]
    for form in ({}, {"encoding_format": "float"}):
        vectors = [
            each.embedding for each in server.client.embeddings.create(model="vectors", input=texts, **form).data
        ]
        np.testing.assert_allclose(vectors, ggmlc.load(folders["vectors"]).embed(texts), atol=1e-6)
    scores = ggmlc.load(folders["scores"]).rerank("which", texts)
    _, ranked = status(server, "/v1/rerank", {"model": "scores", "query": "which", "documents": texts, "top_n": 2})
    assert [each["index"] for each in ranked["results"]] == np.argsort(-scores)[:2].tolist()
    assert ranked["results"][0]["relevance_score"] == pytest.approx(scores.max())


def test_sixteen_clients_each_get_their_own_answer(server):
    def ask(number):
        sampled = {"temperature": 1.0, "seed": number} if number % 2 else {}
        reply = server.client.completions.create(model="noise", prompt=f"{number} " * 3, max_tokens=8, **sampled)
        return reply.choices[0].text

    alone = list(map(ask, range(16)))
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == alone
    assert len(set(alone)) > 8


def picture(url):
    return {"messages": user([{"type": "image_url", "image_url": {"url": url}}])}


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        ({"model": "other"}, 404, "Choose from"),
        ({"model": "vectors"}, 400, "/v1/embeddings"),
        ({"n": 2}, 400, "cannot honour the parameter 'n'"),
        ({"logprobs": True}, 400, "'logprobs'"),
        ({"frequency_penalty": 0.5}, 400, "'frequency_penalty'"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"top_p": 2, "stream": True}, 400, "top-p"),
        ({"messages": []}, 400, "empty"),
        ({"messages": user("x" * 5000)}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "Hi", "images": ["cat.png"]}]}, 400, "unknown field"),
        (picture("cat.png"), 400, "fetches nothing"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema"),
    ],
)
def test_refusals_have_openais_shape(server, change, code, cause):
    got, body = status(server, CHAT, {"model": "noise", "messages": user("Hi")} | change)
    assert (got, body["error"].keys()) == (code, {"message", "type", "param", "code"})
    assert cause in str(body["error"].values())


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        (CHAT, b"{", 400),
        (CHAT, b'{"model": "\xff"}', 400),
        (CHAT, b'{"tools": ' + b"[" * 1_000_000, 400),
        (CHAT, b" " * 32_000_001, 413),
        (CHAT, None, 405),
        ("/v1/images", None, 404),
        ("/v1/embeddings", {"model": "vectors", "input": [[1, 2]]}, 400),
        ("/v1/embeddings", {"model": "vectors", "input": "a", "dimensions": 3}, 400),
    ],
    ids=range(8),
)
def test_bad_requests(server, path, body, code):
    got, answer = status(server, path, body)
    assert (got, list(answer)) == (code, ["error"])


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "[::1]:1", "Origin": "http://localhost:3000"}, 200),
    ],
)
def test_a_foreign_page_is_refused(server, headers, code):
    assert status(server, "/v1/models", headers=headers)[0] == code


def test_the_queue_has_a_limit_and_clients_that_leave_free_it(server):
    waiting = [send(server, CHAT, ENDLESS | {"stream": True})]
    assert waiting[0].getresponse().readline().startswith(b"data: {")
    waiting += [send(server, CHAT, ENDLESS) for _ in range(63)]
    assert status(server, "/health")[0] == 200  # the others have been read by now
    assert status(server, CHAT, ENDLESS)[0] == 429
    for connection in waiting:
        connection.close()
    while (code := status(server, CHAT, ENDLESS | {"max_tokens": 1})[0]) == 429:
        time.sleep(0.05)
    assert code == 200


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_a_key_is_checked_nothing_is_logged_and_ctrl_c_ends_an_answer(folders):
    with served(
        folders["endless"], key="secret", preexec_fn=lambda: signal.signal(2, signal.default_int_handler)
    ) as server:
        assert [status(server, path)[0] for path in ("/v1/models", "/health")] == [401, 200]
        assert status(server, "/v1/models", headers={"Authorization": "Bearer secré"})[0] == 401
        stream = server.client.chat.completions.create(**ENDLESS, stream=True)
        next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert (server.process.communicate(timeout=30), server.process.returncode) == (("", ""), 0)


def test_what_stops_it_from_starting(cli, folders):
    assert "--api-key" in cli("serve", folders["noise"], "--host", "0.0.0.0").stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in cli("serve", folders["noise"], "--port", taken.getsockname()[1]).stderr


@pytest.mark.slow
def test_a_picture_comes_as_data(tmp_path):
    case, data = projectors.CASES["llava"], io.BytesIO()
    projectors.picture("cat", (40, 30)).save(data, "PNG")
    files = case.model.write(tmp_path / "model.gguf"), case.projector.write(tmp_path / "mmproj.gguf")
    folder = ggmlc.compile(files[0], "cpu", tmp_path / "eyes", mmproj=files[1]).path
    expected = ggmlc.load(folder).generate("", images=data.getvalue(), max_tokens=6)
    with served(folder) as server:
        url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
        reply = server.client.chat.completions.create(model="eyes", max_tokens=6, **picture(url))
        with pytest.raises(openai.BadRequestError, match="over 128 pictures"):
            server.client.chat.completions.create(model="eyes", messages=picture(url)["messages"] * 129)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (str(expected), expected.prompt_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "npu", "gpu", "ascend", "qnn", "circle"])
def test_every_target(target, case_file, tmp_path, request):
    skip_without(target)
    trained, own = target in ("cpu", "npu"), {"soc": "SM8650"} if target == "qnn" else {}
    file = request.getfixturevalue("smollm2")("Q8_0") if trained else case_file("llama")
    chat = ggmlc.compile(file, target, tmp_path / "chat", context=320 if trained else 768, **own)
    vectors = ggmlc.compile(case_file("bert"), target, tmp_path / "vectors", context=32, **own)
    with served(chat.path, vectors.path) as server:
        assert ("Paris" in use_everything(server.client, "chat", "vectors")) == trained
        if trained:

            def ask(number):
                messages = user(f"Tell me about the number {number}.")
                return server.client.chat.completions.create(model="chat", messages=messages, max_tokens=8).choices

            alone = list(map(ask, range(16)))
            with ThreadPoolExecutor(16) as pool:
                assert list(pool.map(ask, range(15, -1, -1))) == alone[::-1]


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_requests(folders):
    with served(folders["noise"], folders["vectors"]) as server:

        def memory_after(numbers):
            for number in numbers:
                asked = {"model": "noise", "messages": user(f"Question {number}"), "max_tokens": 4}
                extra = [{}, {"stream": True}, {"response_format": {"type": "json_object"}}][number % 3]
                assert list(server.client.chat.completions.create(**asked, **extra))
                server.client.embeddings.create(model="vectors", input=f"Text {number}")
            process = psutil.Process(server.process.pid)
            return sum(each.memory_info().rss for each in (process, *process.children()))

        warm = memory_after(range(1000, 1200))
        assert memory_after(range(2000, 3000)) - warm < 8 << 20


@pytest.mark.slow
def test_the_manuals_example(folders, tmp_path):
    page = (Path(__file__).parents[3] / "docs/serving.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (tmp_path / "chat").symlink_to(folders["caller"])
    with served(tmp_path / "chat", folders["vectors"]) as server:
        code = code.replace("http://127.0.0.1:8000/v1", server.url)
        assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.startswith("So. ")
