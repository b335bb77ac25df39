import compileall
import subprocess
import sys
from functools import cache

import pytest
from hypothesis import settings

import ggmlc.support.openvino_library  # before any test imports OpenVINO, which would send a usage event
from ggmlc.runtime.chat.trial import try_template
from ggmlc.tokenizer.chat_template import TEMPLATE_FILE
from tests.helpers import encoders
from tests.helpers.cases import ADAPTERS, EVERY_CASE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """Under PYTHONDONTWRITEBYTECODE, each command and child process that a test starts would compile ggmlc anew."""
    compileall.compile_dir(ggmlc.__path__[0], quiet=2)


@pytest.fixture(scope="session", autouse=True)
def _each_template_is_tried_once():
    """The trial is nine tenths of a tiny model's compile time, and most models share one template."""
    verdicts = {}

    def remembered(folder):
        key = tuple(
            path.read_bytes() for name in (TEMPLATE_FILE, "tokenizer_config.json") for path in folder.glob(name)
        )
        if key not in verdicts:
            verdicts[key] = try_template(folder)
        return verdicts[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ggmlc.driver.compiler.try_template", remembered)
        yield


@pytest.fixture(scope="session")
def case_file(tmp_path_factory):
    """The GGUF file of a case, by name. Tests must leave it as it is."""
    folder = tmp_path_factory.mktemp("cases")
    return cache(lambda name: (EVERY_CASE | encoders.CASES)[name].write(folder / f"{name}.gguf"))


@pytest.fixture(scope="session")
def case_lora(tmp_path_factory):
    """The adapter of a case, or None."""
    folder = tmp_path_factory.mktemp("adapters")
    return cache(lambda name: ADAPTERS[name].write(folder / f"{name}.gguf") if name in ADAPTERS else None)


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    """SmolLM2-135M-Instruct as llama.cpp quantises it, by a name such as Q4_K_M. For slow tests."""
    from examples.smollm2 import write_gguf
    from tests.helpers import llama

    folder = tmp_path_factory.mktemp("smollm2")
    write_gguf(folder / "F32.gguf", "135M", "F32")
    return cache(lambda kind: llama.quantize(folder / "F32.gguf", folder / f"{kind}.gguf", kind))


@pytest.fixture
def cli(tmp_path):
    """Runs the command line in the test's folder."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "ggmlc", *map(str, arguments)]
        options = {"input": "", "cwd": tmp_path} | options
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, **options)

    return run
