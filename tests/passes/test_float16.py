"""A model whose activations outgrow float16 is made to fit, or is refused. It never answers with nonsense."""

import numpy as np
import pytest

import ggmlc
from ggmlc.passes.float16 import is_pre_norm, shrink_stream
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai
from ggmlc.targets.openvino.generation import PipelineGenerator
from ggmlc.targets.session import Sampling
from tests.helpers import cases
from tests.helpers.extras import skip_without
from tests.helpers.graphs import after, interpreted, traced
from tests.helpers.marks import slow_except
from tests.helpers.tiny import VOCABULARY, Tensor, decoder

OPTIONS = {"npu": {}, "gpu": {}, "ascend": {}, "qnn": {"soc": "SM8650", "prefill_chunk": 8}}


def loud(path, gain=1.0):
    """A llama of ten layers, whose second one takes the residual stream past 100,000 times `gain`."""
    down, up = Tensor((64, 96), deviation=5000), Tensor((96, 64), deviation=gain / 8)
    return (
        decoder("llama", layers=10).with_tensors({"blk.1.ffn_down.weight": down, "blk.1.ffn_up.weight": up}).write(path)
    )


def stream_peak(graph):
    peaks = []
    interpreted(graph, observe=lambda node, result: node in graph.layers and peaks.append(abs(result).max()))
    return max(peaks)


@pytest.mark.parametrize("name", [*cases.ARCHITECTURES, "llama-biases", "llama-output-scales", "lora-llama"])
def test_a_smaller_stream_gives_llama_cpps_logits(case_file, case_lora, name):
    graph = traced(case_file(name), case_lora(name))
    shrunk = after(graph, lambda graph: shrink_stream(graph, 8))
    assert stream_peak(shrunk) == pytest.approx(stream_peak(graph) / 8, rel=1e-4)
    assert cases.relative_error(interpreted(shrunk), cases.recorded(name)) < cases.TOLERANCE


@pytest.mark.parametrize("target", slow_except(["npu", "gpu", "ascend", "qnn"], ["npu"]))
def test_a_stream_past_float16_is_made_to_fit(tmp_path, target):
    skip_without(target)
    path = loud(tmp_path / "model.gguf")
    assert 1e5 < stream_peak(traced(path)) < 3e5
    artifact = ggmlc.compile(path, target, tmp_path / "out", context=64, **OPTIONS[target])
    generation = (model := ggmlc.load(artifact)).generate("Hello", raw=True, max_tokens=6)
    ids = model.tokenizer.encode("Hello") + (str(generation) and generation.tokens)
    expected = interpreted(traced(path), ids)[-7:-1]
    assert (expected.max(1) - expected[range(6), generation.tokens]).max() < 0.1
    assert ggmlc.verify(artifact).ok


def test_it_fits_with_every_result_rounded_to_float16(tmp_path):
    graph = traced(loud(tmp_path / "model.gguf"))
    assert cases.relative_error(interpreted(shrink_stream(graph, 8), precision=np.float16), interpreted(graph)) < 0.02


def test_gemma3s_far_larger_stream_fits_too(tmp_path):
    """Its post-norms have gains of thousands."""
    path = cases.gemma3().with_tensors({"blk.*.post_ffw_norm.weight": Tensor((64,), 0, 100_000)}).write(tmp_path / "m")
    assert stream_peak(traced(path)) > 8 * 65_504
    assert ggmlc.verify(ggmlc.compile(path, "gpu", tmp_path / "out")).verdict == "match"


@pytest.mark.parametrize("target", ["npu", "gpu", "ascend"])
@pytest.mark.slow
def test_verify_refuses_a_stream_that_cannot_fit(tmp_path, target):
    skip_without(target)
    path = loud(tmp_path / "model.gguf", 100)
    report = ggmlc.verify(ggmlc.compile(path, target, tmp_path / "out", context=64))
    assert (report.verdict, report.divergence) == ("mismatch", "layer 1")
    assert "overflow the float16" in report.faults[0]
    assert ggmlc.verify(ggmlc.compile(path, "cpu", tmp_path / "cpu")).verdict == "match"


@pytest.mark.parametrize(("target", "gain"), [("npu", 100), ("cpu", 1e37)])
@pytest.mark.slow
def test_run_reports_an_overflow_in_place_of_nonsense(cli, tmp_path, target, gain):
    ggmlc.compile(loud(tmp_path / "model.gguf", gain), target, tmp_path / "out", context=64)
    result = cli("run", "out", "--prompt", "Hi")
    assert (result.returncode, result.stdout.strip()) == (1, "")
    assert "overflowed" in result.stderr


def test_an_overflow_is_noticed_while_a_gpu_samples(tmp_path):
    path = cases.LLAMA.with_tensors({"blk.*.ffn_up.weight": Tensor((96, 64), 0, 3e37)}).write(tmp_path / "model.gguf")
    pipeline = genai.LLMPipeline(ggmlc.compile(path, "gpu", tmp_path / "out").path, "CPU")
    with pytest.raises(GgmlcError, match="overflowed"):
        PipelineGenerator(pipeline, {}, may_overflow=True)([1, 2], Sampling(4, 1.0, 0, ()), lambda token: True)


def test_a_model_that_means_to_repeat_token_0_may(tmp_path):
    """Token 0 is also what GenAI picks from logits that are NaN."""
    bias = {"output.bias": Tensor((VOCABULARY,), values=100 * np.eye(VOCABULARY)[0])}
    model = ggmlc.load(ggmlc.export_ir(cases.LLAMA.with_tensors(bias).write(tmp_path / "m.gguf"), tmp_path / "out"))
    generation = model.generate("Hi", max_tokens=11)
    assert (str(generation), generation.finish_reason) == ("!" * 11, "length")


def test_only_a_post_norm_model_is_left_without_a_divisor(case_file):
    assert [name for name in cases.ARCHITECTURES if not is_pre_norm(traced(case_file(name)))] == ["olmo2"]
