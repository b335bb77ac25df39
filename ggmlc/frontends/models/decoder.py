"""A decoder-only language model: an embedding, a stack of layers, and an output layer that gives logits."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.wiring import Chain
from ggmlc.frontends.models.projections import Projection
from ggmlc.frontends.models.tracer import Block, Scope, Tracer
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.program import MAIN, Program, Task
from ggmlc.support.errors import UnsupportedModelError, quoted
from ggmlc.weights.views import Dense

# Scales for a KV cache of 8-bit floats, which cancel out, and the heads with which a model also embeds or ranks.
_NOT_FOR_LOGITS = ("*.k_scale", "*.v_scale", "cls.output.*", "dense_2.*")
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"


class Decoder(Struct, frozen=True):
    layers: Sequence[Block]
    embedding_scale: float = 1.0
    after_embedding: Block = Chain()
    final_norm: Block = RmsNorm("output_norm")
    logit_scale: float = 1.0
    logit_cap: float | None = None
    stream_divisor: int = 1  # a power of two that brings a residual stream known to be huge within float16
    unused_tensors: Sequence[str] = ()  # patterns of those that llama.cpp loads for the architecture, and never uses

    def trace(self, tracer: Tracer) -> Program:
        for pattern in _NOT_FOR_LOGITS:
            tracer.tensors.hide(pattern)
        if unused := [name for pattern in self.unused_tensors for name in tracer.tensors.hide(pattern)]:
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            tracer.notes.append(
                f"As in llama.cpp, this architecture does not use the file's {quoted(unused[0])}{more}."
            )
        vocabulary = tracer.tensors.shape("token_embd.weight")[0]
        x = tracer.projections.embedding("token_embd", tracer.ids, vocabulary, tracer.config.width)
        x = tracer.embedded = self.after_embedding(Scope(tracer), ops.scaled(x, self.embedding_scale))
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
