"""Rotation and scaling change the weights, and leave the logits as they are."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ggmlc.ir import ops
from ggmlc.passes.equalize import equalize_columns
from ggmlc.passes.requantize import requantize
from ggmlc.passes.rotate import rotate_stream, rotate_values
from ggmlc.weights.form import Element
from ggmlc.weights.rotation import Rotation
from tests.helpers import cases
from tests.helpers.graphs import after, interpreted, traced
from tests.helpers.tiny import seeded

NAMES = [*cases.ARCHITECTURES, *cases.ADAPTERS, "llama-tied-odd-heads", "llama-biases", "llama-output-scales"]
# A norm follows their blocks, or reads the stream less its mean.
STREAM_STAYS = {"gemma2", "gemma3", "gemma4", "gemma4-moe", "olmo2", "muse-glimmer", "lfm3"}
STREAM_STAYS |= {"gpt2", "nemotron", "stablelm"}
# They norm their values, gate each element of attention's output, or have no projection to values.
VALUES_STAY = {"gemma4", "gemma4-moe", "qwen35", "qwen35-equal-heads", "muse-glimmer", "deepseek2-dense", "mamba2"}


@pytest.mark.parametrize("name", NAMES)
def test_the_logits_stay_llama_cpps(case_file, case_lora, name):
    graph = traced(case_file(name), case_lora(name))
    before, unchanged = interpreted(graph), set()
    for apply in (rotate_stream, rotate_values, equalize_columns):
        changed = after(graph, apply)
        is_rounded = any(weight.form.code is Element.F16 for weight in set(changed.weights) - set(graph.weights))
        assert cases.relative_error(interpreted(changed), before) < (2**-10 if is_rounded else 1e-4)
        unchanged |= {apply} if changed.weights == graph.weights else set()
    assert (rotate_stream in unchanged, rotate_values in unchanged) == (name in STREAM_STAYS, name in VALUES_STAY)
    assert equalize_columns not in unchanged
    together = interpreted(after(graph, rotate_stream, rotate_values, equalize_columns))
    assert cases.relative_error(together, cases.recorded(name)) < cases.TOLERANCE


def test_a_tied_table_stays_tied(case_file):
    graph = after(traced(case_file("llama-tied-odd-heads")), rotate_stream, rotate_values, equalize_columns)
    (table,) = (node.weight for node in graph.nodes if isinstance(node, ops.Embedding))
    assert graph.result.weight is table


@given(st.integers(1, 130), st.integers(1, 3))
def test_a_rotation_is_orthogonal_and_the_same_from_either_side(size, runs):
    rotation, x = Rotation(size), seeded("x").standard_normal((5, runs * size)).astype(np.float32)
    turned = rotation.of_rows(x)
    np.testing.assert_allclose(turned @ turned.T, x @ x.T, atol=1e-3)
    np.testing.assert_allclose(rotation.of_columns(x.T.copy()), turned.T, atol=1e-5)


def test_rotation_spreads_a_huge_element():
    assert abs(Rotation(576).of_rows(np.eye(576, dtype=np.float32))).max() < 0.5


def test_scaling_lessens_the_error_where_columns_differ(tmp_path):
    """Gemma's gains are uneven, and its columns make up for them."""
    model, sizes = cases.gemma2(), np.exp(seeded("sizes").normal(0, 0.8, 64))
    uneven = {}
    for name, tensor in model.tensors.items():
        if name.endswith(("attn_norm.weight", "ffn_norm.weight")) and "post" not in name:
            uneven[name] = replace(tensor, values=tensor.data(name) / sizes)
        elif any(part in name for part in ("attn_q.", "attn_k.", "attn_v.", "ffn_gate", "ffn_up")):
            uneven[name] = replace(tensor, values=tensor.data(name) * sizes)
    graph = traced(model.with_tensors(uneven).write(tmp_path / "model.gguf"))

    def error(rounded):
        return np.linalg.norm(interpreted(requantize(rounded, Element.I4, {})) - interpreted(graph))

    assert error(equalize_columns(graph)) < 0.7 * error(graph)
