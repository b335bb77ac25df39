"""Artefacts of every released format still open and give their logits. Never write their archives anew."""

import shutil
from pathlib import Path

import pytest

import ggmlc
from ggmlc.targets import DEVICE_NAMES
from tests.support.extras import skip_without
from tests.support.tiny import Type, decoder

ARCHIVES = Path(__file__).parents[1] / "data" / "format-1"
MODEL = decoder("llama", hidden=64, layers=1, tied=True).with_keys({"context_length": 64}).quantized(Type.Q4_0)
PROSE = "A quick brown fox jumps over the lazy dog."


@pytest.mark.parametrize("target", DEVICE_NAMES)
def test_format_1(tmp_path, target):
    skip_without(target)
    shutil.unpack_archive(ARCHIVES / f"{target}.zip", tmp_path / "artefact")
    assert ggmlc.inspect(tmp_path / "artefact").manifest.format == 1
    assert ggmlc.verify(tmp_path / "artefact", MODEL.write(tmp_path / "model.gguf")).verdict in ("match", "lossy")
    assert len(str(ggmlc.load(tmp_path / "artefact").generate("Hi", max_tokens=4))) > 0


def test_a_head_with_offsets_from_0_1_runs_right_and_verify_says_that_genai_alone_would_not(tmp_path):
    shutil.unpack_archive(ARCHIVES / "cpu-offsets.zip", tmp_path / "artefact")
    model = ggmlc.load(tmp_path / "artefact")
    for length in range(2, len(PROSE), 3):
        generation = model.generate(PROSE[:length], raw=True, max_tokens=1)
        str(generation)
        logits = model.logits(model.tokenizer.encode(PROSE[:length]))[-1]
        assert (
            logits.max() - logits[generation.tokens or [*model.tokenizer.stop_tokens]].max() < 0.1
        )  # which bfloat16 explains
    report = ggmlc.verify(tmp_path / "artefact", MODEL.quantized(Type.Q4_1).write(tmp_path / "model.gguf"))
    assert (report.verdict, "GenAI" in report.divergence, report.comparison.top1_agreement) == ("mismatch", True, 1)
