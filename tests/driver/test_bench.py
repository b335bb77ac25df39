import getpass
import json
import platform

import pytest

import ggmlc
from ggmlc.driver import bench
from ggmlc.runtime.model import Model
from tests.helpers import cases
from tests.helpers.extras import skip_without


@pytest.mark.parametrize(
    ("target", "package"), [("cpu", "openvino-genai"), ("npu", "openvino"), ("ascend", "onnxruntime")]
)
def test_every_round_is_a_whole_prompt_and_a_whole_answer(tmp_path, monkeypatch, target, package):
    """The clock advances a quarter of a second each time that it is read."""
    skip_without(target)
    model = cases.LLAMA.write(tmp_path / "model.gguf")
    artifact, prompts, produce = ggmlc.compile(model, target, tmp_path / "out", context=100), [], Model.produce
    monkeypatch.setattr(
        Model, "produce", lambda self, prompt, *rest: prompts.append(prompt) or produce(self, prompt, *rest)
    )
    ticks = iter(range(1000))
    monkeypatch.setattr(bench, "time", type("Clock", (), {"perf_counter": lambda: next(ticks) / 4}))
    report = ggmlc.bench(artifact)
    assert (report.prompt_tokens, report.answer_tokens, report.rounds) == (50, 50, 3)
    assert (report.load_seconds, report.prompt_tokens_per_second, report.answer_tokens_per_second) == (0.5, 200, 4)
    assert next(ticks) == 3 + 3 * 51
    assert len({prompt[0] for prompt in prompts}) == 4
    assert (report.device.kind, package in report.versions) == ("CPU", True)


def test_the_report_can_be_shared(cli, case_file, tmp_path):
    ggmlc.compile(case_file("llama"), "gpu", tmp_path / "out", context=64)
    text, printed = cli("bench", "out").stdout, cli("bench", tmp_path / "out", "--json").stdout
    report = json.loads(printed)
    assert report["device"]["name"] in text and "tokens/s" in text
    assert report["device"]["kind"] == "GPU" or "running on the CPU" in report["notes"][0]
    values = json.dumps(list(report.values()))
    assert not [secret for secret in (str(tmp_path), platform.node(), getpass.getuser()) if f'{secret}"' in values]
