"""The NPU's own passes, in the interpreter."""

import xml.etree.ElementTree as ET

import numpy as np
import pytest

import ggmlc
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.support.openvino_library import ov
from ggmlc.targets.npu.isolation import forget_last_request
from ggmlc.targets.npu.partitioning import has_skipping_activations
from ggmlc.targets.npu.pipeline import ON_CPU
from tests.helpers import cases
from tests.helpers.graphs import after, traced
from tests.helpers.tiny import Tensor, Type, decoder
from tests.targets.npu.helpers import read_config


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35", "granite-no-rope"])
def test_a_one_token_prompt_does_not_see_the_last_request(case_file, name):
    def error_after_another_request(graph):
        last = interpret(graph, first_feeds(graph, np.array([cases.TOKENS[5:11]])))
        feeds = first_feeds(graph, np.array([cases.TOKENS[:1]])) | {"attention_mask": np.ones((1, 7), int)}
        logits = interpret(graph, feeds | {state.input: last[state.output] for state in graph.states})["logits"]
        return cases.relative_error(logits[0], cases.recorded(name)[:1])

    graph = traced(case_file(name))
    assert error_after_another_request(graph) > 0.1
    assert error_after_another_request(after(graph, forget_last_request)) < cases.TOLERANCE


def test_only_shared_caches_and_layer_embeddings_skip_layers(case_file, tmp_path):
    assert [name for name in cases.ARCHITECTURES if has_skipping_activations(traced(case_file(name)))] == ["gemma4"]
    for model in (cases.gemma4(embedded=0), cases.gemma4(shared=0)):
        assert has_skipping_activations(traced(model.write(tmp_path / "model.gguf")))


@pytest.mark.parametrize(("layers", "widths"), [(28, 2), (12, 1)])
def test_each_kind_of_layer_becomes_one_program(tmp_path, layers, widths):
    """As in Q4_K_M, the first and last eighth of the layers and every third between have wider codes."""
    eighth, wide = layers // 8, Tensor((64, 96), kind=Type.Q8_0)
    favoured = [i for i in range(layers) if not eighth <= i < 7 * layers // 8 or (i - eighth) % 3 == 2]
    model = decoder("llama", layers=layers).quantized(Type.Q4_0)
    model = model.with_tensors({f"blk.{i}.ffn_down.weight": wide for i in favoured if widths == 2})
    folder = ggmlc.compile(model.write(tmp_path / "model.gguf"), "npu", tmp_path / "out", context=64).path
    dump = {"++NPUW_LLM_GENERATE_CONFIG": f"{{NPUW_ONLINE_DUMP_PLAN:{tmp_path / 'plan.xml'}}}"}
    ov.Core().compile_model(folder / "openvino_model.xml", "NPU", read_config(folder) | ON_CPU | dump)
    groups = list(ET.parse(tmp_path / "plan.xml").iter("group"))
    programs = {group.get("repeated") or group.get("id"): group for group in groups}.values()
    products = [layer for group in programs for layer in group.iter("layer") if "MatMul" in layer.get("name")]
    assert len(products) <= 8 * (widths + 1)  # those of each kind of layer, and of the first layer
