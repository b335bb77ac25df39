"""Fuzzes ggmlc.json, through to the checksums and the report. Needs atheris.

python -m tests.fuzz.fuzz_manifest CORPUS_FOLDER -max_total_time=600
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ggmlc.artifact", "ggmlc.artifact.checksums", "ggmlc.terminal"]):
    import ggmlc
    from ggmlc.artifact.folder import Artifact
    from ggmlc.artifact.manifest import MANIFEST
    from ggmlc.terminal.reports import print_report

from tests.helpers.cases import LLAMA


def read(data):
    (folder / MANIFEST).write_bytes(data)
    with suppress(ggmlc.GgmlcError), redirect_stdout(io.StringIO()):
        print_report(ggmlc.inspect(folder))
        Artifact.open(folder).require_intact()


if __name__ == "__main__":
    folder = Path(tempfile.mkdtemp()) / "artefact"
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for context in (None, 32):
        ggmlc.export_ir(LLAMA.write(folder.with_name("model.gguf")), folder, context=context, force=True)
        (corpus / str(context)).write_bytes((folder / MANIFEST).read_bytes())
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
