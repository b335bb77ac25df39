"""Runs static graphs: it prefills in chunks, and keeps the KV cache and any recurrent state on the host."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.ir.graph import IDS, POSITIONS
from ggmlc.ir.node import Array
from ggmlc.ir.ops.attention import causal_mask
from ggmlc.ir.ops.whole_text import Pooling, pooling_weights, token_positions, two_way_mask
from ggmlc.ir.program import MAIN
from ggmlc.passes.static import DECODE, POOLING_WEIGHTS, PREFILL, REAL_TOKENS
from ggmlc.support.errors import DamagedArtifactError
from ggmlc.targets.session import Device, Encoder, Session

Execute = Callable[[str, Mapping[str, Array]], Mapping[str, Array]]  # runs the graph of a name on its inputs
Allocate = Callable[[str, tuple[int, ...]], Array]  # makes zeros for the input of a name

_GROWTH = 256  # slots, for a graph that takes a KV cache of any length


class HostCacheSession(Session):
    """It is also its own `Runner`. It feeds ids and positions as int32, and masks as float32."""

    prompt_then_singles = False

    def __init__(
        self,
        artifact: Artifact,
        execute: Execute,
        *,
        tolerance: float,
        notes: Sequence[str] = (),
        slow: bool = False,
        packages: tuple[str, ...] = Session.packages,
        device: Device | None = None,
        pads: bool = True,  # False if the prefill graph takes any count of tokens
        lengths: Sequence[int] = (),  # those that the KV cache may have, if not any
        allocate: Allocate = lambda name, shape: np.zeros(shape, np.float32),
    ) -> None:
        layout, limits = artifact.manifest.host_cache, artifact.manifest.limits
        if layout is None or limits.prefill_chunk is None:
            raise DamagedArtifactError("The manifest does not describe the artefact's KV cache.")
        self.tolerance, self.notes, self.slow = tolerance, notes, slow
        self.packages, self._device = packages, device
        self._layout, self._chunk, self._execute, self._pads = layout, limits.prefill_chunk, execute, pads
        self._result = artifact.manifest.result
        any_length = [*range(_GROWTH, limits.context, _GROWTH), limits.context]
        self._lengths = [layout.length] if layout.length else lengths or any_length
        self._allocate, self._slots = allocate, self._lengths[0]
        self._cache = self._empty_cache()
        self._recurrent = {entry.input: allocate(entry.input, (1, *entry.shape)) for entry in layout.recurrent}
        self._filled = 0

    def runner(self) -> HostCacheSession:
        return self

    def encoder(self) -> Encoder:
        return lambda texts: np.stack(list(map(self._pooled, texts)))

    def hardware(self) -> Device | None:
        return self._device

    def rewind(self, length: int) -> int:
        if length >= self._filled:
            return self._filled
        kept = 0 if self._recurrent else length  # a recurrent state cannot forget only its last tokens
        for rows in self._cache.values():
            rows[:, :, kept : self._filled] = 0  # the mask hides old rows, but would not hide a NaN in them
        for state in self._recurrent.values():
            state[:] = 0
        self._filled = kept
        return kept

    def feed(self, tokens: Sequence[int]) -> Array:
        return np.concatenate(list(self._steps(tokens)), dtype=np.float32)

    def feed_for_last(self, tokens: Sequence[int]) -> Array:
        (results,) = deque(self._steps(tokens), maxlen=1)
        return np.array(results[-1], np.float32)

    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        self.rewind(0)
        self.feed(tokens)
        caches = {name: rows[:, :, : self._filled] for name, rows in self._cache.items()}
        for entry in self._layout.entries:
            ends = np.cumsum(list(entry.parts.values()), dtype=int)
            caches.update(zip(entry.parts, np.split(caches[entry.input], ends, axis=1), strict=False))
        return caches

    def _empty_cache(self) -> dict[str, Array]:
        entries = self._layout.entries
        return {
            entry.input: self._allocate(entry.input, (1, entry.heads, self._slots, entry.size)) for entry in entries
        }

    def _fit_cache(self, length: int) -> None:
        """The cache always has the shape that the graph is given, so that a step need not copy it."""
        if (slots := next((each for each in self._lengths if each >= length), self._slots)) != self._slots:
            self._slots, old = slots, self._cache
            self._cache = self._empty_cache()
            for name, rows in old.items():
                self._cache[name][:, :, : self._filled] = rows[:, :, : self._filled]

    def _pooled(self, tokens: Sequence[int]) -> Array:
        layout, width = self._layout, self._chunk if self._pads else len(tokens)
        present = (np.arange(width) < len(tokens))[None]
        feeds: dict[str, Array] = {IDS: np.resize(np.array(tokens, np.int32), (1, width))}
        if layout.takes_positions:
            feeds[POSITIONS] = token_positions(present).astype(np.int32)
        if layout.pooling:
            feeds[POOLING_WEIGHTS] = pooling_weights(present, Pooling(layout.pooling))
        for name, window in layout.masks.items():
            feeds[name] = two_way_mask(present, window) if layout.two_way else causal_mask(present, width, window)
        result = self._execute(MAIN, feeds).get(self._result.name)
        if result is None or result.size != self._result.width:
            raise DamagedArtifactError("The model does not give the output that its manifest describes.")
        return result.ravel().astype(np.float32)

    def _steps(self, tokens: Sequence[int]) -> Iterator[Array]:
        return (self._step(tokens[start : start + self._chunk]) for start in range(0, len(tokens), self._chunk))

    def _step(self, tokens: Sequence[int]) -> Array:
        count, start = len(tokens), self._filled
        self._fit_cache(start + count)
        width = self._chunk if self._pads and count > 1 else count
        # Causality hides padding that follows the tokens. Recurrent layers can only skip padding that precedes them.
        first = width - count if self._recurrent else 0
        real = slice(first, first + count)
        outputs = self._execute(DECODE if count == 1 else PREFILL, self._feeds(tokens, first, width))
        for entry in self._layout.entries:
            self._cache[entry.input][:, :, start : start + count] = outputs[entry.output][:, :, real]
        for state in self._layout.recurrent:
            self._recurrent[state.input][:] = outputs[state.output]
        self._filled += count
        return outputs[self._result.name][0, real]

    def _feeds(self, tokens: Sequence[int], first: int, width: int) -> dict[str, Array]:
        """For a step of `width` slots, in which the tokens start at slot `first`. Padding repeats the nearest token."""
        places = np.arange(width, dtype=np.int32) - first
        nearest = places.clip(0, len(tokens) - 1)
        feeds: dict[str, Array] = {IDS: np.array(tokens, np.int32)[nearest][None]}
        if self._layout.takes_positions:
            feeds[POSITIONS] = (self._filled + nearest)[None]
        if self._recurrent:
            feeds[REAL_TOKENS] = (places >= 0).astype(np.float32)[None, :, None]
        present = np.r_[np.arange(self._slots) < self._filled, places >= 0][None]
        feeds |= {name: causal_mask(present, width, window) for name, window in self._layout.masks.items()}
        return feeds | self._cache | self._recurrent
