"""Whole models in onert, against llama.cpp."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import ggmlc
from ggmlc.ir import ops
from ggmlc.targets.circle import target
from tests.helpers.cases import (
    ARCHITECTURES,
    COLUMNS,
    LLAMA,
    TOKENS,
    TOLERANCE,
    TYPES,
    VARIANTS,
    WIDE,
    recorded,
    relative_error,
)
from tests.helpers.graphs import interpreted, traced
from tests.helpers.marks import slow, slow_except
from tests.helpers.parts import with_experts
from tests.helpers.smollm2 import PROSE, kl
from tests.helpers.tiny import VOCABULARY, Tensor, Type
from tests.targets.circle.helpers import logits, needs_onert

pytestmark = needs_onert

FLOATS = ["F32", "F16", "BF16"]
COMMON = ["Q4_0", "Q8_0", "mixed", "lora-llama"]
RARE = [name for name in TYPES if name not in FLOATS + COMMON]


class Rounded(ops.Unary):
    """To Q8_0, as ggml's kernels round the activations that they multiply by blocks."""

    def apply(self, x):
        return gguf.dequantize(gguf.quantize(np.ascontiguousarray(x), Type.Q8_0), Type.Q8_0)


def with_rounding(node):
    rounds = isinstance(node, ops.Linear | ops.ExpertLinear) and node.weight.form.group
    return replace(node, x=Rounded(node.x)) if rounds else node


@pytest.mark.parametrize("name", slow_except([*ARCHITECTURES, *VARIANTS, *FLOATS, "lora-phi3", "lora-mixtral"]))
def test_float_models_match_llama_cpp(compiled, name):
    assert relative_error(logits(compiled(name)), recorded(name)) < TOLERANCE


@pytest.mark.parametrize("name", [*COMMON, *map(slow, RARE)])
def test_quantised_models_match_llama_cpp_as_far_as_rounded_activations_can(compiled, case_file, case_lora, name):
    artifact = compiled(name)
    simulated = interpreted(traced(case_file(name), case_lora(name)).rewritten(with_rounding))
    actual = logits(artifact)
    assert relative_error(actual, recorded(name)) < 0.1  # whatever the interpreter says
    own, explained = (np.linalg.norm(x[:, :COLUMNS] - recorded(name)) for x in (actual, simulated))
    # A low digit meets a coarsely rounded activation, which at worst doubles the noise.
    assert own < explained * (2.5 if "digits" in artifact.manifest.weights.summary else 1.5)
    assert artifact.manifest.weights.exact


@pytest.mark.parametrize(
    ("name", "share"), [("gemma4", 0.3), slow("mixed", 0.85), slow("lora-llama", 0.3), slow("nemotron_h_moe", 0.5)]
)
def test_a_model_in_several_files_gives_the_same_logits(compiled, monkeypatch, name, share):
    whole = compiled(name)
    expected = logits(whole)
    monkeypatch.setattr(target, "WEIGHT_LIMIT", int(share * whole.manifest.files["model.circle"].size))
    split = compiled(name)
    assert len(split.manifest.details["files"]) > 1
    assert "2 GiB" in split.notes[0]
    assert np.array_equal(logits(split), expected)


def test_experts_in_digits_give_the_interpreters_logits(tmp_path):
    path = with_experts(WIDE, count=3, used=3, hidden=256).quantized(Type.Q6_K).write(tmp_path / "model.gguf")
    artifact = ggmlc.compile(path, "circle", tmp_path / "out", context=32, prefill_chunk=4)
    assert "digits" in artifact.manifest.weights.summary
    assert relative_error(logits(artifact), interpreted(traced(path))) < 0.1


def test_activations_of_twenty_thousand_are_normed(tmp_path):
    table = Tensor((VOCABULARY, 64), deviation=20_000)
    path = LLAMA.with_tensors({"token_embd.weight": table}).write(tmp_path / "loud.gguf")
    artifact = ggmlc.compile(path, "circle", tmp_path / "out", context=32)
    assert relative_error(logits(artifact), interpreted(traced(path))) < 1e-4


def test_a_full_context_ends_in_a_padded_chunk(compiled):
    model = ggmlc.load(compiled("llama", context=len(TOKENS), prefill_chunk=7))
    assert relative_error(model.logits(TOKENS), recorded("llama")) < TOLERANCE


@pytest.mark.parametrize(("mode", "form"), [("int8", "Q8_0"), slow("int4", "Q4_0")])
def test_requantised_weights_are_blocks_with_their_error_stated(compiled, mode, form):
    artifact = compiled("F16", weights=mode)
    weights = artifact.manifest.weights
    assert weights.summary.startswith(f"lossy ({form}")
    assert 0 < weights.relative_error < {"int8": 0.01, "int4": 0.12}[mode]
    assert ggmlc.verify(artifact).verdict == "lossy"


@pytest.mark.slow
def test_requantised_rows_that_fill_no_block_become_floats(compiled):
    artifact = compiled("gemma4", weights="int8")  # it has matrices of 16 columns
    assert artifact.manifest.weights.summary.startswith("lossy (Q8_0, F32)")
    assert ggmlc.verify(artifact).verdict == "lossy"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M"])
def test_smollm2_matches_llama_cpp_and_answers(smollm2, tmp_path, cli, kind):
    from tests.helpers import llama

    assert cli("compile", smollm2(kind), "--target", "circle", "-o", "out", "--context", 256).returncode == 0
    model = ggmlc.load(tmp_path / "out")
    tokens = model.tokenizer.encode(PROSE)
    actual = model.logits(tokens, steps=[len(tokens) - 8, *[1] * 8])
    assert kl(llama.logits(smollm2(kind), tokens), actual) < 1e-2
    assert "Paris" in cli("run", "out", "--prompt", "What is the capital of France?", "--max-tokens", 20).stdout
