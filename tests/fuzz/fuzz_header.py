"""Fuzzes the GGUF parser and all that reads its keys. Needs atheris.

python -m tests.fuzz.fuzz_header CORPUS_FOLDER -max_total_time=600
"""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ggmlc.frontends", "ggmlc.text"]):
    from ggmlc.artifact.options import Options
    from ggmlc.driver.source import SourceModel
    from ggmlc.driver.tasks import task_of
    from ggmlc.frontends.gguf.header import read_header
    from ggmlc.frontends.gguf.model_file import open_model
    from ggmlc.support.errors import GgmlcError
    from ggmlc.targets import get_target
    from ggmlc.tokenizer.saving import save_tokenizer

from tests.helpers.cases import ARCHITECTURES

ROOM = 2 << 20  # the input is a header; zeros stand in for its tensors


def read(data):
    path.write_bytes(data)
    os.truncate(path, ROOM)
    with suppress(GgmlcError):
        source = SourceModel.for_target(open_model(path), get_target("cpu"), Options())
        task_of(source).check(source)
        save_tokenizer(source.vocabulary, path.parent)


if __name__ == "__main__":
    path = Path(tempfile.mkdtemp()) / "model.gguf"
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for name, model in ARCHITECTURES.items():
        size = read_header(model.write(path)).tensors[0].offset
        (corpus / name).write_bytes(path.read_bytes()[:size])
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
