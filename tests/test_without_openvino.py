"""ggmlc on the platforms for which OpenVINO has no wheels."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import ggmlc
from ggmlc.support.errors import GgmlcError
from tests.helpers.extras import skip_without
from tests.runtime.server.helpers import served, user

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
UBUNTU_22, UBUNTU_20 = "5.15.0-91-generic", "5.4.0-125-generic"
OPEN_EULER_22, KYLIN_10 = "5.10.0-60.18.0.50.oe2203.aarch64", "4.19.90-24.4.v2101.ky10.aarch64"
# uv's name for each platform, its markers, the extras that have wheels there, and whether OpenVINO has.
PLATFORMS = {
    "aarch64-pc-windows-msvc": (("win32", "ARM64", "11"), "ascend qnn circle serve", False),
    "x86_64-pc-windows-msvc": (("win32", "AMD64", "11"), "ascend qnn circle serve", True),
    "aarch64-apple-darwin": (("darwin", "arm64", "24.5.0"), "ascend circle serve", True),
    "x86_64-manylinux_2_35": (("linux", "x86_64", UBUNTU_22), "ascend qnn circle serve", True),
    "aarch64-manylinux_2_35": (("linux", "aarch64", UBUNTU_22), "ascend qnn circle serve", True),
    "aarch64-manylinux_2_34": (("linux", "aarch64", OPEN_EULER_22), "ascend qnn circle serve", False),
    "aarch64-manylinux_2_31": (("linux", "aarch64", UBUNTU_20), "ascend circle serve", False),
    "aarch64-manylinux_2_28": (("linux", "aarch64", KYLIN_10), "ascend circle serve", False),
}


def requirements_on(platform):
    """uv would leave the kernel's release empty, so the markers are evaluated here."""
    values, extras, _ = PLATFORMS[platform]
    markers = dict(zip(("sys_platform", "platform_machine", "platform_release"), values, strict=True))
    optional = [text for extra in extras.split() for text in PROJECT["optional-dependencies"][extra]]
    listed = map(Requirement, [*PROJECT["dependencies"], *optional])
    return {each.name: each.specifier for each in listed if not each.marker or each.marker.evaluate(markers)}


def uv(*arguments, **options):
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "15.0"}
    command = [sys.executable, "-m", "uv", "pip", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_plain_install_brings_openvino_where_it_has_wheels(platform):
    assert ("openvino-genai" in requirements_on(platform)) == PLATFORMS[platform][2]


@pytest.mark.slow
@pytest.mark.parametrize("platform", PLATFORMS)
def test_everything_has_a_wheel(platform):
    lines = "\n".join(f"{name}{specifier}" for name, specifier in requirements_on(platform).items())
    pins = uv(
        "compile", "-", "--only-binary=:all:", "--python-version=3.14", "--python-platform", platform, input=lines
    )
    assert ("\nopenvino==" in pins) == PLATFORMS[platform][2]


@pytest.mark.slow
def test_the_project_itself_resolves_for_windows_on_arm():
    options = ["--only-binary=:all:", "--python-version=3.14", "--python-platform=aarch64-pc-windows-msvc"]
    pins = uv("compile", ROOT / "pyproject.toml", "--extra=qnn", "--extra=serve", *options)
    assert "\nonnxruntime-qnn==" in pins and "\nopenvino" not in pins


def test_openvinos_targets_say_what_they_lack(case_file, tmp_path, monkeypatch):
    made = ggmlc.compile(case_file("llama"), "cpu", tmp_path / "made")
    monkeypatch.setitem(sys.modules, "openvino", None)
    for target in ("cpu", "gpu", "npu"):
        with pytest.raises(GgmlcError, match=f"^The {target} target needs OpenVINO.*Windows on Arm.*qnn"):
            ggmlc.compile(case_file("llama"), target, tmp_path / "out")
    for use in (ggmlc.load, ggmlc.verify, ggmlc.bench):
        with pytest.raises(GgmlcError, match=r"^The cpu target needs OpenVINO"):
            use(made)
    assert [path.name for path in tmp_path.iterdir()] == ["made"]


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """This environment's packages as the oldest system gets them: without OpenVINO, and with an earlier llguidance."""
    venv.create(folder := tmp_path_factory.mktemp("environment"), symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    python, packages = Path(paths["scripts"], Path(sys.executable).name), Path(paths["purelib"])
    uv("install", "--python", python, f"llguidance{requirements_on('aarch64-manylinux_2_28')['llguidance']}")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("openvino", "llguidance")) and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    assert subprocess.run([python, "-c", "import openvino"], capture_output=True).returncode
    return python


@pytest.fixture
def bare(bare_python, cli, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(bare_python))

    def run(*arguments, status=0):
        result = cli(*arguments)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    return run


@pytest.mark.slow
@pytest.mark.parametrize("target", ["ascend", "qnn", "circle"])
def test_the_other_targets_compile_run_verify_and_serve(target, bare, case_file, tmp_path):
    skip_without(target)
    bare(
        "compile", case_file("llama"), "-t", target, "-o", "out", "--context=96", *["--soc=SM8650"] * (target == "qnn")
    )
    assert json.loads(bare("verify", "out", "--json"))["comparison"]["kl"] < 0.01
    answer = json.loads(bare("run", "out", "--prompt=Hi", "--max-tokens=3", "--json"))
    with served(tmp_path / "out") as server:
        ask = server.client.chat.completions.create
        assert ask(model="out", messages=user("Hi"), max_tokens=3).choices[0].message.content == answer["text"]
        form = {"type": "json_schema", "json_schema": {"name": "number", "schema": {"enum": [10, 25]}}}
        assert ask(model="out", messages=user("Hi"), response_format=form).choices[0].message.content in ("10", "25")


@pytest.mark.slow
def test_the_other_commands(bare, case_file, tmp_path):
    skip_without("circle")
    assert json.loads(bare("inspect", case_file("llama"), "--json"))
    bare("compile", case_file("bert"), "--target=circle", "--weights=int8", "-o", "vectors", "--context=32")
    assert len(json.loads(bare("embed", "vectors", "a", "b"))) == 2
    assert json.loads(bare("bench", "vectors", "--json"))["device"]["kind"] == "CPU"
    (line,) = bare("compile", case_file("llama"), "--target=npu", status=1).splitlines()
    assert "needs OpenVINO" in line
    shutil.unpack_archive(ROOT / "tests/data/format-1/circle.zip", tmp_path / "old")
    (line,) = bare("run", "old", "--prompt=Hi", status=1).splitlines()
    assert "tokenizer needs OpenVINO" in line and "anew" in line
