"""Runs a model that embeds or ranks in each of the ways that users will, and compares it with the interpreter."""

import math
from collections.abc import Iterator

import numpy as np

from ggmlc.artifact.folder import Artifact
from ggmlc.driver.planning import as_compiled
from ggmlc.driver.tasks import Evidence
from ggmlc.driver.user_text import UserText
from ggmlc.driver.verify.comparison import PooledComparison, pooled_errors
from ggmlc.driver.verify.outcome import GENAI, Fault, Outcome
from ggmlc.driver.verify.pooled_reference import QUERY, TEXTS, pooled_reading, sample_sequences
from ggmlc.driver.verify.tokenizer_check import tokenizer_fault
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Array
from ggmlc.ir.ops.arithmetic import sigmoid
from ggmlc.ir.program import Task
from ggmlc.runtime.framing import filled, framed
from ggmlc.runtime.model import Model
from ggmlc.targets import get_target
from ggmlc.targets.base import Progress
from ggmlc.weights.form import FLOAT16_MAX

# Relative errors. Between unit vectors, an error of e is a cosine of 1 - e * e / 2.
_FAST_TOLERANCE = 0.05  # that a runtime's default precision explains: bfloat16
_LOSS_CEILINGS = {"exact": 0.0, "int8": 0.1, "int4": 0.5}
_FILE_LOSS_CEILING = 0.5  # of the file that was compiled, against a more precise one
_EMULATED_TEXTS = 2


def verify_pooling(artifact: Artifact, device: str | None, evidence: Evidence, progress: Progress) -> Outcome:
    progress.stage("Comparing results")
    model, manifest, graph = Model(artifact, device=device), artifact.manifest, evidence.source.program.main
    assert manifest.pooled
    sequences = sample_sequences(model.tokenizer, manifest.pooled, graph, manifest.limits.context)
    sequences = sequences[:_EMULATED_TEXTS] if model.session.slow else sequences
    source, actual = pooled_reading(graph, sequences), model.pool(sequences)
    tolerance, against_origin = math.sqrt(model.session.tolerance), evidence.origin is evidence.source
    errors, faults = pooled_errors(source.results, actual), []

    if (recorded := manifest.weights.pooled_error) is not None:  # calibration cannot be repeated
        wrong = against_origin and errors.mean() > recorded + tolerance and len(sequences) > _EMULATED_TEXTS
    elif origin := evidence.origin:
        unchanged = against_origin and manifest.options.weights == "exact" and manifest.stream_divisor == 1
        own = source if unchanged else pooled_reading(as_compiled(origin.program, manifest).main, sequences)
        wrong = pooled_errors(own.results, actual).max() > tolerance
        if get_target(manifest.target).computes_in_float16 and own.peak > FLOAT16_MAX:
            faults.append(Fault(f"Its activations reach {own.peak:.2g}, and overflow float16. Compile it for cpu."))
    else:
        wrong = False
    if wrong:
        faults.append(Fault("The artefact's results do not match the file's. Check --source, or compile it anew."))

    if evidence.text and not faults:
        errors = _errors_on(evidence.text, model, graph, progress)
    limit = tolerance + _LOSS_CEILINGS[manifest.options.weights] + (0 if against_origin else _FILE_LOSS_CEILING)
    worst = float(errors.max())
    if worst > limit and not faults:
        advice = "Choose more precise weights." if against_origin else "Check that --source is the same model."
        faults.append(Fault(f"The artefact is far from this file: the error is {worst:.1%}. {advice}"))
    faults += filter(None, [None if faults else _wrong_in_genai(model, tolerance), tokenizer_fault(evidence, model)])
    cosine = 1 - worst**2 / 2 if manifest.task == Task.EMBED else None
    return Outcome(PooledComparison(len(errors), worst, limit, cosine), faults, model.notes)


def _query(model: Model) -> str | None:
    return QUERY if model.artifact.manifest.task == Task.RANK else None


def _errors_on(text: UserText, model: Model, graph: Graph, progress: Progress) -> Array:
    """Each line of the file is a text."""

    def measured() -> Iterator[Array]:
        for piece in text.pieces():
            if sequences := model.read(filter(str.strip, piece.splitlines()), _query(model), truncate=True):
                yield pooled_errors(pooled_reading(graph, sequences).results, model.pool(sequences))
            progress.advance(1)

    progress.stage("Measuring on the text", text.piece_count)
    return np.concatenate(list(measured()))


def _wrong_in_genai(model: Model, tolerance: float) -> Fault | None:
    """It is given the texts that need no truncation, since it would shorten a query too."""
    manifest, query = model.artifact.manifest, _query(model)
    assert manifest.pooled
    whole = framed(model.tokenizer, manifest.pooled, TEXTS, query).texts
    fitting = {text: ids for text, ids in zip(TEXTS, whole, strict=True) if len(ids) <= manifest.limits.context}
    texts = list(fitting)
    if query and (template := manifest.pooled.template):  # GenAI leaves the template to its caller
        texts, query = [filled(template, query, text) for text in texts], ""
    if not texts or (theirs := model.session.vendor_results(texts, query)) is None:
        return None
    ours = model.pool(list(fitting.values()))
    if pooled_errors(ours if query is None else sigmoid(ours), theirs).max() <= tolerance + _FAST_TOLERANCE:
        return None
    return Fault(f"The artefact's results are right, but {GENAI} gives others. Compile it anew.", GENAI)
