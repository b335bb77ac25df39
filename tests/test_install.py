"""ggmlc as a user installs it, away from the checkout."""

import shlex
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
WITH_GENAI_ALONE = """
import importlib.util, sys
sys.modules["openvino.tools.ovc"] = None
import openvino_genai
assert not importlib.util.find_spec("ggmlc")
print(openvino_genai.LLMPipeline("out", "CPU").generate("What is the capital of France?", max_new_tokens=20))
"""


def test_from_a_wheel_and_from_a_git_url(smollm2, tmp_path):
    scripts = tmp_path / "environment" / ("Scripts" if sys.platform == "win32" else "bin")

    def run(program, *arguments, status=0):
        result = subprocess.run([scripts / program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    venv.create(scripts.parent, with_pip=True)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    for source in (*tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"):
        run("python", "-m", "pip", "install", source)
        run("ggmlc", "compile", smollm2("Q4_0"), "--target", "cpu", "-o", "out", "--force")
        assert "Paris" in run("ggmlc", "run", "out", "--prompt", "What is the capital of France?")
        for target in ("ascend", "qnn", "circle"):
            (line,) = run("ggmlc", "compile", smollm2("Q4_0"), "--target", target, status=1).splitlines()
            assert f"`{target}` extra" in line and " -m pip install " in line
        if not isinstance(source, Path):  # the advice works away from the source folder
            run(*shlex.split(line.partition("run: ")[2]))
            run("ggmlc", "compile", smollm2("Q4_0"), "--target", "circle")
        run("python", "-m", "pip", "uninstall", "--yes", "ggmlc")
    assert "Paris" in run("python", "-c", WITH_GENAI_ALONE)


def test_the_readmes_first_example(tmp_path):
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / "smollm2.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
