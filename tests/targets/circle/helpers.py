from importlib.util import find_spec

import pytest

import ggmlc
from tests.helpers.cases import STEPS, TOKENS

needs_onert = pytest.mark.skipif(not find_spec("onert"), reason="needs .ci/install-onert")


def logits(artifact):
    return ggmlc.load(artifact).logits(TOKENS, steps=STEPS)
