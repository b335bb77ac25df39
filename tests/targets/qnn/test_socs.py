import pytest

from ggmlc import GgmlcError
from ggmlc.targets.qnn.socs import SOCS, soc_named

TYPED = {
    "SC8380XP": [
        "X Elite",
        "X1E80100",
        "x1e-78-100",
        "X1P-42-100",
        "X1-26-100",
        "X1E-00-1DE",
        "Snapdragon X Plus",
        "Snapdragon® X Elite X1E-84-100",
        "Snapdragon(R) X Elite - X1E80100 - Qualcomm(R) Oryon(TM) CPU",
    ],
    "SC8480XP": ["X2 Elite Extreme", "X2E-96-100"],
    "SC8440XP": ["x2-elite", "X2E-80-100"],
    "SM8650": ["8 Gen 3", "8gen3", " sm8650 ", "SM8650-AB", "Qualcomm Snapdragon 8 Gen 3 for Galaxy"],
    "SM8450": ["8 Gen 1"],
    "SM8475": ["8+ Gen 1", "8 Plus Gen 1"],
    "SM8750": ["8 Elite"],
    "SM8850": ["8 Elite Gen 5"],
}


@pytest.mark.parametrize("code", TYPED)
def test_a_chip_is_known_by_the_names_that_people_see(code):
    assert {soc_named(name).name for name in TYPED[code]} == {code}


def test_each_code_names_its_own_chip():
    assert tuple(soc_named(soc.name) for soc in SOCS) == SOCS


@pytest.mark.parametrize("name", [None, "", "SM9999", "8 Gen", "8 Gen 33", "Snapdragon", "888", "X Elite X2E-96-100"])
def test_another_name_gets_the_list(name):
    with pytest.raises(GgmlcError, match=r"one of SM8450 \(8 Gen 1\), .*SC8380XP \(X Elite"):
        soc_named(name)


@pytest.mark.parametrize("name", ["8s Gen 3", "SM7675"])
def test_a_chip_without_float16_is_refused_for_that(name):
    with pytest.raises(GgmlcError, match="cannot compute in float16"):
        soc_named(name)
