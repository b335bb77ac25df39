"""Shows a case's pictures to the interpreter, or to an artefact."""

import numpy as np

import ggmlc
from ggmlc.artifact.options import Options
from ggmlc.driver.source import SourceModel
from ggmlc.frontends.gguf.model_file import open_model
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.ir.vision import LANGUAGE
from ggmlc.passes.cut import cut_at_embedding
from ggmlc.runtime.sight import fitted, picture_tokens
from ggmlc.targets import get_target
from ggmlc.targets.feeds import seeing_feeds
from tests.helpers import cases
from tests.helpers.projectors import AFTER, CASES, recorded, sampled


def program_of(case, folder):
    model, mmproj = case.write(folder)
    return SourceModel.for_target(open_model(model), get_target("cpu"), Options(mmproj=str(mmproj))).program


def tokens_of(parts, vision, execute):
    runs = (
        part if isinstance(part, list) else picture_tokens(fitted(part, vision), vision, execute, 0) for part in parts
    )
    return list(runs)


def interpreted(program, parts):
    """The last picture's vectors, and the logits of the tokens after it."""
    graphs = {**cut_at_embedding(program.main), **program.towers}

    def execute(name, feeds):
        return next(iter(interpret(graphs[name], feeds).values()))

    runs = tokens_of(parts, program.vision, execute)
    text = [token for run in runs for token in run]
    feeds = first_feeds(graphs[LANGUAGE], np.array([text])) | seeing_feeds(program.vision, execute, text, [])
    return np.stack([token.vector for token in runs[-2]]), execute(LANGUAGE, feeds)[0, -len(runs[-1]) :]


def run(model: ggmlc.Model, parts, precise=True):
    """The same from an artefact, as a prompt and then single tokens."""
    runner = model.session.runner() if precise else model.session.fast_runner()
    *prompt, after = runs = tokens_of(parts, model.artifact.manifest.vision, model.session.towers(precise))
    steps = [[*(token for run in prompt for token in run), after[0]], *([token] for token in after[1:])]
    runner.rewind(0)
    return np.stack([token.vector for token in runs[-2]]), np.stack([runner.feed(step)[-1] for step in steps])


def errors(name, vectors, logits):
    """From llama.cpp's. Gemma 4's vectors end with the embeddings of its layers, which llama.cpp adds later."""
    assert len(logits) == len(AFTER) and name in CASES
    return tuple(
        map(
            cases.relative_error,
            (sampled(vectors), logits),
            (recorded(name, "vectors"), recorded(name, "logits")),
            strict=True,
        )
    )
