"""Per-layer embeddings: each layer has a second, small embedding of the token."""

import math

from msgspec import Struct

from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.tracer import Scope, Tracer
from ggmlc.ir import ops
from ggmlc.ir.node import Op


class LayerEmbedding(Struct, frozen=True):
    """Gates the layer's own embedding with its input, and projects it back to the model's width."""

    width: int

    def __call__(self, scope: Scope, x: Op) -> Op:
        start = self.width * (scope.layer or 0)
        own = ops.Slice(scope.tracer.once(self, lambda: self._of_all_layers(scope.tracer)), start, start + self.width)
        gate = ops.Gelu(scope.dense("inp_gate", self.width, x.width)(x))
        return scope.dense("proj", x.width, self.width)(ops.Multiply(gate, own))

    def looked_up(self, tracer: Tracer) -> Op:
        rows, total = tracer.tensors.shape("token_embd.weight")[0], self.width * tracer.config.layers
        table = tracer.tensors.matrix("per_layer_token_embd.weight", rows, total)
        return ops.scaled(ops.Embedding(tracer.token_ids, table), math.sqrt(self.width / 2))

    def _of_all_layers(self, tracer: Tracer) -> Op:
        """The sum of a lookup and a projection of the main embedding, with the layers side by side."""
        x, tensors, total = tracer.embedded, tracer.tensors, self.width * tracer.config.layers
        assert tracer.for_layers
        matrix = tensors.matrix("per_layer_model_proj.weight", total, x.width)
        projected = ops.Reshape(ops.Linear(ops.scaled(x, 1 / math.sqrt(x.width)), matrix), 2, (-1, self.width))
        normed = ops.Reshape(RmsNorm("per_layer_proj_norm")(Scope(tracer), projected), 2, (total,))
        return ops.Add(ops.scaled(normed, math.sqrt(0.5)), tracer.for_layers)
