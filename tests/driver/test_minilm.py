"""Trained models that embed and rank, from llama.cpp's converter and judged by llama.cpp."""

import numpy as np
import pytest

import ggmlc
from ggmlc.support.openvino_library import genai
from tests.helpers.smollm2 import PROSE
from tests.helpers.tools import converted, needs_llama_source
from tests.targets.npu.helpers import WINE_PYTHON, compile_under_wine
from tests.tokenizer.helpers import MIXED_SCRIPTS

pytestmark = [pytest.mark.slow, needs_llama_source]
MINILM, RANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [*MIXED_SCRIPTS, "a", PROSE * 4]


def tokenized(path, texts, add_bos=True):
    from llama_cpp import Llama

    vocabulary = Llama(str(path), vocab_only=True, verbose=False)
    return [vocabulary.tokenize(text.encode(), add_bos) for text in texts]


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
@pytest.mark.parametrize("target", ["cpu", "npu"])
def test_vectors_are_llama_cpps(tmp_path, target, kind):
    from tests.helpers import llama

    path = converted(MINILM) if kind == "F16" else llama.quantize(converted(MINILM), tmp_path / "q.gguf", kind)
    expected = llama.pooled(path, tokenized(path, TEXTS))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    folder = ggmlc.compile(path, target, tmp_path / "out").path
    for vectors in ggmlc.load(folder).embed(TEXTS), genai.TextEmbeddingPipeline(folder, "CPU").embed_documents(TEXTS):
        assert (expected * vectors).sum(1).min() > 0.9999
    assert ggmlc.verify(folder).verdict == "match"


def test_a_cross_encoder_ranks_as_llama_cpp_does(tmp_path):
    from tests.helpers import llama

    path, query = converted(RANKER), "How many stairs did the keeper climb?"
    texts = [*PROSE.split(". "), *MIXED_SCRIPTS]
    (head,), bodies = tokenized(path, [query]), tokenized(path, texts, add_bos=False)
    expected = llama.pooled(path, [[*head, *body, head[-1]] for body in bodies], ranks=True)[:, 0]
    folder = ggmlc.compile(path, "cpu", tmp_path / "out").path
    scores = ggmlc.load(folder).rerank(query, texts)
    assert list(scores.argsort()) == list(expected.argsort())
    assert abs(scores - expected).max() < 0.005 * abs(expected).max()
    ranked = genai.TextRerankPipeline(folder, "CPU", top_n=3).rerank(query, texts)
    assert [index for index, _ in ranked] == list(expected.argsort()[:-4:-1])


@pytest.mark.skipif(not WINE_PYTHON.exists(), reason="needs .ci/install-wine")
def test_intels_compiler_builds_it_for_every_platform(tmp_path):
    ggmlc.compile(converted(MINILM), "npu", tmp_path / "out")
    built = compile_under_wine(tmp_path, "out", *(f"--platform={name}" for name in ("3720", "4000", "5010")))
    assert built.stdout.count("Built the weightless blob") == 3, built.stderr
