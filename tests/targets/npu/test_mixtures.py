"""Mixtures in the forms for which Intel's pipeline runs only the chosen experts."""

import xml.etree.ElementTree as ET
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import ggmlc
from ggmlc.ir import ops
from ggmlc.passes.float16 import shrink_stream
from ggmlc.support.errors import GgmlcError, UnsupportedModelError
from ggmlc.support.openvino_library import genai, ov
from ggmlc.targets.npu import blobs, routing
from ggmlc.targets.npu.pipeline import ON_CPU, alternatives
from tests.helpers import cases
from tests.helpers.cases import TOKENS, TOLERANCE, relative_error
from tests.helpers.graphs import after, interpreted, traced
from tests.helpers.tiny import Tensor, Type
from tests.targets.npu.conftest import LUNAR_LAKE
from tests.targets.npu.helpers import deep_mixture, generated, many_experts, read_config
from tests.targets.onnx.helpers import reseal

LIMITS = {"context": 64, "prefill_chunk": 16}
PROMPT = 19  # a whole chunk and a padded one


def prompt_then_singles(artifact):
    return ggmlc.load(artifact).logits(TOKENS, steps=[PROMPT, len(TOKENS) - PROMPT])[PROMPT - 1 :]


def error_from_the_file(logits, folder):
    return relative_error(logits, interpreted(traced(folder / "model.gguf"))[PROMPT - 1 :])


@pytest.mark.parametrize("name", [*cases.MIXTURES, "nemotron_h_moe"])
def test_every_kind_of_mixture_becomes_one_op_with_llama_cpps_logits(name, case_file, monkeypatch):
    monkeypatch.setattr(routing, "FEWEST_LAYERS", 1)
    graph = after(
        traced(case_file(name)), lambda graph: shrink_stream(graph, 8), partial(routing.route_experts, chunk=16)
    )
    assert not [node for node in graph.nodes if isinstance(node, ops.ExpertLinear)]
    assert relative_error(interpreted(graph), cases.recorded(name)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "minimax-m2", "qwen35moe", "nemotron_h_moe"])
def test_the_pipeline_routes_them_and_gives_llama_cpps_logits(name, compiled, tmp_path):
    from tests.helpers import llama

    artifact = compiled(deep_mixture(name), **LIMITS)
    dump = {"++NPUW_LLM_GENERATE_CONFIG": f"{{NPUW_ONLINE_DUMP_PLAN:{tmp_path / 'plan.xml'}}}"}
    ov.Core().compile_model(artifact.path / "openvino_model.xml", "NPU", read_config(artifact) | ON_CPU | dump)
    assert [group.get("tag") for group in ET.parse(tmp_path / "plan.xml").iter("group")].count("expert") >= 8
    expected = llama.logits(tmp_path / "model.gguf", TOKENS)[PROMPT - 1 :]
    assert relative_error(prompt_then_singles(artifact), expected) < TOLERANCE


def test_an_expert_that_was_not_chosen_never_runs(compiled, tmp_path):
    """Its NaNs would reach the logits if it did. The routers are so sharp that most chosen experts get no share."""
    scores = np.zeros((64, 64), np.float32)
    scores[:4] = 10 * np.random.default_rng(0).normal(size=(4, 64))
    scores[4:8] = -scores[:4]  # so four of the first eight always lead
    model = many_experts(64).quantized(Type.Q4_0)
    artifact = compiled(model.with_tensors({"blk.*.ffn_gate_inp.weight": Tensor((64, 64), values=scores)}), **LIMITS)
    weights = np.memmap(artifact.path / "openvino_model.bin", mode="r+")
    layers = ET.parse(artifact.path / "openvino_model.xml").iter("layer")
    extents = [layer.find("data") for layer in layers if layer.get("name").endswith("_exps.weight/scales")]
    for offset, size in ((int(extent.get("offset")), int(extent.get("size"))) for extent in extents):
        weights[offset + size // 8 : offset + size] = 0xFF
    weights.flush()
    reseal(artifact.path)
    assert len(extents) == 24 and error_from_the_file(prompt_then_singles(artifact.path), tmp_path) < TOLERANCE


@pytest.mark.slow
def test_a_weightless_blob_and_genai_answer_alike_over_several_requests(compiled, move_to):
    move_to(LUNAR_LAKE)
    model = ggmlc.load(artifact := compiled(many_experts(8), weights="int8", calibration="none", **LIMITS))
    assert artifact.manifest.details["blobs"]
    pipeline = genai.LLMPipeline(artifact.path, "NPU", **read_config(artifact) | ON_CPU)
    for prompt in (TOKENS[:PROMPT], TOKENS[:1], TOKENS[5:9], TOKENS[:PROMPT]):
        expected = pipeline.generate(ov.Tensor(np.array([prompt])), max_new_tokens=6, ignore_eos=True).tokens[0]
        assert generated(model, prompt) == expected


def with_down_in(model, kind, layers):
    names = [f"blk.{layer}.ffn_down_exps.weight" for layer in layers]
    return model.with_tensors({name: replace(model.tensors[name], kind=kind) for name in names})


@pytest.mark.slow
def test_layers_of_another_type_run_every_expert_beside_those_that_are_routed(compiled, tmp_path):
    artifact = compiled(with_down_in(many_experts(8, layers=10).quantized(Type.Q4_0), Type.Q4_1, [0, 1]), **LIMITS)
    assert [note for note in artifact.notes if note.startswith("In some layers every expert runs")]
    assert error_from_the_file(prompt_then_singles(artifact), tmp_path) < TOLERANCE


@pytest.mark.parametrize(
    ("model", "refusal"),
    [
        (many_experts(4).quantized(Type.Q4_1), "has offsets. Give --weights int8"),
        (with_down_in(many_experts(4, layers=9), Type.Q4_0, [0]), "differs from layer to layer. Give --weights int8"),
        (many_experts(4, layers=7), "enough layers that are alike. Compile it for cpu"),
        (many_experts(4, used=1), "chooses only one of them. Compile it for cpu"),
        (many_experts(16), "chunk of 16 equals their count or width. Give another --prefill-chunk"),
    ],
)
def test_a_large_mixture_whose_experts_would_all_run_is_refused(model, refusal, compiled, monkeypatch, tmp_path):
    monkeypatch.setattr(routing, "MOST_UNROUTED", 1000)
    with pytest.raises(UnsupportedModelError, match=refusal):
        compiled(model, **LIMITS)
    assert not (tmp_path / "out").exists()
    if "--weights" in refusal:
        assert not [note for note in compiled(model, weights="int8", calibration="none").notes if "expert" in note]


def test_openvino_2026_4_builds_no_blob_for_large_experts_in_groups(compiled, move_to, monkeypatch, tmp_path):
    monkeypatch.setattr(blobs, "MOST_UNROUTED", 1000)
    artifact = compiled(many_experts(4).quantized(Type.Q4_0))
    assert [note for note in artifact.notes if "from OpenVINO 2026.5 on" in note]
    move_to(LUNAR_LAKE)
    for load in (lambda: ggmlc.compile(artifact.path, "npu"), lambda: ggmlc.load(artifact.path).logits(TOKENS)):
        with pytest.raises(GgmlcError, match=r"2026\.4 would run every expert.*--weights int8"):
            load()


def test_no_fallback_would_run_every_expert(compiled):
    properties = read_config(compiled(many_experts(4)))
    assert {each["NPUW_ONLINE_PIPELINE"] for each in alternatives(properties)} == {"REP"}


def test_inspect_counts_the_chosen_experts_only_where_the_others_do_not_run(tmp_path):
    def token_ms(count):
        path = many_experts(count, width=256).quantized(Type.Q4_1).write(tmp_path / "model.gguf")
        modes = ggmlc.inspect(path, target="npu", context=128).target.modes
        return {mode.weights: mode.estimated_token_ms["4000"] for mode in modes}

    few, many = token_ms(4), token_ms(16)
    assert many["int4"] == pytest.approx(few["int4"], rel=0.02) and many["exact"] > 3 * few["exact"]
