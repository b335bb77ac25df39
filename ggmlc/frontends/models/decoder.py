"""The one decoder that traces every architecture."""

import math

import numpy as np

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.blocks.attention import trace_attention
from ggmlc.frontends.models.blocks.delta_net import trace_delta_net
from ggmlc.frontends.models.blocks.feed_forward import trace_feed_forward
from ggmlc.frontends.models.config import LayerConfig, read_config, require_keys_read, size
from ggmlc.frontends.models.projections import Adapter, Projection
from ggmlc.frontends.models.tracer import Tracer
from ggmlc.ir import ops
from ggmlc.ir.graph import LOGITS, Graph
from ggmlc.ir.node import Op
from ggmlc.ir.ops import scaled
from ggmlc.support.errors import UnsupportedModelError
from ggmlc.weights.views import Dense

_SUPPRESSED = "tokenizer.ggml.suppress_tokens"


def trace(file: ModelFile, context: int | None = None, lora: ModelFile | None = None) -> Graph:
    """The model's graph, with its cache as inputs and outputs. `context` matters only to LongRoPE."""
    config = read_config(file)
    tensors, adapter = Tensors(file), Adapter(lora, config.name) if lora else None
    tracer = Tracer(config, tensors, adapter, context or config.trained_context)
    vocabulary = tensors.shape("token_embd.weight")[0]

    x = tracer.projections.embedding("token_embd", tracer.ids, vocabulary, config.width)
    x = scaled(x, config.scales.embedding)
    layer_embeddings = _layer_embeddings(tracer, x, vocabulary)
    layers = []
    for layer in config.layers:
        x = _layer(tracer, layer, x, layer_embeddings)
        layers.append(x)
    logits = _without_suppressed(file.metadata, _logits(tracer, _output(tracer, vocabulary, adapter), x))

    skipped = tuple(f"blk.{index}." for index in config.skipped_layers)
    tensors.skip(name for name in file.tensors if name.startswith(skipped))
    tensors.require_all_taken()
    if adapter:
        adapter.tensors.require_all_taken()
    require_keys_read(config)
    graph = Graph({LOGITS: logits, **tracer.state_outputs}, tracer.carried, tuple(layers))
    graph.verify()
    return graph


def _layer(tracer: Tracer, layer: LayerConfig, x: Op, layer_embeddings: Op | None) -> Op:
    block, norms = f"blk.{layer.index}", tracer.architecture.norms

    def normed(norm: str | None, x: Op) -> Op:
        return tracer.norm(f"{block}.{norm}", x) if norm else x

    def added(norm: str | None, x: Op, branch: Op) -> Op:
        scale = tracer.config.scales.residual
        return ops.Add(x, tracer.norm(f"{block}.{norm}", branch, scale=scale) if norm else scaled(branch, scale))

    mix_tokens = trace_delta_net if layer.recurrent else trace_attention
    x = added(norms.after_attention, x, mix_tokens(tracer, layer, normed(norms.before_attention, x)))
    x = added(norms.after_feed_forward, x, trace_feed_forward(tracer, layer, normed(norms.before_feed_forward, x), x))
    if layer_embeddings:
        width = layer_embeddings.width // len(tracer.config.layers)
        own = ops.Slice(layer_embeddings, layer.index * width, (layer.index + 1) * width)
        gate = ops.Gelu(tracer.projections.dense(f"{block}.inp_gate", width, x.width)(x))
        x = added("post_norm", x, tracer.projections.dense(f"{block}.proj", x.width, width)(ops.Multiply(gate, own)))
    if f"{block}.layer_output_scale.weight" in tracer.tensors:
        x = ops.Multiply(x, tracer.tensors.constant(f"{block}.layer_output_scale.weight", 1))
    return x


def _layer_embeddings(tracer: Tracer, x: Op, vocabulary: int) -> Op | None:
    """A second, small embedding of the token for each layer, side by side."""
    config = tracer.config
    if not config.architecture.shares_layers:
        return None
    if not (width := size(config.keys, "embedding_length_per_layer_input", least=0)):
        return None
    total = width * len(config.layers)
    looked_up = ops.Embedding(tracer.ids, tracer.tensors.matrix("per_layer_token_embd.weight", vocabulary, total))
    projected = ops.Linear(
        scaled(x, 1 / math.sqrt(x.width)), tracer.tensors.matrix("per_layer_model_proj.weight", total, x.width)
    )
    normed = tracer.norm("per_layer_proj_norm", ops.Reshape(projected, 2, (-1, width)), scale=math.sqrt(0.5))
    return ops.Add(ops.Reshape(normed, 2, (total,)), scaled(looked_up, math.sqrt(width / 2)))


def _output(tracer: Tracer, vocabulary: int, adapter: Adapter | None) -> Projection:
    if "output.weight" in tracer.tensors:
        return tracer.projections.dense("output", vocabulary, tracer.config.width)
    if adapter and "token_embd.weight.lora_a" in adapter.tensors:
        raise UnsupportedModelError(
            "The adapter changes an embedding that is also the model's output layer, which is not supported.",
            "Merge the adapter into the model before converting it to GGUF.",
        )
    table = tracer.tensors.matrix("token_embd.weight", vocabulary, tracer.config.width)
    bias = tracer.tensors.constant("output.bias", vocabulary).weight if "output.bias" in tracer.tensors else None
    return Projection(table, bias=bias)


def _logits(tracer: Tracer, output: Projection, x: Op) -> Op:
    """Runtimes skip the logits of a prompt only if nothing follows the product but a bias, or a cap in this form."""
    scales = tracer.config.scales
    early = 1.0 if output.bias else scales.logits
    normed = tracer.norm("output_norm", x, scale=early)
    logits = scaled(output(normed), scales.logits / early)
    if cap := scales.logit_cap:
        return scaled(ops.Tanh(ops.Divide(logits, ops.Scalar(cap))), cap)
    return logits


def _without_suppressed(metadata: Metadata, logits: Op) -> Op:
    """llama.cpp bans these tokens as it samples. GenAI and Model Server cannot, so the graph does."""
    if _SUPPRESSED not in metadata:
        return logits
    if (ids := metadata.array(_SUPPRESSED)).dtype.kind not in "iu":
        raise metadata.invalid(_SUPPRESSED, "a list of token ids")
    if not (banned := np.isin(np.arange(logits.width), ids)).any():
        return logits
    bias = Dense("suppressed", 1, logits.width, lambda start, stop: banned[None] * np.float32(ops.MASKED))
    return ops.Add(logits, ops.Constant(bias, (logits.width,)))
