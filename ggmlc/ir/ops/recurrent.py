"""The ops of recurrent layers, which keep a state of fixed size instead of a KV cache."""

import math

import numpy as np

from ggmlc.ir.node import Array, MultiOp, Op, Values
from ggmlc.ir.types import TensorType, require


class RealTokens(Op):
    """[batch, tokens, 1]: 1 for each of this step's tokens, and 0 for padding. Only the shape of `ids` is used."""

    present: Op  # [batch, past + tokens]
    ids: Op

    def infer(self) -> TensorType:
        require(self.present.rank == self.ids.rank == 2, "needs a mask and ids of rank 2")
        return TensorType((*self.ids.shape, 1))

    def evaluate(self, value: Values) -> Array:
        return value(self.present)[:, -value(self.ids).shape[1] :, None].astype(np.float32)


class CausalConvolution(MultiOp):
    """Convolves each channel over its latest inputs. The results are the outputs and the next history."""

    history: Op  # [batch, channels, taps]: the latest inputs, the oldest first
    x: Op  # [batch, channels, tokens]
    kernel: Op  # [channels, taps]
    real: Op | None = None  # marks padding that comes before the step's tokens, which is then skipped

    def infer_results(self) -> tuple[TensorType, ...]:
        require(self.x.rank == 3 and self.x.shape[1] == self.kernel.shape[0], "needs a kernel for each channel")
        require(self.history.shape == (self.x.shape[0], *self.kernel.shape), "the history does not fit")
        return self.x.type, self.history.type

    def evaluate_results(self, value: Values) -> tuple[Array, ...]:
        inputs, taps = np.concatenate([value(self.history), value(self.x)], 2), self.kernel.width
        if self.real:
            for row, padding in enumerate((value(self.real) == 0).sum((1, 2))):
                inputs[row, :, padding : padding + taps] = value(self.history)[row]
        windows = np.lib.stride_tricks.sliding_window_view(inputs[..., 1:], taps, axis=2)
        return np.einsum("bctk,ck->bct", windows, value(self.kernel)), inputs[..., -taps:]


class DeltaRule(MultiOp):
    """The gated delta rule. The results are the outputs and the next state.

    For each token it decays the state, moves what the state recalls for the key towards the value, and queries it.
    """

    state: Op  # [batch, heads, size, size]
    queries: Op  # [batch, tokens, heads, size], as are keys and values; queries and keys are made unit vectors here
    keys: Op
    values: Op
    log_decay: Op  # [batch, tokens, heads], as is rate
    rate: Op
    epsilon: float

    def infer_results(self) -> tuple[TensorType, ...]:
        require(self.values.rank == 4 and self.queries.type == self.keys.type == self.values.type, "heads differ")
        batch, tokens, heads, size = self.values.shape
        require(self.log_decay.shape == self.rate.shape == (batch, tokens, heads), "needs gates for each head")
        require(self.state.shape == (batch, heads, size, size), "the state does not fit")
        return self.values.type, self.state.type

    def evaluate_results(self, value: Values) -> tuple[Array, ...]:
        queries, keys = (
            x / np.sqrt(np.square(x).sum(-1, keepdims=True) + self.epsilon)
            for x in map(value, (self.queries, self.keys))
        )
        state, values, outputs = value(self.state), value(self.values), []
        for token in range(values.shape[1]):
            key = keys[:, token, :, None]
            state = state * np.exp(value(self.log_decay)[:, token, :, None, None])
            correction = (values[:, token, :, None] - key @ state) * value(self.rate)[:, token, :, None, None]
            state = state + key.swapaxes(2, 3) * correction
            outputs.append((queries[:, token, :, None] @ state)[:, :, 0])
        return np.stack(outputs, 1) / math.sqrt(self.values.width), state


class SelectiveScan(MultiOp):
    """Mamba 2's recurrence. The results are the outputs and the next state.

    For each token it decays the state, adds the outer product of the value and the key, and queries it.
    """

    state: Op  # [batch, heads, value size, key size]
    queries: Op  # [batch, tokens, groups, key size], as are keys; each group serves a run of neighbouring heads
    keys: Op
    values: Op  # [batch, tokens, heads, value size]
    log_decay: Op  # [batch, tokens, heads]

    def infer_results(self) -> tuple[TensorType, ...]:
        require(self.values.rank == 4 and self.queries.type == self.keys.type, "heads differ")
        batch, tokens, heads, size = self.values.shape
        require(
            self.keys.shape[:2] == (batch, tokens) and self.values.size(2) % self.keys.size(2) == 0, "groups differ"
        )
        require(self.log_decay.shape == (batch, tokens, heads), "needs a decay for each head")
        require(self.state.shape == (batch, heads, size, self.keys.width), "the state does not fit")
        return self.values.type, self.state.type

    def evaluate_results(self, value: Values) -> tuple[Array, ...]:
        queries, keys = (value(x).repeat(self.values.size(2) // x.size(2), axis=2) for x in (self.queries, self.keys))
        state, values, decays, outputs = value(self.state), value(self.values), np.exp(value(self.log_decay)), []
        for token in range(values.shape[1]):
            state = state * decays[:, token, :, None, None] + values[:, token, :, :, None] * keys[:, token, :, None]
            outputs.append((state @ queries[:, token, :, :, None])[..., 0])
        return np.stack(outputs, 1), state
