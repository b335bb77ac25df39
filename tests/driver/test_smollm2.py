"""A real model, judged by llama.cpp."""

import re
import xml.etree.ElementTree as ET
from functools import cache

import numpy as np
import pytest

import ggmlc
from ggmlc.ir import ops
from ggmlc.support.openvino_library import genai
from ggmlc.targets.openvino.session import PRECISE_CPU
from ggmlc.weights import quantizer
from tests.helpers.graphs import interpreted, traced
from tests.helpers.smollm2 import PROSE, kl
from tests.targets.onnx.helpers import reseal

pytestmark = pytest.mark.slow
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def compiled(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    return cache(lambda kind: ggmlc.compile(smollm2(kind), "cpu", folder / kind))


@pytest.fixture(scope="module")
def tokens(compiled):
    return ggmlc.load(compiled("Q4_0")).tokenizer.encode(PROSE)


@pytest.fixture(scope="module")
def reference(smollm2, tokens):
    from tests.helpers import llama

    return cache(lambda kind: llama.logits(smollm2(kind), tokens))


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q4_K_M"])
def test_logits_are_llama_cpps(compiled, reference, tokens, kind):
    logits = ggmlc.load(compiled(kind)).logits(tokens, steps=[48, *[1] * 16, len(tokens) - 64])
    divergences = [kl(reference(kind)[part], logits[part]) for part in np.s_[:48, 48:64, 64:]]
    print("KL of prefill, single tokens and a later step:", divergences)
    assert max(divergences) < 1e-4
    assert ggmlc.verify(compiled(kind)).verdict == "match"


@pytest.mark.parametrize("backend", ["PA", "SDPA"])
def test_genai_answers_and_a_padded_batch_equals_its_rows(compiled, backend):
    folder = compiled("Q4_K_M").path
    assert "Paris" in str(
        genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND=backend).generate(QUESTION, max_new_tokens=20)
    )
    pipeline = genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND=backend, **PRECISE_CPU)
    prompts = [QUESTION, "Name three things that a lighthouse keeper might do on a long winter evening."]
    alone = [pipeline.generate([prompt], max_new_tokens=16).texts[0] for prompt in prompts]
    assert pipeline.generate(prompts, max_new_tokens=16).texts == alone


def test_the_graph_does_not_overflow_float16(smollm2, reference, tokens):
    largest = []

    def observe(node, result):
        if not isinstance(node, ops.CausalMask):
            largest.append(abs(result).max(initial=0))

    logits = interpreted(traced(smollm2("Q4_0")), tokens, precision=np.float16, observe=observe)
    assert 10_000 < max(largest) < 65_504  # the residual stream, whose square would overflow outside the norm
    assert kl(reference("Q4_0"), logits) < 1e-3


def test_requantisation_costs_little(smollm2, reference, tokens, tmp_path, monkeypatch):
    def divergence(mode):
        artifact = ggmlc.compile(smollm2("Q4_0"), "cpu", tmp_path / "out", weights=mode, force=True)
        assert ggmlc.verify(artifact).verdict == "lossy"
        return kl(reference("Q4_0"), ggmlc.load(artifact).logits(tokens))

    int8, int4 = divergence("int8"), divergence("int4")
    monkeypatch.setattr(quantizer, "_best_scales", lambda groups, extreme, importance: extreme / -8)
    plain = divergence("int4")
    print("KL of int8, int4 and plainly rounded int4:", int8, int4, plain)
    assert int8 < 0.005
    assert int4 < 0.8 * plain


def test_verify_notices_a_zeroed_layer_among_int4_weights(smollm2, tmp_path):
    """Without this layer, the KL divergence is still under int4's ceiling, so the ceiling alone would pass it."""
    artifact = ggmlc.compile(smollm2("Q4_0"), "cpu", tmp_path / "out", weights="int4")
    weights = np.memmap(artifact.path / "openvino_model.bin", mode="r+")
    for layer in ET.parse(artifact.path / "openvino_model.xml").iter("layer"):
        if re.fullmatch(r"blk\.15\.(attn_output|ffn_down)\.weight/scales", layer.get("name")):
            offset, size = (int(layer.find("data").get(key)) for key in ("offset", "size"))
            weights[offset : offset + size] = 0
    weights.flush()
    reseal(artifact.path)
    report = ggmlc.verify(artifact)
    print("KL with a zeroed layer:", report.comparison.kl)
    assert report.comparison.kl < 0.5
    assert (report.verdict, report.divergence) == ("mismatch", "layer 15")
