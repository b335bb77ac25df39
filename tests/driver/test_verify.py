import json
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggmlc
from ggmlc.artifact.manifest import parse_manifest
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.host_cache import HostCacheSession
from ggmlc.targets.openvino.session import OpenVinoRunner
from tests.helpers import cases
from tests.helpers.extras import skip_without
from tests.helpers.marks import slow_except
from tests.helpers.tiny import MERGES
from tests.passes.test_float16 import loud

DEEP = cases.DENSE["smollm3"]


@pytest.fixture
def folder(tmp_path):
    return ggmlc.export_ir(DEEP.write(tmp_path / "model.gguf"), tmp_path / "out").path


def edit_manifest(folder, change):
    manifest = json.loads((folder / "ggmlc.json").read_bytes())
    change(manifest)
    (folder / "ggmlc.json").write_text(json.dumps(manifest))


def other_file(tmp_path, tensor):
    return DEEP.with_tensors({tensor: replace(DEEP.tensors[tensor], deviation=0.2)}).write(tmp_path / "other.gguf")


def test_a_sound_artefact_matches(folder):
    report = ggmlc.verify(folder)
    assert (report.verdict, report.comparison.top1_agreement, report.notes) == ("match", 1, [])
    assert report.comparison.kl < 1e-8


@pytest.mark.parametrize(
    ("tensor", "where"),
    [("blk.0.attn_v.weight", "layer 0"), ("blk.2.ffn_down.weight", "layer 2"), ("output.weight", "the output layer")],
)
def test_a_mismatch_names_the_first_layer_that_diverges(folder, tmp_path, tensor, where):
    report = ggmlc.verify(folder, other_file(tmp_path, tensor))
    assert (report.verdict, report.divergence) == ("mismatch", where)


def test_a_static_artefact_finds_the_layer_by_its_cache(tmp_path):
    artifact = ggmlc.export_ir(DEEP.write(tmp_path / "model.gguf"), tmp_path / "out", context=64)
    report = ggmlc.verify(artifact, other_file(tmp_path, "blk.1.ffn_up.weight"))
    assert report.divergence == "layer 1, or the keys and values of layer 2"


def test_a_mismatch_exits_with_one(cli, folder, tmp_path):
    result = cli("verify", folder, "--source", other_file(tmp_path, "blk.2.ffn_down.weight"))
    assert result.returncode == 1
    assert "first diverge in layer 2" in result.stderr
    assert "KL" in result.stdout and "Top-1" in result.stdout


def test_without_its_source_only_the_files_are_checked(folder, tmp_path):
    other_file(tmp_path, "output.weight").replace(tmp_path / "model.gguf")
    report = ggmlc.verify(folder)
    assert (report.verdict, report.comparison) == ("intact", None)
    assert "--source" in report.notes[0]


def test_the_source_is_found_after_both_have_moved(folder, tmp_path_factory):
    moved = shutil.move(folder.parent, tmp_path_factory.mktemp("elsewhere") / "all")
    assert ggmlc.verify(f"{moved}/out").verdict == "match"


def test_an_adapter_is_verified_too(case_file, case_lora, tmp_path):
    artifact = ggmlc.export_ir(case_file("lora-llama"), tmp_path / "out", lora=case_lora("lora-llama"))
    assert ggmlc.verify(artifact).verdict == "match"


@pytest.mark.parametrize(("mode", "forms", "most"), [("int8", "(i8/row)", 0.01), ("int4", "(i4/row, i8/row)", 0.12)])
def test_a_lossy_artefact_is_judged_as_lossy(case_file, tmp_path, mode, forms, most):
    artifact = ggmlc.export_ir(case_file("F16"), tmp_path / "out", weights=mode, calibration="none")
    weights, report = artifact.manifest.weights, ggmlc.verify(artifact)
    assert not weights.exact and forms in weights.summary and most / 4 < weights.relative_error < most
    assert report.verdict == "lossy"
    assert report.comparison.perplexity != report.comparison.source_perplexity
    assert ggmlc.verify(artifact, case_file("Q4_0")).verdict == "mismatch"


@pytest.mark.parametrize("name", slow_except(["gpt-oss", "qwen2moe", "gemma4", "gemma4-moe", "olmo2"], ["gpt-oss"]))
def test_every_kind_of_layer_can_be_requantised(case_file, tmp_path, name):
    assert ggmlc.verify(ggmlc.export_ir(case_file(name), tmp_path / "out", weights="int4")).verdict == "lossy"


@pytest.mark.parametrize("calibration", [None, "none"])
@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.slow
def test_a_lossy_artefact_may_lose_no_more_than_its_weights_explain(tmp_path, mode, calibration):
    """The fault adds less than the loss of a real model in that mode, so no blanket limit would show it."""
    artifact = ggmlc.export_ir(
        DEEP.write(tmp_path / "model.gguf"), tmp_path / "out", weights=mode, calibration=calibration
    )
    sound, name = ggmlc.verify(artifact), "blk.3.ffn_down.weight"
    weaker = replace(DEEP.tensors[name], deviation=96**-0.5 * {"int8": 0.7, "int4": 0}[mode])
    report = ggmlc.verify(artifact, DEEP.with_tensors({name: weaker}).write(tmp_path / "other.gguf"))
    assert (sound.verdict, report.verdict, report.divergence) == ("lossy", "mismatch", "layer 3")
    assert report.comparison.kl < {"int8": 0.05, "int4": 0.5}[mode]


@pytest.mark.parametrize(
    ("target", "compiled", "true"),
    [("cpu", 64, 128), ("cpu", 256, 128), ("npu", 64, 128), ("ascend", 64, 128), ("circle", 100, 128)],
)
@pytest.mark.slow
def test_a_wrong_window_shows(tmp_path, target, compiled, true):
    skip_without(target)
    wrong, right = (
        cases.gemma3().with_keys({"attention.sliding_window": size}).write(tmp_path / f"{size}.gguf")
        for size in (compiled, true)
    )
    artifact = ggmlc.compile(wrong, target, tmp_path / "out", context=320)
    assert (ggmlc.verify(artifact).ok, ggmlc.verify(artifact, right).verdict) == (True, "mismatch")


def test_a_fault_between_prefill_chunks_shows(tmp_path, monkeypatch):
    artifact = ggmlc.export_ir(DEEP.write(tmp_path / "model.gguf"), tmp_path / "out", context=256)
    step = HostCacheSession._step

    def forgetful(self, tokens):
        self.rewind(0 if self._filled == artifact.manifest.limits.prefill_chunk else self._filled)
        return step(self, tokens)

    monkeypatch.setattr(HostCacheSession, "_step", forgetful)
    assert ggmlc.verify(artifact).verdict == "mismatch"


def test_a_request_that_sees_the_one_before_it_shows(folder, monkeypatch):
    monkeypatch.setattr(OpenVinoRunner, "rewind", lambda self, length: 0)
    assert ggmlc.verify(folder).verdict == "mismatch"


def test_a_graph_that_only_genai_gets_wrong_shows(case_file, tmp_path, monkeypatch):
    """GenAI takes the product for Q4_K's zero points for a bias, unless a pass hides it."""
    monkeypatch.setattr("ggmlc.targets.openvino.target.hide_summed_head", lambda graph: graph)
    report = ggmlc.verify(ggmlc.compile(case_file("Q4_K"), "cpu", tmp_path / "out"))
    assert (report.verdict, report.divergence) == ("mismatch", "OpenVINO GenAI's pipeline")


def test_an_overflow_under_the_npus_saved_properties_shows(tmp_path, monkeypatch):
    """Between its partitions the pipeline passes float16, but only at its default precision."""
    monkeypatch.setattr("ggmlc.targets.npu.target.NpuTarget.computes_in_float16", False)
    report = ggmlc.verify(ggmlc.compile(loud(tmp_path / "model.gguf"), "npu", tmp_path / "out", context=64))
    assert (report.verdict, report.divergence) == ("mismatch", "the runtime's default precision")


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer.ggml.merges": MERGES[:-1]},
        {"tokenizer.ggml.pre": "llama-bpe"},
        {"tokenizer.ggml.add_bos_token": True},
        {"tokenizer.ggml.eos_token_id": 3},
        {"tokenizer.ggml.tokens": ['"', "!", *DEEP.general["tokenizer.ggml.tokens"][2:]]},
    ],
    ids=lambda keys: next(iter(keys)),
)
@pytest.mark.slow
def test_a_tokenizer_that_is_not_the_files_shows(folder, tmp_path, keys):
    report = ggmlc.verify(folder, DEEP.with_general(keys).write(tmp_path / "other.gguf"))
    assert (report.verdict, report.divergence) == ("mismatch", "the tokenizer")


def test_an_adapter_that_the_artefact_lacks_is_refused(folder, case_file, case_lora, tmp_path):
    adapted = ggmlc.export_ir(case_file("lora-llama"), tmp_path / "adapted", lora=case_lora("lora-llama"))
    for artifact, adapter, cause in [
        (folder, case_lora("lora-llama"), "without an adapter"),
        (folder, tmp_path / "absent.gguf", "There is no file"),
        (adapted, case_lora("lora-mixtral"), "is not the adapter"),
    ]:
        with pytest.raises(GgmlcError, match=cause):
            ggmlc.verify(artifact, lora=adapter)


@pytest.mark.slow
def test_max_kl_fails_unless_logits_were_compared_and_are_within_it(cli, tmp_path):
    artifact = ggmlc.export_ir(DEEP.write(tmp_path / "model.gguf"), tmp_path / "out", weights="int8")
    kl = ggmlc.verify(artifact).comparison.kl
    assert [ggmlc.verify(artifact, max_kl=limit).ok for limit in (kl * 1.1, kl * 0.9)] == [True, False]
    (tmp_path / "model.gguf").unlink()
    result = cli("verify", "out", "--max-kl", 1)
    assert (ggmlc.verify(artifact).ok, result.returncode, "--source" in result.stderr) == (True, 1, True)
    with pytest.raises(GgmlcError, match="--max-kl is nan"):
        ggmlc.verify(artifact, max_kl=float("nan"))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def link_outside(path):
    path.symlink_to(path.rename(path.parents[1] / path.name))


DAMAGE = {
    "link that leaves": lambda folder: link_outside(folder / "chat_template.jinja"),
    "'openvino_model.bin' has changed": lambda folder: flip_a_byte(folder / "openvino_model.bin"),
    "'openvino_model.xml' has changed": lambda folder: (folder / "openvino_model.xml").write_text("<net/>"),
    "lacks 'openvino_tokenizer.bin'": lambda folder: (folder / "openvino_tokenizer.bin").unlink(),
    "has no ggmlc.json": lambda folder: (folder / "ggmlc.json").unlink(),
    "ggmlc.json is damaged": lambda folder: (folder / "ggmlc.json").write_text('{"format": 1, "tar'),
    "format 3": lambda folder: edit_manifest(folder, lambda m: m.update(format=3, files=None)),
    "no target 'tpu'": lambda folder: edit_manifest(folder, lambda m: m.update(target="tpu")),
    "is not a plain file name": lambda folder: edit_manifest(
        folder, lambda m: m["files"].update({"../model.gguf": m["files"]["config.json"]})
    ),
    "does not list 'openvino_model.bin'": lambda folder: edit_manifest(
        folder, lambda m: m["files"].pop("openvino_model.bin")
    ),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_artefact_is_refused(folder, cause):
    DAMAGE[cause](folder)
    with pytest.raises(GgmlcError, match=cause):
        ggmlc.verify(folder)
    with pytest.raises(GgmlcError, match=cause):
        str(ggmlc.load(folder).generate("Hi", max_tokens=1))


@pytest.fixture(scope="module")
def manifest(case_file, tmp_path_factory):
    return (ggmlc.export_ir(case_file("llama"), tmp_path_factory.mktemp("manifest")).path / "ggmlc.json").read_bytes()


@given(
    st.floats(0, 1),
    st.integers(0, 20),
    st.binary(max_size=8) | st.sampled_from([b"-1", b"null", b"[" * 5000, b"1e999"]),
)
def test_a_damaged_manifest_is_refused_or_read_but_never_crashes(manifest, share, length, insertion):
    place = int(share * len(manifest))
    with suppress(GgmlcError):
        assert parse_manifest(manifest[:place] + insertion + manifest[place + length :]).format in (1, 2)
