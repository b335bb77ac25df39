"""What decoders and encoders share: an embedding, a stack of layers, and a final norm."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.wiring import Chain
from ggmlc.frontends.models.tracer import Block, Scope, Tracer
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.support.errors import quoted

_CACHE_SCALES = ("*.k_scale", "*.v_scale")  # for a KV cache of 8-bit floats. They cancel out.


class Hidden(NamedTuple):
    normed: Op
    layers: tuple[Op, ...]  # the output of each


class Stack(Struct, frozen=True):
    layers: Sequence[Block]
    embedding_scale: float = 1.0
    after_embedding: Block = Chain()
    for_layers: Callable[[Tracer], Op] | None = None  # looks up a further embedding of each token
    final_norm: Block = RmsNorm("output_norm")
    stream_divisor: int = 1  # a power of two that brings a residual stream known to be huge within float16
    unused_tensors: Sequence[str] = ()  # patterns of those that llama.cpp loads for the architecture, and never uses

    def embedded(self, tracer: Tracer) -> Op:
        vocabulary = tracer.tensors.shape("token_embd.weight")[0]
        x = tracer.projections.embedding("token_embd", tracer.token_ids, vocabulary, tracer.config.width)
        return ops.scaled(x, self.embedding_scale)

    def hidden(self, tracer: Tracer, embedded: Op) -> Hidden:
        tracer.tensors.hide(*_CACHE_SCALES)
        if unused := tracer.tensors.hide(*self.unused_tensors):
            more = f" and {len(unused) - 1} more" if unused[1:] else ""
            tracer.notes.append(
                f"As in llama.cpp, this architecture does not use the file's {quoted(unused[0])}{more}."
            )
        embedded, tracer.for_layers = tracer.supplied(embedded, self.for_layers and self.for_layers(tracer))
        x = tracer.embedded = self.after_embedding(Scope(tracer), embedded)
        layers = tuple(x := tracer.after_layer(i, layer(Scope(tracer, i), x)) for i, layer in enumerate(self.layers))
        return Hidden(self.final_norm(Scope(tracer), x), layers)
