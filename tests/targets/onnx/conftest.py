from tests.helpers.extras import skip_without


def pytest_pycollect_makemodule():
    skip_without("ascend")
