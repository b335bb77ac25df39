"""Runs the graphs of `passes.static`: chunked prefill over a cache that the host keeps."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import CacheEntry, HostCache
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, LOGITS, POSITIONS, Graph
from ggmlc.ir.node import Array
from ggmlc.ir.ops.attention import causal_mask
from ggmlc.passes.static import DECODE, PREFILL, mask_name
from ggmlc.support.errors import DamagedArtifactError
from ggmlc.targets.session import Session

Execute = Callable[[str, Mapping[str, Array]], Mapping[str, Array]]  # runs PREFILL or DECODE on its inputs


def describe_host_cache(traced: Graph, static: Graph, length: int | None) -> HostCache:
    entries = [
        CacheEntry(past, new, static.inputs[past].size(1), static.inputs[past].width)
        for past, new in static.carried.items()
    ]
    masks = {mask_name(node.window): node.window for node in traced.nodes if isinstance(node, ops.CausalMask)}
    return HostCache(length, entries, masks, POSITIONS in static.inputs)


class HostCacheSession(Session):
    """Its own runner. Ids and positions are fed as int32, masks as float32, and the cache as `allocate` makes it."""

    prompt_then_singles = False

    def __init__(
        self,
        artifact: Artifact,
        execute: Execute,
        *,
        tolerance: float,
        notes: Sequence[str] = (),
        slow: bool = False,
        pads: bool = True,  # False if the prefill graph takes any count of tokens
        allocate: Callable[[str, tuple[int, ...]], Array] = lambda name, shape: np.zeros(shape, np.float32),
    ) -> None:
        layout, limits = artifact.manifest.host_cache, artifact.manifest.limits
        if layout is None or limits.prefill_chunk is None:
            raise DamagedArtifactError("The manifest does not describe the artefact's cache.")
        self.tolerance, self.notes, self.slow = tolerance, notes, slow
        self._layout, self._chunk, self._execute, self._pads = layout, limits.prefill_chunk, execute, pads
        self._cache = {
            entry.input: allocate(entry.input, (1, entry.heads, layout.length or limits.context, entry.size))
            for entry in layout.entries
        }
        self._filled = 0

    def runner(self) -> "HostCacheSession":
        return self

    def rewind(self, length: int) -> int:
        kept = min(length, self._filled)
        for rows in self._cache.values():
            rows[:, :, kept : self._filled] = 0  # a mask hides old rows, but would not hide a NaN in them
        self._filled = kept
        return kept

    def feed(self, tokens: Sequence[int]) -> Array:
        return np.concatenate([self._step(tokens[i : i + self._chunk]) for i in range(0, len(tokens), self._chunk)])

    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        self.rewind(0)
        self.feed(tokens)
        return {name: rows[:, :, : self._filled] for name, rows in self._cache.items()}

    def _step(self, tokens: Sequence[int]) -> Array:
        count, start = len(tokens), self._filled
        width = self._chunk if self._pads and count > 1 else count
        slots = self._layout.length or start
        # Padding repeats the last token. It comes after the real ones, so causality hides it from them.
        feeds: dict[str, Array] = {IDS: np.pad(np.array(tokens, np.int32), (0, width - count), "edge")[None]}
        if self._layout.takes_positions:
            feeds[POSITIONS] = (start + np.arange(width, dtype=np.int32).clip(max=count - 1))[None]
        present = np.r_[np.arange(slots) < start, np.ones(width, bool)][None]
        feeds |= {name: causal_mask(present, width, window) for name, window in self._layout.masks.items()}
        feeds |= {name: rows[:, :, :slots] for name, rows in self._cache.items()}
        outputs = self._execute(DECODE if count == 1 else PREFILL, feeds)
        for entry in self._layout.entries:
            self._cache[entry.input][:, :, start : start + count] = outputs[entry.output][:, :, :count]
        self._filled += count
        return outputs[LOGITS][0, :count].astype(np.float32)
