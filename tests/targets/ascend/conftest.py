import os
import sys
from pathlib import Path

import pytest

from tests.helpers.extras import skip_without

STAND_INS = Path(__file__).parent / "stand_ins"


def pytest_pycollect_makemodule():
    skip_without("ascend")


@pytest.fixture
def with_atc(tmp_path, monkeypatch):
    launcher = tmp_path / "bin" / "atc"
    launcher.parent.mkdir()
    launcher.write_text(f"#!{sys.executable}\n{(STAND_INS / 'atc.py').read_text()}")
    launcher.chmod(0o755)
    monkeypatch.setenv("PATH", str(launcher.parent), prepend=os.pathsep)


@pytest.fixture
def with_lite(monkeypatch):
    monkeypatch.syspath_prepend(STAND_INS)


@pytest.fixture
def always_split(monkeypatch):
    monkeypatch.setattr("ggmlc.targets.ascend.writer.SPLIT_ABOVE", 0)
