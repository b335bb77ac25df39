import pytest

from ggmlc.support import extras


@pytest.mark.parametrize(
    ("extra", "python", "warns"), [("qnn", (3, 15), True), ("qnn", (3, 14), False), ("serve", (3, 15), False)]
)
def test_an_extra_that_may_not_install_on_this_python_says_so(monkeypatch, extra, python, warns):
    monkeypatch.setattr(extras, "install_command", str)
    monkeypatch.setattr("sys.version_info", python)
    assert ("with Python 3.14" in str(extras.missing_extra(extra))) == warns
