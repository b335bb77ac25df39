"""ggmlc under Wine, where OpenVINO's Windows wheel brings Intel's own NPU compiler. No blob can be run here."""

import os
import re
import shutil
import subprocess

import pytest

import ggmlc
from ggmlc.artifact.folder import Artifact
from ggmlc.targets.npu.costs import PLATFORMS
from ggmlc.targets.npu.estimate import read_estimate
from tests.helpers import projectors
from tests.helpers.cases import TYPES
from tests.helpers.tiny import Type, decoder
from tests.targets.npu.helpers import WINE_PYTHON, compile_under_wine, deep_mixture, deepened, many_experts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not WINE_PYTHON.exists() and not os.environ.get("CI"), reason="needs .ci/install-wine"),
]


def built(folder, *arguments):
    """The manifest of `out`."""
    result = compile_under_wine(folder, *arguments)
    assert result.returncode == 0, result.stderr
    assert "Built the weightless blob" in result.stdout and "Intel's estimate" in result.stdout
    artifact = Artifact.open(folder / "out")
    artifact.require_intact()
    return artifact.manifest


@pytest.mark.parametrize("platform", PLATFORMS)
def test_smollm2_compiles_to_a_small_blob(platform, smollm2, tmp_path):
    shutil.copyfile(smollm2("Q4_0"), tmp_path / "model.gguf")
    manifest = built(tmp_path, "model.gguf", "-o", "out", "--platform", platform, "--context", 1024)
    assert list(manifest.details["blobs"]) == [platform]
    (estimate,) = ggmlc.inspect(tmp_path / "out").estimates
    report = ggmlc.inspect(tmp_path / "model.gguf", target="npu", context=1024)
    predicted = report.target.modes[0].estimated_token_ms[platform]
    assert estimate.token_ms / 2 < predicted < estimate.token_ms * 2  # the table was measured on a far wider model
    assert max(program.calls for program in estimate.programs) >= 29
    assert [program.stage for program in estimate.programs].count("head") == 1
    assert 1e6 < manifest.files["openvino_model.blob"].size < 0.2 * manifest.files["openvino_model.bin"].size


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss", "qwen35", "granite", "MXFP4", "Q4_K"])
def test_what_the_3720_needs_written_otherwise(name, tmp_path):
    deepened(name, 2, *[Type.Q4_0] * (name not in TYPES)).write(tmp_path / "model.gguf")
    built(tmp_path, "model.gguf", "-o", "out", "--platform", "meteor-lake", "--context", 128, "--prefill-chunk", 64)


def routed_estimate(model, platform, folder):
    options = {"weights": "int4", "calibration": "none", "context": 192, "prompt_limit": 128, "force": True}
    ggmlc.compile(model.write(folder / "model.gguf"), "npu", folder / "out", **options)
    built(folder, "out", "--platform", platform)
    (estimate,) = ggmlc.inspect(folder / "out").estimates
    # Only routed experts have programs for several counts of tokens.
    (experts,) = (program for program in estimate.programs if re.search(r"_\d+$", program.name))
    return estimate, experts


def test_4_of_64_experts_cost_what_4_experts_cost(tmp_path):
    (few, _), (many, experts) = (routed_estimate(many_experts(count, width=256), "4000", tmp_path) for count in (4, 64))
    assert many.token_ms == pytest.approx(few.token_ms, rel=0.1)
    assert experts.calls == 8 * 64 and experts.name.endswith("_16")  # each has 8 of the chunk's 128 tokens


def test_experts_with_biases_are_routed_too(tmp_path):
    _, experts = routed_estimate(deep_mixture("gpt-oss"), "3720", tmp_path)
    assert experts.calls == 8 * 4 and experts.name.endswith("_64")


@pytest.mark.parametrize(("kind", "tied"), [(Type.Q4_0, True), (Type.Q4_K, False)])
def test_the_3720_leaves_a_wide_4_bit_embedding_to_the_host(kind, tied, tmp_path):
    decoder("llama", width=2048, head_size=64, hidden=256, layers=1, tied=tied).quantized(kind).write(
        tmp_path / "m.gguf"
    )
    assert "i8" not in built(tmp_path, "m.gguf", "-o", "out", "--platform", "3720", "--context", 1024).weights.summary


def test_a_folder_from_linux_is_finished_and_still_runs_there(compiled, tmp_path):
    compiled("llama", context=64)
    built(tmp_path, "out", "--platform", "Lunar Lake")
    built(tmp_path, "out", "--platform", "5010", "--platform", "3720")
    assert {estimate.platform for estimate in ggmlc.inspect(tmp_path / "out").estimates} == set(PLATFORMS)
    assert ggmlc.verify(tmp_path / "out").verdict == "match"


BUILD_AND_LOG = """
import json, sys
from pathlib import Path
from ggmlc.targets.npu.machine import _Plugin, survey
properties = survey().compiler_properties(json.loads(Path("out/npu_config.json").read_bytes()), sys.argv[1])
properties |= {"LOG_LEVEL": "LOG_INFO", "NPUW_LLM_OPTIMIZE_V_TENSORS": "NO"}  # the 3720 needs that for so tiny a model
_Plugin().build(Path("out/openvino_model.xml"), properties, Path("blob"))
"""


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_estimate_in_a_blob_is_the_one_that_the_compiler_logs(platform, compiled, tmp_path):
    compiled(deepened("llama", 8, Type.Q4_0), context=128, prefill_chunk=64)
    (tmp_path / "build.py").write_text(BUILD_AND_LOG)
    result = subprocess.run([WINE_PYTHON, "build.py", platform], cwd=tmp_path, capture_output=True, text=True)
    logged = [float(us) / 1000 for us in re.findall(r"inference latency: ([\d.]+) us", result.stdout + result.stderr)]
    programs = read_estimate(tmp_path / "blob", 128, 64).programs
    assert sorted(program.call_ms for program in programs) == pytest.approx(sorted(logged), rel=0.01, abs=1e-4)


def test_windows_leaves_arguments_as_they_were_typed(tmp_path):
    (tmp_path / "$OS-a.gguf").touch()
    assert "There is no file '$OS-*.gguf'" in compile_under_wine(tmp_path, "$OS-*.gguf").stderr


COMPILE_STATIC = """
import sys
from ggmlc.support.openvino_library import ov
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


@pytest.mark.parametrize(("name", "platform"), [("gemma3", "4000"), ("qwen3-vl", "3720"), ("qwen2.5-vl", "5010")])
def test_the_language_model_of_a_folder_that_reads_pictures(name, platform, tmp_path):
    model, mmproj = projectors.CASES[name].write(tmp_path)
    ggmlc.compile(model, "npu", tmp_path / "out", mmproj=mmproj, context=128)
    assert built(tmp_path, "out", "--platform", platform).vision
