"""Traces a language model that reads pictures too.

All that a token brings travels in one vector: its embedding, any embedding for each layer, and any deepstack. A runtime
then needs no further inputs, and can cut a prompt anywhere.
"""

from dataclasses import replace

import numpy as np

from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.projections import Adapter
from ggmlc.frontends.models.towers.tracer import Tower
from ggmlc.frontends.models.tracer import StepTracer
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, POSITIONS, Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.ir.node import Op
from ggmlc.ir.types import Kind, TensorType
from ggmlc.ir.vision import FEATURES, TOKEN_TYPES, TOWER
from ggmlc.weights.views import Dense


class SeeingTracer(StepTracer):
    def __init__(self, config: Config, tensors: Tensors, adapter: Adapter | None, context: int, tower: Tower) -> None:
        super().__init__(config, tensors, adapter, context)
        self.tower, self._deepstack = tower, list[Op]()
        self._types = ops.Input(TOKEN_TYPES, self.ids.type)
        if rows := tower.vision.position_rows:
            positions = ops.Input(POSITIONS, TensorType((rows, *self.ids.shape), Kind.INT))
            self.axes = [ops.Row(positions, row) for row in range(rows - 3, rows)]
            self.positions = self.axes[0]
        elif tower.vision.interface == "gemma3":  # GenAI counts its prompt from 1, and its answer from 0
            self.positions = ops.CountedPositions(self.present, self.ids)

    @property
    def token_ids(self) -> Op:
        """The tokenizer may have gained markers that have no embedding. A picture's vectors take their place."""
        return self.once("ids", lambda: ops.Capped(self.ids, self.tensors.shape("token_embd.weight")[0] - 1))

    def mask(self, window: int | None) -> Op:
        """Gemma 4 reads a picture both ways only in its layers with a sliding window."""
        causal, vision = super().mask(window), self.tower.vision
        if not vision.two_way or not (window or vision.interface == "gemma3"):
            return causal
        return self.once(("pictures", window), lambda: ops.WithinPictures(causal, self._types))

    def supplied(self, embedded: Op, for_layers: Op | None) -> tuple[Op, Op | None]:
        parts = [embedded, *([for_layers] if for_layers else []), *[ops.scaled(embedded, 0.0)] * self.tower.deepstack]
        if not parts[1:]:
            return ops.Supplied(embedded), None
        whole, ends = ops.Supplied(ops.Concat(tuple(parts), 2)), np.cumsum([part.width for part in parts]).tolist()
        embedded, *rest = (ops.Slice(whole, end - part.width, end) for part, end in zip(parts, ends, strict=True))
        if for_layers:
            self.tower = _with_vector_of_first_token(self.tower, for_layers)
            return embedded, rest[0]
        self._deepstack = list(rest)
        return embedded, None

    def after_layer(self, index: int, x: Op) -> Op:
        return ops.Add(x, self._deepstack[index]) if index < len(self._deepstack) else x


def _with_vector_of_first_token(tower: Tower, for_layers: Op) -> Tower:
    """For its layers' own embeddings, each token of a picture counts as token 0."""
    lookup, graph = Graph({FEATURES: for_layers}), tower.graphs[TOWER]
    row = Dense("token_0", 1, for_layers.width, lambda *_: interpret(lookup, {IDS: np.zeros((1, 1), int)})[FEATURES][0])
    for_each = ops.Add(ops.scaled(ops.Slice(graph.result, 0, 1), 0.0), ops.Constant(row, (row.columns,)))
    return tower._replace(graphs={TOWER: replace(graph, results={FEATURES: ops.Concat((graph.result, for_each), 2)})})
