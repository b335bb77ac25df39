"""The compiled state, with stand-ins for ATC and MindSpore Lite."""

import shlex
import shutil
import subprocess
from types import SimpleNamespace

import pytest

import ggmlc
from ggmlc.targets.ascend.atc import soc_version
from ggmlc.targets.ascend.reader import read_bundle
from tests.helpers.cases import STEPS, TOKENS
from tests.helpers.marks import slow
from tests.targets.ascend.samples import om
from tests.targets.onnx.helpers import excess_error


@pytest.fixture(scope="module")
def original(case_file, tmp_path_factory):
    return ggmlc.compile(case_file("llama"), "ascend", tmp_path_factory.mktemp("portable") / "out", context=32)


@pytest.fixture
def portable(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "portable")


def matches(artifact, name, case_file):
    return excess_error(ggmlc.load(artifact).logits(TOKENS, steps=STEPS), name, case_file(name)) < 1.5


@pytest.mark.parametrize(
    "name",
    ["gemma4", *map(slow, ["gemma2-27b-depth", "nemotron_h_moe"])],  # two head sizes; over 128 axes; every state
)
def test_atc_compiles_a_gguf_file_with_an_open_cache(case_file, tmp_path, monkeypatch, with_atc, with_lite, name):
    monkeypatch.setattr("ggmlc.targets.onnx.target.OnnxTarget.default_context", 80)  # so that the text outgrows a gear
    artifact = ggmlc.compile(case_file(name), "ascend", tmp_path / "a b;$(c)", soc="Ascend310P3", prefill_chunk=8)
    bundle = read_bundle(artifact.path / "model.mindir")
    assert (bundle.payload_name, bundle.ref_data, bundle.dynamic_cache) == ("ACL_om_data", [], None)
    assert list(bundle.attributes.values())[:3] == ["ACL", "acl_build", "CustomAscend"]
    assert artifact.manifest.weights.relative_error > 0
    assert any("mocks" in note for note in artifact.notes)
    assert matches(artifact, name, case_file)


def test_atc_finishes_a_split_bundle_in_place(case_file, tmp_path, always_split, with_atc, with_lite):
    portable = ggmlc.compile(case_file("llama"), "ascend", tmp_path / "out", context=32, prefill_chunk=8)
    assert portable.manifest.details["state"] == "portable"
    compiled = ggmlc.compile(portable, "ascend", soc="Ascend910B4")
    assert compiled.manifest.details["state"] == "compiled"
    assert set(compiled.manifest.files) == set(portable.manifest.files)  # none of ATC's by-products
    assert matches(compiled, "llama", case_file)
    with pytest.raises(ggmlc.GgmlcError, match="nothing left to finish"):
        ggmlc.compile(compiled, "ascend", soc="Ascend910B4")


def test_an_om_made_by_hand_from_the_export_runs(case_file, original, portable, tmp_path, with_atc, with_lite):
    export = ggmlc.export_ir(case_file("llama"), tmp_path / "onnx", format="onnx", context=32).path
    subprocess.run(shlex.split(original.manifest.details["atc_command"]), cwd=export, check=True)
    compiled = ggmlc.compile(portable, "ascend", tmp_path / "out", om=next(export.glob("*.om")))
    assert matches(compiled, "llama", case_file)
    assert ggmlc.inspect(portable).manifest == original.manifest


@pytest.mark.parametrize("content", [om(b"body"), om(b"body", length=0, short_length=4)], ids=["64 bits", "32 bits"])
def test_an_om_is_carried_unchanged_and_run_says_what_it_needs(case_file, tmp_path, content):
    (tmp_path / "model.om").write_bytes(content)
    folder = ggmlc.compile(case_file("llama"), "ascend", tmp_path / "out", om=tmp_path / "model.om").path
    file, offset, size = read_bundle(folder / "model.mindir").payload
    assert (folder / file).read_bytes()[offset : offset + size] == content
    with pytest.raises(ggmlc.GgmlcError, match="only on an Ascend device, with CANN and the package mindspore_lite"):
        ggmlc.load(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no file"),
        (b"", "does not begin with an OM header"),
        (b"\x08" * 300, "does not begin with an OM header"),
        (om(b"body")[:-1], "declares a model of 4 bytes, and 3 follow"),
        (om(b""), "0 follow"),
        (om(b"body", header_size=128), "own size as 128"),
    ],
    ids=["absent", "empty", "foreign", "cut short", "no body", "header"],
)
def test_a_bad_om_is_refused(case_file, portable, tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.om").write_bytes(content)
    for source in (case_file("llama"), portable):
        with pytest.raises(ggmlc.GgmlcError, match=message):
            ggmlc.compile(source, "ascend", tmp_path / "out", om=tmp_path / "bad.om")
    assert not (tmp_path / "out").exists()


def test_atcs_failure_shows_its_log_and_leaves_the_bundle_whole(portable, with_atc):
    with pytest.raises(ggmlc.GgmlcError, match=r"(?s)ATC failed with status 1.*soc_version Ascend999 is") as failure:
        ggmlc.compile(portable, "ascend", soc="Ascend999")
    assert "\x1b" not in str(failure.value)
    assert ggmlc.load(portable).logits([1]).any()


def test_finishing_needs_atc(portable):
    with pytest.raises(ggmlc.GgmlcError, match="atc, which is not on the PATH"):
        ggmlc.compile(portable, "ascend", soc="Ascend310P3")


@pytest.mark.parametrize(
    ("soc", "message"),
    [(None, "Add --soc"), ("SM8650", "not an Ascend chip"), ("Ascend310 --log", "not an Ascend chip")],
)
def test_finishing_needs_a_chip(portable, with_atc, soc, message):
    with pytest.raises(ggmlc.GgmlcError, match=message):
        ggmlc.compile(portable, "ascend", soc=soc)


@pytest.mark.parametrize(
    "soc", ["Ascend310P3", "Ascend910B4-1", "Ascend910ProB", "Ascend910PremiumA", "Ascend910_9391"]
)
def test_a_chip_gets_huaweis_spelling_in_any_letter_case(soc):
    assert {soc_version(name) for name in (soc, soc.lower(), soc.upper())} == {soc}


def test_an_om_that_the_runtime_rejects_is_reported(portable, tmp_path, with_lite):
    (tmp_path / "other.om").write_bytes(om(b"of another model"))
    with pytest.raises(ggmlc.GgmlcError, match=r"MindSpore Lite failed.*npu-smi"):
        ggmlc.load(ggmlc.compile(portable, "ascend", om=tmp_path / "other.om"))


def test_too_little_room_for_atc_is_reported_before_the_work(case_file, portable, tmp_path, monkeypatch, with_atc):
    monkeypatch.setattr("ggmlc.artifact.staging._SPARE_ROOM", 0)
    free = 2 * ggmlc.inspect(portable).size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    ggmlc.compile(case_file("llama"), "ascend", tmp_path / "without", context=32)
    for model, options in [(portable, {}), (case_file("llama"), {"output": tmp_path / "with", "context": 32})]:
        with pytest.raises(ggmlc.GgmlcError, match="Free some space"):
            ggmlc.compile(model, "ascend", soc="Ascend310P3", **options)
