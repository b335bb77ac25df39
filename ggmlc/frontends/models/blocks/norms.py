"""Normalisation."""

import numpy as np
from msgspec import Struct

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.models.tracer import Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.weights.views import Dense

_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


def rms_epsilon(keys: Metadata) -> float:
    """Some converters write it under LayerNorm's key."""
    return _epsilon(keys, _EPSILON if _RMS_EPSILON not in keys and _EPSILON in keys else _RMS_EPSILON)


class RmsNorm(Struct, frozen=True):
    tensor: str | None  # holds the gain; None for a norm without one
    epsilon: float | None = None  # by default the file's
    suffix: str = ".weight"

    def __call__(self, scope: Scope, x: Op) -> Op:
        gain = scope.constant(self.tensor + self.suffix, x.width) if self.tensor else _ones(scope, x.width)
        return ops.RmsNorm(x, gain, self.epsilon or rms_epsilon(scope.keys))


class LayerNorm(Struct, frozen=True):
    """With a bias, if the file has one."""

    tensor: str | None
    epsilon: float | None = None  # by default the file's

    def __call__(self, scope: Scope, x: Op) -> Op:
        gain = scope.constant(f"{self.tensor}.weight", x.width) if self.tensor else _ones(scope, x.width)
        y = ops.LayerNorm(x, gain, self.epsilon or _epsilon(scope.keys, _EPSILON))
        return ops.Add(y, scope.constant(f"{self.tensor}.bias", x.width)) if scope.has(f"{self.tensor}.bias") else y


def _epsilon(keys: Metadata, key: str) -> float:
    if (epsilon := keys.number(key)) < 0:
        raise keys.invalid(key, "positive")
    return epsilon


def _ones(scope: Scope, width: int) -> Op:
    ones = Dense.holding("ones", np.ones((1, width)))
    return scope.tracer.once(("ones", width), lambda: ops.Constant(ones, (width,)))
