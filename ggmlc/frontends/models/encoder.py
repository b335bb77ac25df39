"""A model that reads a whole text, and pools its tokens into a vector or a score. A decoder's stack may do that too."""

from collections.abc import Callable, Container

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.models.blocks.norms import LayerNorm
from ggmlc.frontends.models.stack import Stack
from ggmlc.frontends.models.tracer import Scope, TextTracer
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.program import Task
from ggmlc.support.errors import UnsupportedModelError, quoted

Activation = Callable[[Op], Op]

_POOLINGS = {1: ops.Pooling.MEAN, 2: ops.Pooling.FIRST, 3: ops.Pooling.LAST}  # by `pooling_type`
_RANK, _NO_POOLING = 4, (0, -1, 2**32 - 1)  # the last two both stand for "unspecified"
_ACTIVATIONS: dict[str, Activation] = {"gelu": ops.ExactGelu, "silu": ops.Silu, "tanh": ops.Tanh}


class Encoder(Stack, frozen=True):
    """Its attention is two-way. The other fields are the defaults of its classifier, with which it ranks."""

    classifier_pooling: ops.Pooling = ops.Pooling.FIRST
    classifier_activation: str = "tanh"


def read_task(keys: Metadata, tensors: Container[str], causal: bool) -> Task:
    """The converter gives most cross-encoders no pooling type, so they are known by their classifier."""
    if (pooling := keys.integer("pooling_type", 0)) in _POOLINGS:
        return Task.EMBED
    if pooling == _RANK or (not causal and "cls.output.weight" in tensors):
        return Task.RANK
    if pooling not in _NO_POOLING:
        raise keys.invalid("pooling_type", f"between 0 and {_RANK}")
    if not causal:
        raise UnsupportedModelError(
            "The model generates no text, and its file does not say how to pool its tokens into one vector.",
            "Choose a file that was converted from a Sentence Transformers model, with its modules.json.",
        )
    return Task.GENERATE


def trace_pooled(stack: Stack, tracer: TextTracer) -> Graph:
    tracer.tensors.hide("output.*")
    hidden, layers = stack.hidden(tracer, stack.embedded(tracer))
    if not (tracer.config.causal or isinstance(stack, Encoder)) and "attention.sliding_window" in tracer.config.keys:
        raise UnsupportedModelError("Two-way attention in a decoder with sliding windows is not supported.")

    def pooled(pooling: ops.Pooling) -> Op:
        return ops.MatMul(ops.PoolingWeights(tracer.present, pooling), hidden)

    scope = Scope(tracer)
    if tracer.config.task is Task.EMBED:
        tracer.tensors.hide("cls.*")
        vector = _projected(scope, pooled(_POOLINGS[scope.keys.integer("pooling_type")]))
        return Graph({"last_hidden_state": vector}, layers=layers)
    defaults = stack if isinstance(stack, Encoder) else Encoder(())
    own = _POOLINGS.get(scope.keys.integer("classifier.pooling_type", 0), defaults.classifier_pooling)
    one_token = ops.Pooling.LAST if scope.config.causal else ops.Pooling.FIRST
    x = _transformed(scope, pooled(own if own is ops.Pooling.MEAN else one_token), defaults.classifier_activation)
    return Graph({"logits": ops.Reshape(_score(scope, x), 1, (1,))}, layers=layers)


def _projected(scope: Scope, x: Op) -> Op:
    """The dense layers that Sentence Transformers may put after the pooling."""
    for name in ("dense_2", "dense_3"):
        if scope.has(f"{name}.weight"):
            x = scope.projected(name, x)
    return x


def _transformed(scope: Scope, x: Op, default_activation: str) -> Op:
    """The classifier's hidden layer, if it has one."""
    if not scope.has("cls.weight"):
        return x
    if (name := scope.keys.text("classifier.activation", default_activation)) not in _ACTIVATIONS:
        raise UnsupportedModelError(f"The classifier's activation {quoted(name)} is not supported.")
    x = _ACTIVATIONS[name](scope.dense("cls", x.width, x.width)(x))
    return LayerNorm("cls.norm")(scope, x) if scope.has("cls.norm.weight") else x


def _score(scope: Scope, x: Op) -> Op:
    """The logit of the text's relevance. A decoder gives one logit for "yes" and one for "no"."""
    answers_yes_or_no = scope.config.causal
    if not scope.has("cls.output.weight"):
        raise UnsupportedModelError(
            "The model is for ranking, but its file has no classifier.", "Choose a newer conversion of it."
        )
    labels = (1, *scope.shape("cls.output.weight"))[-2]
    if labels != 1 + answers_yes_or_no:
        raise UnsupportedModelError(f"The model is a classifier with {labels} labels, and not a reranker.")
    y = scope.gate("cls.output", labels, x.width)(x)
    return ops.Subtract(ops.Slice(y, 0, 1), ops.Slice(y, 1, 2)) if answers_yes_or_no else y
