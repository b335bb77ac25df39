"""GenAI rewrites a graph before it runs it, so its tokens are held to the logits of the graph as written."""

import numpy as np
import pytest

import ggmlc
from ggmlc.errors import GgmlcError
from ggmlc.ovir.library import genai, ov
from ggmlc.targets.openvino.backends import PRECISE_CPU
from tests.support import cases
from tests.support.tiny import VOCABULARY, seeded

SUMMED_HEADS = ["Q4_1", "Q2_K", "Q4_K", "Q5_K", "lora-llama"]
TEXT = seeded("a longer text").randint(0, VOCABULARY - 4, 100).tolist()


def likeliest(model, prompt, answer):
    return model.logits(prompt + answer)[len(prompt) - 1 : -1].argmax(1).tolist()


def assert_continues_a_padded_batch(folder, **properties):
    model, prompts = ggmlc.load(folder), [cases.TOKENS[:12], cases.TOKENS[17:]]
    pipeline = genai.LLMPipeline(folder, "CPU", **PRECISE_CPU, **properties)
    ids, mask = np.zeros((2, 2, 12), np.int64)
    for row, prompt in enumerate(prompts):
        ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, 1
    batch = genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(mask))
    answers = pipeline.generate(batch, max_new_tokens=10, ignore_eos=True, stop_token_ids=set()).tokens
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer) == 10
        assert likeliest(model, prompt, answer) == answer


@pytest.mark.parametrize("backend", ["PA", "SDPA"])
@pytest.mark.parametrize("name", [*cases.ARCHITECTURES, "olmo3", *SUMMED_HEADS])
def test_a_padded_batch(exported, name, backend):
    choice = {} if (name, backend) == ("gemma2", "PA") else {"ATTENTION_BACKEND": backend}  # it falls back by itself
    assert_continues_a_padded_batch(exported(name), **choice)


@pytest.mark.parametrize("name", ["Q4_K", "gemma3", "qwen35"])
@pytest.mark.parametrize("target", ["gpu", "npu"])
def test_another_devices_folder_on_the_cpu(case_file, tmp_path, target, name):
    folder = ggmlc.compile(case_file(name), target, tmp_path / "out").path
    assert_continues_a_padded_batch(folder)
    assert_continues_a_padded_batch(folder, ATTENTION_BACKEND="SDPA")


@pytest.mark.parametrize("name", ["llama", "gemma4", "gpt-oss", "qwen35", "Q4_K"])
def test_continuous_batching_with_split_prompts_and_shared_prefixes(exported, name):
    """As Model Server runs a model."""
    model, scheduler = ggmlc.load(exported(name)), genai.SchedulerConfig()
    scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 40, True
    pipeline = genai.ContinuousBatchingPipeline(exported(name), scheduler, "CPU", PRECISE_CPU)
    config = genai.GenerationConfig(max_new_tokens=8, ignore_eos=True)
    for prompts in ([TEXT[:90], TEXT[50:57]], [TEXT[:70] + TEXT[:9], TEXT[:90], TEXT[:1]]):
        results = pipeline.generate([ov.Tensor(np.array([prompt])) for prompt in prompts], [config] * len(prompts))
        for prompt, result in zip(prompts, results, strict=True):
            assert likeliest(model, prompt, result.m_generation_ids[0]) == result.m_generation_ids[0]


@pytest.mark.parametrize("name", [*cases.ARCHITECTURES, "Q4_0"])
def test_the_logits_of_a_prompt_can_be_skipped(exported, name):
    assert ggmlc.inspect(exported(name)).manifest.details["skips_prompt_logits"]


def test_a_prompt_whose_logits_cannot_be_skipped_goes_through_in_pieces(exported):
    backend = ggmlc.load(exported("Q4_K")).backend
    assert backend.pipeline_properties(None)["scheduler_config"].max_num_batched_tokens == 512
    assert ggmlc.load(exported("Q4_0")).backend.pipeline_properties(None) == {}


def test_an_answer_ends_with_the_context_unless_told_otherwise(case_file, tmp_path):
    pipeline = genai.LLMPipeline(ggmlc.compile(case_file("llama"), "gpu", tmp_path / "out", context=30).path, "CPU")
    assert len(pipeline.generate(ov.Tensor(np.array([cases.TOKENS])), ignore_eos=True).tokens[0]) == 6


def test_speculation_without_paging_is_refused(exported):
    with pytest.raises(GgmlcError, match="needs paged attention, which the model lacks"):
        str(ggmlc.load(exported("gemma2"), prompt_lookup=True).generate("Hi"))
