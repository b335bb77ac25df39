"""`--weights int4` and `int8`: their layouts, their texts, and what is said of their error."""

import json
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest

import ggmlc
from ggmlc.driver.calibration import texts
from ggmlc.passes.calibrate import calibrate
from ggmlc.passes.requantize import requantize
from ggmlc.support.errors import GgmlcError
from ggmlc.weights.form import Element
from tests.helpers import cases
from tests.helpers.artefacts import zero_scales
from tests.helpers.extras import skip_without
from tests.helpers.graphs import traced
from tests.helpers.marks import slow_except
from tests.helpers.smollm2 import PROSE, kl
from tests.helpers.tiny import Tensor, Type


@pytest.fixture
def lossy(case_file, case_lora, tmp_path):
    def export(name="llama", weights="int4", folder="out", **options):
        return ggmlc.export_ir(case_file(name), tmp_path / folder, weights=weights, lora=case_lora(name), **options)

    return export


def weights_of(artifact):
    return artifact.manifest.files["openvino_model.bin"]


@pytest.mark.parametrize(
    ("target", "options", "forms"),
    [
        ("cpu", {"weights": "int4"}, "i4/row, i8/row"),
        ("npu", {"weights": "int8"}, "i8/row"),
        ("gpu", {"weights": "int4", "group_size": 64}, "i4/64, i8/row"),
        ("cpu", {"weights": "int4", "group_size": 192}, "i4/64, i8/row"),
        ("circle", {"weights": "int4"}, "Q4_0, Q8_0"),
        ("qnn", {"weights": "int4"}, "i4/128, i8/32"),
    ],
)
def test_each_target_gets_its_own_layout(case_file, target, options, forms):
    skip_without(target)
    report = ggmlc.inspect(case_file("F16"), target=target, **options)
    assert {row.form for row in report.target.weights} == set(forms.split(", "))


@pytest.mark.parametrize("name", slow_except(["llama", "gemma3", "mixtral", "qwen35", "lora-mixtral"], ["llama"]))
def test_calibration_beats_plain_rounding_on_another_text(lossy, case_file, case_lora, tmp_path, name):
    exact = ggmlc.load(ggmlc.export_ir(case_file(name), tmp_path / "exact", lora=case_lora(name)))
    tokens = exact.tokenizer.encode(PROSE)[:256]
    calibrated, plain = lossy(name), lossy(name, folder="plain", calibration="none")
    errors = [kl(exact.logits(tokens), ggmlc.load(each).logits(tokens)) for each in (calibrated, plain)]
    assert errors[0] < 0.8 * errors[1]
    assert errors[0] / 2 < calibrated.manifest.weights.kl < errors[0] * 2
    assert ggmlc.verify(calibrated).verdict == "lossy"


def test_an_expert_that_the_text_never_chooses_is_no_worse_than_plainly_rounded(tmp_path):
    """The router's bias bans the last expert. Feedback may raise the plain error of its gate and up rows."""
    banned = cases.MIXTRAL.with_tensors({"blk.*.ffn_gate_inp.bias": Tensor((4,), values=[0, 0, 0, -1000])})
    plain = requantize(traced(banned.write(tmp_path / "model.gguf")), Element.I4, {})
    fitted = calibrate(plain, np.resize(list(PROSE.encode()), (4, 128)), tmp_path, lambda done: None)
    experts = [pair for pair in zip(plain.weights, fitted.weights, strict=True) if "_exps" in pair[0].name]
    assert len(experts) == 6
    for before, after in experts:
        last = (before.rows * 3 // 4, before.rows)
        errors = [np.linalg.norm(each.floats(*last) - before.base.floats(*last)) for each in (before, after)]
        assert errors[1] < (1.02 if "down" in before.name else 1.5) * errors[0]


def test_the_same_inputs_give_the_same_artefact(lossy):
    assert lossy("mixtral").manifest.files == lossy("mixtral", folder="again").manifest.files


@pytest.mark.slow
def test_a_users_text_is_used_however_it_was_saved(lossy, tmp_path):
    text = PROSE.replace(". ", ".\n") * 3
    (tmp_path / "plain.txt").write_bytes(text.encode())
    (tmp_path / "notepad.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    plain, notepad = (lossy(folder=name, calibration=tmp_path / f"{name}.txt") for name in ("plain", "notepad"))
    assert weights_of(plain) == weights_of(notepad) != weights_of(lossy())
    assert plain.manifest.weights.calibration == "plain.txt"
    assert str(tmp_path) not in (plain.path / "ggmlc.json").read_text()
    (tmp_path / "plain.txt").unlink()
    assert ggmlc.verify(plain).verdict == "lossy"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "no file"), (b" \n", "is empty"), ("Hi".encode("utf-16"), "not UTF-8"), (b"GGUF\3\0\0\0", "not UTF-8")],
)
def test_a_bad_text_is_refused(lossy, tmp_path, content, cause):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(GgmlcError, match=cause):
        lossy(calibration=tmp_path / "text")
    assert not (tmp_path / "out").exists()


def test_a_text_of_one_token_still_gives_a_sound_artefact(cli, case_file, tmp_path):
    (tmp_path / "text").write_text("a")
    result = cli("export-ir", case_file("llama"), "-o", "out", "--weights", "int4", "--calibration", "text")
    assert "has only about 1 tokens" in result.stderr
    assert re.search(r"KL divergence of 0\.\d+ on text that calibration did not see", result.stdout)
    assert ggmlc.verify(tmp_path / "out").verdict == "lossy"


def test_windows_come_from_all_over_a_text_and_start_as_its_documents_do():
    documents = [[first, *range(1000 * first, 1000 * first + 999)] for first in range(1, 9)]
    windows = texts.windows(documents, context=100, most_tokens=450)
    assert windows.shape == (4, 100)
    assert windows[:, 0].tolist() == (windows[:, 1] // 1000).tolist() == [1, 3, 6, 8]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": "exact", "calibration": "none"}, "--calibration applies only to lossy"),
        ({"weights": "exact", "group_size": 128}, "--group-size applies only to lossy"),
        ({"group_size": -1}, "leave it out"),
        ({"group_size": 100}, "a multiple of 32"),
    ],
)
def test_options_that_make_no_sense_are_refused(lossy, options, cause):
    with pytest.raises(GgmlcError, match=cause):
        lossy(**options)


@pytest.mark.parametrize(("kind", "warned"), [("Q4_K", True), ("IQ2_XS", True), ("Q8_0", False), ("Q5_0", False)])
def test_a_coarse_source_is_named(lossy, kind, warned):
    assert any("F16 or Q8_0" in note for note in lossy(kind, calibration="none").notes) == warned


def test_progress_reaches_its_total_and_an_interruption_leaves_nothing(lossy, tmp_path):
    class Watcher:
        left, stop_below = 0, -1

        def stage(self, title, total=None):
            assert self.left == 0
            self.left = self.total = total if title == "Calibrating" else 0

        def advance(self, done):
            self.left -= done * bool(self.total)
            if self.left < self.stop_below * self.total:
                raise KeyboardInterrupt

    interrupter = Watcher()
    interrupter.stop_below = 0.5
    with pytest.raises(KeyboardInterrupt):
        lossy(progress=interrupter)
    assert not list(tmp_path.iterdir())
    lossy(progress=Watcher())
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_model_that_overflows_is_refused(tmp_path):
    model = cases.olmo2().with_tensors({"blk.0.post_attention_norm.weight": Tensor((64,), 1e25, 0.0)})
    with pytest.raises(GgmlcError, match="activations overflow"):
        ggmlc.export_ir(model.write(tmp_path / "model.gguf"), tmp_path / "out", weights="int8")


@pytest.fixture
def two_files(tmp_path):
    """One model as float16, and rounded to Q4_0."""
    precise = cases.LLAMA.quantized(Type.F16)

    class Rounded(Tensor):
        def data(self, name):
            return gguf.quantize(precise.tensors[name].data(name).astype(np.float32), self.kind)

    matrices = {name: Rounded(t.shape, kind=Type.Q4_0) for name, t in precise.tensors.items() if len(t.shape) > 1}
    return precise.write(tmp_path / "F16.gguf"), replace(precise, tensors=precise.tensors | matrices).write(
        tmp_path / "Q4_0.gguf"
    )


@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"weights": "int8", "calibration": "none"}], ids=str)
@pytest.mark.slow
def test_a_more_precise_file_is_a_common_reference(two_files, tmp_path, options):
    precise, coarse = two_files
    artifact = ggmlc.export_ir(coarse, tmp_path / "out", **options)
    own, report = ggmlc.verify(artifact), ggmlc.verify(artifact, precise)
    assert (report.verdict, report.ok) == ("lossy", True)
    assert report.comparison.kl > 10 * own.comparison.kl
    coarse.unlink()
    alone = ggmlc.verify(artifact, precise)
    assert (alone.verdict, alone.comparison.kl) == ("lossy", report.comparison.kl)
    assert any("only the size of its loss" in note for note in alone.notes) == (options != {"weights": "int8"})
    other = cases.LLAMA.with_tensors({"token_embd.weight": Tensor((272, 64), deviation=3.0)})
    assert ggmlc.verify(artifact, other.write(tmp_path / "other.gguf")).verdict == "mismatch"


@pytest.mark.parametrize(("target", "bos"), [("cpu", False), ("cpu", True), ("npu", False)])
@pytest.mark.slow
def test_verify_measures_a_text_of_any_length_in_windows(cli, two_files, tmp_path, target, bos):
    model = cases.LLAMA.with_general({"tokenizer.ggml.add_bos_token": bos}).write(tmp_path / "model.gguf")
    artifact = ggmlc.compile(model, target, tmp_path / "out", weights="int4", calibration="none", context=64)
    (tmp_path / "text").write_text(PROSE[:300])
    report = json.loads(cli("verify", "out", "--text", "text", "--json").stdout)["comparison"]

    own, exact = ggmlc.load(artifact), ggmlc.load(ggmlc.compile(model, "cpu", tmp_path / "exact"))
    start, tokens = exact.tokenizer.encode(PROSE)[:bos], exact.tokenizer.encode(PROSE[:300])[bos:]
    windows = [start + tokens[first : first + 65 - bos] for first in range(0, len(tokens), 65 - bos)]
    expected, actual = (np.concatenate([each.logits(window[:-1]) for window in windows]) for each in (exact, own))
    following = np.concatenate([window[1:] for window in windows])
    surprises = np.log(np.exp(actual).sum(1)) - actual[np.arange(len(actual)), following]
    assert report["positions"] == len(actual) > 3 * 64
    assert report["kl"] == pytest.approx(kl(expected, actual), rel=1e-2)
    assert report["top1_agreement"] == pytest.approx(np.mean(expected.argmax(1) == actual.argmax(1)), abs=0.01)
    assert report["perplexity"] == pytest.approx(np.exp(surprises.mean()), rel=1e-3)


def test_a_text_needs_the_source(lossy, tmp_path):
    artifact = ggmlc.export_ir(cases.LLAMA.write(tmp_path / "model.gguf"), tmp_path / "out")
    (tmp_path / "model.gguf").unlink()
    (tmp_path / "text").write_text(PROSE)
    with pytest.raises(GgmlcError, match="--text needs the GGUF file"):
        ggmlc.verify(artifact, text=tmp_path / "text")


def test_a_calibrated_artefact_with_a_wrong_layer_fails(lossy):
    artifact = lossy("smollm3")
    zero_scales(artifact.path, r"blk\.2\.ffn_down")
    report = ggmlc.verify(artifact)
    assert (report.verdict, report.divergence) == ("mismatch", "layer 2")
