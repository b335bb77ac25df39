from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import ggmlc
from ggmlc.runtime.sampling import SamplingLoop
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.session import Sampling
from tests.helpers import cases

FORMS = {"genai": {}, "stateless": {"stateless": True}, "static": {"context": 96, "prefill_chunk": 8}}


@pytest.fixture(scope="module", params=FORMS)
def model(request, case_file, tmp_path_factory):
    return ggmlc.load(ggmlc.export_ir(case_file("llama"), tmp_path_factory.mktemp("runtime"), **FORMS[request.param]))


def tokens(model, prompt, **options):
    generation = model.generate(prompt, **{"max_tokens": 12} | options)
    assert "".join(generation) == str(generation) == model.tokenizer.decode(generation.tokens)
    return generation.tokens


def test_threads_never_see_each_others_cache(model):
    prompts = [f"Question {number * 'x'}" for number in range(4)]
    alone = [tokens(model, prompt, raw=True) for prompt in prompts]
    assert len({tuple(answer) for answer in alone}) > 1
    with ThreadPoolExecutor(4) as pool:
        logits = pool.submit(model.logits, cases.TOKENS)
        assert list(pool.map(lambda prompt: tokens(model, prompt, raw=True), prompts * 2)) == alone * 2
    assert cases.relative_error(logits.result(), cases.recorded("llama")) < cases.TOLERANCE


def test_one_thread_may_read_two_answers_by_turns(model):
    first, second = (model.generate(prompt, max_tokens=8) for prompt in ("one", "two"))
    next(second), next(first)
    assert (str(first), str(second)) == tuple(str(model.generate(prompt, max_tokens=8)) for prompt in ("one", "two"))


def test_the_template_is_used_unless_raw(model):
    templated = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert tokens(model, "Hi") == tokens(model, templated, raw=True) != tokens(model, "Hi", raw=True)


def test_a_seed_repeats_a_sample(model):
    first, again, other = (tokens(model, "Hi", temperature=1.5, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("ids", [[], [272], [-1]])
def test_bad_ids_are_refused(model, ids):
    with pytest.raises(GgmlcError):
        model.logits(ids)


@pytest.mark.parametrize("prompt", ["", [], ["Hi"], {"role": "user"}, [{"role": "user", "content": ["Hi"]}]])
def test_bad_messages_are_refused(model, prompt):
    with pytest.raises(GgmlcError, match=r"empty|malformed"):
        model.generate(prompt)


def test_a_tiny_temperature_takes_the_likeliest_token(model):
    assert tokens(model, "Hi", temperature=1e-40) == tokens(model, "Hi")


def test_the_context_limits_prompt_and_answer(case_file, tmp_path):
    model = ggmlc.load(ggmlc.compile(case_file("llama"), "cpu", tmp_path / "out", context=16))
    generation = model.generate("x" * 13, raw=True)
    assert (bool(str(generation)), len(generation.tokens), generation.finish_reason) == (True, 3, "length")
    with pytest.raises(GgmlcError, match=r"16 tokens.*larger --context"):
        model.generate("x" * 16, raw=True)


def test_no_larger_context_is_advised_past_the_trained_one(case_file, tmp_path):
    with pytest.raises(GgmlcError, match=r"Shorten it\.$"):
        ggmlc.load(ggmlc.export_ir(case_file("llama"), tmp_path / "out")).generate("x" * 5000)


class Scripted:
    """A runner that always offers the same logits, and notes what it is fed."""

    def __init__(self, logits):
        self.logits, self.fed = np.array([logits], np.float32), []

    def rewind(self, length):
        self.fed.append(f"keep {length}")
        return length

    def feed_for_last(self, tokens):
        self.fed.append(list(tokens))
        return self.logits[0]


def test_the_loop_stops_at_a_stop_token_and_reuses_its_cache():
    runner, emitted = Scripted([0, 0, 9]), []
    loop, sampling = SamplingLoop(runner), Sampling(5, 0.0, 0, stop_tokens=(2,))
    for prompt in ([0, 1], [0, 1, 2, 1], [1, 1]):
        loop(prompt, sampling, lambda token: emitted.append(token) or True)
    assert (emitted, runner.fed) == ([2, 2, 2], ["keep 0", [0, 1], "keep 2", [2, 1], "keep 0", [1, 1]])


def test_the_loop_samples_from_the_softmax():
    drawn = []
    SamplingLoop(Scripted(2 * np.log([0.7, 0.2, 0.1])))(
        [0], Sampling(2000, 2.0, 0, ()), lambda token: drawn.append(token) or True
    )
    np.testing.assert_allclose(np.bincount(drawn) / 2000, [0.7, 0.2, 0.1], atol=0.03)


@pytest.mark.parametrize("names", [("llama", "rope-base"), ("Q4_K", "Q5_K")])
@pytest.mark.slow
def test_speculation_changes_no_token(case_file, tmp_path, monkeypatch, names):
    from ggmlc.targets.openvino.session import PRECISE_CPU, OpenVinoSession

    # A random model has near ties, which the rounding of the fast defaults breaks differently for a longer step.
    monkeypatch.setattr(OpenVinoSession, "pipeline_properties", lambda *_: dict(PRECISE_CPU))
    main, draft = (ggmlc.export_ir(case_file(name), tmp_path / name) for name in names)
    plain = tokens(ggmlc.load(main), "ab ab ab", max_tokens=24)
    assert tokens(ggmlc.load(main, prompt_lookup=True), "ab ab ab", max_tokens=24) == plain
    assert tokens(ggmlc.load(main, draft=draft), "ab ab ab", max_tokens=24) == plain


def test_too_little_memory_is_noted_before_loading(model, monkeypatch):
    assert model.notes == []
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert "1.0 kB is free" in ggmlc.load(model.artifact).notes[0]
