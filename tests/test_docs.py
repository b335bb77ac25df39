"""The manual's examples run, and what it generates from the code is current."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import ggmlc
from tests.helpers import cases, encoders, projectors, tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
def test_the_support_tables_are_current():
    for package in ("onnx", "onnxruntime_qnn", "circle_schema"):
        pytest.importorskip(package)
    assert tables.PAGE.read_text(encoding="utf-8").endswith(tables.generated())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(cli, tmp_path, page):
    model = cases.CASES["lora-llama"].write(tmp_path / "model.gguf")
    cases.ADAPTERS["lora-llama"].write(tmp_path / "adapter.gguf")
    encoders.CASES["bert"].write(tmp_path / "embedder.gguf")
    encoders.CASES["bert-ranker"].write(tmp_path / "ranker.gguf")
    projectors.CASES["llava"].model.write(tmp_path / "vision.gguf")
    projectors.CASES["llava"].projector.write(tmp_path / "mmproj.gguf")
    projectors.picture("cat", (40, 30)).save(tmp_path / "cat.png")
    if page.name in ("chat.md", "tokenizers.md"):
        ggmlc.compile(model, "cpu", tmp_path / "out")
    for language, code in examples(page):
        if language == "python":
            script = f"import ggmlc.support.openvino_library\n{code}"
            results = [subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)]
        else:
            lines = [shlex.split(line, comments=True) for line in code.splitlines() if line.startswith("ggmlc ")]
            results = [cli(*words[1:], input="Hello") for words in lines]
        assert [result.stderr for result in results if result.returncode] == []
