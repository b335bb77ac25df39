"""Runs a text generator in each of the ways that users will, and compares its logits with the interpreter's."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, pairwise
from typing import NamedTuple

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Manifest
from ggmlc.driver import samples
from ggmlc.driver.planning import stream_passes, weight_passes
from ggmlc.driver.source import SourceModel
from ggmlc.driver.verify.comparison import Comparison, compare, divergences, logit_error, shortfalls
from ggmlc.driver.verify.reference import Reference, first_divergence
from ggmlc.driver.verify.tokenizer_check import tokenizer_difference
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Array
from ggmlc.ir.program import Program
from ggmlc.passes import run_passes
from ggmlc.passes.float16 import FLOAT16_MAX
from ggmlc.runtime.model import Model
from ggmlc.support.errors import GgmlcError, quoted
from ggmlc.targets import get_target
from ggmlc.targets.session import Runner

GENAI = "OpenVINO GenAI's pipeline"

_TOKENS, _LOSSY_TOKENS = 48, 192  # at the start of the text, whose logits are compared
_PAST_BOUNDARY, _TAIL = 32, 16  # the text goes this far past a window or a chunk, and its tail is compared
_EMULATED_TOKENS, _EMULATED_WORK = 12, 200_000_000  # an emulator gets this many tokens, or tokens times parameters
_SINGLES, _PIECE, _PROMPTS = 4, 256, 12

# KL divergences.
_FAST_TOLERANCE = 0.05  # that a runtime's default precision explains: bfloat16, with activations rounded to 8 bits
_LOSS_CEILINGS = {"exact": 0.05, "int8": 0.05, "int4": 0.5}  # SmolLM2-135M, among the most fragile, has 0.003 and 0.09
_LOSS_SLACK = 0.05  # of the loss: another machine may break near ties otherwise as it requantises
_ERROR_GAIN = 100  # rounding weights to float16 explains their relative error times this, squared
_SPREADS = 4  # a KL divergence is of the order of the squared error in a logit


class Fault(NamedTuple):
    text: str
    where: str | None = None


class Outcome(NamedTuple):
    comparison: Comparison
    faults: list[Fault]
    notes: list[str]


def verify_generation(artifact: Artifact, source: SourceModel) -> Outcome:
    manifest, graph = artifact.manifest, source.program.main
    if (graph.result.width, len(graph.layers)) != (manifest.model.vocabulary, manifest.model.layers):
        raise GgmlcError(f"{source.file.name} is another model.", f"Give {quoted(manifest.source.name)} as --source.")
    model = Model(artifact)
    trial = Trial(model, source.program)
    comparison, fault = trial.run()
    faults = [fault] if fault else []
    if difference := tokenizer_difference(source.vocabulary, artifact.path, model.tokenizer):
        text = f"The artefact's tokenizer is not the file's: {difference}. Check --source, or compile it anew."
        faults.append(Fault(text, "the tokenizer"))
    return Outcome(comparison, faults, [*model.notes, *trial.notes])


class _Request(NamedTuple):
    """The start of the text, fed as a prompt, then as single tokens, then as a further run of tokens."""

    prompt: int
    length: int
    compared_from: int


class Trial:
    def __init__(self, model: Model, program: Program) -> None:
        self._session, self._manifest = model.session, model.artifact.manifest
        manifest, graph = self._manifest, program.main
        self._requests, self.notes = _requests(manifest, graph, model.session.slow)
        longest = max(request.length for request in self._requests)
        self._text = list(islice(cycle(model.tokenizer.encode(samples.VERIFICATION)), longest + 1))
        passes = weight_passes(program, manifest.options.weights, model.tokenizer.encode)
        self._compiled = run_passes(program, passes + stream_passes(manifest.stream_divisor)).main
        self._positions = sorted(
            {i for request in self._requests for i in range(request.compared_from, request.length)}
        )

        source = Reference(graph, self._text[:longest])
        self._requantised = manifest.options.weights != "exact"
        self._own = Reference(self._compiled, self._text[:longest]) if self._requantised else source
        self._source_logits = source.logits(self._positions)
        self._own_logits = self._own.logits(self._positions) if self._requantised else self._source_logits

        rounding = 0.0 if self._requantised else (_ERROR_GAIN * manifest.weights.relative_error) ** 2
        self._loss = float(divergences(self._source_logits, self._own_logits).mean())
        self._tolerance = model.session.tolerance + min(rounding, _LOSS_CEILINGS["exact"]) + _LOSS_SLACK * self._loss

    def run(self) -> tuple[Comparison, Fault | None]:
        answers = list(self._answers(self._session.runner()))
        positions, actual = (np.concatenate(part) for part in zip(*answers, strict=True))
        source, own = self._rows(self._source_logits, positions), self._rows(self._own_logits, positions)
        # Both errors may point the same way, and it is their roots that add.
        limit = (math.sqrt(divergences(source, own).mean()) + math.sqrt(self._tolerance)) ** 2
        limit = min(limit, self._session.tolerance + _LOSS_CEILINGS[self._manifest.options.weights])
        comparison = compare(source, actual, np.take(self._text, positions + 1), limit)
        fault = (
            self._overflow()
            or self._wrong_logits(answers)
            or self._too_lossy(comparison)
            or self._wrong_by_default()
            or self._wrong_in_genai()
        )
        return comparison, fault

    def _overflow(self) -> Fault | None:
        """Without the device, the artefact runs in float32, where an overflow of float16 would not show."""
        if not get_target(self._manifest.target).computes_in_float16:
            return None
        peaks = self._own.peaks
        if not self._requantised and max(peaks) > FLOAT16_MAX:  # the artefact's own stream is smaller
            peaks = Reference(self._compiled, self._text[:-1]).peaks
        for layer, peak in enumerate(peaks):
            if peak > FLOAT16_MAX:
                anew = "Compile it anew, which leaves more room, or" if self._manifest.format == 1 else "Compile it"
                return Fault(
                    f"The model's activations reach {peak:.2g} in layer {layer}, and overflow the float16 in which "
                    f"{self._manifest.target} computes. {anew} for the cpu target.",
                    f"layer {layer}",
                )
        return None

    def _wrong_logits(self, answers: Sequence[tuple[Array, Array]]) -> Fault | None:
        """Judges each request by itself, so that a correct one cannot hide a wrong one."""
        for positions, actual in answers:
            expected = self._rows(self._own_logits, positions)
            kl, error = divergences(expected, actual).mean(), logit_error(expected, actual)
            if not (kl <= self._tolerance and error <= math.sqrt(self._tolerance)):
                tokens = self._text[: positions[-1] + 1]
                probed = self._session.probe(tokens)
                where = first_divergence(self._compiled, tokens, probed, math.sqrt(self._tolerance) / _SPREADS)
                found = f" They first diverge in {where}." if where else ""
                return Fault(
                    f"The artefact's logits do not match the file's.{found} Check --source, or compile it anew.", where
                )
        return None

    def _too_lossy(self, comparison: Comparison) -> Fault | None:
        if comparison.kl <= comparison.kl_limit:
            return None
        return Fault(
            f"The lossy weights damage this model: the KL divergence is {comparison.kl:.2g}. Keep its weights exact."
        )

    def _wrong_by_default(self) -> Fault | None:
        """Judges by the median, because rounding may tip a router's choice of experts at some positions."""
        runner = self._session.fast_runner()
        for positions, actual in self._answers(runner) if runner else ():
            kls = divergences(self._rows(self._own_logits, positions), actual)
            if not np.median(kls) <= self._tolerance + _FAST_TOLERANCE:
                return Fault(
                    "At the runtime's default precision, the artefact's logits do not match the file's. "
                    "Compile it for the cpu target.",
                    "the runtime's default precision",
                )
        return None

    def _wrong_in_genai(self) -> Fault | None:
        """The prompts repeat, extend and shorten one another, which is when a pipeline reuses its cache."""
        first, second = self._requests
        ends = [*range(0, second.length - 1, second.length // _PROMPTS or 1)]
        ends = [first.length - 2, *ends[::2], *ends[::-1]]  # GenAI needs room for one more token in the context
        expected = self._rows(self._own_logits, np.array(ends))
        for precise, tolerance, share in (True, self._tolerance, 1.0), (False, self._tolerance + _FAST_TOLERANCE, 0.75):
            choices = self._session.first_choices([self._text[: end + 1] for end in ends], precise)
            if choices and np.quantile(shortfalls(expected, choices), share) > _SPREADS * math.sqrt(tolerance):
                how = "" if precise else " at its default precision"
                return Fault(
                    f"The artefact's logits are right, but {GENAI} picks wrong tokens{how}. Compile it anew.", GENAI
                )
        return None

    def _answers(self, runner: Runner) -> Iterator[tuple[Array, Array]]:
        """For each request in turn: the positions to compare, and the runner's logits there."""
        for prompt, length, compared_from in self._requests:
            if runner.prompt_then_singles:
                cuts = [0, *range(prompt, length)]
            else:
                singles = 1 if self._session.slow else _SINGLES
                cuts = [*range(0, prompt, _PIECE), *range(prompt, min(prompt + singles + 1, length))]
            runner.rewind(0)
            rows: dict[int, Array] = {}
            for start, stop in pairwise([*cuts, length]):
                logits = runner.feed(self._text[start:stop])
                rows |= {i: row.copy() for i, row in enumerate(logits, stop - len(logits)) if i >= compared_from}
            yield np.array(list(rows)), np.stack(list(rows.values()))

    def _rows(self, logits: Array, positions: Array) -> Array:
        return np.asarray(logits[np.searchsorted(self._positions, positions)])


def _requests(manifest: Manifest, graph: Graph, emulated: bool) -> tuple[list[_Request], list[str]]:
    """A request that crosses every sliding window and a prefill chunk, then a short one. Also notes for the user."""
    limits = manifest.limits
    boundaries = [node.window for node in graph.nodes if isinstance(node, ops.CausalMask) and node.window]
    boundaries += [limits.prefill_chunk] if limits.prefill_chunk and limits.prefill_chunk < limits.prompt else []
    wanted = min(max(boundaries, default=0) + _PAST_BOUNDARY, limits.context)
    short = min(_TOKENS if manifest.options.weights == "exact" else _LOSSY_TOKENS, limits.context)
    long, notes = wanted, []
    if emulated:
        short = min(short, _EMULATED_TOKENS)
        long = min(wanted, max(_EMULATED_WORK // max(manifest.model.parameters, 1), 2))
        if long < wanted:
            notes.append(
                "The emulator is too slow for a long text, so sliding windows and prefill chunks were not crossed."
            )
    tail = min(1 if emulated else _TAIL, long - 1)
    first = _Request(min(long - tail, limits.prompt), long, long - tail - 1)
    return [first, _Request(min(short - 1 if emulated else short // 2, limits.prompt), short, 0)], notes
