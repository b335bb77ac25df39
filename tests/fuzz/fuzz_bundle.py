"""Fuzzes the bundle parser. With atheris installed: python -m tests.fuzz.fuzz_bundle -max_total_time=600"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ggmlc"]):
    from ggmlc.targets.ascend.bundle import COMPILED, PORTABLE
    from tests.targets.ascend.samples import read_or_refuse, write_sample


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, corpus = Path(scratch, "bundle"), Path(scratch, "corpus")
        folder.mkdir()
        corpus.mkdir()
        for split, state in ((False, PORTABLE), (True, COMPILED)):
            (corpus / state.type).write_bytes(write_sample(folder, split, state).read_bytes())

        def parse(data):
            (folder / "fuzzed.mindir").write_bytes(data)
            read_or_refuse(folder / "fuzzed.mindir")

        atheris.Setup([*sys.argv, str(corpus)], parse)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
