"""Shows an artefact a picture, and compares its tokens and the logits after them with the interpreter's."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image

from ggmlc.driver.verify.comparison import divergences, relative_error
from ggmlc.driver.verify.outcome import Fault
from ggmlc.driver.verify.reference import Reading
from ggmlc.driver.verify.requests import sample_tokens
from ggmlc.ir.interpreter import interpret
from ggmlc.ir.node import Array
from ggmlc.ir.program import Program
from ggmlc.ir.vision import LANGUAGE
from ggmlc.passes.cut import cut_at_embedding
from ggmlc.runtime.model import Model
from ggmlc.runtime.sight import fitted, picture_tokens
from ggmlc.targets.feeds import seeing_feeds

_SIZE = (200, 130)  # not square, so that rows and columns cannot be confused
_TOKENS_AFTER = 8


def picture_fault(model: Model, program: Program, kl_limit: float) -> Fault | None:
    vision = program.vision
    assert vision and model.pictures
    graphs = {**cut_at_embedding(program.main), **program.towers}

    def interpreted(name: str, feeds: Mapping[str, Array]) -> Array:
        (result,) = interpret(graphs[name], feeds).values()
        return result

    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 8, 3), np.uint8))
    picture, session = fitted(colours.resize(_SIZE, Image.Resampling.BICUBIC), vision), model.session
    expected, actual = (
        picture_tokens(picture, vision, execute, model.pictures.marker)
        for execute in (interpreted, session.towers(precise=True))
    )
    error = relative_error(*(np.stack([token.vector for token in tokens]) for tokens in (expected, actual)))
    if not error <= math.sqrt(session.tolerance):
        return Fault(
            f"The artefact's vectors for a picture differ from the projector's by {error:.1%}. "
            "Check --mmproj, or compile it anew.",
            "the vision tower",
        )

    first, *after = sample_tokens(model.tokenizer, 1 + _TOKENS_AFTER)
    text, limits = [first, *expected, *after], model.artifact.manifest.limits
    if (prompt := len(text) - len(after) + 1) > limits.prompt:
        return None
    text, runner = text[: limits.context], session.runner()
    reading = Reading(graphs[LANGUAGE], text, seeing_feeds(vision, interpreted, text, []))
    runner.rewind(0)
    logits = [
        runner.feed_for_last(step) for step in [[first, *actual, after[0]], *([token] for token in text[prompt:])]
    ]
    if divergences(reading.logits(range(prompt - 1, len(text))), np.stack(logits)).mean() <= kl_limit:
        return None
    return Fault("After a picture, the artefact's logits do not match the file's. Compile it anew.", "a picture")
