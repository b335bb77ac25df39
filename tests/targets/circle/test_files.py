"""What is written and what is refused. Samsung's bindings read the files; none of this needs onert."""

import gguf
import numpy as np
import pytest
from circle_schema.v0_10 import circle

import ggmlc
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.types import Kind, TensorType
from ggmlc.support.errors import DamagedModelError, GgmlcError, UnsupportedModelError
from ggmlc.targets.circle import target
from ggmlc.targets.circle.lowerings import TABLE
from tests.helpers.cases import TYPES
from tests.helpers.graphs import traced
from tests.helpers.tiny import decoder

Types, Operators = circle.TensorType.TensorType, circle.BuiltinOperator.BuiltinOperator


def read(artifact):
    return circle.Model.ModelT.InitFromPackedBuf((artifact.path / "model.circle").read_bytes())


def tensors_of(path, mode="r"):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, mode).tensors}


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_blocks_are_carried_byte_for_byte_and_stored_once(compiled, case_file, kind):
    model, source = read(compiled(kind)), tensors_of(case_file(kind))
    assert [signature.signatureKey for signature in model.signatureDefs] == [b"prefill", b"decode"]
    prefill, decode = (
        {t.name.decode(): t.buffer for t in graph.tensors if t.type == getattr(Types, f"GGML_{kind}")}
        for graph in model.subgraphs
    )
    assert prefill == decode
    assert len(prefill) == 8
    for name, buffer in prefill.items():
        original = source[name.removesuffix(".halves")]
        stored = model.buffers[buffer].data.reshape(original.shape)
        in_order = list if name in source else sorted  # queries and keys have their rows reordered
        assert in_order(map(bytes, stored)) == in_order(map(bytes, original))
        assert sum(np.array_equal(other.data, stored.ravel()) for other in model.buffers) == 1


def test_the_lookup_is_a_gather_straight_on_the_blocks(compiled):
    model = read(compiled("Q4_0"))
    graph = model.subgraphs[0]
    lookup = next(op for op in graph.operators if graph.tensors[op.inputs[0]].name == b"token_embd.weight")
    table, ids = (graph.tensors[index] for index in lookup.inputs)
    assert model.operatorCodes[lookup.opcodeIndex].builtinCode == Operators.GATHER
    assert (table.type, len(table.shape), ids.type, lookup.builtinOptions.axis) == (Types.GGML_Q4_0, 2, Types.INT32, 0)


@pytest.mark.parametrize(("shape", "fits"), [((2, 2, 2), True), ((1, 2, 2, 2), True), ((2, 2, 2, 2), False)])
def test_the_lookup_holds_to_the_runtimes_ranks(case_file, shape, fits):
    table = next(node.weight for node in traced(case_file("Q4_0")).nodes if isinstance(node, ops.Embedding))
    graph = Graph({"y": ops.Embedding(ops.Input("ids", TensorType(shape, Kind.INT)), table)})
    if fits:
        TABLE.legalize(graph)
    else:
        with pytest.raises(UnsupportedModelError, match=r"Embedding \(%embedding0\).*leading 1"):
            TABLE.legalize(graph)


def test_each_expert_is_stored_once_and_multiplied_only_in_a_branch(compiled):
    model = circle.Model.Model.GetRootAs((compiled("mixtral").path / "model.circle").read_bytes())
    buffers = {}
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
            if b"_exps" in tensor.Name():
                assert subgraph.Name() == b"branch"
                buffers.setdefault(tensor.Name(), []).append(tensor.Buffer())
    assert len(buffers) == 2 * 3 * 4  # layers, projections, experts
    assert all(prefill == decode for prefill, decode in buffers.values())


def test_scores_beyond_the_runtimes_offsets_are_refused(tmp_path):
    path = decoder("llama", heads=8).write(tmp_path / "model.gguf")
    with pytest.raises(GgmlcError, match="smaller --context or --prefill-chunk"):
        ggmlc.compile(path, "circle", tmp_path / "out", context=4096, prefill_chunk=4096)


def test_a_layer_too_large_for_a_file_is_refused_by_name(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(target, "WEIGHT_LIMIT", 100_000)
    with pytest.raises(UnsupportedModelError, match=r"blk\.0\..*--weights"):
        compiled("Q4_0")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "at", "scale", "error"),
    [
        ("Q4_0", 18, b"\x00\x7e", DamagedModelError),
        ("Q8_0", 34, b"\x00\x7c", DamagedModelError),
        ("Q6_K", 208, b"\x00\x7e", DamagedModelError),
        ("MXFP4", 17, b"\xc0", UnsupportedModelError),  # finite, but beyond float16
    ],
)
def test_a_bad_scale_is_refused_by_its_tensors_name(tmp_path, kind, at, scale, error):
    path = TYPES[kind].write(tmp_path / "model.gguf")
    blocks = tensors_of(path, "r+")["blk.0.ffn_up.weight"]
    blocks.reshape(-1)[at : at + len(scale)] = list(scale)
    blocks.flush()
    with pytest.raises(error, match=r"blk\.0\.ffn_up\.weight"):
        ggmlc.compile(path, "circle", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_inspect_tells_each_types_fate_and_the_size(case_file, compiled):
    report = ggmlc.inspect(case_file("mixed"), target="circle").target
    assert {row.type: (row.treatment, row.form) for row in report.weights} == {
        "Q4_0": ("kept", "Q4_0"),
        "Q8_0": ("kept", "Q8_0"),
        "Q4_1": ("widened exactly", "Q4_0+offset"),
        "Q4_K": ("widened exactly", "Q4_0+offset"),
        "Q5_1": ("widened exactly", "Q8_0+offset"),
        "Q5_K": ("widened exactly", "Q8_0+offset"),
        "Q6_K": ("widened exactly", "Q4_0 digits"),
        "BF16": ("widened exactly", "F32"),
    }
    written = compiled("mixed", context=None, prefill_chunk=None).manifest.files["model.circle"].size
    assert report.size == pytest.approx(written, rel=0.02)
