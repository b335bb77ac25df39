"""The NPU's own passes, in the interpreter."""

import numpy as np
import pytest

from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.targets.npu.isolation import forget_last_request
from ggmlc.targets.npu.partitioning import _has_skipping_activations
from tests.helpers import cases
from tests.helpers.graphs import after, traced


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
    assert [name for name in cases.ARCHITECTURES if _has_skipping_activations(traced(case_file(name)))] == ["gemma4"]
    for model in (cases.gemma4(embedded=0), cases.gemma4(shared=0)):
        assert _has_skipping_activations(traced(model.write(tmp_path / "model.gguf")))
