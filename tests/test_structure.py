import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import ggmlc
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.support.errors import GgmlcError
from ggmlc.targets import DEVICE_NAMES, get_target

PACKAGE = Path(ggmlc.__file__).parent
BASICS = {"errors", "checksums", "strings", "units", "options", "child", "once", "samples", "extras"}
MAY_IMPORT = {
    "weights": set(),
    "ir": {"weights"},
    "ovir": {"weights"},
    "artifact": set(),
    "text": {"ovir", "weights"},
    "passes": {"ir", "weights"},
    "frontends": {"ir", "weights", "text"},
    "targets": {"ir", "weights", "passes", "ovir", "artifact"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    names = {name for path in (PACKAGE / part).rglob("*.py") for name in imports(path) if name.startswith("ggmlc.")}
    assert {name.split(".")[1] for name in names} <= {part, "__version__", *BASICS, *MAY_IMPORT[part]}


def test_only_one_module_imports_openvino():
    importers = {
        path.name for path in PACKAGE.rglob("*.py") if any(name.startswith("openvino") for name in imports(path))
    }
    assert importers == {"library.py"}


@pytest.mark.parametrize("name", [*DEVICE_NAMES, "openvino", "onnx"])
def test_every_target_says_what_it_does_with_every_op(name):
    def concrete(base):
        for kind in base.__subclasses__():
            yield from concrete(kind)
            if not inspect.isabstract(kind) and kind.__module__.startswith(ops.__name__):
                yield kind

    try:
        table = get_target(name).table
    except GgmlcError as error:
        pytest.skip(str(error))
    assert {kind.__name__ for kind in concrete(Op) if kind not in table.entries} == set()


def loaded_modules(code):
    script = f"import sys, atexit; atexit.register(lambda: print(*sys.modules)); {code}"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_importing_the_package_or_the_command_line_loads_nothing_heavy():
    assert not loaded_modules("import ggmlc, ggmlc.cli") & {"numpy", "openvino", "rich", "gguf"}


def test_exporting_loads_no_runtime(case_file, tmp_path):
    modules = loaded_modules(f"import ggmlc; ggmlc.export_ir({str(case_file('mixed'))!r}, {str(tmp_path / 'out')!r})")
    assert "numpy" in modules
    assert not modules & {"openvino", "gguf", "torch", "transformers"}
