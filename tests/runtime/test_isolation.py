"""Whatever was asked before, each request gets the answer of a fresh model."""

from contextlib import closing
from itertools import islice

import numpy as np
import pytest

import ggmlc
from ggmlc.support.openvino_library import genai, ov
from tests.helpers.extras import skip_without
from tests.helpers.marks import slow_except
from tests.helpers.tiny import seeded
from tests.targets.npu.helpers import read_config

# A KV cache, sliding windows, attention that GenAI cannot page, caches that layers share, and recurrent state.
STATES = ["llama", "gemma3", "gemma2", "gemma4", "qwen35"]
STATIC = {"context": 128, "prefill_chunk": 16}
TARGETS = {"cpu": {}, "gpu": {}, "npu": STATIC, "ascend": STATIC, "circle": STATIC, "qnn": STATIC | {"soc": "SM8650"}}
EXPORTS = {"stateless": {"stateless": True}, "static": STATIC}
# Every kind is tried on cpu and npu. The static targets share their code for state.
FEWER_STATES = {
    "gpu": ["gemma3", "qwen35"],
    "static": ["gemma3", "gemma4", "qwen35"],
    "stateless": ["gemma4", "qwen35"],
    "ascend": ["gemma4", "qwen35"],
    "circle": ["gemma4"],
    "qnn": ["llama"],
}
QUICK = {("qwen35", "cpu")}
NEAR_TIE = 0.05  # a cached token and a fresh one go through other kernels, which round otherwise


def pairs(targets):
    return [
        pytest.param(name, target, marks=[pytest.mark.slow] * ((name, target) not in QUICK))
        for target in targets
        for name in FEWER_STATES.get(target, STATES)
    ]


def build(file, target, folder):
    skip_without(target)
    if target in EXPORTS:
        return ggmlc.export_ir(file, folder, **EXPORTS[target])
    return ggmlc.compile(file, target, folder, **TARGETS[target])


def letters(random, count):
    return "".join(random.choice(list("bcdfgjklmpquvwxyz"), count))  # one token each


def requests(random):
    """Prompts, each with how many tokens to ask for: every way in which one prompt can follow another, twice."""
    text = letters(random, 40)
    changes = [
        lambda: text,
        lambda: text + letters(random, random.randint(1, 12)),
        lambda: text[: random.randint(2, len(text) + 1)],
        lambda: text[: random.randint(1, len(text))] + letters(random, 20),
        lambda: letters(random, 20),
    ]
    yield from [(text, 1), (text + letters(random, 9), 1), (text, 8)]
    for index in random.permutation(2 * len(changes)):
        text = changes[index % len(changes)]()[:80]
        yield text, random.choice([1, 2, 8])
        if index < 2:
            yield text[index], 4


def assert_same_answer(model, prompt, answer, fresh):
    ids = model.tokenizer.encode(prompt)
    if (
        index := next((i for i, pair in enumerate(zip(answer, fresh, strict=False)) if pair[0] != pair[1]), None)
    ) is None:
        assert answer == fresh
    else:
        logits = model.logits(ids + fresh[:index])[-1]
        assert abs(logits[answer[index]] - logits[fresh[index]]) < NEAR_TIE, (prompt, answer, fresh)


def answer_of(model, prompt, count, **options):
    generation = model.generate(prompt, raw=True, max_tokens=count, **options)
    str(generation)
    return generation.tokens


@pytest.mark.parametrize(("name", "target"), pairs([*TARGETS, *EXPORTS]))
def test_each_request_gets_the_answer_of_a_fresh_model(case_file, tmp_path, name, target):
    artifact, random = build(case_file(name), target, tmp_path / "out"), seeded(name + target)
    model, judge = ggmlc.load(artifact), ggmlc.load(artifact)
    for prompt, count in requests(random):
        if random.rand() < 0.3:  # an answer that its reader abandons
            with closing(model.generate(prompt, raw=True, max_tokens=30)) as abandoned:
                list(islice(abandoned, 2))
        assert_same_answer(
            judge, prompt, answer_of(model, prompt, count), answer_of(ggmlc.load(artifact), prompt, count)
        )
    samples = [answer_of(model, "q", 8, temperature=1.0, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def plain_pipeline(artifact):
    if artifact.manifest.target == "npu":
        return genai.LLMPipeline(artifact.path, "NPU", **read_config(artifact), NPUW_DEVICES="CPU")
    return genai.LLMPipeline(artifact.path, "CPU")


def picked(pipeline, ids, count):
    return pipeline.generate(ov.Tensor(np.array([ids])), max_new_tokens=int(count), ignore_eos=True).tokens[0]


@pytest.mark.parametrize(("name", "target"), pairs(["cpu", "gpu", "npu"]))
@pytest.mark.slow
def test_so_does_each_request_to_genai_with_no_options(case_file, tmp_path, name, target):
    artifact = build(case_file(name), target, tmp_path / "out")
    judge, pipeline = ggmlc.load(artifact), plain_pipeline(artifact)
    for prompt, count in requests(seeded(name + target)):
        ids = judge.tokenizer.encode(prompt)
        assert_same_answer(judge, prompt, picked(pipeline, ids, count), picked(plain_pipeline(artifact), ids, count))


@pytest.mark.parametrize("name", slow_except(["gemma3", "qwen35"], ["qwen35"]))
def test_another_requests_secret_does_not_even_tip_a_near_tie(case_file, tmp_path, name):
    """With an 8-bit KV cache, a secret changed one answer in thirty."""
    artifact, random = build(case_file(name), "cpu", tmp_path / "out"), seeded("secrets")
    pipelines = plain_pipeline(artifact), plain_pipeline(artifact)
    for _ in range(120 if name == "gemma3" else 3):
        text, answers = random.randint(0, 256, random.randint(1, 60)).tolist(), []
        for pipeline in pipelines:
            picked(pipeline, text, 1)
            picked(pipeline, text + random.randint(0, 256, 9).tolist(), 1)
            answers.append(picked(pipeline, text, 8))
        assert answers[0] == answers[1]


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_chat_in_genai_can_edit_its_history(case_file, tmp_path, name):
    artifact = build(case_file(name), "cpu", tmp_path / "out")

    def reply(pipeline, *texts):
        turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        return pipeline.generate(genai.ChatHistory(turns), max_new_tokens=4).texts

    pipeline = plain_pipeline(artifact)
    reply(pipeline, "Keep this", "Yes", "a secret")
    assert reply(pipeline, "Keep this", "Yes", "no more") == reply(
        plain_pipeline(artifact), "Keep this", "Yes", "no more"
    )
