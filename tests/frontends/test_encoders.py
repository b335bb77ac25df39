"""Models that embed or rank: the traced graph against llama.cpp's results, and what is refused."""

from dataclasses import replace

import numpy as np
import pytest

import ggmlc
from ggmlc.driver.verify.pooled_reference import pooled_reading
from ggmlc.frontends.models.architectures import ENCODERS
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, PRESENT, Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.ir.types import TensorType
from ggmlc.passes import decompose
from ggmlc.passes.equalize import equalize_columns
from ggmlc.passes.float16 import is_pre_norm, shrink_stream
from ggmlc.passes.rotate import rotate_stream, rotate_values
from ggmlc.support.errors import GgmlcError
from tests.helpers import cases, encoders
from tests.helpers.encoders import CASES, SEQUENCES
from tests.helpers.graphs import after, traced
from tests.helpers.tiny import Tensor


def error_of(name, graph):
    return encoders.error(name, pooled_reading(graph, SEQUENCES).results)


def test_every_encoder_has_a_case():
    assert {model.architecture for model in encoders.EMBEDDERS.values()} >= set(ENCODERS)


@pytest.mark.parametrize("name", CASES)
def test_the_interpreter_gives_llama_cpps_results(case_file, name):
    assert error_of(name, traced(case_file(name))) < cases.TOLERANCE


@pytest.mark.parametrize("name", CASES)
def test_dropping_any_key_or_tensor_shows(tmp_path, name):
    def shows(feature):
        model = CASES[name]
        dropped = model.with_keys({feature: None}) if feature in model.keys else model.with_tensors({feature: None})
        try:
            graph = traced(dropped.write(tmp_path / "dropped.gguf"))
        except GgmlcError:
            return True
        return graph.states or graph.result.width not in (1, 64) or error_of(name, graph) > 10 * cases.TOLERANCE

    assert [feature for feature in CASES[name].features if not shows(feature)] == []


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", encoders.MAIN_CASES)
def test_padding_on_either_side_changes_nothing(case_file, name, side):
    ids, present = np.full((2, len(SEQUENCES), 30), 5)
    for row, tokens in enumerate(SEQUENCES):
        present[row] = np.arange(30)[:: -1 if side == "left" else 1] < len(tokens)
        ids[row, present[row] > 0] = tokens
    (results,) = interpret(traced(case_file(name)), {IDS: ids, PRESENT: present}).values()
    assert encoders.error(name, results.reshape(len(ids), -1)) < cases.TOLERANCE


@pytest.mark.parametrize("name", encoders.MAIN_CASES)
def test_the_passes_for_lossy_weights_and_float16_change_nothing(case_file, name):
    graph = after(traced(case_file(name)), rotate_stream, rotate_values, equalize_columns)
    assert error_of(name, shrink_stream(graph, 8) if is_pre_norm(graph) else graph) < cases.TOLERANCE


def test_the_exact_gelu_and_its_decomposition_are_not_the_approximation():
    x, feeds = ops.Input("x", TensorType((4001,))), {"x": np.linspace(-20, 20, 4001, dtype=np.float32)}
    forms = {"exact": ops.ExactGelu(x), "decomposed": decompose.exact_gelu(ops.ExactGelu(x)), "tanh": ops.Gelu(x)}
    exact, decomposed, tanh = interpret(Graph(forms), feeds).values()
    assert exact[2100] == pytest.approx(0.8413447)  # at 1
    assert abs(decomposed - exact).max() < 3e-5 < 4e-4 < abs(tanh - exact).max()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (CASES["bert"].with_keys({"pooling_type": None}), "how to pool"),
        (CASES["bert"].with_keys({"pooling_type": 9}), "pooling_type"),
        (CASES["bert"].with_keys({"pooling_type": encoders.RANK}), "no classifier"),
        (CASES["bert-ranker"].with_tensors({"cls.output.weight": Tensor((3, 64))}), "classifier with 3 labels"),
        (CASES["modern-bert"].with_keys({"hidden_activation": "relu"}), "'relu' is not supported"),
        (CASES["modern-bert"].with_keys({"decision.block_count": 1}), "decision head"),
        (CASES["qwen3-ranker"].with_general({"tokenizer.chat_template.rerank": "{document}"}), "template"),
        (cases.RECURRENT["qwen35"].with_keys({"pooling_type": encoders.LAST}), "recurrent"),
        (cases.DENSE["gemma3"].with_keys({"pooling_type": 1, "attention.causal": False}), "sliding windows"),
        (replace(CASES["bert"], architecture="nomic-bert-moe"), "nearest that are: nomic-bert"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_cause(tmp_path, model, cause):
    with pytest.raises(GgmlcError, match=cause):
        ggmlc.compile(model.write(tmp_path / "model.gguf"), "cpu", tmp_path / "out")


@pytest.mark.slow
def test_the_recording_is_what_llama_cpp_gives():
    from tests.helpers import llama

    for name in CASES:
        np.testing.assert_allclose(llama.case_pooled(name), encoders.recorded(name), atol=2e-3, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.DENSE | cases.MIXTURES | cases.OTHERS)
def test_a_decoder_with_a_pooling_type_embeds_as_in_llama_cpp(tmp_path, name):
    from tests.helpers import llama

    path = cases.EVERY_CASE[name].with_keys({"pooling_type": encoders.LAST}).write(tmp_path / "model.gguf")
    try:
        graph = traced(path)
    except GgmlcError as error:
        assert "recurrent" in str(error)
        return
    results = pooled_reading(graph, SEQUENCES).results
    assert cases.relative_error(results, llama.pooled(path, SEQUENCES)) < cases.TOLERANCE
