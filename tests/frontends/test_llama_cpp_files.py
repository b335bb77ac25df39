"""Files that llama.cpp's own tools write, judged by llama.cpp."""

import json
import subprocess

import pytest

import ggmlc
from ggmlc.frontends.models.architectures import ARCHITECTURES
from ggmlc.support.errors import GgmlcError
from tests.helpers import cases
from tests.helpers.generated import cleaned
from tests.helpers.graphs import interpreted, traced
from tests.helpers.smollm2 import PROSE, kl
from tests.helpers.tiny import seeded
from tests.helpers.tools import LLAMA, converted, needs_llama_source

pytestmark = [pytest.mark.slow, needs_llama_source]
TOKENS = seeded("generated").randint(0, 128, 48).tolist()


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """The files of each architecture."""
    folder, files = tmp_path_factory.mktemp("generated"), {}
    subprocess.run([LLAMA / "test-llama-archs", "-s", "1", "-o", folder], check=True, capture_output=True)
    for path in folder.iterdir():
        files.setdefault(path.stem.rpartition("-")[0], []).append(path)
    yield files
    for path in folder.iterdir():  # over a gigabyte
        path.unlink()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_generated_model_has_llama_cpps_logits(generated, architecture, tmp_path):
    from tests.helpers import llama

    for path in generated[architecture]:
        clean = cleaned(path, tmp_path / "clean.gguf")
        expected = llama.logits(clean, TOKENS, context=256)
        assert cases.relative_error(interpreted(traced(clean), TOKENS), expected) < cases.TOLERANCE
        clean.unlink()


def test_every_other_generated_model_is_refused(generated):
    others = [path for name, paths in generated.items() if name not in ARCHITECTURES for path in paths]
    assert len(others) > 50
    for path in others:
        with pytest.raises(GgmlcError, match=r"architecture|drafter"):
            traced(path)


def drop_mask_buffers(folder):
    """The converter stops at the causal masks that this checkpoint stores beside its weights."""
    with (folder / "model.safetensors").open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = {name: entry for name, entry in json.loads(file.read(size)).items() if not name.endswith(".attn.bias")}
        file.seek(8)
        file.write(json.dumps(header, separators=",:").encode().ljust(size))


def test_the_trained_gpt2_has_llama_cpps_tokens_and_logits(tmp_path):
    from llama_cpp import Llama

    from tests.helpers import llama

    path = converted("openai-community/gpt2", repair=drop_mask_buffers)
    model = ggmlc.load(ggmlc.compile(path, "cpu", tmp_path / "out"))
    tokens = model.tokenizer.encode(PROSE)
    assert tokens == Llama(str(path), vocab_only=True, verbose=False).tokenize(PROSE.encode())
    expected, actual = (
        llama.logits(path, tokens, context=1024),
        model.logits(tokens, steps=[48, *[1] * (len(tokens) - 48)]),
    )
    assert kl(expected, actual) < 1e-4 and cases.relative_error(actual, expected) < cases.TOLERANCE
    assert ggmlc.verify(tmp_path / "out").verdict == "match"
