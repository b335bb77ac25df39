"""Embedding and ranking, on every target and as users call them."""

import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggmlc
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai
from ggmlc.targets.npu.pipeline import ON_CPU
from tests.helpers import cases, encoders
from tests.helpers.encoders import CONTEXT, SEQUENCES
from tests.helpers.extras import skip_without
from tests.targets.circle.helpers import needs_onert
from tests.targets.npu.helpers import rewrite

TEXTS = ["The cat sat on a wall.", "a", "Ünïcödé, 中文 and 42!", "what a cat saw", "then the other one"]
QUERY = "Who sat?"
FLOAT16 = 0.02  # four times what rounding each result to float16 gives in the interpreter
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def artefact(case_file, tmp_path_factory):
    @cache
    def compile(name, target="cpu", **options):
        folder = tmp_path_factory.mktemp("pooled") / "out"
        if target in ("openvino", "onnx"):
            return ggmlc.export_ir(case_file(name), folder, format=target, context=CONTEXT).path
        return ggmlc.compile(case_file(name), target, folder, context=CONTEXT, **options).path

    return compile


@pytest.fixture(scope="module")
def model(artefact):
    return cache(lambda name, target="cpu": ggmlc.load(artefact(name, target)))


def on_targets():
    """Off the CPU, one case is quick. Qualcomm's emulator is slow for any."""
    for target in ("cpu", "gpu", "npu", "openvino", "ascend", "onnx", "circle", "qnn"):
        for name in [*encoders.MAIN_CASES, "bert-Q8_0"]:
            quick = target == "cpu" or name == "modern-bert-ranker"
            marks = [slow] * (not quick or target in ("qnn", "onnx", "gpu", "openvino")) + [needs_onert] * (
                target == "circle"
            )
            yield pytest.param(name, target, marks=marks)


@pytest.mark.parametrize(("name", "target"), list(on_targets()))
def test_results_are_llama_cpps(artefact, name, target):
    skip_without("ascend" if target == "onnx" else target)
    folder = artefact(name, target, **({"soc": "SM8650"} if target == "qnn" else {}))
    rounds = target in ("ascend", "onnx", "qnn") or (target, name) == ("circle", "bert-Q8_0")
    assert encoders.error(name, ggmlc.load(folder).pool(SEQUENCES)) < (FLOAT16 if rounds else cases.TOLERANCE)
    if target != "cpu" or name == "bert":
        assert ggmlc.verify(folder).ok


@settings(max_examples=15)
@given(st.lists(st.text("abc 中é.", max_size=12), max_size=9))
def test_a_text_has_one_vector_alone_or_in_any_batch(model, texts):
    for name in ("bert", "qwen3-embedding"):
        vectors = model(name).embed(iter(texts))
        assert vectors.shape == (len(texts), 64) and vectors.dtype == np.float32
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-6)
        for text, vector in zip(texts, vectors, strict=True):
            np.testing.assert_allclose(model(name).embed([text])[0], vector, atol=1e-5)


def test_a_long_text_is_refused_by_its_index_or_loses_its_end(model):
    texts = ["a", "b " * 100]
    with pytest.raises(GgmlcError, match=r"Text 1 has 102 tokens, and the artefact's context is 64.*truncation"):
        model("bert").embed(texts)
    np.testing.assert_allclose(model("bert").embed(texts, truncate=True)[1:], model("bert").embed(["b " * 62]), 1e-4)


@pytest.mark.parametrize("name", ["bert-ranker", "qwen3-ranker"])
def test_truncation_keeps_the_query_and_the_frame(model, name):
    (short,), (cut,) = (model(name).read([text], QUERY, truncate=True) for text in ("q q q", "q " * 100))
    assert len(cut) == CONTEXT and cut[: len(short) - 3] == short[:-3] and cut[-1:] == short[-1:]
    with pytest.raises(GgmlcError, match="Text 1, with the query, has"):
        model(name).rerank(QUERY, ["a", "q " * 100])
    with pytest.raises(GgmlcError, match="The query, with its frame, has"):
        model(name).rerank("q " * 100, ["a"], truncate=True)
    assert model(name).rerank(QUERY, []).shape == (0,)


def test_a_pair_is_framed_as_llama_cpps_server_frames_it(model):
    encode = model("bert-ranker").tokenizer.encode
    assert model("bert-ranker").read(["c"], "a b", False) == [encode("[CLS] a b [SEP] c [SEP]", whole=False)]
    ranker = model("qwen3-ranker")
    prompt = "<|im_start|>Query: the {document}\nText: the {query}<|im_end|>\n"
    assert ranker.read(["the {query}"], "the {document}", False) == [ranker.tokenizer.encode(prompt)]
    logit = ranker.pool(ranker.read(["a"], QUERY, False))[0]
    np.testing.assert_allclose(ranker.rerank(QUERY, ["a"]), 1 / (1 + np.exp(-logit)), 1e-5)


def test_bad_texts_are_named(model):
    for texts, cause in [("one", "one string"), (["a", None], "Text 1 is of the type None"), (["\ud800"], "Unicode")]:
        with pytest.raises(GgmlcError, match=cause):
            model("bert").embed(texts)
    with pytest.raises(GgmlcError, match="Text 1 is empty"):
        model("llama-two-way").embed(["a", ""])


def test_each_task_names_its_own_call(model):
    with pytest.raises(GgmlcError, match=r"embeds texts.*ggmlc embed"):
        model("bert").generate("Hello")
    with pytest.raises(GgmlcError, match=r"ranks texts.*ggmlc rerank"):
        model("bert-ranker").embed(["Hello"])
    with pytest.raises(GgmlcError, match=r"generates text.*ggmlc run"):
        model("llama").rerank("Hello", ["Hello"])


@pytest.mark.parametrize("name", ["bert", "qwen3-embedding", "bert-Q8_0"])
def test_genai_gives_the_files_vectors_whatever_it_is_told_to_pool(artefact, model, name):
    texts, pooling = [*TEXTS, "b " * 100], genai.TextEmbeddingPipeline.PoolingType
    expected = model(name).embed(texts, truncate=True)
    settings = [{}, {"pooling_type": pooling.MEAN, "padding_side": "left"}, {"pooling_type": pooling.LAST_TOKEN}]
    for each in settings[: None if name == "bert" else 1]:
        pipeline = genai.TextEmbeddingPipeline(artefact(name), "CPU", INFERENCE_PRECISION_HINT="f32", **each)
        np.testing.assert_allclose(pipeline.embed_documents(texts), expected, atol=1e-5)


def test_genai_embeds_through_the_npu_pipeline(artefact, model):
    static = {"batch_size": len(TEXTS), "max_length": CONTEXT, "pad_to_max_length": True}
    pipeline = genai.TextEmbeddingPipeline(artefact("bert", "npu"), "NPU", NPU_USE_NPUW="YES", **static, **ON_CPU)
    np.testing.assert_allclose(pipeline.embed_documents(TEXTS), model("bert").embed(TEXTS), atol=FLOAT16)


@pytest.mark.parametrize("name", ["bert-ranker", "modern-bert-ranker"])
def test_genai_ranks_alike(artefact, model, name):
    query, texts = "Who sat on the old wall, and when?", [*TEXTS[3:], *"abcdefghijklmnop"]
    pipeline = genai.TextRerankPipeline(artefact(name), "CPU", top_n=len(texts), INFERENCE_PRECISION_HINT="f32")
    scores = [score for _, score in sorted(pipeline.rerank(query, texts))]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-model(name).rerank(query, texts))), atol=1e-5)


def test_the_commands_print_json_and_name_one_another(artefact, model, cli):
    piped = cli("embed", artefact("bert"), input="\ufeffThe cat\r\n\r\nsat\r\n \r\n\r\n")
    np.testing.assert_allclose(json.loads(piped.stdout), model("bert").embed(["The cat", "", "sat"]), atol=1e-6)
    scores = json.loads(cli("rerank", artefact("bert-ranker"), QUERY, *TEXTS).stdout)
    np.testing.assert_allclose(scores, model("bert-ranker").rerank(QUERY, TEXTS), atol=1e-5)
    assert json.loads(cli("embed", artefact("bert")).stdout) == []
    refused = cli("run", artefact("bert"))
    assert refused.returncode == 1 and "ggmlc embed" in refused.stderr


def test_inspect_and_bench_know_the_task(case_file, artefact):
    report = ggmlc.inspect(case_file("bert-ranker"), target="npu")
    assert (report.task, report.blockers, report.memory.cache_per_token) == ("rank", [], 0)
    assert report.tokenizer.kind == "WordPiece"
    assert min(ggmlc.bench(artefact("bert")).texts_per_second.values()) > 0


@pytest.mark.parametrize("name", ["bert", "qwen3-ranker"])
def test_verify_passes_a_sound_artefact_and_fails_a_changed_one(case_file, tmp_path, name):
    folder = ggmlc.compile(case_file(name), "cpu", tmp_path / "out").path
    (tmp_path / "lines.txt").write_text("\n\n".join(TEXTS), encoding="utf-8")
    report = ggmlc.verify(folder, text=tmp_path / "lines.txt")
    assert (report.verdict, report.comparison.texts) == ("match", len(TEXTS))
    xml = (folder / "openvino_model.xml").read_bytes()
    rewrite(folder, "openvino_model.xml", xml.replace(b'reverse="false"', b'reverse="true"'))
    assert "do not match" in ggmlc.verify(folder).faults[0]


@pytest.mark.parametrize("calibration", ["none", pytest.param(None, marks=slow)])
@pytest.mark.parametrize("name", ["bert", pytest.param("qwen3-ranker", marks=slow)])
def test_lossy_weights_are_measured(case_file, tmp_path, name, calibration):
    artifact = ggmlc.compile(case_file(name), "cpu", tmp_path / "out", weights="int8", calibration=calibration)
    report = ggmlc.verify(artifact.path)
    assert report.verdict == "lossy" and report.comparison.relative_error > 1e-4
    assert (artifact.manifest.weights.pooled_error is None) == bool(calibration)
