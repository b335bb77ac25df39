"""Runs a text generator in each of the ways that users will, and compares its logits with the interpreter's."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.driver.planning import as_compiled
from ggmlc.driver.source import SourceModel
from ggmlc.driver.tasks import Evidence
from ggmlc.driver.verify.comparison import Comparison, Tally, divergences, logit_error
from ggmlc.driver.verify.outcome import GENAI, Fault, Outcome
from ggmlc.driver.verify.record import Record
from ggmlc.driver.verify.reference import Expected, Reading, first_divergence, sketch
from ggmlc.driver.verify.requests import compared_positions, for_emulator, requests_for, sample_tokens
from ggmlc.driver.verify.text_measure import measure_text
from ggmlc.driver.verify.tokenizer_check import tokenizer_fault
from ggmlc.ir.node import Array
from ggmlc.runtime.model import Model
from ggmlc.targets import get_target
from ggmlc.targets.base import Progress
from ggmlc.targets.session import Runner
from ggmlc.weights.form import FLOAT16_MAX

_SINGLES, _PIECE = 4, 256
_PROMPTS, _PROMPTS_IF_LARGE = 12, 4  # how many lengths of prompt GenAI is given
_LARGE_MODEL = 2_000_000_000  # parameters

# KL divergences.
_FAST_TOLERANCE = 0.05  # that a runtime's default precision explains: bfloat16, with activations rounded to 8 bits
_LOSS_CEILINGS = {"exact": 0.05, "int8": 0.05, "int4": 0.5}  # SmolLM2-135M, among the most fragile, has 0.001 and 0.08
_FILE_LOSS_CEILING = 0.5  # of the file that was compiled, against a more precise one: that model's Q4_0 has 0.22
_LOSS_SLACK = 0.05  # of the loss: another machine may break near ties otherwise as it requantises
_ERROR_GAIN = 100  # rounding weights to float16 explains their relative error times this, squared
_SPREADS = 4  # a KL divergence is of the order of the squared error in a logit
_SAME_WEIGHTS = 1e-4  # float32's rounding explains this much between two runs of the interpreter

_UNCROSSED = "The emulator is too slow for a long text, so sliding windows and prefill chunks were not crossed."
_ONLY_LOSS = "The artefact's own weights cannot be worked out from this file, so only the size of its loss was checked."


def verify_generation(artifact: Artifact, device: str | None, evidence: Evidence, progress: Progress) -> Outcome:
    progress.stage("Computing the file's logits")
    model = Model(artifact, device=device)
    trial = Trial(model, evidence.source, evidence.origin)
    comparison, fault = trial.run(evidence, progress)
    faults = [fault, tokenizer_fault(evidence, model)]
    if evidence.source.program.vision and not any(faults):
        from ggmlc.driver.verify.picture_trial import picture_fault  # it loads Pillow

        progress.stage("Showing it a picture")
        faults = [picture_fault(model, evidence.source.program, comparison.kl_limit)]
    return Outcome(comparison, list(filter(None, faults)), [*model.notes, *trial.notes])


class Trial:
    """It measures the artefact against `source`, and checks it against what its own weights should give.

    `origin` should have the weights that were compiled. It is `source`, unless that is a more precise file.
    """

    def __init__(self, model: Model, source: SourceModel, origin: SourceModel | None) -> None:
        self._model, self._session, self._manifest = model, model.session, model.artifact.manifest
        manifest, self._graph, self._origin = self._manifest, source.program.main, origin
        self._requantised, self.notes = manifest.options.weights != "exact", list[str]()
        self._requests = wanted = requests_for(manifest.limits, self._graph, self._requantised)
        if model.session.slow:
            self._requests = for_emulator(wanted, manifest.limits, manifest.model.parameters)
            self.notes += [_UNCROSSED] if self._requests[0].length < wanted[0].length else []
        self._positions = compared_positions(self._requests)
        self._text = sample_tokens(model.tokenizer, self._positions[-1] + 2)

        self._source = Reading(self._graph, self._text[:-1]).expected(self._positions)
        self._record = Record.of(model.artifact, self._positions) if manifest.weights.calibration else None
        self._against_origin = origin is source
        ceiling = _LOSS_CEILINGS[manifest.options.weights] + (0 if self._against_origin else _FILE_LOSS_CEILING)
        self._own, self._tolerance = self._own_results(), model.session.tolerance
        self._limit = self._tolerance + ceiling
        if self._own is None:
            self.notes.append(_ONLY_LOSS)
        elif self._requantised and not self._record:
            self._tolerance += _LOSS_SLACK * float(divergences(self._source.logits, self._own.logits).mean())
        elif not self._requantised:
            self._tolerance += min((_ERROR_GAIN * manifest.weights.relative_error) ** 2, _LOSS_CEILINGS["exact"])
            self._limit = self._tolerance if self._against_origin else self._limit

    def run(self, evidence: Evidence, progress: Progress) -> tuple[Comparison, Fault | None]:
        progress.stage("Comparing logits")
        runner, tally = self._session.runner(), Tally()
        answers = list(self._answers(runner))
        for positions, actual in answers:
            tally.add(*self._source.beside(positions, actual), np.take(self._text, positions + 1))
        fault = self._other_source()
        if own := self._own:
            fault = fault or self._overflow(own) or self._wrong_logits(own, answers)
        if evidence.text and not fault:
            context = self._manifest.limits.context
            tally = measure_text(evidence.text, self._model.tokenizer, runner, self._graph, context, progress)
        del runner  # the checks below load the model again
        comparison = tally.comparison(self._limit)
        fault = fault or self._too_lossy(comparison)
        if own and not fault:
            progress.stage("Checking it under the runtime's defaults")
            fault = self._wrong_by_default(own) or self._wrong_in_genai(own)
        return comparison, fault

    def _own_results(self) -> Expected | None:
        if self._record:
            return self._record.own
        if not self._origin or (self._requantised and self._manifest.format == 1):  # which requantised otherwise
            return None
        return self._source if self._against_origin and not self._requantised else self._as_compiled()

    def _as_compiled(self) -> Expected:
        """For an artefact that was not calibrated."""
        assert self._origin
        program = as_compiled(self._origin.program, self._manifest)
        return Reading(program.main, self._text[:-1]).expected(self._positions)

    def _with_own_stream(self, own: Expected) -> Expected:
        """The source's logits serve for an exact artefact, but its inner values do not if the stream was divided."""
        return self._as_compiled() if own is self._source and self._manifest.stream_divisor > 1 else own

    def _other_source(self) -> Fault | None:
        """A record shows whether the artefact is sound, and also whether it is of this file."""
        if not (self._record and self._against_origin):
            return None
        recorded, source = self._record.source, self._source
        if divergences(*recorded.beside(source.positions, source.logits)).mean() <= _SAME_WEIGHTS:
            return None
        shared = int(np.cumprod(np.isin(recorded.sketched, source.sketched)).sum())
        sketches = {name: rows[:shared] for name, rows in source.sketches.items() if name.startswith("layer.")}
        return _mismatch(first_divergence(self._graph, recorded, sketches, math.sqrt(_SAME_WEIGHTS) / _SPREADS))

    def _overflow(self, own: Expected) -> Fault | None:
        """Without the device, the artefact runs in float32, where an overflow of float16 would not show."""
        if not get_target(self._manifest.target).computes_in_float16 or own.peaks.max() <= FLOAT16_MAX:
            return None
        for layer, peak in enumerate(self._with_own_stream(own).peaks):
            if peak > FLOAT16_MAX:
                anew = "Compile it anew, which leaves more room, or" if self._manifest.format == 1 else "Compile it"
                return Fault(
                    f"The model's activations reach {peak:.2g} in layer {layer}, and overflow the float16 in which "
                    f"{self._manifest.target} computes. {anew} for the cpu target.",
                    f"layer {layer}",
                )
        return None

    def _wrong_logits(self, own: Expected, answers: Sequence[tuple[Array, Array]]) -> Fault | None:
        """Judges each request by itself, so that a correct one cannot hide a wrong one."""
        for positions, logits in answers:
            expected, actual = own.beside(positions, logits)
            kl, error = divergences(expected, actual).mean(), logit_error(expected, actual)
            if not (kl <= self._tolerance and error <= math.sqrt(self._tolerance)):
                inner, probed = self._with_own_stream(own), self._session.probe(self._text[: positions[-1] + 1])
                rows = inner.sketched
                sketches = {name: sketch(value)[rows[rows < value.shape[-2]]] for name, value in probed.items()}
                return _mismatch(first_divergence(self._graph, inner, sketches, math.sqrt(self._tolerance) / _SPREADS))
        return None

    def _too_lossy(self, comparison: Comparison) -> Fault | None:
        if comparison.kl <= comparison.kl_limit:
            return None
        if not self._against_origin:
            advice = "Check that --source is the same model, or compile a more precise file."
            return Fault(f"The artefact is far from this file: the KL divergence is {comparison.kl:.2g}. {advice}")
        if not self._requantised:
            return _mismatch(None)
        calibrated = self._manifest.weights.calibration or self._manifest.format == 1
        advice = "Choose --weights int8, or keep them exact." if calibrated else "Compile it with calibration."
        return Fault(f"The lossy weights damage this model: the KL divergence is {comparison.kl:.2g}. {advice}")

    def _wrong_by_default(self, own: Expected) -> Fault | None:
        """Judges by the median, because rounding may tip a router's choice of experts at some positions."""
        runner = self._session.fast_runner()
        for positions, actual in self._answers(runner) if runner else ():
            if not np.median(divergences(*own.beside(positions, actual))) <= self._tolerance + _FAST_TOLERANCE:
                return Fault(
                    "At the runtime's default precision, the artefact's logits do not match the file's. "
                    "Compile it for the cpu target.",
                    "the runtime's default precision",
                )
        return None

    def _wrong_in_genai(self, own: Expected) -> Fault | None:
        """The prompts repeat, extend and shorten one another, which is when a pipeline reuses its cache."""
        first, second = self._requests
        count = _PROMPTS if self._manifest.model.parameters < _LARGE_MODEL else _PROMPTS_IF_LARGE
        ends = [*range(0, second.length - 1, second.length // count or 1)]
        ends = [first.length - 2, *ends[::2], *ends[::-1]]  # GenAI needs room for one more token in the context

        @cache
        def shortfalls(precise: bool) -> Array:
            choices = self._session.first_choices([self._text[: end + 1] for end in ends], precise)
            return own.shortfalls(ends, choices) if choices else np.zeros(1)

        strict, lenient = (_SPREADS * math.sqrt(self._tolerance + extra) for extra in (0, _FAST_TOLERANCE))
        # The model is loaded at full precision only to show whether rounding explains a difference.
        if shortfalls(False).max() > strict and shortfalls(True).max() > strict:
            how = ""
        elif np.quantile(shortfalls(False), 0.75) > lenient:
            how = " at its default precision"
        else:
            return None
        return Fault(f"The artefact's logits are right, but {GENAI} picks wrong tokens{how}. Compile it anew.", GENAI)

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


def _mismatch(where: str | None) -> Fault:
    found = f" They first diverge in {where}." if where else ""
    return Fault(f"The artefact's logits do not match the file's.{found} Check --source, or compile it anew.", where)
