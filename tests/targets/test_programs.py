"""A target compiles any program: here two graphs with no state, no layers and no logits."""

import numpy as np
import pytest

from ggmlc.artifact.manifest import Limits
from ggmlc.artifact.options import Options
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.ir.program import MAIN, Program, Task
from ggmlc.ir.types import BATCH, TOKENS, TensorType
from ggmlc.passes import run_passes
from ggmlc.support.child import Child
from ggmlc.support.openvino_library import ov
from ggmlc.targets import export_target, get_target
from ggmlc.targets.base import Job, Silent
from ggmlc.targets.openvino.session import PRECISE_CPU
from ggmlc.weights.views import Dense
from tests.helpers.extras import skip_without
from tests.helpers.tiny import seeded
from tests.targets.circle.helpers import needs_onert

MATRIX = seeded("matrix").normal(0, 0.3, (8, 8)).astype(np.float32)
PRODUCT = ops.Linear(ops.Input("x", TensorType((BATCH, TOKENS, 8))), Dense("shared", 8, 8, lambda a, b: MATRIX[a:b]))
GRAPHS = {MAIN: Graph({"vectors": ops.Tanh(PRODUCT)}), "tower": Graph({"features": ops.Silu(PRODUCT)})}
X = seeded("x").normal(0, 1, (1, 4, 8)).astype(np.float32)


def in_openvino(folder, name):
    model = ov.Core().read_model(folder / f"openvino_{name}.xml", folder / "openvino_model.bin")
    return ov.Core().compile_model(model, "CPU", PRECISE_CPU)(X)[0]


def in_onnx_runtime(folder, name):
    from ggmlc.targets.onnx.library import ort

    return ort.InferenceSession(folder / f"{name}.onnx").run(None, {"x": X.astype(np.float16)})[0]


def run_circle(_, path, name):
    from ggmlc.targets.circle.onert import OnertModel

    return next(iter(OnertModel(path).run(name, {"x": X}).values()))


def in_onert(folder, name):
    with Child("onert", dict, next_step="") as child:
        return child.call(run_circle, folder / "model.circle", name)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("cpu", in_openvino),
        ("npu", in_openvino),
        ("static", in_openvino),
        ("onnx", in_onnx_runtime),
        pytest.param("circle", in_onert, marks=needs_onert),
    ],
)
def test_each_graph_gives_the_interpreters_result(tmp_path, name, run):
    skip_without("ascend" if name == "onnx" else name)
    target = export_target("openvino", static=True) if name == "static" else get_target(name)
    program, options, limits = Program(Task.GENERATE, GRAPHS), Options(), Limits(64, 64, 4)
    target.plan(Job(options, limits, program, run_passes(program, target.passes(options, limits)))).write(
        tmp_path, Silent()
    )
    for graph_name, graph in GRAPHS.items():
        (expected,) = interpret(graph, {"x": X}).values()
        np.testing.assert_allclose(run(tmp_path, graph_name), expected, atol=5e-3)
