"""Artefacts of every released format still open and give their logits. Never write their archives anew."""

import shutil
from pathlib import Path

import pytest

import ggmlc
from ggmlc.support.errors import GgmlcError
from ggmlc.targets import DEVICE_NAMES
from tests.helpers import cases
from tests.helpers.extras import skip_without
from tests.helpers.marks import slow_except
from tests.helpers.tiny import Type, decoder

DATA = Path(__file__).parents[1] / "data"
MODEL = decoder("llama", hidden=64, layers=1, tied=True).with_keys({"context_length": 64}).quantized(Type.Q4_0)
RECURRENT = cases.qwen35().with_keys({"context_length": 64}).quantized(Type.Q4_0)


@pytest.fixture
def unpacked(tmp_path):
    """Unpacks an artefact beside the file that it was compiled from."""

    def unpack(archive, model=MODEL):
        model.write(tmp_path / "model.gguf")
        shutil.unpack_archive(DATA / f"{archive}.zip", tmp_path / "artefact")
        return tmp_path / "artefact"

    return unpack


@pytest.mark.parametrize("name", slow_except([*DEVICE_NAMES, "npu-blob"], ["cpu", "npu", "ascend", "circle"]))
def test_format_1(unpacked, name):
    skip_without(name)
    folder = unpacked(f"format-1/{name}")
    assert ggmlc.inspect(folder).manifest.format == 1
    assert ggmlc.verify(folder).verdict in ("match", "lossy")
    model = ggmlc.load(folder)
    assert len(str(model.generate("Hi", max_tokens=4))) > 0
    assert str(model.generate("a", raw=True, json_schema={"enum": [10, 25]})) in ("10", "25")


@pytest.mark.parametrize(
    ("name", "model", "defect"),
    [("cpu-recurrent", RECURRENT, "recurrent layers"), ("gpu-short", MODEL, "past 32 tokens")],
)
def test_verify_says_which_must_be_compiled_anew_for_genai(unpacked, tmp_path, name, model, defect):
    folder = unpacked(f"format-1/{name}", model)
    with_source = ggmlc.verify(folder)
    (tmp_path / "model.gguf").unlink()
    for report in (with_source, ggmlc.verify(folder)):
        (fault,) = report.faults
        assert (
            report.verdict == "mismatch" and defect in fault and "compiled anew before it is used from GenAI" in fault
        )
    assert with_source.comparison.kl < 1e-4


def test_ggmlc_itself_runs_a_leaking_artefact_safely(unpacked):
    folder, text = unpacked("format-1/cpu-recurrent", RECURRENT), "A quick brown fox"
    model = ggmlc.load(folder)
    for prompt in (text, f"{text} has a secret"):
        str(model.generate(prompt, raw=True, max_tokens=1))
    again, fresh = (str(each.generate(text, raw=True, max_tokens=8)) for each in (model, ggmlc.load(folder)))
    assert again == fresh
    with pytest.raises(GgmlcError, match="recurrent layers"):
        ggmlc.load(folder, prompt_lookup=True)


def test_an_artefact_of_no_release_is_refused_and_can_be_replaced(unpacked, tmp_path):
    folder = unpacked("unreleased-npu")
    for use in (ggmlc.load, ggmlc.verify, ggmlc.inspect):
        with pytest.raises(GgmlcError, match="Compile its GGUF file anew"):
            use(folder)
    assert ggmlc.verify(ggmlc.compile(tmp_path / "model.gguf", "npu", folder, force=True)).verdict == "match"
