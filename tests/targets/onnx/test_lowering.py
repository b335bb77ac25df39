"""The standard graph in true float16. ONNX Runtime's CPU computes most ops in float32, which would hide an overflow."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import ggmlc
from ggmlc.formats.onnx import external_tensors
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.targets.onnx.builder import Models
from ggmlc.targets.onnx.lowerings import OPSET, standard_table
from ggmlc.targets.onnx.session import Float16Session
from ggmlc.targets.onnx.storage import Rounded
from ggmlc.weights.loss import relative_error
from ggmlc.weights.views import Dense
from tests.helpers.cases import TOKENS
from tests.helpers.tiny import seeded
from tests.targets.onnx.helpers import excess_error, floats, hard_vectors, norm_of

TABLE = standard_table("ONNX")


def in_half_and_exact(op, x):
    graph = Graph({"y": op})
    models = Models.build({"op": TABLE.legalize(graph)}, TABLE, OPSET)
    for tensor in external_tensors(models.by_name["op"]):
        weight, part = models.planes[tensor.name]
        tensor.raw_data, tensor.data_location = weight.read(0, weight.rows).parts[part].tobytes(), tensor.DEFAULT
    with np.errstate(all="ignore"):
        (actual,) = ReferenceEvaluator(models.by_name["op"]).run(None, {"x": x})
    assert actual.dtype == np.float16
    return actual, interpret(graph, {"x": x})["y"]


@pytest.mark.parametrize("epsilon", [1e-5, 1e-10, 0.0])
@pytest.mark.parametrize("width", [64, 8192])
def test_the_norm_holds_for_activations_of_20_000(width, epsilon):
    x = hard_vectors(width)[:, : None if epsilon else -1]
    np.testing.assert_allclose(*in_half_and_exact(norm_of(floats("x", *x.shape), epsilon), x), rtol=4e-3, atol=1e-4)


@pytest.mark.parametrize("make", [ops.Gelu, ops.Silu, ops.Tanh, ops.Softmax, lambda x: ops.Clamp(x, -1.0, 0.5)])
def test_functions_hold_in_float16(make):
    x = np.r_[np.linspace(-8, 8, 31), -20_000].astype(np.float16)[None]
    np.testing.assert_allclose(*in_half_and_exact(make(floats("x", *x.shape)), x), rtol=3e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_a_whole_model_holds_in_float16(case_file, tmp_path, name):
    artifact = ggmlc.export_ir(case_file(name), tmp_path / "out", format="onnx", context=32)
    evaluator = ReferenceEvaluator(onnx.load(artifact.path / "model.onnx"))

    def execute(graph, feeds):
        with np.errstate(all="ignore"):
            return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))

    assert excess_error(Float16Session(artifact, execute, tolerance=0).feed(TOKENS), name, case_file(name)) < 2


def test_a_scalar_beyond_float16_is_refused():
    with pytest.raises(UnsupportedModelError, match=r"Scalar .* needs a value within float16"):
        TABLE.legalize(Graph({"y": ops.Multiply(floats("x", 4), ops.Scalar(1e5))}))


@given(st.integers(1, 40), st.integers(1, 40), st.floats(1e-6, 1e3))
def test_the_rounding_error_is_measured(rows, columns, deviation):
    exact = seeded("weights").normal(0, deviation, (rows, columns)).astype(np.float32)
    rounded = Rounded(Dense("weight", rows, columns, lambda start, stop: exact[start:stop]))
    stored = np.concatenate([rounded.floats(row, row + 1) for row in range(rows)])
    assert np.array_equal(stored, exact.astype(np.float16))
    assert relative_error([rounded]) == pytest.approx(np.linalg.norm(stored - exact) / np.linalg.norm(exact), rel=1e-3)


def test_a_weight_beyond_float16_is_refused():
    with pytest.raises(UnsupportedModelError, match="'huge' has values beyond f16"):
        Rounded(Dense("huge", 1, 2, lambda *_: np.float32([[1, 1e30]]))).read(0, 1)
