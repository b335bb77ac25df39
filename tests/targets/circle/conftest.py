import pytest

import ggmlc


def pytest_pycollect_makemodule():
    pytest.importorskip("circle_schema", reason="needs the circle extra")


@pytest.fixture
def compiled(case_file, case_lora, tmp_path):
    """Compiles a case, with a chunk that the recorded prompt overruns."""

    def compile(name, **options):
        options = {"context": 4096 if "longrope" in name else 32, "prefill_chunk": 4} | options
        return ggmlc.compile(case_file(name), "circle", tmp_path / "out", force=True, lora=case_lora(name), **options)

    return compile
