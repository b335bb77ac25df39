"""Normalisation."""

import numpy as np
from msgspec import Struct

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.weights.views import Dense


def rms_epsilon(keys: Metadata) -> float:
    keys.ignore("attention.layer_norm_epsilon")  # converters may write both
    if (epsilon := keys.number("attention.layer_norm_rms_epsilon")) < 0:
        raise keys.invalid("attention.layer_norm_rms_epsilon", "positive")
    return epsilon


class RmsNorm(Struct, frozen=True):
    tensor: str | None  # holds the gain; None for a norm without one

    def __call__(self, scope: Scope, x: Op) -> Op:
        gain = scope.constant(f"{self.tensor}.weight", x.width) if self.tensor else _ones(scope, x.width)
        return ops.RmsNorm(x, gain, rms_epsilon(scope.keys))


def _ones(scope: Scope, width: int) -> Op:
    ones = Dense("ones", 1, width, lambda start, stop: np.ones((1, width), np.float32))
    return scope.tracer.once(("ones", width), lambda: ops.Constant(ones, (width,)))
