from functools import partial

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.ir.types import TOKENS, Kind, TensorType
from ggmlc.passes.experts import gather_experts, run_all_experts
from ggmlc.weights.views import Dense

ROWS, COLUMNS = 3, 5
STEPS = {
    "experts": st.integers(3, 12),
    "choices": st.integers(1, 3),
    "tokens": st.integers(1, 6),
    "shared": st.booleans(),
}


def mixture(experts, choices, tokens, shared, length):
    """A graph, its feeds, and the list to which each read of the weight adds its count of rows."""
    random, reads = np.random.default_rng(experts), []
    matrices = random.standard_normal((experts * ROWS, COLUMNS), np.float32)
    weight = Dense("experts", *matrices.shape, lambda start, stop: reads.append(stop - start) or matrices[start:stop])
    inputs = 1 if shared else choices
    x, chosen = ops.Input("x", TensorType((1, length, inputs, COLUMNS))), TensorType((1, length, choices), Kind.INT)
    feeds = {
        "x": random.standard_normal((1, tokens, inputs, COLUMNS), np.float32),
        "chosen": random.random((1, tokens, experts)).argsort()[..., :choices],
    }
    return Graph({"y": ops.ExpertLinear(x, ops.Input("chosen", chosen), weight, experts)}), feeds, reads


def assert_same(graph, rewritten, feeds):
    assert ops.ExpertLinear not in map(type, rewritten.nodes)
    np.testing.assert_allclose(interpret(rewritten, feeds)["y"], interpret(graph, feeds)["y"], atol=1e-5)


@settings(max_examples=40)
@given(**STEPS, fixed=st.booleans())
def test_a_step_reads_no_more_experts_than_its_tokens_can_choose(experts, choices, tokens, shared, fixed):
    tokens = 1 if fixed else tokens
    graph, feeds, reads = mixture(experts, choices, tokens, shared, 1 if fixed else TOKENS)
    interpret(gathering := gather_experts(graph), feeds)
    assert sum(reads) == ROWS * min(experts, tokens * choices)
    assert_same(graph, gathering, feeds)


@settings(max_examples=30)
@given(**STEPS, apart=st.booleans())
def test_running_every_expert_gives_the_chosen_ones_results(experts, choices, tokens, shared, apart):
    graph, feeds, _ = mixture(experts, choices, tokens, shared, tokens)
    assert_same(graph, partial(run_all_experts, one_by_one=lambda weight: apart)(graph), feeds)
