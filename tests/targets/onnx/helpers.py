"""What the tests of the float16 targets share."""

import msgspec
import numpy as np

from ggmlc.artifact.checksums import Checksum
from ggmlc.artifact.folder import Artifact
from ggmlc.ir import ops
from ggmlc.ir.types import TensorType
from ggmlc.passes.weights import convert_weights
from ggmlc.weights.views import Dense
from tests.helpers import cases
from tests.helpers.graphs import interpreted, traced
from tests.helpers.tiny import seeded

FLOAT16_CEILING = 0.03  # relative error at the worst position; a dropped feature gives over 0.1


def excess_error(logits, name, path, lora=None):
    """The distance from llama.cpp's logits, in units of the distance that rounding every value to float16 causes.

    That unit comes from ggmlc's interpreter, so a fault there would stretch it. The ceiling holds whatever it is.
    """

    def rounded(weight):
        return Dense(weight.name, weight.rows, weight.columns, lambda *rows: weight.floats(*rows).astype(np.float16))

    assert cases.relative_error(logits, cases.recorded(name)) < FLOAT16_CEILING
    simulated = interpreted(convert_weights(traced(path, lora), rounded), precision=np.float16)
    own, explained = (np.linalg.norm(x[:, : cases.COLUMNS] - cases.recorded(name)) for x in (logits, simulated))
    return own / explained


def floats(name, *shape):
    return ops.Input(name, TensorType(shape))


def norm_of(x, epsilon=1e-5):
    gains = seeded("gains").normal(1, 0.3, (1, x.width)).astype(np.float32)
    return ops.RmsNorm(x, ops.Constant(Dense("gain", 1, x.width, lambda *_: gains), (x.width,)), epsilon)


def hard_vectors(width):
    """[1, 5, width] for a norm: all near 20,000, one outlier of 20,000, ordinary, smaller than epsilon, and zero."""
    x = seeded("vectors").normal(0, 1, (1, 5, width))
    x[0, 0] = np.sign(x[0, 0]) * 20_000 + x[0, 0] * 1000
    x[0, 1, 3] = 20_000
    x[0, 3] *= 1e-3
    x[0, 4] = 0
    return x.astype(np.float16)


def reseal(folder, **changes):
    """Make the manifest vouch for the files as they now are, as anyone who alters an artefact can."""
    manifest = Artifact.open(folder).manifest
    files = {name: Checksum.of_file(folder / name) for name in manifest.files}
    msgspec.structs.replace(manifest, files=files, **changes).save(folder)
