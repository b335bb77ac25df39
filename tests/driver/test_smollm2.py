"""A real model, judged by llama.cpp."""

from functools import cache

import numpy as np
import pytest

import ggmlc
from ggmlc.ir import ops
from ggmlc.support.openvino_library import genai
from ggmlc.targets.openvino.session import PRECISE_CPU
from tests.helpers.artefacts import zero_scales
from tests.helpers.graphs import interpreted, traced
from tests.helpers.smollm2 import PROSE, kl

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


def test_int4_with_a_scale_for_each_row_stays_close_and_verify_notices_a_zeroed_layer(
    smollm2, reference, tokens, tmp_path
):
    """Without that layer, the KL divergence is still under int4's ceiling, so the ceiling alone would pass it."""
    artifact = ggmlc.compile(smollm2("F16"), "cpu", tmp_path / "out", weights="int4")
    assert kl(reference("F16"), ggmlc.load(artifact).logits(tokens)) < 0.13
    assert artifact.size < 92e6
    assert "Paris" in str(ggmlc.load(artifact).generate(QUESTION, max_tokens=20))
    assert ggmlc.verify(artifact).verdict == "lossy"
    zero_scales(artifact.path, r"blk\.15\.(attn_output|ffn_down)")
    report = ggmlc.verify(artifact)
    assert report.comparison.kl < 0.5
    assert (report.verdict, report.divergence) == ("mismatch", "layer 15")
