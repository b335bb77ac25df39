"""A decoder-only language model: a stack, and an output layer that gives logits."""

import numpy as np

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.models.projections import Projection
from ggmlc.frontends.models.stack import Stack
from ggmlc.frontends.models.tracer import Tracer
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.weights.views import Dense

_OTHER_HEADS = ("cls.output.*", "dense_2.*")  # with which a model also ranks or embeds
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"


class Decoder(Stack, frozen=True):
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def trace(self, tracer: Tracer, embedded: Op) -> Graph:
        tracer.tensors.hide(*_OTHER_HEADS)
        hidden, layers = self.hidden(tracer, embedded)
        logits = ops.scaled(_output_layer(tracer)(hidden), self.logit_scale)
        if self.logit_cap:
            logits = ops.SoftCap(logits, self.logit_cap)
        logits = _without_suppressed(tracer.tensors.file.metadata, logits)
        return Graph({"logits": logits}, tuple(tracer.states), layers)


def _output_layer(tracer: Tracer) -> Projection:
    """A file without an output matrix ties it to the embedding."""
    tensors, vocabulary = tracer.tensors, tracer.tensors.shape("token_embd.weight")[0]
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
    bias = Dense.holding("suppressed", banned[None] * np.float32(ops.MASKED))
    return ops.Add(logits, ops.Constant(bias, (logits.width,)))
