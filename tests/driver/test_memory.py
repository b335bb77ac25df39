"""Peak memory does not follow the model's size or type."""

import os
import subprocess
import sys

import pytest

from benchmarks import inputs
from benchmarks.process import GGMLC, run
from tests.frontends.test_bad_files import BAD_BYTES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's resource counters")]
LIMIT = 400e6


@pytest.fixture
def peak(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "FOLDER", tmp_path)

    def export(model, *options):
        try:
            return run(*GGMLC, "export-ir", model, "-o", tmp_path / "out", *options).peak
        finally:
            for path in [model, *tmp_path.glob("out/*")]:
                path.unlink()

    return export


def test_a_4_gb_model_with_a_large_vocabulary(peak):
    assert peak(inputs.model("7B", "Q4_K_M", vocabulary=150_000)) < LIMIT


# Every type streams through one kind of kernel. These have the largest and the smallest pieces, and tables.
@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0", "Q4_K", "TQ1_0", "IQ2_XXS"])
def test_any_type(peak, kind):
    assert peak(inputs.model("300M", kind)) < LIMIT / 2


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_requantisation(peak, mode):
    assert peak(inputs.model("300M", "Q8_0"), "--weights", mode, "--calibration", "none") < LIMIT


def test_many_cores(peak, monkeypatch):
    pretending = "import os; os.cpu_count = lambda: 64; from ggmlc.cli import main; main()"
    monkeypatch.setitem(globals(), "GGMLC", [sys.executable, "-c", pretending])
    assert peak(inputs.model("300M", "IQ4_XS")) < LIMIT


def test_bad_files_are_refused_under_a_cap_on_memory(tmp_path):
    for cause, data in BAD_BYTES.items():
        (path := tmp_path / "model.gguf").write_bytes(data)
        if "over" in cause:
            os.truncate(path, 3 << 30)
        command = ["prlimit", f"--as={2 << 30}", *GGMLC, "compile", path, "--target", "npu"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
        assert cause in result.stderr
