"""What the layers share while a model is traced: tensors, inputs, masks, rotary tables and state."""

import numpy as np

from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.blocks.rotary import original_context, read_rotation
from ggmlc.frontends.models.config import Config, LayerConfig
from ggmlc.frontends.models.projections import Adapter, Projections
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, POSITIONS, PRESENT
from ggmlc.ir.node import Op
from ggmlc.ir.types import BATCH, PAST, TOKENS, Kind, Length, TensorType
from ggmlc.support.once import Once
from ggmlc.weights.views import Dense


class Tracer:
    def __init__(self, config: Config, tensors: Tensors, adapter: Adapter | None, context: int) -> None:
        self.config = config
        self.architecture = config.architecture
        self.tensors = tensors
        self.projections = Projections(tensors, adapter)
        self.ids = ops.Input(IDS, TensorType((BATCH, TOKENS), Kind.INT))
        self.present = ops.Input(PRESENT, TensorType((BATCH, PAST + TOKENS), Kind.INT))
        self.caches: dict[int, tuple[Op, Op]] = {}
        self.state_outputs: dict[str, Op] = {}
        self.carried: dict[str, str] = {}
        self._positions = ops.Input(POSITIONS, TensorType((BATCH, TOKENS), Kind.INT))
        self._context = context
        self._once = Once()

    def norm(self, name: str | None, x: Op, *, scale: float = 1.0) -> Op:
        """An RMS norm with the named gain, if any, times `scale`."""
        gain = self.tensors.constant(f"{name}.weight", x.width) if name else self._ones(x.width)
        if scale != 1:
            own = gain.weight
            gain = ops.Constant(Dense(own.name, 1, x.width, lambda *rows: own.floats(*rows) * scale), (x.width,))
        return ops.RmsNorm(x, gain, self.config.epsilon)

    def mask(self, window: int | None) -> Op:
        return self._once(("mask", window), lambda: ops.CausalMask(self.present, self.ids, window))

    def rotary_tables(self, layer: LayerConfig) -> tuple[Op, Op]:
        def tables() -> tuple[Op, Op]:
            return ops.RotaryTable(self._positions, *rotation, False), ops.RotaryTable(self._positions, *rotation, True)

        rotation = self._once(
            ("rotation", layer.window), lambda: read_rotation(self.config, layer, self.tensors, self._context)
        )
        return self._once(rotation, tables)

    def query_temperature(self) -> Op:
        period, strength = original_context(self.config), self.config.scales.query_temperature
        return self._once("temperature", lambda: ops.QueryTemperature(self._positions, period, strength))

    def state(self, name: str, *shape: Length) -> ops.Input:
        return ops.Input(name, TensorType((BATCH, *shape)))

    def carry(self, past: ops.Input, name: str, following: Op) -> Op:
        """Make `following` the output that the next step takes as `past`."""
        self.carried[past.name] = name
        self.state_outputs[name] = following
        return following

    def _ones(self, width: int) -> ops.Constant:
        ones = Dense("ones", 1, width, lambda start, stop: np.ones((1, width), np.float32))
        return self._once(("ones", width), lambda: ops.Constant(ones, (width,)))
