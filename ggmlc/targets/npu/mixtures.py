"""Whole mixtures of experts as single ops, in the two forms for which NPUW runs only the chosen experts.

NPUW finds them by exact patterns, in a graph that is written as if every expert ran. Its host then reads the router's
scores, and binds the chosen experts' weights to a program for that many.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import cast

import numpy as np

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.ops.arithmetic import sigmoid
from ggmlc.ir.types import TensorType, require
from ggmlc.targets.openvino.builder import Builder

# NPUW takes an expert with a score under 1e-6 for one that was not chosen, and then fails. This is float16's least
# normal number.
_LEAST_SHARE = 2.0**-14


class Mixture(Op):
    """The chosen experts' outputs, weighted by `shares` and summed. Each matrix is [experts, outputs, inputs]."""

    x: Op
    chosen: Op
    shares: Op  # [batch, tokens, choices, 1]
    matrices: tuple[Op, ...]  # constants, of which the last gives the output

    def infer(self) -> TensorType:
        require(isinstance(self.chosen, ops.TopK) and (*self.chosen.shape, 1) == self.shares.shape, "needs a router")
        require(self.x.width == self.matrices[0].width == self.matrices[-1].size(1), "sizes differ")
        return self.x.type

    def evaluate(self, value: Values) -> Array:
        chosen = value(self.chosen)
        outputs = self.outputs(value(self.x)[..., None, None, :], lambda stack: value(stack)[chosen])
        return np.asarray((outputs[..., 0, :] * value(self.shares)).sum(-2))

    @abstractmethod
    def outputs(self, x: Array, chosen: Values) -> Array:
        """`chosen` gives the chosen experts' parts of a constant."""

    @property
    def experts(self) -> int:
        return self.matrices[0].size(0)

    @property
    def stacks(self) -> list[ops.Constant]:
        return cast(list[ops.Constant], list(self.matrices))


class GatedMixture(Mixture):
    """Its matrices are gate, up and down."""

    gelu: bool  # or else SiLU

    def outputs(self, x: Array, chosen: Values) -> Array:
        gate, up, down = (chosen(each).mT for each in self.matrices)
        activation = (ops.Gelu if self.gelu else ops.Silu)(self.x)
        return np.asarray((activation.apply(x @ gate) * (x @ up)) @ down)


class ClampedMixture(Mixture):
    """Its matrices are gate and up in one, and down. Gate has the first outputs, up the last. They may overlap."""

    biases: tuple[Op, ...]  # for each matrix, [experts, 1, outputs]
    gate_limit: float
    slope: float
    up_range: tuple[float, float]
    up_shift: float

    def outputs(self, x: Array, chosen: Values) -> Array:
        (both, down), (first_bias, last_bias) = map(chosen, self.matrices), map(chosen, self.biases)
        projected, hidden = x @ both.mT + first_bias, down.shape[-1]
        gate, up = np.minimum(projected[..., :hidden], self.gate_limit), projected[..., -hidden:]
        inner = gate * sigmoid(self.slope * gate) * (up.clip(*self.up_range) + self.up_shift)
        return np.asarray(inner @ down.mT + last_bias)


def lower_gated(net: Builder, op: GatedMixture) -> Port:
    x, (gate, up, down) = _tiled(net, op), (net[each] for each in op.matrices)
    gates = net.product(x, gate)
    gates = net.op("Gelu", 7, gates, approximation_mode="TANH") if op.gelu else net.op("Swish", 4, gates)
    return _summed(net, op, net.product(net.binary("Multiply", gates, net.product(x, up)), down))


def lower_clamped(net: Builder, op: ClampedMixture) -> Port:
    def projected(x: Port, index: int) -> Port:
        return net.binary("Add", net.product(x, net[op.matrices[index]]), net[op.biases[index]])

    both, hidden, (low, high) = projected(_tiled(net, op), 0), op.matrices[1].width, op.up_range
    gates = net.binary("Minimum", net.slice(both, 2, 0, hidden), net.floats(op.gate_limit, 3))
    ups = net.op("Clamp", 1, net.slice(both, 2, op.matrices[0].size(1) - hidden), min=low, max=high)
    ups = net.binary("Add", ups, net.floats(op.up_shift, 3))
    return _summed(net, op, projected(net.binary("Multiply", ups, net.op("Swish", 4, gates, net.floats(op.slope))), 1))


def lower_top_k(net: Builder, op: ops.TopK) -> Port:
    return _like_tokens(net, _flat_top_k(net, op), op.x, [op.size(axis) for axis in range(2, op.rank)])


def _flat_top_k(net: Builder, op: ops.TopK) -> Port:
    return net.once(("flat", op), lambda: net.top_k(_flat(net, op.x), net.ints(op.count), "max"))


def _flat(net: Builder, x: Op) -> Port:
    return net.reshape(net[x], [-1, x.width])


def _like_tokens(net: Builder, x: Port, tokens: Op, tail: Sequence[int]) -> Port:
    return net.reshape(x, net.concat(0, net.length(net[tokens], [0, 1]), net.ints(tail)))


def _tiled(net: Builder, op: Mixture) -> Port:
    """[experts, tokens, width]. NPUW looks for mixtures only in a graph that has a layer of such a name."""
    inputs, name = [_flat(net, op.x), net.ints([op.experts, 1])], f"{op.stacks[0].weight.name}.mlp.experts"
    return net.reshape(net.layer("Tile", "opset1", inputs, ["f32"], {}, name)[0], [op.experts, -1, op.width])


def _summed(net: Builder, op: Mixture, outputs: Port) -> Port:
    assert isinstance(op.chosen, ops.TopK)
    zeros = net.op("Broadcast", 3, net.floats(0), net.shape(_flat(net, op.chosen.x)), mode="numpy")
    shares = net.binary("Maximum", net.reshape(net[op.shares], [-1, op.chosen.width]), net.floats(_LEAST_SHARE, 2))
    inputs = zeros, _flat_top_k(net, op.chosen), _through_known_router(net, shares, op.chosen.width), net.ints(1)
    scores = net.op("ScatterElementsUpdate", 12, *inputs, reduction="none", use_init_val=True)
    scores = net.unsqueeze(net.reshape(net.transpose(scores, [1, 0]), [op.experts, 1, -1]), 3)
    weighted = net.binary("Multiply", net.reshape(outputs, [op.experts, 1, -1, op.width]), scores)
    return _like_tokens(net, net.sum(weighted, 0), op.x, [op.width])


def _through_known_router(net: Builder, shares: Port, count: int) -> Port:
    """The shares unchanged, but from ops that look like Gemma 4's router, and that work on `count` numbers a token.

    NPUW of OpenVINO 2026.4 learns how many experts a token chooses only from the routers of three architectures.
    """
    uniform = net.op("Softmax", 8, net.product(shares, net.constant(np.zeros((count, count), np.float32))), axis="-1")
    uniform = net.top_k_values(uniform, net.ints(count))
    uniform = net.binary("Divide", uniform, net.sum(uniform, 1, keep=True))
    multiples = net.gather(net.binary("Multiply", shares, net.floats(count, 2)), net.ints(range(count)), 1)
    return net.slice(net.binary("Multiply", uniform, multiples), 1, 0)
