"""Artefacts that read pictures, in ggmlc's own runtime and in GenAI's."""

import io
import json
import shutil
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ggmlc
from ggmlc.runtime import pictures
from ggmlc.runtime.sight import fitted, token_grid
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai, ov
from ggmlc.targets.npu.pipeline import ON_CPU, for_genai
from ggmlc.targets.openvino.session import PRECISE_CPU
from tests.helpers import cases
from tests.helpers.graphs import interpreted, traced
from tests.helpers.marks import slow_except
from tests.helpers.projectors import CASES, picture
from tests.helpers.seeing import errors, program_of, run
from tests.helpers.tiny import Type

OPTIONS = {"cpu": {}, "gpu": {}, "npu": {"context": 640}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(lambda name: CASES[name].write(tmp_path_factory.mktemp("pictures")))


@pytest.fixture(scope="module")
def model(files):
    @cache
    def load(name, target):
        path, mmproj = files(name)
        return ggmlc.load(ggmlc.compile(path, target, path.with_name(target), mmproj=mmproj, **OPTIONS[target]))

    return load


def pairs(quick):
    names = [name for name in CASES if name != "gemma4-causal"]
    return slow_except([f"{name} {target}" for name in names for target in OPTIONS], quick)


@pytest.mark.parametrize("pair", pairs(["gemma4 gpu", "qwen2.5-vl npu"]))
def test_results_are_llama_cpps_and_text_alone_gives_the_text_models(model, files, pair):
    name, target = pair.split()
    loaded = model(name, target)
    assert loaded.artifact.manifest.weights.exact
    assert max(errors(name, *run(loaded, CASES[name].parts))) < cases.TOLERANCE
    expected = interpreted(traced(files(name)[0]))
    assert cases.relative_error(loaded.logits(cases.TOKENS), expected) < cases.TOLERANCE  # from a prompt of one token


def log_probability(loaded, prompt, images, count):
    """Of the greedy answer, at the best precision."""
    ids = loaded.tokenizer.encode(loaded.pictures.framed(loaded.pictures.marked(prompt, len(images))))
    runner, step, total = loaded.session.runner(), loaded.pictures.expanded(ids, loaded.read_pictures(images)), 0
    runner.rewind(0)
    for _ in range(count):
        logits = runner.feed(step)[-1]
        step, total = [int(logits.argmax())], total + logits.max() - np.logaddexp.reduce(logits)
    return total


@pytest.mark.parametrize(
    "pair",
    [each for each in pairs(["gemma3 cpu"]) if "smolvlm" not in each.values[0] and "gpu" not in each.values[0]],
)
def test_genai_gives_the_same_answer_request_after_request(model, pair):
    """It frames SmolVLM's pictures as LLaVA's, so its answers differ for that model."""
    name, target = pair.split()
    loaded, properties = model(name, target), PRECISE_CPU
    if target == "npu":
        saved = for_genai(json.loads((loaded.artifact.path / "npu_config.json").read_bytes()))
        properties = {"DEVICE_PROPERTIES": {"NPU": {**saved, **ON_CPU}}}
    pipeline = genai.VLMPipeline(loaded.artifact.path, target.upper(), **properties)
    for images in CASES[name].pictures, [], CASES[name].pictures[1:]:
        tensors = [ov.Tensor(np.array(image)[None]) for image in images]
        options = {"max_new_tokens": 4, "ignore_eos": True, "apply_chat_template": False, "logprobs": 1}
        (score,) = pipeline.generate("What is it?", images=tensors, **options).scores
        assert score == pytest.approx(
            log_probability(loaded, "What is it?", images, 4), abs=0.1 if target == "npu" else 0.01
        )


@pytest.mark.parametrize(
    "pair", slow_except(["qwen3.5 cpu", "qwen3.5 npu", "qwen2.5-vl npu", "gemma3 npu", "llava npu"], ["qwen2.5-vl npu"])
)
def test_no_request_sees_another_or_its_picture(model, pair):
    used = model(*pair.split())
    first, second = (picture(name, CASES[pair.split()[0]].sizes[0]) for name in "ab")
    requests = [
        ("a", []),
        ("Hello", [first]),
        ("Hello", [second]),
        ("a", []),
        ("Hello", [first, second]),
        ("Hello", [first]),
    ]
    answers = []
    for prompt, images in requests:
        generation = used.generate(prompt, images=images, raw=True, max_tokens=6, temperature=0.3, seed=1)
        str(generation)
        answers.append(generation.tokens)
    assert (answers[0], answers[1]) == (answers[3], answers[5])
    assert answers[1] != answers[2]


@pytest.mark.slow
def test_a_picture_may_straddle_the_npus_chunks_and_a_chats_turns(files, tmp_path):
    path, mmproj = files("qwen3-vl")
    loaded = ggmlc.load(ggmlc.compile(path, "npu", tmp_path / "out", mmproj=mmproj, context=128, prefill_chunk=8))
    assert max(errors("qwen3-vl", *run(loaded, CASES["qwen3-vl"].parts))) < cases.TOLERANCE
    first = [{"role": "user", "content": "Hi", "images": CASES["qwen3-vl"].pictures[:1]}]
    second = [
        *first,
        {"role": "assistant", "content": str(loaded.generate(first, max_tokens=4))},
        {"role": "user", "content": "So?"},
    ]
    answers = (
        str(each.generate(second, max_tokens=8, temperature=0.3, seed=1))
        for each in (loaded, ggmlc.load(loaded.artifact))
    )
    assert len(set(answers)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("target", "weights"), [("npu", "exact"), ("cpu", "int8"), ("npu", "int4")])
def test_quantised_files_and_lossy_weights_verify(target, weights, tmp_path):
    case = CASES["gemma3"]
    kernels = {name: tensor for name, tensor in case.projector.tensors.items() if tensor.shape[-1] != 32}
    projector = case.projector.quantized(Type.Q8_0, Type.Q4_1)
    projector.tensors.update(kernels)
    path, mmproj = case._replace(model=case.model.quantized(Type.Q4_0), projector=projector).write(tmp_path)
    artifact = ggmlc.compile(path, target, tmp_path / "out", mmproj=mmproj, weights=weights, context=128)
    report = ggmlc.verify(artifact.path)
    assert (report.verdict, report.faults) == ("match" if weights == "exact" else "lossy", [])


def test_the_command_line(cli, files, tmp_path):
    path, mmproj = (shutil.copy(file, tmp_path) for file in files("llava"))
    assert cli("compile", path, "-t", "cpu", "--mmproj", mmproj, "-o", "out").returncode == 0
    assert "16 tokens each, by a projector of the type mlp" in cli("inspect", "out").stdout
    picture("cat", (50, 30)).save(tmp_path / "my cat.png")
    answer = cli("run", "out", "--image", "my cat.png", "-p", "What?", "--max-tokens", 6)
    expected = ggmlc.load(tmp_path / "out").generate("What?", images=tmp_path / "my cat.png", max_tokens=6)
    assert (
        answer.returncode == 0
        and len(answer.stdout) > 1
        and answer.stdout.count("\ufffd") == str(expected).count("\ufffd")
    )

    (tmp_path / "mmproj.gguf").rename(tmp_path / "moved.gguf")
    assert ggmlc.verify(tmp_path / "out").verdict == "intact"
    assert ggmlc.verify(tmp_path / "out", mmproj=tmp_path / "moved.gguf").verdict == "match"


def test_verify_notices_a_wrong_tower(files, tmp_path, monkeypatch):
    path, mmproj = files("llava")
    with monkeypatch.context() as patch:
        patch.setattr("ggmlc.frontends.models.towers.tracer._QUICK_GELU_SLOPE", 0.5)
        ggmlc.compile(path, "cpu", tmp_path / "out", mmproj=mmproj)
    report = ggmlc.verify(tmp_path / "out")
    assert (report.verdict, report.divergence) == ("mismatch", "the vision tower")


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_a_picture_is_read_as_a_viewer_shows_it():
    upright, exif = picture("upright", (12, 8)), Image.Exif()
    exif[0x0112] = 6
    grey = np.asarray(upright.convert("L"))
    forms = [saved(upright, format, lossless=True) for format in ("PNG", "WEBP", "BMP", "TIFF")]
    forms += [saved(upright.rotate(90, expand=True), "PNG", exif=exif), upright.convert("RGBA")]
    assert all(image.tobytes() == upright.tobytes() for image in pictures.read_pictures(forms))
    deep, clear = pictures.read_pictures(
        [saved(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"), Image.new("RGBA", (2, 2))]
    )
    assert abs(np.asarray(deep)[..., 0].astype(int) - grey).max() <= 1
    assert clear.getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("absent.png", "no file 'absent.png'"),
        (b"GGUF", "not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a picture"),
        (saved(picture("cut", (64, 64)), "JPEG")[:-200], "cannot be read"),
        (saved(Image.new("1", (11_000, 11_000)), "PNG"), "over 120,000,000 pixels"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        ([np.zeros((4, 4, 3))], "of the type ndarray"),
    ],
    ids=range(7),
)
def test_a_bad_picture_is_refused(model, given, cause):
    with pytest.raises(GgmlcError, match=cause):
        model("llava", "cpu").generate("Hi", images=given)


def test_other_refusals(model, case_file, files, tmp_path):
    image = picture("any", (8, 8))
    with pytest.raises(GgmlcError, match="has <image> in it"):
        model("llava", "cpu").generate("What is <image>?")
    with pytest.raises(GgmlcError, match=r"with its pictures, has 4,\d+ tokens"):
        model("llava", "cpu").generate("Hi", images=[image] * 256)
    with pytest.raises(GgmlcError, match=r"reads no pictures.*--mmproj"):
        ggmlc.load(ggmlc.compile(case_file("llama"), "cpu", tmp_path / "text")).generate("Hi", images=[image])
    with pytest.raises(GgmlcError, match="reads pictures"):
        ggmlc.load(model("llava", "cpu").artifact, prompt_lookup=True)
    with pytest.raises(GgmlcError, match="Leave out --prefill-chunk"):
        ggmlc.compile(files("gemma3")[0], "npu", tmp_path / "out", mmproj=files("gemma3")[1], prefill_chunk=8)


@pytest.mark.parametrize("name", ["gemma4", "qwen3-vl"])
def test_a_picture_of_any_shape_keeps_within_its_tokens(name, tmp_path):
    vision = program_of(CASES[name], tmp_path).vision

    @given(st.integers(1, 1500), st.integers(1, 1500))
    def check(width, height):
        rows, columns = token_grid(fitted(Image.new("1", (width, height)), vision), vision)
        assert 1 <= rows * columns <= vision.most_tokens
        assert rows <= columns if height <= width else rows >= columns

    check()
