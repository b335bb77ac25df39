"""OpenVINO's own runtime judges the artefacts."""

from collections import Counter

import numpy as np
import pytest

import ggmlc
from ggmlc.ir import ops
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai, ov
from ggmlc.targets.openvino.caches import weightless_cache
from ggmlc.targets.openvino.session import PRECISE_CPU
from tests.helpers import cases
from tests.helpers.graphs import traced
from tests.helpers.marks import VARIED, slow_except
from tests.helpers.tiny import Type


def error_of(artifact, name):
    return cases.relative_error(ggmlc.load(artifact).logits(cases.TOKENS, steps=cases.STEPS), cases.recorded(name))


def constants(model):
    return [node for node in model.get_ordered_ops() if node.get_type_name() == "Constant"]


def size_of(node):
    return int(np.prod(list(node.get_output_shape(0))))


def executed(folder):
    """The CPU plugin's nodes, each with its kind."""
    compiled = ov.Core().compile_model(folder / "openvino_model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [
        (node.get_rt_info()["layerType"].astype(str), node) for node in compiled.get_runtime_model().get_ordered_ops()
    ]


@pytest.mark.parametrize("name", slow_except(cases.CASES, [*VARIED, "mixed", "Q4_0", "MXFP4", "TQ2_0", "lora-llama"]))
def test_logits_are_llama_cpps_through_prefill_and_decode(exported, name):
    assert error_of(exported(name), name) < cases.TOLERANCE


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35"])
def test_stateless(case_file, tmp_path, name):
    artifact = ggmlc.export_ir(case_file(name), tmp_path / "out", stateless=True)
    model = ov.Core().read_model(artifact.path / "openvino_model.xml")
    assert not model.get_variables()
    assert (
        model.input("past_key_values.0.key").get_partial_shape().rank
        == model.output("present.0.key").get_partial_shape().rank
    )
    assert error_of(artifact, name) < cases.TOLERANCE


@pytest.mark.parametrize("name", ["llama", "mistral3", "gemma2", "gemma4", "gpt-oss", "granite-no-rope", "mixed"])
@pytest.mark.slow
def test_static_graphs_hold_to_the_last_position(case_file, exported, tmp_path, name):
    artifact = ggmlc.export_ir(case_file(name), tmp_path / "out", context=len(cases.TOKENS), prefill_chunk=4)
    for graph in ("prefill", "decode"):
        assert (
            not ov.Core()
            .read_model(artifact.path / f"openvino_{graph}.xml", artifact.path / "openvino_model.bin")
            .is_dynamic()
        )
    assert (artifact.path / "openvino_model.bin").stat().st_size < 1.2 * (
        exported(name) / "openvino_model.bin"
    ).stat().st_size
    assert error_of(artifact, name) < cases.TOLERANCE
    with pytest.raises(GgmlcError, match="25 tokens, and the artefact's context is 24"):
        ggmlc.load(artifact).logits([*cases.TOKENS, 1])


@pytest.mark.parametrize("chunk", [4, 7, 16])
@pytest.mark.slow
def test_static_graphs_skip_the_padding_of_recurrent_layers(case_file, tmp_path, chunk):
    artifact = ggmlc.export_ir(case_file("qwen35"), tmp_path / "out", context=32, prefill_chunk=chunk)
    assert "real_tokens" in [port.name for port in artifact.manifest.interface.inputs]
    assert error_of(artifact, "qwen35") < cases.TOLERANCE
    assert ggmlc.verify(artifact).verdict == "match"


@pytest.mark.parametrize("name", ["mistral3", "gemma3", "mixed"])
def test_the_gpu_artefact(case_file, tmp_path, name):
    artifact = ggmlc.compile(case_file(name), "gpu", tmp_path / "out")
    model = ov.Core().read_model(artifact.path / "openvino_model.xml")
    assert "Cos" not in {node.get_type_name() for node in model.get_ordered_ops()}
    logits = (
        ov.Core()
        .compile_model(model, "CPU", PRECISE_CPU)
        .create_infer_request()
        .infer([np.array([cases.TOKENS]), np.ones((1, 24), int), np.arange(24)[None], np.zeros(1, np.int32)])
    )
    assert cases.relative_error(logits["logits"][0], cases.recorded(name)) < cases.TOLERANCE


@pytest.mark.parametrize("name", ["mixed", "gpt-oss", "qwen35"])
def test_every_large_constant_can_be_left_out_of_a_cache(exported, name):
    large = [
        node for node in constants(ov.Core().read_model(exported(name) / "openvino_model.xml")) if size_of(node) >= 16
    ]
    assert large
    assert all(any("WeightlessCacheAttribute" in key for key in node.get_rt_info()) for node in large)


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q4_1, Type.Q4_K, Type.Q5_K, Type.Q8_0], ids=lambda kind: kind.name)
def test_codes_are_signed_without_a_zero_point_and_a_tied_embedding_is_stored_once(exported, kind):
    model = ov.Core().read_model(exported(kind.name) / "openvino_model.xml")
    codes = [node for node in constants(model) if size_of(node) >= 128 * 256]
    assert {node.get_element_type().get_type_name() for node in codes} <= {"i4", "i8"}
    assert [size_of(node) for node in codes].count(272 * 256) == 1
    assert sum(node.get_type_name() == "Subtract" for node in model.get_ordered_ops()) == 1  # the mask's


@pytest.mark.parametrize("name", sorted(cases.TYPES.keys() - {"F32", "F16", "BF16", "F8_E4M3", "mixed"}))
@pytest.mark.slow
def test_the_runtime_expands_no_weight(exported, name):
    large = [node for kind, node in executed(exported(name)) if kind == "Const" and size_of(node) >= 128 * 256]
    assert large
    assert {node.get_output_element_type(0).get_type_name() for node in large} <= {"u2", "i4", "i8", "f4e2m1"}


@pytest.mark.parametrize("name", slow_except(cases.ARCHITECTURES))
def test_the_runtime_fuses(exported, case_file, name):
    graph = traced(case_file(name))
    ours, theirs = Counter(map(type, graph.nodes)), Counter(kind for kind, _ in executed(exported(name)))
    # Soft-capped attention has no kernel, and attention on a shared cache has one only when paged.
    attention = 0 if name in ("gemma2", "gemma4") else ours[ops.Attention]
    expected = [ours[ops.Rotary], ours[ops.RmsNorm], attention, ours[ops.ExpertLinear], ours[ops.DeltaRule]]
    assert [
        theirs[kind] for kind in ("RoPE", "RMS", "ScaledDotProductAttention", "GatherMatmul", "GatedDeltaNet")
    ] == expected


# mistral3 scales queries by position, gpt2 embeds it, and hunyuan-dense has gains after its rotation. In the tiny
# gemma4 mixture, one tipped router upsets all later positions.
SHIFTABLE = sorted(cases.ARCHITECTURES.keys() - {"mistral3", "gpt2", "hunyuan-dense", "gemma4-moe"})


@pytest.mark.parametrize("name", slow_except([*SHIFTABLE, "rope-yarn", "rope-partial", "Q2_K", "MXFP4"]))
def test_the_fast_defaults_hold_at_far_positions(exported, name):
    """Rotary attention sees only distances. In bfloat16, positions near 3,000 would be 16 apart."""
    request = ov.Core().compile_model(exported(name) / "openvino_model.xml", "CPU").create_infer_request()
    feeds = [np.array([cases.TOKENS]), np.ones((1, 24), int), 3000 + np.arange(24)[None], np.zeros(1, np.int32)]
    # The median, because rounding may tip a router's near tie at some position.
    assert (
        np.median(list(map(cases.relative_error, request.infer(feeds)["logits"][0], cases.recorded(name), strict=True)))
        < 0.06
    )


def test_a_weightless_cache_is_reused_only_for_the_same_weights(case_file, tmp_path, monkeypatch):
    """The CPU stands in for the GPU."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name, **_: tmp_path / "home" / name)

    def generated(name):
        artifact = ggmlc.compile(case_file(name), "gpu", tmp_path / "out", force=True)
        runs = [genai.LLMPipeline(artifact.path, "CPU", **cache) for cache in ({}, *[weightless_cache(artifact)] * 2)]
        return {tuple(run.generate(ov.Tensor(np.array([cases.TOKENS])), max_new_tokens=6).tokens[0]) for run in runs}

    first, second = generated("IQ4_NL"), generated("Q8_0")  # graphs that differ in nothing but their weights
    assert len(first) == len(second) == 1 and first != second
    assert len({blob.parent for blob in (tmp_path / "home").rglob("*.blob")}) == 2
