"""Chooses the codes of requantised weights so that the model's activations change least on a text.

The exact model and the rounded one read the text side by side, one projection at a time. Each matrix is rounded for the
inputs that it gets from the rounded layers before it, and is first adjusted to undo some of their error.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from threadpoolctl import ThreadpoolController

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph, weight_of
from ggmlc.ir.interpreter import first_feeds
from ggmlc.ir.node import Array, Op
from ggmlc.ir.stepwise import Map, StepwiseRun
from ggmlc.passes.spaces import Product
from ggmlc.passes.weights import WEIGHTED, convert_weights
from ggmlc.support.errors import UnsupportedModelError, quoted
from ggmlc.weights.feedback import Feedback, Moments
from ggmlc.weights.form import Floats, Rows
from ggmlc.weights.quantizer import Requantized
from ggmlc.weights.spooled import Spooled
from ggmlc.weights.views import InMemory
from ggmlc.weights.weight import Weight

Site = list[Product]  # the requantised products that read one input

_UNDONE_SHARE = 0.4  # of the earlier layers' error. Undoing all of it fits the text, and does worse on any other.
_LARGEST_EMPHASIS = 4  # of a token, over the usual one
_BATCH_TOKENS, _MIXTURE_BATCH_TOKENS = (
    512,
    2048,
)  # a mixture's experts are too large to hold, and are read for each batch
_MAX_THREADS = 6  # each holds a batch's widest activations several times over
_ELEMENTS_AT_ONCE = 1 << 22  # of a matrix


def calibration_work(graph: Graph, tokens: int) -> int:
    """The total of what `calibrate` reports as it advances."""
    return sum(_work(graph, site, tokens) for site in _sites(graph))


def calibrate(graph: Graph, texts: Array, folder: Path, advance: Callable[[int], object]) -> Graph:
    """A pass. `texts` is [texts, tokens]. The new weights lie in `folder`, which must outlast the graph."""
    controller = ThreadpoolController()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:

        def map_batches(step: Callable[[int], None], indices: Iterable[int]) -> None:
            with controller.limit(limits=1, user_api="blas"):  # threads by batch also speed up what is not a product
                list(pool.map(step, indices))

        calibration = _Calibration(graph, texts, folder, map_batches)
        for site in _sites(graph):
            calibration.fit(site)
            advance(_work(graph, site, texts.size))
    return convert_weights(graph, lambda weight: calibration.fitted.get(weight, weight))


def _sites(graph: Graph) -> list[Site]:
    sites: dict[tuple[Op, ...], Site] = {}
    for node in graph.nodes:
        if isinstance(node, Product) and isinstance(node.weight, Requantized):
            sites.setdefault(tuple(node.operands.values()), []).append(node)
    return list(sites.values())


def _work(graph: Graph, site: Site, tokens: int) -> int:
    """Roughly the arithmetic that a site takes. The output layer is rounded, but never run."""
    columns, run = site[0].weight.columns, graph.layer_of[site[0]] < len(graph.layers)
    return columns * (tokens * columns + sum(4 * each.weight.rows * (columns + run * tokens) for each in site))


class _Calibration:
    def __init__(self, graph: Graph, texts: Array, folder: Path, map_batches: Map) -> None:
        mixture = graph.has(ops.ExpertLinear)
        step = max((_MIXTURE_BATCH_TOKENS if mixture else _BATCH_TOKENS) // texts.shape[1], 1)
        batches = [first_feeds(graph, texts[start : start + step]) for start in range(0, len(texts), step)]
        stateless = Graph(graph.results, layers=graph.layers)
        self._exact, self._rounded = (StepwiseRun(stateless, batches, map_batches) for _ in range(2))
        self._users = {operand: node for node in stateless.nodes for operand in node.operands.values()}
        self._uses = Counter(operand for node in stateless.nodes for operand in node.operands.values())
        self._tables = {node.weight for node in graph.nodes if isinstance(node, ops.Embedding)}
        self._folder = folder
        self.fitted: dict[Weight, Weight] = {}

    def fit(self, site: Site) -> None:
        first = site[0]
        inputs = self._rounded.advance(first.x, self._as_rounded)
        if not all(np.isfinite(np.vdot(x, x)) for x in inputs):
            raise UnsupportedModelError(
                f"The model's activations overflow before {quoted(first.weight.name)}, so it cannot be calibrated.",
                "Check that the file is sound with exact weights, or add --calibration none.",
            )
        if isinstance(first, ops.ExpertLinear):
            self._exact.advance(first.x, _as_exact)
            self._fit_experts(site, inputs)
        elif first.weight in self._tables:  # its rows are looked up too, and must stay near their values
            self._save(first, _Rounding(Feedback(Moments.of(_flat(inputs)))))
        elif len(site) == 1 and first.width <= 2 * first.x.width and first in self._users:
            self._fit_to_outputs(first, _flat(inputs))
        else:
            self._fit_to_inputs(site, _flat(inputs))

    def _fit_to_inputs(self, site: Site, inputs: list[Floats]) -> None:
        """Estimates the exact model's input from the rounded one's, which serves any count of matrices."""
        feedback, exact = Feedback(Moments.of(inputs)), _flat(self._exact.advance(site[0].x, _as_exact))
        drift = feedback.regression((own, wanted - own) for own, wanted in zip(inputs, exact, strict=True))
        for product in site:
            self._save(product, _Rounding(feedback, lambda matrix, start: matrix @ drift))

    def _fit_to_outputs(self, product: Product, inputs: list[Floats]) -> None:
        """Aims at the exact model's residual stream, so that it also undoes error which is in the stream already."""
        goal = self._last_sum(product)
        misses = _flat(self._rounded.peek(goal, lambda op: (_as_exact if _same(op, product) else self._as_rounded)(op)))
        wanted = _flat(self._exact.advance(goal, _as_exact))
        # A norm follows, so an error counts relative to the token's size. A text's first token is huge.
        sizes = [np.linalg.norm(each, axis=1, keepdims=True) for each in wanted]
        usual = np.median(np.concatenate(sizes)) or np.float32(1)
        emphases = [usual / size.clip(min=usual / _LARGEST_EMPHASIS) for size in sizes]
        for miss, exact, emphasis in zip(misses, wanted, emphases, strict=True):
            np.multiply(exact - miss, emphasis, out=miss)
        emphasised = _Products(inputs, emphases)
        feedback = Feedback(Moments.of(emphasised))
        correction = feedback.regression(zip(emphasised, misses, strict=True))
        del misses
        self._save(product, _Rounding(feedback, lambda matrix, start: correction[start : start + len(matrix)]))

    def _fit_experts(self, site: Site, inputs: list[Array]) -> None:
        """An expert sees too few tokens to undo earlier error. Where all read one input, they pool their statistics."""
        first = site[0]
        assert isinstance(first, ops.ExpertLinear)
        precedes_choice = bool(self._rounded.pending(first.chosen))
        pooled = Moments.of(_flat(inputs)) if precedes_choice else None
        choices = self._rounded.advance(first.chosen, self._as_rounded)
        spools = [self._spool(product) for product in site]
        for expert in range(first.experts):
            own = [
                np.broadcast_to(x, (*chosen.shape, first.x.width))[chosen == expert]
                for x, chosen in zip(inputs, choices, strict=True)
            ]
            rounding = _Rounding(Feedback(pooled.leaning_to(own) if pooled else Moments.of(own)))
            for product, spool in zip(site, spools, strict=True):
                spool.append(rounding.rows(spool, expert * product.width, (expert + 1) * product.width))

    def _last_sum(self, product: Op) -> Op:
        """The product with its bias, its adapter and the residual stream added, as far as those can be computed yet."""
        goal = product
        while self._uses[goal] == 1 and isinstance(total := self._users[goal], ops.Add) and total in self._users:
            weights = (weight_of(node) for node in self._rounded.pending(total) if isinstance(node, Product))
            if sum(isinstance(weight, Requantized) and weight not in self.fitted for weight in weights) > 1:
                break
            goal = total
        return goal

    def _save(self, product: Product, rounding: _Rounding) -> None:
        spool = self._spool(product)
        spool.append(rounding.rows(spool, 0, spool.rows))

    def _spool(self, product: Product) -> Spooled:
        assert isinstance(product.weight, Requantized)
        spool = Spooled(product.weight.base, product.weight.form, self._folder / str(len(self.fitted)))
        self.fitted[product.weight] = spool
        return spool

    def _as_rounded(self, op: Op) -> Op:
        return _with_weight(op, lambda weight: self.fitted.get(weight, weight))


class _Rounding:
    def __init__(self, feedback: Feedback, correction: Callable[[Floats, int], Floats] | None = None) -> None:
        self._feedback, self._correction = feedback, correction

    def rows(self, weight: Requantized, start: int, stop: int) -> Iterator[Rows]:
        for first, end in weight.base.pieces(start, stop, 4 * _ELEMENTS_AT_ONCE):
            whole, step = weight.base.floats(first, end), max(_ELEMENTS_AT_ONCE // weight.columns, 1)
            for offset in range(0, len(whole), step):
                exact = aim = whole[offset : offset + step]
                if self._correction:
                    aim = exact + np.float32(_UNDONE_SHARE) * self._correction(exact, first + offset)
                yield weight.encoded(first + offset, exact, *self._feedback.rounded(weight, aim))


class _Products(Sequence[Floats]):
    """Pairs of arrays, multiplied when they are asked for. All the products at once would take much memory."""

    def __init__(self, lefts: Sequence[Floats], rights: Sequence[Floats]) -> None:
        self._lefts, self._rights = lefts, rights

    def __len__(self) -> int:
        return len(self._lefts)

    def __getitem__(self, index: int) -> Floats:  # type: ignore[override]
        return self._lefts[index] * self._rights[index]


def _as_exact(op: Op) -> Op:
    return _with_weight(op, lambda weight: weight.base if isinstance(weight, Requantized) else weight)


def _with_weight(op: Op, choose: Callable[[Weight], Weight]) -> Op:
    """A plain matrix is read once for all batches."""
    if not isinstance(op, WEIGHTED):
        return op
    return replace(op, weight=InMemory(choose(op.weight)) if isinstance(op, ops.Linear) else choose(op.weight))


def _same(op: Op, product: Product) -> bool:
    return weight_of(op) is product.weight


def _flat(batches: Iterable[Array]) -> list[Floats]:
    return [x.reshape(-1, x.shape[-1]) for x in batches]
