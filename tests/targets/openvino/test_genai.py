"""GenAI rewrites a graph before it runs it, so its tokens are held to the logits of the graph as written."""

import subprocess
import sys

import numpy as np
import pytest

import ggmlc
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai, ov
from ggmlc.targets.openvino.session import PRECISE_CPU
from tests.helpers import cases
from tests.helpers.marks import slow_except
from tests.helpers.tiny import VOCABULARY, seeded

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
@pytest.mark.parametrize(
    "name", slow_except([*cases.ARCHITECTURES, "olmo3", *SUMMED_HEADS], ["llama", "gemma4", "qwen35"])
)
def test_a_padded_batch(exported, name, backend):
    falls_back = backend == "PA" and name in ("gemma2", *cases.RECURRENT)
    choice = {} if falls_back else {"ATTENTION_BACKEND": backend}
    assert_continues_a_padded_batch(exported(name), **choice)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.OTHERS)
def test_every_other_architecture_under_genais_own_choice_of_backend(exported, name):
    assert cases.relative_error(ggmlc.load(exported(name)).logits(cases.TOKENS), cases.recorded(name)) < cases.TOLERANCE
    assert_continues_a_padded_batch(exported(name))


@pytest.mark.parametrize("name", slow_except(["Q4_K", "gemma3", "qwen35"], ["Q4_K"]))
@pytest.mark.parametrize("target", ["gpu", "npu"])
def test_another_devices_folder_on_the_cpu(case_file, tmp_path, target, name):
    folder = ggmlc.compile(case_file(name), target, tmp_path / "out").path
    assert_continues_a_padded_batch(folder)
    assert_continues_a_padded_batch(folder, ATTENTION_BACKEND="SDPA")


@pytest.mark.parametrize("name", ["llama", "gemma4", "gpt-oss", "Q4_K"])
@pytest.mark.slow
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
    session = ggmlc.load(exported("Q4_K")).session
    assert session.pipeline_properties(None)["scheduler_config"].max_num_batched_tokens == 512
    assert ggmlc.load(exported("Q4_0")).session.pipeline_properties(None) == {"KV_CACHE_PRECISION": "f16"}


def test_an_answer_ends_with_the_context_unless_told_otherwise(case_file, tmp_path):
    pipeline = genai.LLMPipeline(ggmlc.compile(case_file("llama"), "gpu", tmp_path / "out", context=30).path, "CPU")
    assert len(pipeline.generate(ov.Tensor(np.array([cases.TOKENS])), ignore_eos=True).tokens[0]) == 6


@pytest.mark.parametrize("name", ["gemma2", "qwen35"])
def test_speculation_without_paging_is_refused_before_loading(exported, name):
    for model, options, role in [
        (name, {"prompt_lookup": True}, "model"),
        (name, {"draft": exported("llama")}, "model"),
        ("llama", {"draft": exported(name)}, "draft"),
    ]:
        with pytest.raises(GgmlcError, match=f"needs paged attention, which the {role} lacks.*Leave out --draft"):
            ggmlc.load(exported(model), **options)


@pytest.mark.parametrize("name", slow_except(["gemma3", "rope-yarn", "mistral3"], ["gemma3"]))
def test_a_gpu_artefact_is_right_past_its_context_and_the_trained_one(case_file, exported, tmp_path, name):
    folder = ggmlc.compile(case_file(name), "gpu", tmp_path / "out", context=16).path
    pipeline = genai.LLMPipeline(folder, "CPU", **PRECISE_CPU)
    answer = pipeline.generate(ov.Tensor(np.array([TEXT[:9]])), max_new_tokens=40, ignore_eos=True).tokens[0]
    assert likeliest(ggmlc.load(exported(name)), TEXT[:9], answer) == answer

    def logits(folder, start):
        request = ov.Core().compile_model(folder / "openvino_model.xml", "CPU", PRECISE_CPU).create_infer_request()
        feeds = [np.array([cases.TOKENS]), np.ones((1, 24), int), start + np.arange(24)[None], np.zeros(1, np.int32)]
        return request.infer(feeds)["logits"][0]

    for start in (4085, 3 * 4096 - 7):  # across a carry into the second digit of the position
        assert cases.relative_error(logits(folder, start), logits(exported(name), start)) < cases.TOLERANCE


MEMORY_GROWTH = """
import sys, psutil, ggmlc
model, sizes = ggmlc.load(sys.argv[1]), []
for length in range(1, 301):
    str(model.generate("x" * length, raw=True, max_tokens=4))
    sizes.append(psutil.Process().memory_info().rss)
print(sizes[-1] - sizes[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "qwen35", "gemma4"])
def test_memory_stays_level_over_prompts_of_many_lengths(exported, name):
    assert int(subprocess.check_output([sys.executable, "-c", MEMORY_GROWTH, exported(name)])) < 150e6
