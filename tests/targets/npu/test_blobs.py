"""Building, keeping and loading blobs. The CPU stands in for the device, so no blob here is for an NPU."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import ggmlc
from ggmlc.support.errors import DamagedArtifactError, GgmlcError
from ggmlc.targets.npu.estimate import read_estimate
from tests.artifact.test_old_artefacts import DATA
from tests.helpers.cases import TOKENS
from tests.helpers.tiny import seeded
from tests.targets.npu.conftest import BARE, LUNAR_LAKE, StandIn
from tests.targets.npu.helpers import deepened, generated, read_config, rewrite

BLOB = "openvino_model.blob"
PROMPT = TOKENS[:9]
WITHOUT_GGMLC = """
import json, sys
sys.modules["ggmlc"] = sys.modules["openvino.tools.ovc"] = None  # the second would send a usage event
import numpy, openvino, openvino_genai
folder, prompt = sys.argv[1], openvino.Tensor(numpy.array([json.loads(sys.argv[2])]))
blob = {"BLOB_PATH": f"{folder}/openvino_model.blob", "WEIGHTS_PATH": f"{folder}/openvino_model.bin"}
for properties in blob, json.load(open(f"{folder}/npu_config.json")) | {"NPUW_DEVICES": "CPU"}:
    print(openvino_genai.LLMPipeline(folder, "NPU", **properties).generate(prompt, max_new_tokens=6).tokens[0])
"""


@pytest.fixture
def builds(monkeypatch):
    """The platform of each blob that has been built."""
    platforms, build = [], StandIn.build
    monkeypatch.setattr(StandIn, "build", lambda *arguments: platforms.append(arguments[3]) or build(*arguments))
    return platforms


def answer(folder):
    return generated(ggmlc.load(folder), PROMPT)


def test_a_blob_is_weightless_and_gives_the_same_tokens(compiled, move_to, builds):
    folder = compiled(deepened("mixed", 8), context=64).path
    expected = answer(folder)
    move_to(LUNAR_LAKE)
    assert "weightless" in ggmlc.compile(folder, "npu").notes[0]
    assert (folder / BLOB).stat().st_size < (folder / "openvino_model.bin").stat().st_size / 2
    assert answer(folder) == expected
    assert ggmlc.verify(folder).verdict == "match"
    assert "up to date" in ggmlc.compile(folder, "npu").notes[0]
    assert builds == ["4000"]
    script = [sys.executable, "-c", WITHOUT_GGMLC, folder, str(PROMPT)]
    assert subprocess.check_output(script, text=True).splitlines() == [str(expected)] * 2


def test_the_first_load_builds_a_blob_for_the_next(compiled, move_to, builds, tmp_path):
    folder = compiled("llama", context=64).path
    expected, files = answer(folder), sorted(folder.iterdir())
    move_to(LUNAR_LAKE)
    assert "not built yet" in ggmlc.load(folder).notes[0]
    assert answer(folder) == expected
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert not ggmlc.load(moved).notes and answer(moved) == expected and builds == ["4000"]

    (kept,) = (tmp_path / "cache").rglob("*.blob")
    kept.write_bytes(kept.read_bytes()[:-1])
    assert "not built yet" in ggmlc.load(folder).notes[0]
    move_to(BARE)
    assert sorted(folder.iterdir()) == files
    compiled("llama", force=True)


def test_a_stale_blob_is_never_used(compiled, move_to, builds, tmp_path):
    move_to(LUNAR_LAKE)
    folder = compiled("Q8_0", context=64).path
    before = answer(folder)
    for change in {"openvino": "2027.0"}, {"device": "5010"}:
        move_to(LUNAR_LAKE, **change)
        assert "stale" in ggmlc.load(folder).notes[0]

    move_to(BARE)
    other = ggmlc.compile(deepened("Q5_0", 1).write(tmp_path / "other.gguf"), "npu", tmp_path / "other", context=64)
    expected, weights = answer(other), (other.path / "openvino_model.bin").read_bytes()
    move_to(LUNAR_LAKE)
    (folder / "openvino_model.bin").write_bytes(weights)  # of the same layout, so that the old blob would load
    with pytest.raises(DamagedArtifactError, match="has changed"):
        ggmlc.load(folder)
    rewrite(folder, "openvino_model.bin", weights)
    assert answer(folder) == expected != before and len(builds) == 2


def test_a_folder_holds_blobs_for_several_platforms_and_loads_the_one_that_fits(compiled, move_to, builds):
    def blobs():
        return {platform: blob["file"] for platform, blob in ggmlc.inspect(folder).manifest.details["blobs"].items()}

    move_to(LUNAR_LAKE, cross_compiles=True)
    folder = compiled("llama", context=64, platform=["panther-lake", "4000", "5010"]).path
    assert blobs() == {"5010": BLOB, "4000": "openvino_model.4000.blob"}
    move_to(LUNAR_LAKE, device="3720")
    ggmlc.compile(folder, "npu")
    assert blobs() == {"3720": BLOB, "4000": "openvino_model.4000.blob", "5010": "openvino_model.5010.blob"}
    assert {path.name for path in folder.glob("*.blob")} == set(blobs().values())
    for platform, file in blobs().items():
        move_to(LUNAR_LAKE, device=platform)
        model = ggmlc.load(folder)
        assert generated(model, PROMPT) and model.session._blob == folder / file
    assert builds == ["5010", "4000", "3720"]


def test_a_blob_of_format_1_is_still_fresh_and_has_an_estimate(move_to, tmp_path, cli):
    shutil.unpack_archive(DATA / "format-1" / "npu-blob.zip", folder := tmp_path / "out")
    saved, report = read_config(folder), ggmlc.inspect(folder)
    move_to(LUNAR_LAKE, openvino=report.manifest.details["blobs"]["4000"]["openvino"])
    assert not ggmlc.load(folder).notes
    assert "up to date" in ggmlc.compile(folder, "npu").notes[0] and read_config(folder) == saved
    (estimate,) = json.loads(cli("inspect", "out", "--json").stdout)["estimates"]
    decoding = [program for program in estimate["programs"] if program["stage"] != "prefill"]
    assert sum(program["share"] for program in decoding) == pytest.approx(1, abs=1e-3)
    assert 0.01 < estimate["token_ms"] < estimate["prompt_ms"] < 1
    assert "Intel's estimate for the NPU 4000" in cli("inspect", "out").stdout


def test_a_damaged_blob_gives_no_estimate_or_some_but_never_an_error(tmp_path):
    shutil.unpack_archive(DATA / "format-1" / "npu-blob.zip", tmp_path)
    data, random = (tmp_path / BLOB).read_bytes(), seeded("damage")
    headers = [match.start() for match in re.finditer(rb"\x7fELF|NPU4000", data)]
    found = []
    for _ in range(100):
        place = random.choice(headers) + random.randint(-40, 64)
        (tmp_path / BLOB).write_bytes(data[:place] + random.bytes(4) + data[place + 4 :] * random.randint(2))
        found.append(read_estimate(tmp_path / BLOB, 64, 64) is not None)
    assert set(found) == {False, True}


def test_a_blob_that_the_driver_refuses_is_rebuilt_once(compiled, move_to, builds):
    move_to(LUNAR_LAKE)
    folder = compiled("llama", context=64).path
    rewrite(folder, BLOB, b"not for this driver" * 100)
    assert answer(folder) == answer(folder) and len(builds) == 2


def test_a_blob_is_weightless_even_where_the_driver_offers_no_such_caching(compiled, move_to):
    move_to(LUNAR_LAKE, offered=frozenset())
    artifact = compiled("F32", context=64)
    assert (artifact.path / BLOB).stat().st_size < (artifact.path / "openvino_model.bin").stat().st_size / 2
    assert ggmlc.verify(artifact).verdict == "match"


class Crash:
    """Kills the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (139,)


@pytest.mark.parametrize("survives", [True, False])
def test_a_crash_of_the_compiler_is_retried_and_then_an_error(survives, compiled, move_to, tmp_path):
    class Crashing(StandIn):
        def compiler_properties(self, properties, platform):
            spared = survives and "NPUW_LLM_OPTIMIZE_V_TENSORS" in properties
            return super().compiler_properties(properties, platform) if spared else Crash()

    move_to(Crashing(**vars(LUNAR_LAKE)))
    if survives:
        folder = compiled("llama", context=64).path
        assert "NPUW_LLM_OPTIMIZE_V_TENSORS" in read_config(folder) and not ggmlc.load(folder).notes
    else:
        with pytest.raises(GgmlcError, match="compiler crashed with status 139"):
            compiled("llama", context=64)
        assert not (tmp_path / "out").exists()


def test_a_tied_4_bit_embedding_is_widened_unless_the_3720_is_ruled_out(compiled, move_to):
    move_to(LUNAR_LAKE)
    narrow = compiled("Q4_0", context=64, platform="4000")
    assert narrow.manifest.weights.summary == "exact (i4/32)"
    move_to(LUNAR_LAKE, device="3720")
    with pytest.raises(GgmlcError, match=r"4-bit.*--platform 3720"):
        ggmlc.compile(narrow.path, "npu")
    wide = compiled("Q4_0", context=64, force=True)
    assert "unfit_for_platform" not in wide.manifest.details and ggmlc.verify(wide).verdict == "match"
