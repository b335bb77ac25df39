"""Restates the ops of a mixture of experts as one `Mixture`, with the same values."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.targets.npu.mixtures import ClampedMixture, GatedMixture, Mixture
from ggmlc.targets.openvino.experts import outputs_and_shares
from ggmlc.weights.form import Element, Floats, Form, Part, Rows
from ggmlc.weights.views import Dense, RowRange, Stacked, as_floats, with_half_scales
from ggmlc.weights.weight import Weight

REQUANTISED = "--weights int8 or int4"
_UNKNOWN_ACTIVATION = "Intel's pipeline has no pattern for their activation"


class Unfit(Exception):
    """Why NPUW cannot run only the chosen experts of a mixture, and any option with which it could."""

    def __init__(self, reason: str, option: str | None = None) -> None:
        super().__init__(reason)
        self.option = option


def as_mixture(node: Op) -> Mixture | None:
    """None unless the node ends a mixture."""
    if not (found := outputs_and_shares(node)):
        return None
    down = _Projection.of(found[0])
    if not isinstance(inner := down.product.x, ops.Multiply):
        raise Unfit(_UNKNOWN_ACTIVATION)
    router = down.product.chosen, found[1]
    # The patterns have no place for the factor that keeps the stream within float16. It moves to the input, and the
    # gate makes up for it.
    ups, factor = _unscaled(inner.right)
    match inner.left, ups:
        case ops.Silu(x=gates) | ops.Gelu(x=gates), _:
            gate, up = _Projection.of(gates), _Projection.of(ups)
            if gate.bias or up.bias or down.bias:
                raise Unfit("Intel's pipeline has no pattern for their biases")
            matrices = map(down.stack, [gate.matrices(1 / factor), up.matrices(), down.matrices()])
            return GatedMixture(up.input(factor), *router, tuple(matrices), isinstance(inner.left, ops.Gelu))
        case (
            ops.Multiply(left=ops.Clamp(x=gates, high=limit), right=ops.Sigmoid(x=sloped)),
            ops.Add(left=ops.Clamp(x=unclamped, low=low, high=high), right=ops.Scalar(number=shift)),
        ):
            gate, up = _Projection.of(gates), _Projection.of(unclamped)
            both = _interleaved(gate.matrices(1 / factor), up.matrices(), down.product.experts)
            matrices = map(down.stack, [both, down.matrices()])
            biases = map(down.stack, [_side_by_side(gate.biases(), up.biases(factor)), down.biases()])
            return ClampedMixture(
                up.input(factor),
                *router,
                tuple(matrices),
                tuple(biases),
                gate_limit=limit,
                slope=_unscaled(sloped)[1],
                up_range=(low * factor, high * factor),
                up_shift=shift * factor,
            )
        case ops.Clamp(x=unclamped, low=0.0, high=high), same if same is inner.left:
            # A squared ReLU. Without a slope, the gate gives half of its input.
            up, root = _Projection.of(unclamped), math.sqrt(2 * factor)
            matrices = map(down.stack, [up.matrices(), down.matrices()])
            biases = map(down.stack, [up.biases(root), down.biases()])
            return ClampedMixture(up.input(root), *router, tuple(matrices), tuple(biases), high, 0.0, (0.0, high), 0.0)
    raise Unfit(_UNKNOWN_ACTIVATION)


@dataclass(frozen=True)
class _Projection:
    """product * scales + bias * bias_factor, where `scales` and `bias` have a row for each expert."""

    product: ops.ExpertLinear
    scales: Weight | None = None
    bias: Weight | None = None
    bias_factor: float = 1.0

    @classmethod
    def of(cls, node: Op) -> _Projection:
        match node:
            case ops.ExpertLinear() if node.weight.form.has_offsets:
                raise Unfit("their type has offsets", REQUANTISED)
            case ops.ExpertLinear():
                return cls(node)
            case ops.Multiply(left=product, right=ops.Embedding(weight=scales)):
                return replace(cls.of(product), scales=scales)
            case ops.Add(left=product, right=term):
                term, factor = _unscaled(term)
                if not isinstance(term, ops.Embedding):
                    raise Unfit("they have an adapter")
                return replace(cls.of(product), bias=term.weight, bias_factor=factor)
        raise Unfit(_UNKNOWN_ACTIVATION)

    def input(self, factor: float) -> Op:
        return ops.scaled(ops.Reshape(self.product.x, 2, (-1,)), factor)

    def matrices(self, factor: float = 1.0) -> Weight:
        return _Scaled(self.product.weight, self.product.experts, factor, self.scales)

    def biases(self, factor: float = 1.0) -> Weight:
        def floats(start: int, stop: int) -> Floats:
            if not self.bias:
                return np.zeros((stop - start, self.product.width), np.float32)
            return self.bias.floats(start, stop) * np.float32(factor * self.bias_factor)

        return Dense(f"{self.product.weight.name}.bias", self.product.experts, self.product.width, floats)

    def stack(self, weight: Weight) -> Op:
        return ops.Constant(weight, (self.product.experts, weight.rows // self.product.experts, weight.columns))


def _unscaled(node: Op) -> tuple[Op, float]:
    match node:
        case ops.Multiply(left=x, right=ops.Scalar(number=factor)):
            return x, factor
    return node, 1.0


def _side_by_side(left: Weight, right: Weight) -> Weight:
    def floats(start: int, stop: int) -> Floats:
        return np.hstack([left.floats(start, stop), right.floats(start, stop)])

    return Dense(f"{left.name}+{right.name}", left.rows, left.columns + right.columns, floats)


def _interleaved(gate: Weight, up: Weight, experts: int) -> Weight:
    if gate.form != up.form:
        raise Unfit("their gate and up projections differ in type", REQUANTISED)
    pairs = zip(RowRange.equal_parts(gate, experts), RowRange.equal_parts(up, experts), strict=True)
    return Stacked([matrix for pair in pairs for matrix in pair], f"{gate.name}+{up.name}")


class _Scaled(Weight):
    """Experts' matrices with factors in their scales. Floats get a scale for each row, since the patterns need one."""

    def __init__(self, base: Weight, experts: int, factor: float, for_each_expert: Weight | None) -> None:
        self.base = base if base.form.group else as_floats(base, Element.F16)
        self.name, self.rows, self.columns, self.rows_together = base.name, base.rows, base.columns, base.rows_together
        self.form = base.form if base.form.group else Form(Element.F16, base.columns)
        self._experts, self._factor, self._for_each_expert = experts, np.float32(factor), for_each_expert

    @property
    def working_row_size(self) -> int:
        return self.base.working_row_size

    def read(self, start: int, stop: int) -> Rows:
        rows = self.base.read(start, stop)
        scales = rows.values(Part.SCALES) if rows.form.group else np.ones((stop - start, 1), np.float32)
        if self._for_each_expert:
            experts = np.arange(start, stop) // (self.rows // self._experts)
            scales = scales * self._for_each_expert.floats(0, self._experts)[experts]
        return with_half_scales(self, rows, scales * self._factor)
