from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.ir.node import MultiOp, Result
from ggmlc.ir.ops.attention import causal_mask
from ggmlc.ir.printing import node_names, to_dot, to_text
from ggmlc.ir.types import BATCH, PAST, TOKENS, IRError, TensorType, bind
from tests.helpers import cases
from tests.helpers.graphs import traced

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
        lambda: ops.Concat((X, X, ops.Slice(X, 0, 3)), 1),
        lambda: Result(X, 0),
        lambda: ops.Tanh(ops.TopK(X, 2)),
    ],
)
def test_an_ill_shaped_op_cannot_be_made(make):
    with pytest.raises(IRError, match=r"^\w+\(.*\[batch, tokens, \d\]"):
        make()


@pytest.mark.parametrize("name", cases.ARCHITECTURES)
def test_shape_rules_agree_with_numpy(case_file, name):
    graph, seen = traced(case_file(name)), []
    lengths = {BATCH: 2, TOKENS: 3, PAST: 0}

    def observe(node, result):
        results, types = (result, node.type.parts) if isinstance(node, MultiOp) else ([result], [node.type])
        seen.append([each.shape for each in results] == [bind(each.shape, lengths) for each in types])

    interpret(graph, first_feeds(graph, np.arange(6).reshape(2, 3)), observe=observe)
    assert seen == [True] * len(graph.nodes)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35"])
def test_the_cache_continues_a_text(case_file, name):
    graph, ids = traced(case_file(name)), np.array([cases.TOKENS])
    first = interpret(graph, first_feeds(graph, ids[:, :9]))
    feeds = {"input_ids": ids[:, 9:], "attention_mask": np.ones_like(ids), "position_ids": np.arange(9, 24)[None]}
    rest = interpret(graph, feeds | {state.input: first[state.output] for state in graph.states})
    assert cases.relative_error(rest["logits"][0], cases.recorded(name)[9:]) < cases.TOLERANCE


def test_unused_inputs_are_pruned(case_file):
    assert "position_ids" in traced(case_file("granite")).inputs
    assert "position_ids" not in traced(case_file("granite-no-rope")).inputs


def test_masks_and_tables_are_shared_by_the_layers(case_file):
    kinds = [type(node) for node in traced(case_file("gemma3")).nodes]
    assert (kinds.count(ops.Attention), kinds.count(ops.CausalMask), kinds.count(ops.RotaryTable)) == (6, 2, 4)


@given(st.lists(st.booleans(), max_size=12), st.integers(1, 4), st.integers(1, 6))
def test_empty_slots_do_not_count_towards_the_window(past, tokens, window):
    present = np.array([*past, *[True] * tokens])
    padded, packed = (causal_mask(slots[None], tokens, window)[0, 0] for slots in (present, present[present]))
    np.testing.assert_array_equal(padded[:, present], packed)
    assert (padded[:, ~present] == ops.MASKED).all()


def test_the_printed_forms_show_every_node_and_keep_names_as_text(case_file):
    graph = traced(case_file("llama"))
    assert "float[batch, tokens, 96] = Linear(%" in to_text(graph)
    assert len(to_text(graph).splitlines()) == len(graph.nodes) + len(graph.outputs)
    assert to_dot(graph, "model").count("[label=") == len(graph.nodes) + len(graph.outputs)
    assert r'label="%a\"]; b\\\n' in to_dot(Graph({"y": replace(X, name='a"]; b\\')}), "model")


def test_values_are_named_by_their_layer(case_file):
    graph = traced(case_file("llama"))
    names = node_names(graph)
    assert len(set(names.values())) == len(graph.nodes)
    assert [names[node] for node in (*graph.layers, graph.result)] == ["%layer0", "%layer1", "%final.linear0"]
    assert [names[node] for node in graph.nodes if isinstance(node, ops.Attention)] == [
        "%layer0.attention0",
        "%layer1.attention0",
    ]
