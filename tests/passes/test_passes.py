from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggmlc.artifact.manifest import Limits
from ggmlc.artifact.options import Options
from ggmlc.ir import ops
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.ir.types import IRError
from ggmlc.passes import decompose, run_passes
from ggmlc.passes.padding import skip_padding
from ggmlc.passes.static import tabulate_positions
from ggmlc.passes.weights import split_offsets
from ggmlc.targets import export_target
from tests.helpers import cases
from tests.helpers.graphs import after, interpreted, program_of, traced


def test_the_verifier_names_the_pass_that_broke_the_graph(case_file):
    def lose_state(graph):
        return replace(graph, states=(replace(graph.states[0], suffix=".lost"),))

    with pytest.raises(IRError, match=r"after the pass lose_state: the state past_key_values\.lost"):
        after(traced(case_file("llama")), split_offsets, lose_state)


def decomposed(graph):
    rules = {ops.Rotary: decompose.rotary, ops.Attention: decompose.attention, ops.Append: decompose.append}
    rules |= {ops.Silu: decompose.silu, ops.Gelu: decompose.gelu, ops.SoftCap: decompose.soft_cap}
    return graph.rewritten(lambda node: rules.get(type(node), lambda same: same)(node))


@pytest.mark.parametrize(
    ("name", "apply"),
    [
        ("mixed", split_offsets),
        ("Q2_K", split_offsets),
        ("experts-Q4_K", split_offsets),
        ("mistral3", partial(tabulate_positions, length=24)),
        ("gemma2", decomposed),
        ("rope-partial", decomposed),
        ("llama-tied-odd-heads", decomposed),
    ],
)
def test_a_pass_changes_the_graph_and_not_its_logits(case_file, name, apply):
    graph = traced(case_file(name))
    changed = after(graph, apply)
    assert len(changed.nodes) > len(graph.nodes)
    assert cases.relative_error(interpreted(changed), interpreted(graph)) < 1e-4


def test_static_graphs_have_no_open_length_and_share_their_weights(case_file):
    prefill, decode = run_passes(
        program_of(traced(case_file("gemma3"))),
        export_target("openvino", static=True).passes(Options(), Limits(32, 32, 8)),
    ).graphs.values()
    assert all(isinstance(length, int) for node in prefill.nodes + decode.nodes for length in node.shape)
    assert {node.x.rank for node in prefill.nodes if isinstance(node, ops.Linear)} == {3}
    assert prefill.weights == decode.weights


def test_a_pass_may_not_change_the_results(case_file):
    def narrow(graph):
        return replace(graph, results={"logits": ops.Slice(graph.result, 0, 8)})

    with pytest.raises(IRError, match="after the pass narrow: the results changed"):
        after(traced(case_file("llama")), narrow)


@settings(max_examples=15)
@given(first=st.integers(1, 8), padding=st.integers(0, 6))
def test_recurrent_layers_skip_padding_in_the_middle_of_a_text(case_file, first, padding):
    graph, ids = after(traced(case_file("qwen35")), skip_padding), np.array([cases.TOKENS[:12]])
    start = interpret(graph, first_feeds(graph, ids[:, :first]))
    feeds = {
        "input_ids": np.pad(ids[:, first:], [(0, 0), (padding, 0)]),
        "position_ids": np.pad(np.arange(first, 12), (padding, 0))[None],
        "attention_mask": np.r_[[1] * first, [0] * padding, [1] * (12 - first)].astype(int)[None],
    }
    rest = interpret(graph, feeds | {state.input: start[state.output] for state in graph.states})
    assert cases.relative_error(rest["logits"][0, padding:], cases.recorded("qwen35")[first:12]) < cases.TOLERANCE
