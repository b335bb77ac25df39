"""Models through the portable bundle, against llama.cpp."""

import msgspec
import numpy as np
import onnx
import pytest

import ggmlc
from ggmlc.formats.onnx import external_tensors, read_model
from ggmlc.support.errors import DamagedArtifactError
from ggmlc.targets.ascend.reader import read_bundle
from ggmlc.targets.onnx.library import ort
from tests.helpers.cases import CASES, STEPS, TOKENS
from tests.helpers.marks import VARIED, slow_except
from tests.helpers.smollm2 import PROSE, kl
from tests.targets.onnx.helpers import excess_error, reseal


@pytest.mark.parametrize("name", slow_except(CASES, [*VARIED, "mixed", "lora-llama", "nemotron_h_moe"]))
def test_a_model_matches_llama_cpp(case_file, case_lora, tmp_path, name):
    artifact = ggmlc.compile(case_file(name), "ascend", tmp_path / "out", lora=case_lora(name), prefill_chunk=8)
    assert excess_error(ggmlc.load(artifact).logits(TOKENS, steps=STEPS), name, case_file(name), case_lora(name)) < 1.5


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_the_cache_grows_with_the_text_and_shrinks_for_the_next(case_file, tmp_path, monkeypatch, name):
    monkeypatch.setattr("ggmlc.targets.host_cache._GROWTH", 5)
    model = ggmlc.load(ggmlc.compile(case_file(name), "ascend", tmp_path / "out", prefill_chunk=8))
    for _ in range(2):
        assert excess_error(model.logits(TOKENS, steps=STEPS), name, case_file(name)) < 1.5


def test_a_split_bundle_with_a_fixed_cache_matches_llama_cpp(case_file, tmp_path, always_split):
    artifact = ggmlc.compile(case_file("gemma2"), "ascend", tmp_path / "out", context=40, prefill_chunk=8)
    assert {"model_graph.mindir", "model_variables/data_0"} < set(artifact.manifest.files)
    assert (artifact.path / "model_variables/data_0").read_bytes()[:64] == b"\x01" + bytes(63)
    contents = ggmlc.inspect(artifact.path).contents
    assert contents["dynamic_kv_cache"] is None
    assert contents["zero_ref_data"] == ["past_key_values: float16[1, 8, 40, 32]"]
    assert excess_error(ggmlc.load(artifact).logits(TOKENS, steps=STEPS), "gemma2", case_file("gemma2")) < 1.5


def test_the_payload_is_onnx_that_points_at_the_ref_data(case_file, tmp_path):
    folder = ggmlc.compile(case_file("Q4_0"), "ascend", tmp_path / "out").path
    bundle = read_bundle(folder / "model.mindir")
    assert bundle.dynamic_cache == (False, True, "BNSD")
    assert not {"ACL", "acl_build", "CustomAscend"} & set(bundle.attributes.values())
    model = read_model(folder / "model.mindir", *bundle.payload[1:])
    pointers = {tensor.name: onnx.external_data_helper.ExternalDataInfo(tensor) for tensor in external_tensors(model)}
    assert {name: (info.location, info.offset, info.length) for name, info in pointers.items()} == bundle.stored
    weights = sum(location.size for location in bundle.stored.values())
    assert (folder / "model.mindir").stat().st_size < 1.02 * weights


def test_the_summary_states_the_loss_and_the_command_that_finishes(case_file, cli):
    summary = cli("compile", case_file("Q4_0"), "--target", "ascend", "--soc", "ascend910b4", "-o", "my model").stdout
    assert "lossy (f16), with 0.02% of error added" in summary
    assert "Quantised weights grow to float16" in summary
    assert "ggmlc compile 'my model' --target ascend --soc Ascend910B4" in summary
    assert "never on an Ascend device" in summary


def test_verify_names_the_layer_that_diverges(case_file, tmp_path):
    folder = ggmlc.compile(case_file("smollm3"), "ascend", tmp_path / "out").path
    assert ggmlc.verify(folder).verdict == "lossy"
    stored = read_bundle(folder / "model.mindir").stored
    file, offset, size = next(stored[name] for name in stored if name.startswith("blk.1.ffn_down"))
    np.memmap(folder / file, np.uint8, "r+", offset, size)[:] = 0
    reseal(folder)
    assert ggmlc.verify(folder).divergence.startswith("layer 1,")


def test_the_cache_is_the_zero_valued_ref_data(case_file, tmp_path):
    artifact = ggmlc.compile(case_file("llama"), "ascend", tmp_path / "out")
    reseal(artifact.path, limits=msgspec.structs.replace(artifact.manifest.limits, context=99))
    with pytest.raises(DamagedArtifactError, match="no zero-valued ref data for the cache 'past_key_values'"):
        ggmlc.load(artifact.path)


def test_the_payloads_own_pointers_are_not_followed(case_file, tmp_path):
    folder = ggmlc.compile(case_file("llama"), "ascend", tmp_path / "out").path
    expected, path = ggmlc.load(folder).logits(TOKENS), folder / "model.mindir"
    (tmp_path / "elsewhere").write_bytes(bytes(path.stat().st_size))
    assert b"model.mindir" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"model.mindir", b"../elsewhere"))
    reseal(folder)
    assert np.array_equal(ggmlc.load(folder).logits(TOKENS), expected)


def test_the_cann_provider_comes_first_where_present(case_file, tmp_path, monkeypatch):
    asked, make_session = [], ort.InferenceSession

    def session(*arguments, providers, **options):
        asked.extend(providers)
        return make_session(*arguments, providers=providers[1:], **options)

    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CANNExecutionProvider", "CPUExecutionProvider"])
    monkeypatch.setattr(ort, "InferenceSession", session)
    ggmlc.load(ggmlc.compile(case_file("llama"), "ascend", tmp_path / "out"))
    assert asked == [("CANNExecutionProvider", {"enable_cann_graph": "0"}), "CPUExecutionProvider"]


@pytest.mark.slow
def test_smollm2_answers_and_matches_llama_cpp(smollm2, tmp_path):
    from tests.helpers import llama

    model = ggmlc.load(ggmlc.compile(smollm2("Q4_0"), "ascend", tmp_path / "out"))
    tokens = model.tokenizer.encode(PROSE)
    logits = model.logits(tokens, steps=[len(tokens) - 4, 1, 1, 1, 1])
    assert kl(llama.logits(smollm2("Q4_0"), tokens), logits) < 1e-3
    assert "Paris" in "".join(model.generate("What is the capital of France?", max_tokens=16))
