"""A decoder-only language model: an embedding, a stack of layers, and an output layer that gives logits."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.projections import Projection
from ggmlc.frontends.models.tracer import Block, Scope, Tracer
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.program import MAIN, Program, Task
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.weights.views import Dense

_IMAGE_KEYS = ("n_deepstack_layers", "deepstack_mapping")  # the layers in which a vision model adds image features
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"


class Decoder(Struct, frozen=True):
    layers: Sequence[Block]
    embedding_scale: float = 1.0
    final_norm: Block = RmsNorm("output_norm")
    logit_scale: float = 1.0
    logit_cap: float | None = None
    stream_divisor: int = 1  # a power of two that brings a residual stream known to be huge within float16
    unused_keys: Sequence[str] = ()  # converters write them, and llama.cpp's graph does not depend on them

    def trace(self, tracer: Tracer) -> Program:
        tracer.config.keys.ignore(*self.unused_keys, *_IMAGE_KEYS)
        vocabulary = tracer.tensors.shape("token_embd.weight")[0]
        x = tracer.projections.embedding("token_embd", tracer.ids, vocabulary, tracer.config.width)
        x = tracer.embedded = ops.scaled(x, self.embedding_scale)
        layers = tuple(x := layer(Scope(tracer, index), x) for index, layer in enumerate(self.layers))

        logits = ops.scaled(_output_layer(tracer, vocabulary)(self.final_norm(Scope(tracer), x)), self.logit_scale)
        if self.logit_cap:
            logits = ops.SoftCap(logits, self.logit_cap)
        logits = _without_suppressed(tracer.tensors.file.metadata, logits)
        return Program(Task.GENERATE, {MAIN: Graph({"logits": logits}, tuple(tracer.states), layers)})


def _output_layer(tracer: Tracer, vocabulary: int) -> Projection:
    """A file without an output matrix ties it to the embedding."""
    tensors = tracer.tensors
    if "output.weight" in tensors:
        return tracer.projections.dense("output", vocabulary, tracer.config.width)
    if tracer.adapter and "token_embd.weight.lora_a" in tracer.adapter.tensors:
        raise UnsupportedModelError(
            "The adapter changes an embedding that is also the model's output layer, which is not supported.",
            "Merge the adapter into the model before converting it to GGUF.",
        )
    bias = tensors.constant("output.bias", vocabulary).weight if "output.bias" in tensors else None
    return Projection(tensors.matrix("token_embd.weight", vocabulary, tracer.config.width), bias=bias)


def _without_suppressed(metadata: Metadata, logits: Op) -> Op:
    """The file may ban some tokens. Banning them in the graph makes that hold under any sampler."""
    if _SUPPRESSED not in metadata:
        return logits
    if (ids := metadata.array(_SUPPRESSED)).dtype.kind not in "iu":
        raise metadata.invalid(_SUPPRESSED, "a list of token ids")
    if not (banned := np.isin(np.arange(logits.width), ids)).any():
        return logits
    bias = Dense("suppressed", 1, logits.width, lambda start, stop: banned[None] * np.float32(ops.MASKED))
    return ops.Add(logits, ops.Constant(bias, (logits.width,)))
