import pytest

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.types import BATCH, TOKENS, TensorType
from ggmlc.passes import decompose
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.targets.table import Condition, OpTable

X = ops.Input("x", TensorType((BATCH, TOKENS, 8)))


def test_a_table_names_each_node_that_it_cannot_lower_and_why():
    table = OpTable("toy")
    table.native(ops.Input, "In")(print)
    table.native(ops.Sum, "Sum", Condition("the last axis", lambda op: op.axis == 2))(print)
    table.decomposed(ops.Silu, "Sigmoid", decompose.silu)
    table.native(ops.Multiply, "Mul")(print)
    with pytest.raises(
        UnsupportedModelError,
        match=r"Sigmoid \(%sigmoid0\), because it has no lowering; Sum \(%sum0\), because it needs the last",
    ):
        table.legalize(Graph({"y": ops.Sum(ops.Silu(X), 1)}))
