"""MindSpore's own loader judges the bundle. `.ci/install-mindspore` makes its environment."""

import os
import re
import subprocess

import pytest

import ggmlc
from ggmlc.targets.ascend.reader import read_bundle
from tests.helpers.tools import TOOLS
from tests.targets.ascend.samples import om

pytestmark = pytest.mark.slow
PYTHON = TOOLS / "mindspore" / "bin" / "python"
DUMP = "import sys, mindspore as ms; print(ms._c_expression.dump_func_graph(ms.load(sys.argv[1])))"


def loaded(path):
    if not PYTHON.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs MindSpore: run .ci/install-mindspore")
    return subprocess.run([PYTHON, "-I", "-c", DUMP, path], capture_output=True, text=True, cwd=path.parent)


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize("compiled", [False, True], ids=["portable", "compiled"])
def test_mindspore_loads_the_bundle_as_it_was_meant(case_file, tmp_path, request, compiled, split):
    if split:
        request.getfixturevalue("always_split")
    (tmp_path / "model.om").write_bytes(om(bytes(100)))
    artifact = ggmlc.compile(
        case_file("llama"), "ascend", tmp_path / "out", om=tmp_path / "model.om" if compiled else None
    )
    path = artifact.path / ("model_graph.mindir" if split else "model.mindir")
    bundle, result = read_bundle(path), loaded(path)
    assert result.returncode == 0, result.stderr
    text = result.stdout

    assert re.findall(r"^ +%\d+\(.*?\) = (\w+)\(", text, re.MULTILINE) == ["Custom", *["TupleGetItem"] * 2, "MakeTuple"]
    operands, attributes = re.search(r"custom_0\) = Custom\((.*?)\) primitive_attrs: (.*)", text).groups()
    assert operands.split(", ") == re.findall(r"^(%para[^:]+):", text, re.MULTILINE)  # none is unused
    assert re.search(rf"_{bundle.payload_name}: <Ref\[Tensor\[UInt8\]\], \({bundle.payload.size}\)", text)
    assert operands.endswith("ACL_om_data" if compiled else "ONNX_graph_data")
    assert "isOptimized: 1" in text

    assert f"attr: (outputs_shape, {tuple(b'3,1,-1,272,4,1,8,-1,16,')})" in attributes
    if compiled:
        expected = ['type: "ACL"', 'func_type: "acl_build"', 'uniq_name: "CustomAscend"', " ref_datas: ()"]
        expected += ["zero_val_ref_datas: ()"]
        assert "dynamic_kv_cache" not in attributes
    else:
        expected = [
            'type: "ONNX"',
            'uniq_name: "CustomOnnx"',
            f"ref_datas: (past_key_values, {', '.join(bundle.stored)})",
            "zero_val_ref_datas: (past_key_values, 42, (1, 8, 4096, 16))",
            "dynamic_kv_cache: (batch_size_dyn, 0, seq_length_dyn, 1, kv_cache_layout, BNSD)",
        ]
    assert [item for item in expected if item not in attributes] == []


def test_mindspore_does_read_the_data_file(case_file, tmp_path, always_split):
    folder = ggmlc.compile(case_file("llama"), "ascend", tmp_path / "out").path
    with (folder / "model_variables/data_0").open("r+b") as file:
        file.write(b"\0")
    assert "Load MindIR failed" in loaded(folder / "model_graph.mindir").stderr
