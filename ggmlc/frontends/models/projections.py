"""A weight matrix with all that files attach to it: an output scale, a bias, and a LoRA adapter's correction."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.ir.ops import scaled
from ggmlc.support.errors import GgmlcError, UnsupportedModelError, quoted
from ggmlc.weights.views import Dense, Stacked
from ggmlc.weights.weight import StoredWeight, Weight


def auxiliary(weight: StoredWeight) -> StoredWeight:
    return replace(weight, auxiliary=True)


def columns_of(weight: Weight, order: NDArray[np.intp]) -> Weight:
    return Dense(weight.name, weight.rows, len(order), lambda start, stop: weight.floats(start, stop)[:, order])


@dataclass(frozen=True)
class LowRank:
    down: StoredWeight
    up: StoredWeight
    scale: float


@dataclass(frozen=True)
class Projection:
    """For a mixture, `weight` stacks the experts' matrices, and `scale` and `bias` have a row for each expert."""

    weight: Weight
    experts: int = 1
    scale: Weight | None = None
    bias: Weight | None = None
    correction: LowRank | None = None

    def __call__(self, x: Op, chosen: Op | None = None) -> Op:
        def multiply(x: Op, weight: Weight) -> Op:
            return ops.Linear(x, weight) if chosen is None else ops.ExpertLinear(x, chosen, weight, self.experts)

        def vector(weight: Weight) -> Op:
            return ops.Constant(weight, (weight.columns,)) if chosen is None else ops.Embedding(chosen, weight)

        y = multiply(x, self.weight)
        if self.scale:
            y = ops.Multiply(y, vector(self.scale))
        if low_rank := self.correction:
            y = ops.Add(y, multiply(scaled(multiply(x, low_rank.down), low_rank.scale), low_rank.up))
        return ops.Add(y, vector(self.bias)) if self.bias else y

    def outputs(self, label: str, order: NDArray[np.intp]) -> Projection:
        """The projection that gives only these outputs, in this order."""
        rows = (np.arange(self.experts)[:, None] * (self.weight.rows // self.experts) + order).ravel()

        def select(weight: Weight) -> StoredWeight:
            assert isinstance(weight, StoredWeight)
            return weight.selected(f"{weight.name}.{label}", rows)

        return replace(
            self,
            weight=select(self.weight),
            bias=self.bias and columns_of(self.bias, order),
            correction=self.correction and replace(self.correction, up=select(self.correction.up)),
        )

    def split(self, **sizes: int) -> list[Projection]:
        """The projections that were fused into this one."""
        ends = np.cumsum(list(sizes.values()))
        return [self.outputs(label, np.arange(end - sizes[label], end)) for label, end in zip(sizes, ends, strict=True)]


class Adapter:
    """A LoRA adapter. Its matrices stay beside the base weights, which therefore keep their codes."""

    def __init__(self, file: ModelFile, architecture: str) -> None:
        keys = file.metadata
        if keys.text("general.type", "") != "adapter" or keys.text("adapter.type", "") != "lora":
            raise GgmlcError(
                f"{file.name} is not a LoRA adapter.", "Make one with llama.cpp's convert_lora_to_gguf.py."
            )
        if (meant_for := keys.text("general.architecture")) != architecture:
            raise GgmlcError(
                f"{file.name} adapts a {quoted(meant_for)} model, not a {quoted(architecture)} one.",
                "Give the base model that it was trained on.",
            )
        if "adapter.alora.invocation_tokens" in keys:
            raise UnsupportedModelError(
                f"{file.name} is an activated LoRA, which is not supported.", "Use a plain LoRA."
            )
        self.tensors = Tensors(file)
        self._alpha = keys.number("adapter.lora.alpha", 0.0)
        # The converter copies norms into some adapters, and llama.cpp ignores them.
        self.tensors.skip(name for name in file.tensors if name.endswith("_norm.weight"))

    def correction(self, name: str, *shape: int, lookup: bool = False) -> LowRank | None:
        """For an embedding's `lookup`, `down` is a table with a row for each token."""
        if f"{name}.lora_a" not in self.tensors:
            return None
        *experts, rows, columns = shape
        rank = self.tensors.shape(f"{name}.lora_b")[-1]
        down = self.tensors.matrix(f"{name}.lora_a", *experts, *((rows, rank) if lookup else (rank, columns)))
        up = self.tensors.matrix(f"{name}.lora_b", *experts, columns if lookup else rows, rank)
        return LowRank(auxiliary(down), auxiliary(up), self._alpha / rank if self._alpha else 1.0)


class Projections:
    def __init__(self, tensors: Tensors, adapter: Adapter | None) -> None:
        self._tensors = tensors
        self._adapter = adapter

    def dense(self, name: str, rows: int, columns: int) -> Projection:
        return self._attached(name, self._tensors.matrix(f"{name}.weight", rows, columns), (), rows)

    def gate(self, name: str, rows: int, columns: int) -> Projection:
        """A projection with few outputs, such as a router. It is too sensitive to requantise."""
        return self._attached(name, auxiliary(self._tensors.matrix(f"{name}.weight", rows, columns)), (), rows)

    def experts(self, name: str, experts: int, rows: int, columns: int) -> Projection:
        single = name.removesuffix("_exps")
        if f"{single}.0.weight" not in self._tensors:
            return self._attached(
                name, self._tensors.matrix(f"{name}.weight", experts, rows, columns), (experts,), rows
            )
        # Early Mixtral files have a tensor for each expert.
        matrices = [self._tensors.matrix(f"{single}.{expert}.weight", rows, columns) for expert in range(experts)]
        if len({matrix.format for matrix in matrices}) > 1:
            raise UnsupportedModelError(f"The experts of {quoted(single)} differ in type, which is not supported.")
        return self._attached(name, Stacked(matrices, f"{name}.weight"), (experts,), rows)

    def embedding(self, name: str, ids: Op, rows: int, columns: int) -> Op:
        x: Op = ops.Embedding(ids, self._tensors.matrix(f"{name}.weight", rows, columns))
        if low_rank := self._adapter and self._adapter.correction(f"{name}.weight", rows, columns, lookup=True):
            x = ops.Add(x, ops.Linear(scaled(ops.Embedding(ids, low_rank.down), low_rank.scale), low_rank.up))
        return x

    def _attached(self, name: str, weight: Weight, stack: tuple[int, ...], rows: int) -> Projection:
        experts, scale, bias = weight.rows // rows, None, None
        if f"{name}.scale" in self._tensors:
            factors = self._tensors.matrix(f"{name}.scale", experts)
            scale = Dense(factors.name, experts, 1, lambda start, stop: factors.floats(0, 1).T[start:stop])
        if f"{name}.bias" in self._tensors:
            bias = self._tensors.constant(f"{name}.bias", *stack, rows).weight
        self._tensors.skip([f"{name}.input_scale"])  # for kernels that round activations to four bits
        adapter = self._adapter
        correction = adapter.correction(f"{name}.weight", *stack, rows, weight.columns) if adapter else None
        return Projection(weight, experts, scale, bias, correction)
