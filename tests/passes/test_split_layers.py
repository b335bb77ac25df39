from functools import partial

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.passes.split_layers import split_layers
from ggmlc.passes.static import feed_masks, tabulate_positions
from tests.helpers.cases import TOKENS
from tests.helpers.graphs import after, traced


def size_of(weight):
    return weight.rows * weight.columns


@settings(max_examples=20)
@given(
    name=st.sampled_from(["gemma3", "gemma4", "smollm3", "lora-llama", "qwen35"]), limit=st.integers(60_000, 250_000)
)
def test_the_parts_fit_and_together_are_the_whole(case_file, case_lora, name, limit):
    graph = traced(case_file(name), case_lora(name))
    values = first_feeds(graph, np.array([TOKENS[:6]]))
    expected = interpret(graph, values)
    parts = split_layers(graph, size_of, limit, limit)
    for part in parts:
        part.verify()
        assert sum(map(size_of, part.weights)) <= limit
        values |= interpret(part, values)
    assert all(np.array_equal(values[name], result) for name, result in expected.items())
    assert (len(parts) == 1) == (sum(map(size_of, graph.weights)) <= limit)


def test_a_layer_above_the_limit_is_a_part_of_its_own_with_its_experts_biases(case_file):
    graph = traced(case_file("gpt-oss"))
    parts = split_layers(graph, size_of, limit=1, largest_layer=10**6)
    layers = [{weight.name.split(".")[1] for weight in part.weights if "blk." in weight.name} for part in parts]
    assert layers == [set(), {"0"}, {"1"}, set()]


def test_only_the_residual_stream_passes_between_the_parts_of_a_static_llama(case_file):
    graph = after(traced(case_file("llama")), partial(tabulate_positions, length=32), feed_masks)
    handed_on = [
        [node.width for name, node in part.outputs.items() if name not in graph.outputs]
        for part in split_layers(graph, size_of, limit=1, largest_layer=10**6)
    ]
    assert handed_on == [[64], [64], [64], []]
