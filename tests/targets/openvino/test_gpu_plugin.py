"""gpu artefacts on OpenVINO's own GPU plugin, with a CPU in the place of a GPU without XMX.

Each model costs the time to build its kernels, so there are as few as have every op and every form between them.
"""

import numpy as np
import pytest

import ggmlc
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import ov
from ggmlc.targets.openvino.session import OpenVinoRunner
from ggmlc.weights.formats import FORMATS
from tests.helpers import cases, encoders, projectors, seeing
from tests.helpers.graphs import interpreted, traced
from tests.helpers.parts import with_experts
from tests.helpers.tiny import NewType, Type, decoder
from tests.targets.npu.helpers import generated
from tests.targets.openvino.opencl import needs_opencl, on_gpu

pytestmark = [pytest.mark.slow, needs_opencl]

FLOAT16 = 0.03
EVERY_OP = ["bailingmoe2", "gemma2", "gemma4", "gpt-oss", "gpt2", "mistral4", "nemotron_h_moe", "qwen35"]


@pytest.fixture(autouse=True)
def _empty_user_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def loaded(folder):
    model = ggmlc.load(folder)
    assert model.session.hardware().kind == "GPU"
    return model


def logits_twice(folder):
    model = loaded(folder)
    return [model.logits(cases.TOKENS, steps=cases.STEPS), model.logits(cases.TOKENS)]


def test_the_cases_have_every_op(case_file):
    def kinds(names):
        return {node.kind_name for name in names for node in traced(case_file(name)).nodes}

    assert kinds(cases.ARCHITECTURES) <= kinds(EVERY_OP)


@pytest.mark.parametrize("name", EVERY_OP)
def test_logits_are_llama_cpps(case_file, tmp_path, name):
    artifact = ggmlc.compile(case_file(name), "gpu", tmp_path / "out", platform="no-xmx")
    for logits in on_gpu(logits_twice, artifact.path):
        assert cases.relative_error(logits, cases.recorded(name)) < FLOAT16


def footprint_kernels_and_logits(folder):
    core = ov.Core()
    compiled = core.compile_model(folder / "openvino_model.xml", "GPU")
    footprint = sum(core.get_property("GPU", "GPU_MEMORY_STATISTICS").values())
    runner, steps = OpenVinoRunner(compiled), np.split(cases.TOKENS, np.cumsum(cases.STEPS[:-1]))
    logits = np.concatenate([runner.feed(step.tolist()) for step in steps])
    kernels = [node.get_rt_info()["primitiveType"].astype(str) for node in compiled.get_runtime_model().get_ops()]
    return footprint, kernels, logits


def with_every_form():
    kinds = {**Type.__members__, **NewType.__members__}
    one_of_each = {format.form: kinds[format.name] for format in FORMATS.values()}.values()
    model = decoder("llama", width=256, hidden=256).quantized(Type.Q4_K, *one_of_each)  # the first is the embedding's
    assert {tensor.kind for tensor in model.tensors.values()} >= set(one_of_each)
    return model


MIXTURE = with_experts(decoder("llama", width=256, hidden=256, layers=1), hidden=256).quantized(Type.MXFP4, Type.Q4_K)


@pytest.mark.parametrize("model", [with_every_form(), MIXTURE], ids=["dense", "mixture"])
def test_every_form_stays_as_it_is_stored_and_has_a_tuned_kernel(model, tmp_path):
    from tests.helpers import llama

    artifact = ggmlc.compile(model.write(tmp_path / "model.gguf"), "gpu", tmp_path / "out", platform="no-xmx")
    footprint, kernels, logits = on_gpu(footprint_kernels_and_logits, artifact.path)
    assert footprint < 1.1 * artifact.manifest.files["openvino_model.bin"].size  # one expanded form would exceed it
    assert cases.relative_error(logits, llama.logits(tmp_path / "model.gguf", cases.TOKENS)) < FLOAT16
    products = [kernel for kernel in kernels if kernel.startswith("fully_connected")]
    assert products and not [kernel for kernel in products if "_ref" in kernel]


def answers(folder, prompts):
    model = loaded(folder)
    return [generated(model, prompt) for prompt in prompts]


def test_genai_answers_several_requests_with_paged_attention(case_file, tmp_path):
    """Its kernels and its cache are others than those of `logits`. The case has sinks, a window and experts."""
    prompts = [cases.TOKENS[:20], cases.TOKENS[:9], cases.TOKENS[:1], cases.TOKENS[:20]]
    artifact = ggmlc.compile(case_file("gpt-oss"), "gpu", tmp_path / "out", platform="no-xmx")
    assert artifact.manifest.details["paged_attention"]
    for prompt, answer in zip(prompts, on_gpu(answers, artifact.path, prompts), strict=True):
        logits = interpreted(traced(case_file("gpt-oss")), prompt + answer[:-1])[len(prompt) - 1 :]
        assert (logits.max(1) - logits[range(len(answer)), answer]).max() < FLOAT16 * logits.std()


def pooled(folder):
    return loaded(folder).pool(encoders.SEQUENCES)


def test_a_model_that_reads_whole_texts(case_file, tmp_path):
    artifact = ggmlc.compile(case_file(name := "modern-bert-ranker"), "gpu", tmp_path / "out")
    assert encoders.error(name, on_gpu(pooled, artifact.path)) < FLOAT16


def seen(folder, name):
    return seeing.run(loaded(folder), projectors.CASES[name].parts)


def test_a_model_that_reads_pictures(tmp_path):
    model, mmproj = projectors.CASES[name := "llava"].write(tmp_path)
    artifact = ggmlc.compile(model, "gpu", tmp_path / "out", mmproj=mmproj)
    assert max(seeing.errors(name, *on_gpu(seen, artifact.path, name))) < FLOAT16


def compiled_and_loaded(file, folder, platform):
    loaded(artifact := ggmlc.compile(file, "gpu", folder, platform=platform).path)
    return (artifact / "openvino_model.xml").read_text()


def test_a_mixture_is_compiled_for_the_gpu_that_is_there_and_one_for_xmx_is_refused(case_file, tmp_path):
    assert "GroupedMatMul" not in on_gpu(compiled_and_loaded, case_file("mixtral"), tmp_path / "here", None)
    with pytest.raises(GgmlcError, match="with XMX, which this one lacks"):
        on_gpu(compiled_and_loaded, case_file("mixtral"), tmp_path / "elsewhere", "xmx")
