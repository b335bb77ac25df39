import shutil
import sys

import msgspec
import onnx
import pytest

import ggmlc
from ggmlc.formats.onnx import external_tensors
from ggmlc.support.errors import DamagedArtifactError
from ggmlc.targets.onnx.builder import shape_of
from tests.helpers.cases import STEPS, TOKENS
from tests.targets.onnx.helpers import excess_error, reseal


@pytest.fixture(scope="module")
def exported(case_file, tmp_path_factory):
    return ggmlc.export_ir(case_file("gemma4"), tmp_path_factory.mktemp("onnx") / "out", format="onnx")


@pytest.fixture
def altered(exported, tmp_path):
    """Changes the graph of a copy, and gives its folder."""

    def alter(change):
        folder = shutil.copytree(exported.path, tmp_path / "copy")
        model = onnx.load(folder / "model.onnx", load_external_data=False)
        change(model)
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        reseal(folder)
        return folder

    return alter


def test_the_export_is_valid_standard_onnx(exported):
    onnx.checker.check_model(exported.path / "model.onnx", full_check=True)
    model = onnx.load(exported.path / "model.onnx", load_external_data=False)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 14)]
    offsets = {entry.value for t in external_tensors(model) for entry in t.external_data if entry.key == "offset"}
    assert offsets == {"0"}  # the only one on which ATC and ONNX agree
    assert {value.name: shape_of(value) for value in model.graph.input if "past" in value.name} == {
        "past_key_values_16": [1, 4, "past", 16],
        "past_key_values_32": [1, 4, "past", 32],
    }


def test_the_export_matches_llama_cpp(exported, case_file):
    assert excess_error(ggmlc.load(exported).logits(TOKENS, steps=STEPS), "gemma4", case_file("gemma4")) < 1.5


def test_a_missing_runtime_is_named(exported, monkeypatch):
    monkeypatch.delitem(sys.modules, "ggmlc.targets.onnx.library", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ggmlc.GgmlcError, match=r'`ascend` extra.*pip install .*"onnxruntime>='):
        ggmlc.load(exported)


def test_a_tied_embedding_is_stored_once(exported):
    model = onnx.load(exported.path / "model.onnx", load_external_data=False)
    assert sum(tensor.name.startswith("token_embd") for tensor in model.graph.initializer) == 1


@pytest.mark.parametrize("location", ["../secret", "{folder}/secret", "weights/../../secret", "unlisted"])
@pytest.mark.parametrize("in_attribute", [False, True])
def test_external_data_must_be_files_of_the_artefact(altered, tmp_path, location, in_attribute):
    def point_elsewhere(model):
        tensor = external_tensors(model)[0]
        if in_attribute:
            model.graph.node.append(onnx.helper.make_node("Constant", [], ["hidden"], value=tensor))
            tensor = model.graph.node[-1].attribute[0].t
        tensor.external_data[0].value = location.format(folder=tmp_path)

    folder = altered(point_elsewhere)
    for path in (tmp_path / "secret", folder / "unlisted"):
        path.write_bytes(bytes(1 << 16))
    with pytest.raises(DamagedArtifactError, match="does not list"):
        ggmlc.load(folder)


def test_an_op_that_could_load_a_file_is_refused(altered):
    with pytest.raises(DamagedArtifactError, match="'EPContext'"):
        ggmlc.load(altered(lambda model: model.graph.node.add(op_type="EPContext", domain="com.microsoft")))


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data.replace(b"tokens", b"token\xff")])
def test_a_graph_that_cannot_be_parsed_is_refused(altered, damage):
    path = altered(lambda model: None) / "model.onnx"
    path.write_bytes(damage(path.read_bytes()))
    reseal(path.parent)
    with pytest.raises(DamagedArtifactError, match="no ONNX graph that can be parsed"):
        ggmlc.load(path.parent)


def test_a_graph_that_cannot_load_is_reported(altered):
    with pytest.raises(ggmlc.GgmlcError, match="ONNX Runtime could not load"):
        ggmlc.load(altered(lambda model: model.graph.node.pop(3)))


def test_a_graph_that_contradicts_its_manifest_is_refused(altered, exported):
    folder = altered(lambda model: None)
    reseal(folder, model=msgspec.structs.replace(exported.manifest.model, vocabulary=300))
    with pytest.raises(DamagedArtifactError, match="no output 'logits' of the manifest's shape"):
        ggmlc.load(folder).logits([1])
