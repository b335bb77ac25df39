"""Artefacts through Intel's NPU pipeline on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

import ggmlc
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai, ov
from ggmlc.targets.openvino.session import PRECISE_CPU, OpenVinoRunner, read_model
from tests.helpers import smollm2 as real
from tests.helpers.cases import CASES, EVERY_CASE, LLAMA, TOKENS, TOLERANCE, recorded, relative_error
from tests.helpers.marks import VARIED, slow, slow_except
from tests.helpers.tiny import VOCABULARY, Tensor, Type, decoder, seeded
from tests.targets.npu.helpers import deepened, generated, read_config

# One for each lowering, pass and property that the NPU has of its own.
QUICK = ["gemma2", "gpt-oss", "qwen35", "rope-partial", "lora-llama", "Q2_K", "experts-MXFP4"]
PROMPT = 19  # two chunks of eight and a padded one, all longer than the windows
LONG_TEXT = seeded("long").randint(0, VOCABULARY - 4, 200).tolist()


def on_cpu(file, tokens, tmp_path):
    """The cpu target is held to llama.cpp by its own tests."""
    return ggmlc.load(ggmlc.compile(file, "cpu", tmp_path / "cpu")).logits(tokens)


def assert_likeliest(model, prompt):
    """Generation rounds to bfloat16 on some processors, so a near tie may fall either way."""
    tokens = generated(model, prompt)
    logits = model.logits(prompt + tokens[:-1], steps=[len(prompt), len(tokens) - 1])[len(prompt) - 1 :]
    assert (logits.max(1) - logits[range(len(tokens)), tokens] < 0.2 * logits.std(1)).all()
    return tokens


@pytest.mark.parametrize("name", slow_except(EVERY_CASE, QUICK))
def test_logits_are_llama_cpps(name, compiled):
    model = ggmlc.load(compiled(name, prompt_limit=64, prefill_chunk=8))
    after_chunks = model.logits(TOKENS, steps=[PROMPT, len(TOKENS) - PROMPT])
    assert relative_error(after_chunks[PROMPT - 1 :], recorded(name)[PROMPT - 1 :]) < TOLERANCE
    assert relative_error(model.logits(TOKENS), recorded(name)) < TOLERANCE  # a second text, at every position


@pytest.mark.parametrize("name", slow_except([*VARIED, "lfm2"], ["qwen35"]))
def test_each_prompt_starts_afresh(name, compiled):
    model = ggmlc.load(compiled(name, context=64, prefill_chunk=8))
    prompts = [TOKENS[:1], TOKENS[:PROMPT]]
    answers = [assert_likeliest(model, prompt) for prompt in prompts]
    assert [generated(model, prompt) for prompt in prompts] == answers


@pytest.mark.parametrize(
    "name",
    slow_except(
        ["llama", "phi3", "gemma2", "gemma3", "gemma4", "gemma4-moe", "olmo3", "gpt-oss", "qwen35"], ["gemma3"]
    ),
)
def test_a_deep_model_is_right_with_its_saved_properties(name, compiled, tmp_path):
    """Between partitions the pipeline rounds to float16, which layers amplify."""
    model = deepened(name, 12 if name in ("gemma3", "gemma4") else 9, Type.Q4_0)
    # A tied 4-bit table would be rounded to float16, and a deep random gemma4 amplifies any rounding 400 times.
    table = replace(model.tensors["token_embd.weight"], kind=Type.F16)
    artifact = compiled(model.with_tensors({"token_embd.weight": table}), context=64, prefill_chunk=16)
    core = ov.Core()
    core.set_property("CPU", PRECISE_CPU)
    properties = read_config(artifact) | {"NPUW_DEVICES": "CPU"}
    runner = OpenVinoRunner(core.compile_model(read_model(core, artifact), "NPU", properties))
    logits = np.concatenate([runner.feed(TOKENS[:PROMPT])[-1:], *(runner.feed([token]) for token in TOKENS[PROMPT:])])
    assert relative_error(logits, on_cpu(tmp_path / "model.gguf", TOKENS, tmp_path)[PROMPT - 1 :]) < 3e-2


@pytest.mark.parametrize("kind", [Type.Q6_K, pytest.param(Type.Q4_K, marks=pytest.mark.slow)])
def test_an_embedding_as_wide_as_real_ones(kind, compiled):
    model = decoder("llama", width=2048, head_size=64, hidden=32, layers=1).quantized(Type.Q4_0)
    table = {"token_embd.weight": Tensor((VOCABULARY, 2048), kind=kind)}
    report = ggmlc.verify(compiled(model.with_tensors(table), context=64))
    assert report.verdict == "match" and report.comparison.relative_error < 1e-4


@pytest.mark.parametrize(
    ("trained", "options", "prompt"),
    [(64, {}, 64), (4096, {"context": 200, "prompt_limit": 70, "prefill_chunk": 32}, 70)],
)
@pytest.mark.slow
def test_the_limits_hold_to_the_last_position(trained, options, prompt, compiled, tmp_path):
    artifact = compiled(CASES["gemma2"].with_keys({"context_length": trained}), **options)
    model, limits = ggmlc.load(artifact), artifact.manifest.limits
    assert (limits.context, limits.prompt) == (options.get("context", trained), prompt)
    text = LONG_TEXT[: limits.context]
    expected = on_cpu(tmp_path / "model.gguf", text, tmp_path)
    for first in (2, prompt):
        logits = model.logits(text, steps=[first, *[1] * (len(text) - first)])
        assert relative_error(logits[first - 1 :], expected[first - 1 :]) < 1e-4

    with pytest.raises(GgmlcError, match=f"context is {limits.context}"):
        model.logits([*text, 1])
    with pytest.raises(GgmlcError, match="prompt limit"):
        model.generate("x" * (prompt + 1), raw=True)
    room = limits.context - (prompt - 1)
    assert len(generated(model, text[: prompt - 1], room)) == room


def test_a_prompt_of_several_default_chunks(compiled):
    assert_likeliest(ggmlc.load(compiled("llama")), (LONG_TEXT * 6)[:1100])


def test_genai_is_right_with_its_own_default_lengths_and_fails_aloud_past_the_tables(compiled, case_file, tmp_path):
    folder = compiled("llama", context=64).path
    uncut = {"NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"}
    prompt = ov.Tensor(np.array([LONG_TEXT]))
    (token,) = genai.LLMPipeline(folder, "NPU", **uncut).generate(prompt, max_new_tokens=1).tokens[0]
    logits = on_cpu(case_file("llama"), LONG_TEXT, tmp_path)[-1]
    assert logits.max() - logits[token] < 0.2 * logits.std()
    with pytest.raises(RuntimeError):
        genai.LLMPipeline(folder, "NPU", **uncut, MAX_PROMPT_LEN=2048).generate(prompt, max_new_tokens=1)
    with pytest.raises(RuntimeError):
        genai.LLMPipeline(folder, "CPU").generate(ov.Tensor(np.array([LONG_TEXT * 6])), max_new_tokens=1)


@pytest.mark.parametrize(("name", "fed"), [("llama", 12), ("gemma3", 12), ("qwen35", 60)])
def test_a_chats_next_turn_prefills_only_what_is_new(name, fed, compiled, monkeypatch):
    """From the last whole chunk on. A recurrent state cannot be taken back to there."""
    artifact, lengths, feed = compiled(name, context=128, prefill_chunk=16), [], OpenVinoRunner.feed
    model = ggmlc.load(artifact)
    history = LONG_TEXT[:50] + generated(model, LONG_TEXT[:50], 4) + LONG_TEXT[50:56]
    monkeypatch.setattr(OpenVinoRunner, "feed", lambda self, ids: lengths.append(len(ids)) or feed(self, ids))
    assert generated(model, history) == generated(ggmlc.load(artifact), history)
    assert lengths[0] == fed


def test_run_and_verify_say_where_they_ran(compiled, cli):
    compiled(LLAMA.with_keys({"context_length": 128}))
    for command in ["run", "out", "--prompt", "Hi", "--max-tokens", 3], ["verify", "out"]:
        result = cli(*command)
        assert result.returncode == 0 and "NPU pipeline on the CPU" in result.stderr


def test_speculation_is_refused(compiled):
    with pytest.raises(GgmlcError, match="speculatively"):
        str(ggmlc.load(compiled("llama"), prompt_lookup=True).generate("Hi"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q4_K_M"])
def test_smollm2(kind, smollm2, tmp_path):
    from tests.helpers import llama

    artifact = ggmlc.compile(smollm2(kind), "npu", tmp_path / "out", context=512, prefill_chunk=64)
    model = ggmlc.load(artifact)
    tokens = model.tokenizer.encode(real.PROSE)[:96]
    logits = model.logits(tokens, steps=[72, 24])[71:]
    divergence = real.kl(llama.logits(smollm2(kind), tokens)[71:], logits)
    print(f"{kind}: KL {divergence:.1e}")
    assert divergence < 1e-3
    pipeline = genai.LLMPipeline(artifact.path, "NPU", NPUW_DEVICES="CPU", **read_config(artifact))
    assert "Paris" in pipeline.generate("What is the capital of France?", max_new_tokens=12)


@pytest.mark.parametrize(
    ("name", "layers"),
    [("qwen35", 4), *(slow(*each) for each in [("llama", 2), ("llama", 8), ("gemma3", 6), ("gemma4", 4)])],
)
def test_in_genai_alone_a_lone_token_sees_nothing_of_the_last_text(compiled, name, layers):
    model = ggmlc.load(artifact := compiled(deepened(name, layers), context=64, prefill_chunk=8))
    pipeline = genai.LLMPipeline(artifact.path, "NPU", NPUW_DEVICES="CPU", **read_config(artifact))

    def answer(prompt):
        result = pipeline.generate(ov.Tensor(np.array([prompt])), max_new_tokens=8, ignore_eos=True)
        return result.tokens[0], result.scores[0]

    for token in TOKENS[:3]:
        answer(TOKENS[:12])
        first = answer([token])
        answer(TOKENS[5:])
        assert answer([token]) == answer([token]) == first
        logits = model.logits([token, *first[0]])[:-1]
        assert (logits.max(1) - logits[range(8), first[0]]).max() < 0.2 * logits.std()  # near ties, in bfloat16
