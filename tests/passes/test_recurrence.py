"""The matrix form of recurrent layers, against their loops."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.ir.state import RecurrentState
from ggmlc.ir.types import TOKENS, Kind, TensorType
from ggmlc.passes.recurrence import advance_at_once

HEADS, SIZE = 4, 8


def layer(kind, tokens, taps=3):
    """A graph of one op, whose inputs have the names of its operands."""

    def floats(name, *shape):
        return ops.Input(name, TensorType((1, *shape)))

    def per_token(**shapes):
        return {name: floats(name, tokens, *shape) for name, shape in shapes.items()}

    heads, gate, groups = (HEADS, SIZE), (HEADS,), (2, SIZE)
    if kind is ops.DeltaRule:
        state = floats("state", HEADS, SIZE, SIZE)
        op = kind(state, **per_token(queries=heads, keys=heads, values=heads, log_decay=gate, rate=gate), epsilon=1e-6)
    elif kind is ops.SelectiveScan:
        state = floats("state", HEADS, 5, SIZE)
        op = kind(state, **per_token(queries=groups, keys=groups, values=(HEADS, 5), log_decay=gate))
    else:
        kernel = ops.Input("kernel", TensorType((SIZE, taps)))
        op = kind(floats("state", SIZE, taps), floats("x", SIZE, tokens), kernel, floats("real", tokens, 1))
    outputs, next_state = op.results()
    return Graph(
        {"y": outputs, "ids": ops.Input(IDS, TensorType((1, tokens), Kind.INT))}, (RecurrentState("", next_state),)
    )


def random_feeds(graph, tokens, seed):
    random = np.random.default_rng(seed)
    shapes = {name: [tokens if n is TOKENS else n for n in node.shape] for name, node in graph.inputs.items()}
    feeds = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    gates = {"log_decay": lambda x: -np.exp(2 * x), "rate": lambda x: 1 / (1 + np.exp(-x))}
    return feeds | {name: change(feeds[name]) for name, change in gates.items() if name in feeds}


def results(graph, feeds, **options):
    outputs = interpret(graph, feeds, **options)
    return outputs["y"], outputs[graph.states[0].output]


@settings(max_examples=40)
@given(st.sampled_from([ops.DeltaRule, ops.SelectiveScan]), st.integers(1, 20), st.booleans(), st.integers(0, 99))
def test_all_tokens_at_once_give_what_the_loop_gives(kind, tokens, fixed, seed):
    graph = layer(kind, tokens if fixed else TOKENS)
    feeds, at_once = random_feeds(graph, tokens, seed), advance_at_once(graph, longest=20)
    assert kind not in map(type, at_once.nodes)
    for actual, expected in zip(results(at_once, feeds), results(graph, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@settings(max_examples=40)
@given(st.integers(1, 6), st.integers(0, 6), st.integers(1, 5), st.booleans())
def test_a_convolution_skips_the_padding_before_its_tokens(count, padding, taps, fixed):
    graph = layer(ops.CausalConvolution, padding + count if fixed else TOKENS, taps)
    feeds = random_feeds(graph, padding + count, taps)
    feeds["real"] = (np.arange(padding + count) >= padding).astype(np.float32)[None, :, None]
    feeds["x"][..., :padding] = 0
    (actual, history), (expected, next_history) = results(advance_at_once(graph, 12), feeds), results(graph, feeds)
    np.testing.assert_allclose(actual[..., padding:], expected[..., padding:], atol=1e-5)
    assert np.array_equal(history, next_history)


@pytest.mark.parametrize("kind", [ops.DeltaRule, ops.SelectiveScan])
def test_a_long_step_of_like_keys_and_steep_decays_holds_in_float16(kind):
    graph = layer(kind, 128)
    feeds = random_feeds(graph, 128, 0)
    feeds["keys"] = 0.1 * feeds["keys"] + 1  # as a run of one token has
    feeds["log_decay"] = np.full_like(feeds["log_decay"], -0.002)
    feeds["log_decay"][:, :8, :2] = -900
    feeds = {name: x.astype(np.float16).astype(np.float32) for name, x in feeds.items()}
    rounded = results(advance_at_once(graph, 128), feeds, precision=np.float16)
    for actual, expected in zip(rounded, results(graph, feeds), strict=True):
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
