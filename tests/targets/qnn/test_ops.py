"""Single ops on Qualcomm's emulator, against the interpreter. One graph holds them all, to compile only once."""

from functools import partial

import numpy as np
import pytest

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.passes.made_ops import Exp
from ggmlc.support.child import Child
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.base import Silent
from ggmlc.targets.onnx.builder import Models
from ggmlc.targets.qnn.building import build
from ggmlc.targets.qnn.hexagon import Hexagon
from ggmlc.targets.qnn.lowerings import OPSET, TABLE
from ggmlc.targets.qnn.socs import soc_named
from tests.helpers.tiny import seeded
from tests.targets.onnx.helpers import floats, hard_vectors, norm_of

SOC = soc_named("SM8650")
X, POSITIVE, HARD = floats("x", 1, 8, 64), floats("positive", 1, 8, 64), floats("hard", 1, 5, 576)
FEEDS = {
    "x": seeded("x").normal(0, 2, X.shape).astype(np.float16),
    "positive": seeded("positive").uniform(0.1, 9, X.shape).astype(np.float16),
    "hard": hard_vectors(HARD.width),
}
OPS = {
    **{op.__name__: op(X, POSITIVE) for op in (ops.Add, ops.Subtract, ops.Multiply, ops.Divide)},
    "SoftCap": ops.SoftCap(X, 2.0),
    **{op.__name__: op(X) for op in (ops.Gelu, ops.Silu, ops.Tanh, ops.Sigmoid, ops.Softmax, Exp, ops.Softplus)},
    "Clamp": ops.Clamp(X, -1.0, 0.5),
    "Softplus of small steps": ops.Softplus(ops.Subtract(ops.scaled(X, 0.25), ops.Scalar(4.0))),
    "Take": ops.Take(POSITIVE, ops.TopK(X, 3)),
    "Sum": ops.Sum(X, 1),
    "MatMul": ops.MatMul(X, POSITIVE, transposed=True),
    "Reshape": ops.Reshape(X, 1, (16, 32)),
    "Unsqueeze": ops.Unsqueeze(X, 1),
    "RmsNorm": norm_of(X),
    "RmsNorm of heads": norm_of(ops.Reshape(X, 2, (2, 32))),
    "RmsNorm of 20,000": norm_of(HARD),
}
GRAPH = Graph({f"output_{index}": op for index, op in enumerate(OPS.values())})


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops")
    graphs = {"ops": TABLE.legalize(GRAPH)}
    build(graphs, [Models.build(graphs, TABLE, OPSET)], SOC, False, folder, Silent())
    with Child("The emulator", partial(Hexagon, SOC, False), next_step="") as child:
        actual = child.call(Hexagon.run, folder / "ops.onnx", FEEDS)
    return {
        name: (actual[output], expected)
        for name, (output, expected) in zip(OPS, interpret(GRAPH, FEEDS).items(), strict=True)
    }


@pytest.mark.parametrize("name", OPS)
def test_an_op_gives_the_interpreters_result(results, name):
    actual, expected = results[name]
    assert actual.shape == expected.shape
    errors, norms = (np.linalg.norm(x, axis=-1) for x in (actual - expected, expected))
    assert (errors <= 3e-3 * norms).all(), errors / norms


def test_a_node_that_the_compiler_refuses_is_named_and_not_left_to_the_cpu(tmp_path):
    models = Models.build(graphs := {"ops": Graph({"y": ops.Tanh(X)})}, TABLE, OPSET)
    models.by_name["ops"].graph.node[0].op_type = "Sinh"
    with pytest.raises(GgmlcError, match=r"(?s)Qualcomm's compiler failed.*Sinh"):
        build(graphs, [models], SOC, False, tmp_path, Silent())
