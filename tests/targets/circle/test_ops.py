"""Single ops in onert: the weights that it sees, and the lowerings that no dense model reaches."""

from functools import partial

import gguf
import numpy as np
import pytest

from ggmlc.artifact.options import Options
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.ir.types import Kind, TensorType
from ggmlc.passes.layout import apply_layouts, choose_layouts
from ggmlc.support.child import Child
from ggmlc.targets.circle.onert import OnertModel
from ggmlc.targets.circle.target import CircleTarget, lay_out
from ggmlc.weights.formats import FORMATS
from ggmlc.weights.weight import StoredWeight
from tests.helpers.graphs import after, program_of
from tests.helpers.tiny import NewType, Tensor, Type, seeded
from tests.targets.circle.helpers import needs_onert

pytestmark = needs_onert
ROWS, COLUMNS = 24, 256


def run_file(_, path, feeds):
    return OnertModel(path).run("only", feeds)


@pytest.fixture(scope="module")
def child():
    with Child("onert", dict, next_step="") as child:
        yield child


@pytest.fixture
def run(child, tmp_path):
    def run(outputs, feeds):
        graph = Graph(outputs)
        graph = apply_layouts(
            graph, choose_layouts(program_of(graph), partial(CircleTarget().layouts, options=Options()))
        )
        lay_out({"only": after(graph, *CircleTarget.weight_passes, CircleTarget.table.legalize)}).write(
            tmp_path / "model.circle"
        )
        return child.call(run_file, tmp_path / "model.circle", feeds)

    return run


@pytest.mark.parametrize("number", sorted(FORMATS.keys() - set(NewType)), ids=lambda number: FORMATS[number].name)
def test_onert_sees_the_files_own_weights(run, number):
    blocks = Tensor((ROWS, COLUMNS), kind=Type(number)).data("weight")
    expected = gguf.dequantize(blocks, Type(number))
    raw = blocks.view(np.uint8)
    weight = StoredWeight("weight", ROWS, COLUMNS, FORMATS[number], lambda start, stop: raw[start:stop].copy())
    ids, x = ops.Input("ids", TensorType((1, ROWS), Kind.INT)), ops.Input("x", TensorType((1, COLUMNS, COLUMNS)))
    feeds = {"ids": np.arange(ROWS)[None, ::-1], "x": 127 * np.eye(COLUMNS)[None]}  # which Q8_0 holds exactly
    results = run({"y": ops.Linear(x, weight), "rows": ops.Embedding(ids, weight)}, feeds)

    assert np.array_equal(results["rows"][0, ::-1], weight.floats(0, ROWS))
    for seen in (results["rows"][0, ::-1], results["y"][0].T / 127):
        assert abs(seen - expected).max() < 2e-3 * abs(expected).max() * (2 if weight.form.group == 16 else 1)


@pytest.mark.parametrize(
    "make",
    [
        partial(ops.SoftCap, cap=2.0),
        ops.Gelu,
        lambda x: ops.Subtract(ops.Scalar(2.0), x),
        lambda x: ops.Multiply(x, ops.Unsqueeze(ops.Sum(x, 2), 2)),
        partial(ops.Clamp, low=1.0, high=2.0),
    ],
)
def test_arithmetic_matches_the_interpreter(run, make):
    outputs = {"y": make(ops.Input("x", TensorType((1, 3, 40))))}
    feeds = {"x": seeded("x").uniform(0.1, 4, (1, 3, 40)).astype(np.float32)}
    assert np.allclose(run(outputs, feeds)["y"], interpret(Graph(outputs), feeds)["y"], rtol=1e-5, atol=1e-6)
