"""Checks an artefact's files, then its logits against those of the interpreter on the source file."""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import Struct

from ggmlc import samples
from ggmlc.artifact.manifest import Artifact, Source
from ggmlc.errors import GgmlcError, quoted, system_errors
from ggmlc.frontends.decoder import trace
from ggmlc.frontends.hub import local_path
from ggmlc.frontends.model_file import ModelFile, open_model
from ggmlc.ir import ops
from ggmlc.ir.graph import LOGITS, Graph
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.ir.node import Array
from ggmlc.runtime.model import Model, open_intact

_TOKENS, _LOSSY_TOKENS, _EMULATED_TOKENS = 48, 192, 12
# The KL divergence that a lossy artefact may add. Small models come nearest: SmolLM2-135M adds 0.003 and 0.09.
_LOSSY_TOLERANCES = {"exact": 0.05, "int8": 0.05, "int4": 0.5}
_ERROR_GAIN = 100  # a slight loss, such as rounding to float16, explains only its relative error times this, squared
_PROMPTS = 12
_SPREADS = 4

Verdict = Literal["match", "lossy", "mismatch", "intact"]  # intact: the source was not at hand


class Comparison(Struct):
    positions: int
    kl: float  # the mean divergence of the artefact's next-token distribution from the file's
    kl_limit: float
    relative_error: float  # of the logits, which shows a fault even where the distribution is flat
    top1_agreement: float
    perplexity: float
    source_perplexity: float


class Verification(Struct):
    verdict: Verdict
    files: int
    comparison: Comparison | None
    divergence: str | None  # where a mismatch begins
    notes: list[str]

    @property
    def ok(self) -> bool:
        return self.verdict != "mismatch"


@system_errors()
def verify(
    path: str | PathLike[str], source: str | PathLike[str] | None = None, *, lora: str | PathLike[str] | None = None
) -> Verification:
    """A damaged file raises an error; logits that differ give the verdict `mismatch`."""
    artifact = open_intact(Path(path))
    manifest, checked, notes = artifact.manifest, len(artifact.sealed_files), list[str]()
    file = _find(artifact, manifest.source, source, "--source", notes)
    adapter = _find(artifact, manifest.lora, lora, "--lora", notes) if manifest.lora else None
    if file is None or (manifest.lora and adapter is None):
        return Verification("intact", checked, None, None, notes)
    graph = trace(file, manifest.limits.context, adapter)
    if (graph.outputs[LOGITS].width, len(graph.layers)) != (manifest.model.vocabulary, manifest.model.layers):
        raise GgmlcError(f"{file.name} is another model.", f"Give {quoted(manifest.source.name)} as --source.")

    model = Model(artifact)
    wanted = _EMULATED_TOKENS if model.backend.slow else _TOKENS if manifest.weights.exact else _LOSSY_TOKENS
    tokens = model.tokenizer.encode(samples.VERIFICATION)[: min(wanted, manifest.limits.prompt)]
    steps = _steps(len(tokens), model.backend.slow)
    prompts = [tokens[:length] for length in range(len(tokens) - 1, 1, -(len(tokens) // _PROMPTS or 1))]
    choices = model.backend.first_choices(prompts)  # first, so that the model is in memory only once
    actual = model.logits(tokens, steps=steps)
    first = steps[0] - 1 if model.prompt_then_singles else 0
    expected = interpret(_with_layer_outputs(graph), first_feeds(graph, np.array([tokens])))
    explained = (_ERROR_GAIN * manifest.weights.relative_error) ** 2
    limit = model.backend.tolerance + min(explained, _LOSSY_TOLERANCES[manifest.options.weights])
    comparison = _compare(expected[LOGITS][0, first:], actual[first:], tokens[first:], limit)
    notes += model.notes
    divergence = None
    verdict: Verdict = "mismatch"
    if not (comparison.kl <= limit and comparison.relative_error <= math.sqrt(limit)):
        divergence = _first_divergence(graph, expected, model.backend.probe(tokens), math.sqrt(limit) / 4)
    elif choices and not _are_likeliest(
        choices, actual[[len(prompt) - 1 for prompt in prompts]], model.backend.tolerance
    ):
        divergence = "OpenVINO GenAI's pipeline"
    else:
        verdict = "match" if manifest.weights.exact else "lossy"
    return Verification(verdict, checked, comparison, divergence, notes)


def _are_likeliest(choices: list[int], logits: Array, kl_tolerance: float) -> bool:
    """Or as near to it as the arithmetic explains: a divergence is of the order of the squared error in the logits."""
    shortfalls = logits.max(1) - logits[np.arange(len(choices)), choices]
    return bool(shortfalls.max() <= _SPREADS * math.sqrt(kl_tolerance))


def _compare(expected: Array, actual: Array, tokens: list[int], kl_limit: float) -> Comparison:
    unsuppressed = expected[0] > ops.MASKED / 2  # the others' huge logits would drown any error
    divergences, surprises = [], []
    for position in range(len(tokens)):
        reference, own = _log_softmax(expected[position]), _log_softmax(actual[position])
        divergences.append(np.exp(reference) @ (reference - own))
        following = tokens[position + 1 : position + 2]
        surprises += [(-own[token], -reference[token]) for token in following if unsuppressed[token]]
    with np.errstate(over="ignore"):
        perplexity, source_perplexity = np.exp(np.mean(surprises or [(0, 0)], axis=0)).tolist()
    return Comparison(
        len(divergences),
        max(float(np.mean(divergences)), 0.0),
        kl_limit,
        _relative_error(expected[:, unsuppressed], actual[:, unsuppressed]),
        float(np.mean(expected.argmax(1) == actual.argmax(1))),
        perplexity,
        source_perplexity,
    )


def _find(
    artifact: Artifact, recorded: Source, given: str | PathLike[str] | None, flag: str, notes: list[str]
) -> ModelFile | None:
    if given:
        file = open_model(local_path(given))
        if file.identity() != recorded.identity:
            notes.append(f"{file.name} is not the file that the artefact was compiled from.")
        return file
    try:
        file = open_model(artifact.path / recorded.path)
        if file.identity() == recorded.identity:
            return file
    except (GgmlcError, OSError, ValueError):
        pass
    notes.append(f"{quoted(recorded.name)} has moved or changed, so only the files were checked. Give it with {flag}.")
    return None


def _steps(count: int, sparing: bool) -> list[int]:
    """A prompt, single tokens, and several tokens on top of a cache."""
    singles = 1 if sparing else min(4, count // 4)
    prompt = count - 1 if sparing else count // 2
    return [step for step in (prompt, *[1] * singles, count - prompt - singles) if step]


def _with_layer_outputs(graph: Graph) -> Graph:
    return Graph(
        {**graph.outputs, **{f"layer.{index}": node for index, node in enumerate(graph.layers)}}, graph.carried
    )


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _relative_error(expected: Array, actual: Array) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def _first_divergence(
    graph: Graph, expected: Mapping[str, Array], probed: Mapping[str, Array], limit: float
) -> str | None:
    def diverges(probe: str, reference: str) -> bool:
        # Token by token, because the first token's huge activations would drown a fault in all the others.
        own, wanted = (np.moveaxis(x, -2, 0) for x in (probed[probe].astype(np.float32), expected[reference]))
        return not np.mean(list(map(_relative_error, wanted, own))) <= limit

    if not probed:
        return None
    caches = {graph.outputs[following]: (past, following) for past, following in graph.carried.items()}
    layer = 0
    for node in graph.nodes:
        if isinstance(node, ops.Append) and caches[node][0] in probed and diverges(*caches[node]):
            return f"layer {layer - 1}, or the keys and values of layer {layer}" if layer else "layer 0"
        if layer < len(graph.layers) and node is graph.layers[layer]:
            if (name := f"layer.{layer}") in probed and diverges(name, name):
                return f"layer {layer}"
            layer += 1
    return "the output layer" if "layer.0" in probed else f"layer {layer - 1}, or the output layer"
