"""ggmlc under Wine, where OpenVINO's Windows wheel brings Intel's own NPU compiler. No blob can be run here."""

import os
import shutil
import subprocess

import pytest

import ggmlc
from ggmlc.artifact.folder import Artifact
from ggmlc.targets.openvino.npu.machine import PLATFORMS
from tests.npu.support import WINE_PYTHON, compile_under_wine, deepened
from tests.support.cases import TYPES
from tests.support.tiny import Type

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not WINE_PYTHON.exists() and not os.environ.get("CI"), reason="needs .ci/install-wine"),
]


def built(folder, *arguments):
    """The manifest of `out`."""
    result = compile_under_wine(folder, *arguments)
    assert result.returncode == 0, result.stderr
    assert "Built the weightless blob" in result.stdout
    artifact = Artifact.open(folder / "out")
    artifact.require_intact()
    return artifact.manifest


@pytest.mark.parametrize("platform", PLATFORMS)
def test_smollm2_compiles_to_a_small_blob(platform, smollm2, tmp_path):
    shutil.copyfile(smollm2("Q4_0"), tmp_path / "model.gguf")
    manifest = built(tmp_path, "model.gguf", "-o", "out", "--platform", platform)
    assert manifest.details["blob_platform"] == platform
    assert 1e6 < manifest.files["openvino_model.blob"].size < 0.2 * manifest.files["openvino_model.bin"].size


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss", "qwen35", "granite", "MXFP4", "Q4_K"])
def test_what_the_3720_needs_written_otherwise(name, tmp_path):
    deepened(name, 2, *[Type.Q4_0] * (name not in TYPES)).write(tmp_path / "model.gguf")
    built(tmp_path, "model.gguf", "-o", "out", "--platform", "meteor-lake", "--context", 128, "--prefill-chunk", 64)


def test_a_folder_from_linux_is_finished_and_still_runs_there(compiled, tmp_path):
    compiled("llama", context=64)
    assert built(tmp_path, "out", "--platform", "Lunar Lake").details["blob_platform"] == "4000"
    assert built(tmp_path, "out", "--platform", "5010").details["blob_platform"] == "5010"
    assert ggmlc.verify(tmp_path / "out").verdict == "match"


def test_windows_leaves_arguments_as_they_were_typed(tmp_path):
    (tmp_path / "$OS-a.gguf").touch()
    assert "There is no file '$OS-*.gguf'" in compile_under_wine(tmp_path, "$OS-*.gguf").stderr


COMPILE_STATIC = """
import sys
from ggmlc.ovir.library import ov
core = ov.Core()
for graph in ("prefill", "decode"):
    model = core.read_model(f"out/openvino_{graph}.xml", "out/openvino_model.bin")
    compiled = core.compile_model(model, "NPU", {"NPU_PLATFORM": sys.argv[1], "NPU_COMPILER_TYPE": "PLUGIN"})
    print("built", len(compiled.export_model().getvalue()))
"""


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_static_export_is_accepted(platform, tmp_path):
    ggmlc.export_ir(deepened("llama", 2, Type.Q4_0).write(tmp_path / "model.gguf"), tmp_path / "out", context=256)
    (tmp_path / "static.py").write_text(COMPILE_STATIC)
    result = subprocess.run([WINE_PYTHON, "static.py", platform], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("built ")) == (0, 2), result.stderr
