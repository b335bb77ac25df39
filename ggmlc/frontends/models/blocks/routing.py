"""Routers, which choose a few experts for each token and weight them."""

import math
from enum import IntEnum

from msgspec import Struct

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.models.blocks.norms import rms_epsilon
from ggmlc.frontends.models.projections import auxiliary
from ggmlc.frontends.models.tracer import Block, Scope
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.weights.form import FLOAT16_MAX

_LEAST_SUM = 2.0**-14
_EXCLUDED = -1e4
_BEST_OF_GROUP = 2  # a group of experts scores the sum of this many


class Scoring(IntEnum):
    """The values of `expert_gating_func`."""

    SOFTMAX = 1
    SIGMOID = 2


def scoring(keys: Metadata, default: Scoring | None = None) -> Scoring:
    number = keys.integer("expert_gating_func", default) or default
    if number not in set(Scoring):
        raise UnsupportedModelError(f"The model scores its experts by function {number}, which is not supported.")
    return Scoring(number)


def linear_scores(scope: Scope, x: Op) -> Op:
    return scope.gate("ffn_gate_inp", scope.config.experts, x.width)(x)


def normed_scores(scope: Scope, x: Op) -> Op:
    """With a norm of its own, because it reads the residual stream itself."""
    normed = ops.RmsNorm(x, scope.constant("ffn_gate_inp.scale", x.width), rms_epsilon(scope.keys))
    weight = scope.tracer.tensors.matrix(scope.name("ffn_gate_inp.weight"), scope.config.experts, x.width)
    return ops.Linear(ops.scaled(normed, 1 / math.sqrt(x.width)), auxiliary(weight))


class Router(Struct, frozen=True):
    scoring: Scoring = Scoring.SOFTMAX
    normalised: bool = True  # the chosen experts' weights add up to one
    scale: float = 1.0
    scores: Block = linear_scores

    @classmethod
    def from_keys(cls, keys: Metadata, default: Scoring | None = None) -> Router:
        scale = keys.number("expert_weights_scale", 0.0) or 1.0
        return cls(scoring(keys, default), keys.flag("expert_weights_norm", False), scale)

    def __call__(self, scope: Scope, x: Op) -> tuple[Op, Op]:
        """The chosen experts, and their weights."""
        if (used := scope.size("expert_used_count")) > scope.config.experts:
            raise scope.keys.invalid("expert_used_count", "at most the count of experts")
        scores = self.scores(scope, x)
        shares = ops.Softmax(scores) if self.scoring is Scoring.SOFTMAX else ops.Sigmoid(scores)
        preferences = _in_best_groups(scope, _with_bias(scope, shares))
        chosen = ops.TopK(scores if preferences is shares else preferences, used)
        weights: Op = ops.Take(shares, chosen)
        if self.normalised and self.scoring is Scoring.SOFTMAX and preferences is shares:
            weights = ops.Softmax(ops.Take(scores, chosen))
        elif self.normalised:
            total = ops.Unsqueeze(ops.Sum(weights, weights.rank - 1), weights.rank - 1)
            weights = ops.Divide(weights, ops.Clamp(total, _LEAST_SUM, FLOAT16_MAX))
        return chosen, ops.scaled(weights, self.scale)


def _with_bias(scope: Scope, shares: Op) -> Op:
    """The bias changes which experts are chosen, and not their weights."""
    name = "exp_probs_b.bias"
    return ops.Add(shares, scope.constant(name, shares.width)) if scope.has(name) else shares


def _in_best_groups(scope: Scope, preferences: Op) -> Op:
    keys, count = scope.keys, preferences.width
    if (groups := keys.integer("expert_group_count", 0)) <= 1:
        return preferences
    if count % groups or count // groups < _BEST_OF_GROUP:
        raise keys.invalid("expert_group_count", "a count that divides the experts into groups of at least two")
    grouped = ops.Reshape(preferences, 2, (groups, -1))
    group_scores = ops.Sum(ops.Take(grouped, ops.TopK(grouped, _BEST_OF_GROUP)), 3)
    best = ops.TopK(group_scores, keys.size("expert_group_used_count", most=groups))
    outside = ops.Subtract(ops.Scalar(1.0), ops.Sum(ops.one_hot(best, groups), 2))
    return ops.Reshape(ops.Add(grouped, ops.Reshape(ops.scaled(outside, _EXCLUDED), 3, (1,))), 2, (-1,))
