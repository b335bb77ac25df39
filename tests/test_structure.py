import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import ggmlc
from ggmlc.frontends.models.architectures import ARCHITECTURES
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.support.errors import GgmlcError
from ggmlc.targets import DEVICE_NAMES, get_target

PACKAGE = Path(ggmlc.__file__).parent
# Every package may also import `support`.
MAY_IMPORT = {
    "support": [],
    "weights": [],
    "ir": ["weights"],
    "artifact": ["weights", "ir.vision"],
    "formats": ["weights", "artifact.datafile"],
    "tokenizer": ["formats", "artifact.datafile"],
    "passes": ["ir", "weights", "artifact.options"],
    "frontends": ["ir", "weights", "tokenizer.vocabulary"],
    "frontends.gguf": ["ir", "weights", "tokenizer.vocabulary"],
    "frontends.models.blocks": [
        "ir",
        "weights",
        "frontends.gguf",
        *(f"frontends.models.{name}" for name in ("config", "projections", "tracer")),
    ],
    "targets": ["ir", "weights", "passes", "formats", "artifact"],
    "runtime": ["ir", "artifact", "targets", "tokenizer"],
    "driver": ["ir", "weights", "passes", "artifact", "frontends", "targets", "tokenizer", "runtime"],
}
BUILDS_ON = {
    "openvino": set(),
    "onnx": set(),
    "circle": set(),
    "npu": {"openvino"},
    "ascend": {"onnx"},
    "qnn": {"onnx"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def sources(part):
    return list(PACKAGE.joinpath(*part.split(".")).rglob("*.py"))


def own_imports(part):
    return {
        name.removeprefix("ggmlc.") for path in sources(part) for name in imports(path) if name.startswith("ggmlc.")
    }


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    allowed = tuple(f"{name}." for name in (part, "support", "__version__", *MAY_IMPORT[part]))
    assert sources(part)
    assert {name for name in own_imports(part) if not f"{name}.".startswith(allowed)} == set()


@pytest.mark.parametrize("target", BUILDS_ON)
def test_a_target_imports_only_the_one_that_it_builds_on(target):
    others = {name.split(".")[1] for name in own_imports(f"targets.{target}") if name.startswith("targets.")}
    assert (others & BUILDS_ON.keys()) - {target} == BUILDS_ON[target]


def test_every_module_has_its_package_and_the_tests_mirror_them():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py", "cli.py"}
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert packages - {"terminal"} <= MAY_IMPORT.keys()
    assert {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")} <= packages


@pytest.mark.parametrize("part", ["ir", "weights", "passes", "formats", "targets"])
def test_nothing_below_the_driver_names_logits_a_gguf_key_or_an_architecture(part):
    nodes = (node for path in sources(part) for node in ast.walk(ast.parse(path.read_bytes())))
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    assert not texts & {"logits", *ARCHITECTURES}
    assert not [text for text in texts if text.startswith(("blk.", "general.", "attention.", "rope."))]


def test_only_one_module_imports_openvino():
    importers = {
        path.name for path in PACKAGE.rglob("*.py") if any(name.startswith("openvino") for name in imports(path))
    }
    assert importers == {"openvino_library.py"}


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
