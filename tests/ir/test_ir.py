from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.ir.ops.attention import causal_mask
from ggmlc.ir.printing import to_dot, to_text
from ggmlc.ir.types import BATCH, PAST, TOKENS, IRError, TensorType, bind
from ggmlc.passes import decompose, run_passes
from ggmlc.passes.static import static_graphs, tabulate_positions
from ggmlc.passes.weights import split_offsets
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.targets.table import Condition, OpTable
from tests.helpers import cases
from tests.helpers.graphs import interpreted, traced

X = ops.Input("x", TensorType((BATCH, TOKENS, 8)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.Add(X, ops.Slice(X, 0, 3)),
        lambda: ops.Reshape(X, 2, (3, -1)),
        lambda: ops.Reshape(X, 0, (-1, 8)),
        lambda: ops.Transpose(X, (0, 1, 1)),
        lambda: ops.RmsNorm(X, ops.Scalar(1.0), 1e-5),
        lambda: ops.MatMul(X, X),
        lambda: ops.Sqrt(ops.TopK(X, 2)),
    ],
)
def test_an_ill_shaped_op_cannot_be_made(make):
    with pytest.raises(IRError, match=r"^\w+\(.*\[batch, tokens, \d\]"):
        make()


@pytest.mark.parametrize("name", cases.ARCHITECTURES)
def test_shape_rules_agree_with_numpy(case_file, name):
    graph, seen = traced(case_file(name)), []
    lengths = {BATCH: 2, TOKENS: 3, PAST: 0}
    observe = lambda node, result: seen.append(result.shape == bind(node.shape, lengths))  # noqa: E731
    interpret(graph, first_feeds(graph, np.arange(6).reshape(2, 3)), observe=observe)
    assert seen == [True] * len(graph.nodes)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35"])
def test_the_cache_continues_a_text(case_file, name):
    graph, ids = traced(case_file(name)), np.array([cases.TOKENS])
    first = interpret(graph, first_feeds(graph, ids[:, :9]))
    feeds = {"input_ids": ids[:, 9:], "attention_mask": np.ones_like(ids), "position_ids": np.arange(9, 24)[None]}
    rest = interpret(graph, feeds | {past: first[following] for past, following in graph.carried.items()})
    assert cases.relative_error(rest["logits"][0], cases.recorded(name)[9:]) < cases.TOLERANCE


def test_unused_inputs_are_pruned(case_file):
    assert "position_ids" in traced(case_file("granite")).inputs
    assert "position_ids" not in traced(case_file("granite-no-rope")).inputs


def test_masks_and_tables_are_shared_by_the_layers(case_file):
    kinds = [type(node) for node in traced(case_file("gemma3")).nodes]
    assert (kinds.count(ops.Attention), kinds.count(ops.CausalMask), kinds.count(ops.RotaryTable)) == (6, 2, 4)


def test_the_verifier_names_the_pass_that_broke_the_graph(case_file):
    def lose_state(graph):
        return replace(graph, outputs={"logits": graph.outputs["logits"]})

    with pytest.raises(IRError, match=r"after the pass lose_state: the state past_key_values\.0\.key"):
        run_passes(traced(case_file("llama")), split_offsets, lose_state)


def decomposed(graph):
    rules = {ops.Rotary: decompose.rotary, ops.Attention: decompose.attention, ops.Append: decompose.append}
    rules |= {ops.Silu: decompose.silu, ops.Gelu: decompose.gelu}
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
    changed = run_passes(graph, apply)
    assert len(changed.nodes) > len(graph.nodes)
    assert cases.relative_error(interpreted(changed), interpreted(graph)) < 1e-4


def test_static_graphs_have_no_open_length_and_share_their_weights(case_file):
    prefill, decode = static_graphs(traced(case_file("gemma3")), context=32, chunk=8).values()
    assert all(isinstance(length, int) for node in prefill.nodes + decode.nodes for length in node.shape)
    assert {node.x.rank for node in prefill.nodes if isinstance(node, ops.Linear)} == {3}
    assert prefill.weights == decode.weights


@given(st.lists(st.booleans(), max_size=12), st.integers(1, 4), st.integers(1, 6))
def test_empty_slots_do_not_count_towards_the_window(past, tokens, window):
    present = np.array([*past, *[True] * tokens])
    padded, packed = (causal_mask(slots[None], tokens, window)[0, 0] for slots in (present, present[present]))
    np.testing.assert_array_equal(padded[:, present], packed)
    assert (padded[:, ~present] == ops.MASKED).all()


def test_a_table_names_each_node_that_it_cannot_lower_and_why():
    table = OpTable("toy")
    table.native(ops.Input, "In")(print)
    table.native(ops.Sum, "Sum", Condition("the last axis", lambda op: op.axis == 2))(print)
    table.decomposed(ops.Silu, "Sigmoid", decompose.silu)
    table.native(ops.Multiply, "Mul")(print)
    with pytest.raises(
        UnsupportedModelError, match=r"Sigmoid \(%1\), as it has no lowering; Sum \(%3\), as it needs the last"
    ):
        table.legalize(Graph({"y": ops.Sum(ops.Silu(X), 1)}))


def test_the_printed_forms_show_every_node_and_keep_names_as_text(case_file):
    graph = traced(case_file("llama"))
    assert "float[batch, tokens, 96] = Linear(%" in to_text(graph)
    assert len(to_text(graph).splitlines()) == len(graph.nodes) + len(graph.outputs)
    assert to_dot(graph).count("[label=") == len(graph.nodes) + len(graph.outputs)
    assert r'label="a\"]; b\\\n' in to_dot(Graph({"y": replace(X, name='a"]; b\\')}))
