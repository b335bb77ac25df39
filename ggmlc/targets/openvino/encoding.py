"""Runs a model that embeds or ranks, on batches of texts."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggmlc.ir.graph import IDS, PRESENT
from ggmlc.ir.node import Array
from ggmlc.support.openvino_library import genai, ov

_BATCH_TOKENS = 512  # with their padding. A larger batch is no faster, because it falls out of the processor's cache.
_MOST_PADDING = 1 / 8  # of a batch


class BatchEncoder:
    """Runs as many batches at once as the device asks for. `length` is that of a static model, which takes one text."""

    def __init__(self, compiled: Any, length: int | None = None) -> None:
        self._queue, self._length = ov.AsyncInferQueue(compiled, 1 if length else 0), length
        self._width = compiled.output().get_partial_shape()[-1].get_length()

    def __call__(self, texts: Sequence[Sequence[int]]) -> Array:
        results = np.full((len(texts), self._width), np.nan, np.float32)

        def collect(request: Any, indices: list[int]) -> None:
            results[indices] = request.get_output_tensor().data.reshape(len(indices), -1, self._width)[:, 0]

        self._queue.set_callback(collect)
        try:
            for indices in [[index] for index in range(len(texts))] if self._length else _batches(texts):
                ids, present = np.zeros((2, len(indices), self._length or len(texts[indices[0]])), np.int64)
                for row, index in enumerate(indices):
                    ids[row, : len(texts[index])], present[row, : len(texts[index])] = texts[index], 1
                self._queue.start_async({IDS: ids, PRESENT: present}, indices)
        finally:
            self._queue.wait_all()
        return results


def _batches(texts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """The indices of texts of like length, the longest first."""
    batch: list[int] = []
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index])):
        longest = len(texts[batch[0]]) if batch else 0
        if (len(batch) + 1) * longest > _BATCH_TOKENS or len(texts[index]) < (1 - 2 * _MOST_PADDING) * longest:
            yield batch
            batch = []
        batch.append(index)
    yield batch


def genai_results(folder: Path, device: str, texts: Sequence[str], query: str | None) -> Array:
    """With no settings, as in a user's own program."""
    if query is None:
        return np.array(genai.TextEmbeddingPipeline(folder, device).embed_documents(list(texts)), np.float32)
    ranked = genai.TextRerankPipeline(folder, device, top_n=len(texts)).rerank(query, list(texts))
    return np.array([[score] for _, score in sorted(ranked)], np.float32)
