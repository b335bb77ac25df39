"""What the gpu target writes. The CPU plugin runs it here."""

import pytest

import ggmlc
from ggmlc.ir import ops
from ggmlc.passes.float16 import shrink_stream
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.openvino import xmx
from ggmlc.targets.openvino.dense_experts import merge_experts
from tests.helpers import cases
from tests.helpers.graphs import after, interpreted, traced


def error_of(artifact, name):
    model = ggmlc.load(artifact, device="CPU")
    return cases.relative_error(model.logits(cases.TOKENS, steps=cases.STEPS), cases.recorded(name))


@pytest.mark.parametrize("name", [*cases.MIXTURES, "nemotron_h_moe", "experts-Q4_K"])
def test_merged_experts_give_llama_cpps_logits_from_single_matrices(case_file, name):
    graph = after(traced(case_file(name)), lambda graph: shrink_stream(graph, 8), merge_experts)
    assert not [node for node in graph.nodes if isinstance(node, ops.Constant) and node.rank == 3]
    assert cases.relative_error(interpreted(graph), cases.recorded(name)) < cases.TOLERANCE


@pytest.mark.parametrize(
    ("name", "found", "platform", "chosen_only"),
    [
        ("experts-MXFP4", True, None, True),
        ("experts-Q4_K", False, None, False),
        ("lora-mixtral", True, "no-xmx", False),
        ("experts-Q4_K", False, "XMX", True),
    ],
)
def test_the_platform_decides_which_experts_run(
    case_file, case_lora, tmp_path, monkeypatch, name, found, platform, chosen_only
):
    monkeypatch.setattr(xmx, "_any_gpu_has_xmx", lambda: found)
    artifact = ggmlc.compile(case_file(name), "gpu", tmp_path / "out", lora=case_lora(name), platform=platform)
    graph = (artifact.path / "openvino_model.xml").read_text()
    assert ("GroupedMatMul" in graph) == chosen_only == ("needs a GPU with XMX" in artifact.notes[0])
    assert "f4e2m1" not in graph and "f8e8m0" not in graph  # the kernel for XMX takes neither
    assert error_of(artifact, name) < cases.TOLERANCE


def test_requantised_experts_are_the_same_on_both_platforms(case_file, tmp_path):
    artifacts = [
        ggmlc.compile(case_file("mixtral"), "gpu", tmp_path / each, platform=each, weights="int4", calibration="none")
        for each in ("xmx", "no-xmx")
    ]
    assert cases.relative_error(*(ggmlc.load(each, device="CPU").logits(cases.TOKENS) for each in artifacts)) < 1e-4
    assert artifacts[0].manifest.weights.summary == artifacts[1].manifest.weights.summary


def test_an_unknown_platform_is_refused_even_for_a_dense_model(case_file, tmp_path):
    with pytest.raises(GgmlcError, match=r"no GPU platform 'lunar-lake'.*xmx, no-xmx"):
        ggmlc.compile(case_file("llama"), "gpu", tmp_path / "out", platform="lunar-lake")
