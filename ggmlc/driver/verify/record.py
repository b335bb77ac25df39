"""What a calibrated artefact should give for the text of `verify`.

Calibration takes minutes, and gives other codes on another processor, so `verify` cannot repeat it.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from ggmlc.artifact.folder import Artifact
from ggmlc.driver.verify.reference import Expected
from ggmlc.support.errors import DamagedArtifactError

RECORD_FILE = "expected.msgpack"

_Index = Annotated[int, Meta(ge=0, le=1 << 24)]


class _Stored(Struct):
    positions: list[_Index]
    tokens: list[list[_Index]]
    logits: list[list[float]]
    sketched: list[_Index]
    sketches: dict[str, list[list[float]]]
    peaks: list[float]

    def expected(self) -> Expected:
        sketches = {name: np.array(rows, np.float32) for name, rows in self.sketches.items()}
        positions, tokens, sketched = (np.array(each, np.intp) for each in (self.positions, self.tokens, self.sketched))
        return Expected(positions, tokens, np.array(self.logits, np.float32), sketched, sketches, np.array(self.peaks))


class Record(NamedTuple):
    """Both come from the interpreter, and so owe nothing to the target's lowering or to its runtime."""

    source: Expected  # with the file's weights
    own: Expected  # with the artefact's

    def save(self, folder: Path) -> None:
        (folder / RECORD_FILE).write_bytes(msgspec.msgpack.encode(list(map(asdict, self)), enc_hook=np.ndarray.tolist))

    @classmethod
    def of(cls, artifact: Artifact, positions: list[int]) -> Record:
        try:
            stored = msgspec.msgpack.decode(artifact.file(RECORD_FILE).read_bytes(), type=tuple[_Stored, _Stored])
            record = cls(*(each.expected() for each in stored))
            if all(_fits(each, positions, artifact.manifest.model.vocabulary) for each in record):
                return record
        except ValueError, msgspec.DecodeError:
            pass
        raise DamagedArtifactError(f"{RECORD_FILE} does not fit the artefact.", "Check --source, or compile it anew.")


def _fits(expected: Expected, positions: list[int], vocabulary: int) -> bool:
    return bool(
        np.isin(positions, expected.positions).all()
        and expected.tokens.shape == expected.logits.shape
        and len(expected.tokens) == len(expected.positions)
        and expected.tokens.max() < vocabulary
        and expected.peaks.size
    )
