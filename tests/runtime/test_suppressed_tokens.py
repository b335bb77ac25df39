import numpy as np
import pytest

import ggmlc
from ggmlc.targets import DEVICE_NAMES
from tests.helpers import cases
from tests.helpers.extras import skip_without
from tests.helpers.marks import slow_except
from tests.helpers.tiny import VOCABULARY, Type

ALLOWED = [65, 66, 67]


@pytest.mark.parametrize("target", slow_except(DEVICE_NAMES, ["cpu"]))
def test_suppressed_tokens_are_never_chosen_and_the_others_keep_their_logits(tmp_path, target):
    skip_without(target)
    plain = cases.ARCHITECTURES["gemma4"].quantized(Type.F16)
    banned = [token for token in range(-1, VOCABULARY + 2) if token not in ALLOWED]  # llama.cpp passes over strays
    options = {"context": 64} | ({"soc": "SM8650", "prefill_chunk": 8} if target == "qnn" else {})
    model, unchanged = (
        ggmlc.load(ggmlc.compile(each.write(tmp_path / f"{name}.gguf"), target, tmp_path / name, **options))
        for name, each in [("out", plain.with_general({"tokenizer.ggml.suppress_tokens": banned})), ("plain", plain)]
    )
    generation = model.generate("Hi", max_tokens=20, temperature=5, seed=0)
    assert len(str(generation)) == 20 and set(generation.tokens) == set(ALLOWED)
    np.testing.assert_allclose(*(each.logits(cases.TOKENS)[:, ALLOWED] for each in (model, unchanged)), atol=1e-3)
    assert ggmlc.verify(tmp_path / "out").verdict == "match"
