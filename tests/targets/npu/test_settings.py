"""Limits, npu_config.json, the forms of weights and the summary."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggmlc
from ggmlc.artifact.options import Options
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, UnsupportedModelError
from ggmlc.targets import get_target
from ggmlc.targets.npu import pipeline
from ggmlc.targets.npu.costs import PLATFORMS
from ggmlc.targets.npu.machine import Machine, platform_named
from tests.helpers.cases import CASES
from tests.targets.npu.conftest import BARE
from tests.targets.npu.helpers import read_config, rewrite

COUNTS = st.integers(2, 5000)


@given(st.none() | COUNTS, st.none() | COUNTS, st.none() | st.sampled_from([2, 16, 64, 256, 1024, 8192]), COUNTS)
def test_the_pipeline_needs_to_round_nothing_and_has_room_for_the_limits(context, prompt, chunk, trained):
    limits = get_target("npu").limits(Options(context=context, prompt_limit=prompt, prefill_chunk=chunk), trained)
    longest, response = pipeline._lengths(limits)
    assert longest % 64 == response % 64 == longest % limits.prefill_chunk == 0
    assert limits.prefill_chunk == longest or limits.prefill_chunk.bit_count() == 1
    assert limits.prompt <= longest < pipeline.capacity(limits) >= limits.context >= limits.prompt


def test_a_chunk_that_the_pipeline_would_reject_is_refused(compiled, tmp_path):
    with pytest.raises(GgmlcError, match=r"power of two.*64"):
        compiled("llama", prefill_chunk=100)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config | {"CACHE_DIR": "elsewhere"},
        lambda config: config | {"NPUW_ONLINE_DUMP_PLAN": "plan.xml"},
        lambda config: config | {"BLOB_PATH": "other.blob", "EXPORT_BLOB": True},
        lambda config: config | {"NPUW_LLM_MAX_PROMPT_LEN": "64"},
        lambda config: {name: value for name, value in config.items() if name != "NPUW_LLM"},
        lambda config: [config],
    ],
)
def test_foreign_properties_are_refused(change, compiled):
    folder = compiled("llama").path
    rewrite(folder, "npu_config.json", json.dumps(change(read_config(folder))).encode())
    with pytest.raises(DamagedArtifactError, match=r"npu_config\.json"):
        ggmlc.load(folder)


def test_the_summary(compiled):
    exact = compiled("mixtral")
    assert [note for note in exact.notes if "built on first load" in note]
    assert [note for note in exact.notes if "every expert" in note]
    assert not list(exact.path.glob("*.blob"))
    assert len(compiled("llama", weights="int8", force=True).notes) == 1


def test_a_scale_beyond_float16_is_refused_by_name(tmp_path):
    import gguf

    file = CASES["MXFP4"].write(tmp_path / "model.gguf")
    tensor = next(tensor for tensor in gguf.GGUFReader(file, "r+").tensors if tensor.name == "blk.0.ffn_up.weight")
    tensor.data[0, 0] = np.uint8(127 + 20)
    with pytest.raises(UnsupportedModelError, match=r"ffn_up.*beyond float16"):
        ggmlc.compile(file, "npu", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "platform"),
    [("3720", "3720"), ("NPU4000", "4000"), ("Lunar Lake", "4000"), ("meteorlake", "3720"), ("panther_lake", "5010")],
)
def test_platform_names(name, platform):
    assert platform_named(name) == platform


def test_a_platform_needs_its_compiler(compiled, move_to, tmp_path):
    with pytest.raises(GgmlcError, match="Did you mean lunar-lake"):
        compiled("llama", platform="luner-lake")
    with pytest.raises(GgmlcError, match=r"not on this machine.*On Windows"):
        compiled("llama", platform="4000")
    assert not (tmp_path / "out").exists()
    folder = compiled("llama").path
    with pytest.raises(GgmlcError, match=r"not on this machine.*On Windows"):
        ggmlc.compile(folder, "npu")
    move_to(BARE, cross_compiles=True)
    with pytest.raises(GgmlcError, match="--platform"):
        ggmlc.compile(folder, "npu")


def test_a_driver_is_given_only_the_properties_that_it_offers():
    chosen = Machine("2026.4", "3720").compiler_properties({"NPUW_LLM": "YES", **pipeline.COMPRESSED_WEIGHTS}, "3720")
    assert "NPUW_LLM" in chosen and not chosen.keys() & {"CACHE_MODE", *pipeline.COMPRESSED_WEIGHTS}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_blob_gets_the_same_settings_with_or_without_a_device(platform, compiled):
    saved, offered = read_config(compiled("llama")), frozenset({"CACHE_MODE", "NPU_COMPILER_DYNAMIC_QUANTIZATION"})
    on_it = Machine("2026.4", platform, offered=offered, tiles=6).compiler_properties(saved, platform)
    for device in {None, *PLATFORMS} - {platform}:
        elsewhere = Machine("2026.4", device, True, offered, tiles=2).compiler_properties(saved, platform)
        assert elsewhere == on_it | {"NPU_PLATFORM": platform, "NPU_COMPILER_TYPE": "PLUGIN"}
    assert "NPU_TILES" in on_it and "NPUW_HOST_GATHER" not in on_it


def test_a_device_is_asked_for_no_more_tiles_than_it_has():
    generates = {"NPUW_LLM": "YES"}
    assert "{NPU_TILES:5}" in Machine("2026.4", "4000", tiles=5).compiler_properties(generates, "4000").values()
    assert "NPU_TILES" not in Machine("2026.4", "9000").compiler_properties({}, "9000")
