"""The hyperparameters that every architecture has. A block reads any others itself."""

import numpy as np
from msgspec import Struct

from ggmlc.frontends.gguf.metadata import MAX_SIZE, Metadata
from ggmlc.ir.program import Task

MAX_LAYERS = 512


class Config(Struct, frozen=True):
    architecture: str
    task: Task
    causal: bool  # a token attends only to itself and to those before it
    keys: Metadata  # the keys of this architecture, without their prefix
    width: int
    layers: int
    trained_context: int
    experts: int  # 0 for a dense model
    skipped_layers: range  # they predict further tokens for speculative decoding, and do not affect the answer

    @classmethod
    def read(cls, architecture: str, task: Task, causal: bool, keys: Metadata) -> Config:
        width, blocks = keys.size("embedding_length"), keys.size("block_count", most=MAX_LAYERS)
        layers = blocks - keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
        experts = keys.size("expert_count", 0, least=0)
        context = keys.size("context_length")
        return cls(architecture, task, causal, keys, width, layers, context, experts, range(layers, blocks))

    def per_layer(self, key: str, default: int | None = None, *, least: int = 1) -> list[int]:
        """A size for each layer, from a key that holds either one size or a list of them."""
        value = self.keys.get(key)
        if not isinstance(value, np.ndarray):
            return [self.keys.size(key, default, least=least)] * self.layers
        if len(value) < self.layers or value.dtype.kind == "f" or not least <= value.min() <= value.max() <= MAX_SIZE:
            raise self.keys.invalid(key, f"a list of {self.layers} sizes")
        return [int(item) for item in value[: self.layers]]
