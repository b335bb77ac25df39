"""Calibrates a model for an artefact, measures what it has lost, and records its results for `verify`."""

from functools import partial
from pathlib import Path

from ggmlc.driver.calibration.texts import MOST_TOKENS, default_documents, user_documents, windows
from ggmlc.driver.planning import Calibrated, Planner, stream_passes
from ggmlc.driver.source import SourceModel
from ggmlc.driver.tasks import task_of
from ggmlc.driver.user_text import UserText
from ggmlc.driver.verify.comparison import divergences, pooled_errors
from ggmlc.driver.verify.pooled_reference import pooled_reading, sample_sequences
from ggmlc.driver.verify.record import Record
from ggmlc.driver.verify.reference import Reading
from ggmlc.driver.verify.requests import compared_positions, requests_for, sample_tokens
from ggmlc.ir.program import Program
from ggmlc.passes import run_passes
from ggmlc.passes.calibrate import calibrate, calibration_work
from ggmlc.passes.float16 import STREAM_DIVISOR
from ggmlc.passes.spaces import Product
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.targets.base import Progress
from ggmlc.weights.form import FLOAT16_MAX

_MEASURED_TOKENS, _POSITIONS_AT_ONCE = 384, 96
_TOKENS_PER_COLUMN = 8  # more would gain a small model little
_FEW_TOKENS = 2048


def calibrated(
    source: SourceModel, planner: Planner, text: UserText | None, template_runs: bool, folder: Path, progress: Progress
) -> Calibrated:
    """`folder` is the artefact's, and holds its tokenizer. The weights wait beside it."""
    tokenizer, graph, context = Tokenizer(folder), planner.weighted.main, source.limits.context
    documents = user_documents(tokenizer, text) if text else default_documents(tokenizer, template_runs)
    wanted = min(
        _TOKENS_PER_COLUMN * max(node.x.width for node in graph.nodes if isinstance(node, Product)), MOST_TOKENS
    )
    texts = windows(documents, context, wanted)
    if text and texts.size < min(wanted // 2, _FEW_TOKENS):
        progress.note(f"{text.name} has only about {texts.size:,} tokens. The built-in text may give a better result.")
    progress.stage("Calibrating", calibration_work(graph, texts.size))
    (spool := folder.with_name("calibrated")).mkdir()
    fit = partial(calibrate, texts=texts, folder=spool, advance=progress.advance)
    program = run_passes(planner.weighted, [fit], planner.observe)

    progress.stage("Measuring the error")
    name = text.path.name.encode(errors="replace").decode() if text else "built-in"
    if pooled := task_of(source).pooled(source):
        sequences = sample_sequences(tokenizer, pooled, graph, context)
        exact, own = (pooled_reading(each.main, sequences).results for each in (source.program, program))
        return Calibrated(program, planner.stream_divisor, name, float(pooled_errors(exact, own).mean()))
    divisor, kl = _recorded(source, program, planner.stream_divisor, tokenizer, folder)
    return Calibrated(program, divisor, name, kl)


def _recorded(
    source: SourceModel, program: Program, divisor: int, tokenizer: Tokenizer, folder: Path
) -> tuple[int, float]:
    """Saves a generator's results for `verify`. Returns the divisor that its stream needs, and its KL divergence."""
    positions = compared_positions(requests_for(source.limits, program.main, lossy=True))
    measured = range(min(_MEASURED_TOKENS, source.limits.context))
    tokens = sample_tokens(tokenizer, max(positions[-1], measured[-1]) + 1)
    exact, own = Reading(source.program.main, tokens), Reading(program.main, tokens)
    # Rotation spreads the stream's few huge values, which may leave as much room as dividing it would.
    if max(own.peaks) * STREAM_DIVISOR < FLOAT16_MAX:
        divisor = source.traced.stream_divisor
    if divisor > 1:
        own = Reading(run_passes(program, stream_passes(divisor)).main, tokens)
    runs = (measured[start : start + _POSITIONS_AT_ONCE] for start in range(0, len(measured), _POSITIONS_AT_ONCE))
    kl = sum(float(divergences(exact.logits(run), own.logits(run)).sum()) for run in runs) / len(measured)
    Record(exact.expected(positions).abridged(), own.expected(positions).abridged()).save(folder)
    return divisor, kl
