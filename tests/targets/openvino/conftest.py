from functools import cache

import pytest

import ggmlc


@pytest.fixture(scope="session")
def exported(tmp_path_factory, case_file, case_lora):
    folder = tmp_path_factory.mktemp("exported")
    return cache(lambda name: ggmlc.export_ir(case_file(name), folder / name, lora=case_lora(name)).path)
