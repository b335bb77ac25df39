"""Options, reports and untrusted artefacts."""

import pickle
import shutil
import sys

import onnx
import pytest

import ggmlc
from ggmlc.support.errors import DamagedArtifactError
from ggmlc.targets.qnn import hexagon
from tests.helpers.tiny import VOCABULARY, Type, decoder
from tests.targets.onnx.helpers import reseal

SMALL = {"soc": "SM8650", "context": 8, "prefill_chunk": 4}


@pytest.fixture(scope="module")
def compiled(case_file, tmp_path_factory):
    return ggmlc.compile(case_file("Q4_0"), "qnn", tmp_path_factory.mktemp("qnn") / "out", **SMALL)


@pytest.fixture
def copy(compiled, tmp_path):
    return shutil.copytree(compiled.path, tmp_path / "copy")


@pytest.mark.parametrize(
    ("options", "message"), [({}, "one of SM8450"), ({"soc": "8 Gen 1", "share_weights": True}, "cannot share weights")]
)
def test_options_that_the_chip_cannot_honour_are_refused(case_file, tmp_path, options, message):
    with pytest.raises(ggmlc.GgmlcError, match=message):
        ggmlc.compile(case_file("Q4_0"), "qnn", tmp_path / "out", **options)


@pytest.mark.slow
def test_a_binary_holds_the_embedding_as_codes(tmp_path):
    rows, width = VOCABULARY, 4096
    model = decoder("llama", width=width, heads=1, cached_heads=1, head_size=32, hidden=32, layers=1, tied=True)
    artifact = ggmlc.compile(model.quantized(Type.Q4_0).write(tmp_path / "m.gguf"), "qnn", tmp_path / "out", **SMALL)
    # The file's weights, and less than a float16 copy of the table.
    assert artifact.manifest.files["decode_qnn.bin"].size < 2 * rows * width + (tmp_path / "m.gguf").stat().st_size


def test_only_tokens_and_logits_pass_between_the_processes(compiled, monkeypatch):
    runner, sent = ggmlc.load(compiled).session.runner(), []
    monkeypatch.setattr(pickle, "dump", lambda request, pipe: sent.append(pipe.write(pickle.dumps(request))))
    assert runner.feed([1]).shape == (1, VOCABULARY)
    assert 0 < sum(sent) < 200


def test_a_missing_extra_is_named(case_file, compiled, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    with pytest.raises(ggmlc.GgmlcError, match=r'`qnn` extra.*pip install .*"onnxruntime-qnn>='):
        ggmlc.compile(case_file("Q4_0"), "qnn", tmp_path / "out", **SMALL)
    with pytest.raises(ggmlc.GgmlcError, match="`qnn` extra"):
        ggmlc.load(compiled)


def test_inspect_needs_no_soc(case_file):
    report = ggmlc.inspect(case_file("mixed"), target="qnn").target
    treatments = {row.type: row.treatment for row in report.weights}
    assert [treatments[kind] for kind in ("Q4_0", "Q8_0", "Q4_K", "Q5_1", "BF16")] == [
        *["kept"] * 3,
        "widened exactly",
        "converted with loss",
    ]
    norm = next(row for row in report.ops if row.op == "RmsNorm")
    assert (norm.support, norm.how, norm.parameters) == ("native", "RMSNormalization", ("epsilon",))


def test_a_moved_artefact_generates_and_says_that_the_emulator_is_slow(copy):
    assert not any(path.is_dir() for path in copy.iterdir())  # the source graphs are gone
    model = ggmlc.load(copy)
    assert "emulator, which is slow" in model.notes[0]
    assert "".join(model.generate("Hi", max_tokens=2, raw=True))


@pytest.mark.slow
def test_shared_weights_are_one_binary_that_is_labelled_unchecked(case_file, compiled, tmp_path):
    shared = ggmlc.compile(case_file("Q4_0"), "qnn", tmp_path / "out", share_weights=True, **SMALL)
    assert sum(name.endswith("_qnn.bin") for name in shared.manifest.files) == 1
    assert shared.size < 0.8 * compiled.size
    assert any("unchecked" in line for line in {*shared.notes} & {*shared.manifest.not_checked})
    assert hexagon.EMULATED
    with pytest.raises(ggmlc.GgmlcError, match="without --share-weights"):
        ggmlc.load(shared)


def name_another_binary(model):
    next(item for item in model.graph.node[0].attribute if item.name == "ep_cache_context").s = b"../other_qnn.bin"


def add_external_data(model):
    model.graph.initializer.add(name="secret", data_location=onnx.TensorProto.EXTERNAL)


@pytest.mark.parametrize("change", [name_another_binary, add_external_data, lambda model: model.graph.node.add()])
def test_a_wrapper_may_name_only_the_artefacts_binary(copy, change):
    change(model := onnx.load(copy / "decode.onnx"))
    (copy / "decode.onnx").write_bytes(model.SerializeToString())
    reseal(copy)
    with pytest.raises(DamagedArtifactError, match=r"does not list|holds more than"):
        ggmlc.load(copy)


def test_a_binary_that_the_runtime_rejects_is_an_error(copy):
    (copy / "decode_qnn.bin").write_bytes(bytes(4096))
    reseal(copy)
    with pytest.raises(ggmlc.GgmlcError, match=r"Qualcomm's runtime (failed|crashed)"):
        ggmlc.load(copy).logits([1])
