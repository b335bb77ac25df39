"""The texts on which a model that embeds or ranks is judged, and what the interpreter makes of them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggmlc.artifact.manifest import Pooled
from ggmlc.driver import samples
from ggmlc.driver.verify.reference import peak_of
from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, PRESENT, Graph
from ggmlc.ir.interpreter import interpret
from ggmlc.ir.node import Array
from ggmlc.runtime.framing import framed
from ggmlc.runtime.tokenizer import Tokenizer

QUERY = "What time is it?"
TEXTS = re.split(r"(?<=[.?])\s+", samples.VERIFICATION.strip())[::2]
_LONG_TEXT, _PAST_WINDOW = 256, 32  # in tokens


class PooledReading(NamedTuple):
    results: Array  # [texts, width]
    peak: float  # the largest activation


def sample_sequences(tokenizer: Tokenizer, pooled: Pooled, graph: Graph, context: int) -> list[list[int]]:
    """Texts of several lengths and scripts, then one that crosses every sliding window."""
    windows = [node.window for node in graph.nodes if isinstance(node, ops.CausalMask | ops.TwoWayMask) and node.window]
    longest = min(max(_LONG_TEXT, max(windows, default=0) + _PAST_WINDOW), context)
    long_text = samples.VERIFICATION * (1 + longest // _LONG_TEXT)
    whole = framed(tokenizer, pooled, [*TEXTS, long_text], QUERY if pooled.width == 1 else None)
    return [ids[:longest] for ids in whole.truncated(longest)]  # the frame alone may be longer


def pooled_reading(graph: Graph, sequences: Sequence[Sequence[int]]) -> PooledReading:
    """Each text by itself and without padding, so that the reference owes nothing to a mask."""
    peaks, results = [0.0], []
    for ids in (np.array([each]) for each in sequences):
        feeds = {IDS: ids, PRESENT: np.ones_like(ids)}
        (result,) = interpret(graph, feeds, observe=lambda node, value: peaks.append(peak_of(node, value))).values()
        results.append(result.ravel())
    return PooledReading(np.stack(results), max(peaks))
