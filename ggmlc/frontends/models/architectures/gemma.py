"""Gemma 1 to 4. All of them gate with GELU, and scale the embedding by the root of their width."""

import math

from ggmlc.frontends.models.blocks.attention import Attention, QKNorm, sliding_windows
from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.feed_forward import FeedForward, geglu
from ggmlc.frontends.models.blocks.layer_embedding import LayerEmbedding
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.rotary import Rotary, WindowRotary
from ggmlc.frontends.models.blocks.routing import Router, normed_scores
from ggmlc.frontends.models.blocks.wiring import Chain, LearnedScale, Parallel, Residual
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.encoder import Encoder
from ggmlc.frontends.models.layers import post_norm, pre_norm, sandwich
from ggmlc.frontends.models.tracer import Block, Scope
from ggmlc.ir.node import Op

_LOCAL_ROTARY = WindowRotary(base=10_000.0, scaled=False)
_GEMMA3_DIVISOR = 32


def gemma(config: Config) -> Decoder:
    layers = [pre_norm(Attention(), FeedForward(geglu))] * config.layers
    return Decoder(layers, embedding_scale=math.sqrt(config.width))


def gemma2(config: Config) -> Decoder:
    """Sliding and full attention alternate. Both the attention scores and the logits have a soft cap."""
    scale, cap = _query_scale(config, layers_of_27b=46), config.keys.number("attn_logit_softcapping", 50.0) or None

    def layer(window: int | None) -> Block:
        attention = Attention(WindowRotary() if window else Rotary(), window, scale=scale, soft_cap=cap)
        return sandwich(attention, FeedForward(geglu))

    return Decoder(
        [layer(window) for window in sliding_windows(config, period=2, default=4096)],
        embedding_scale=math.sqrt(config.width),
        logit_cap=config.keys.number("final_logit_softcapping", 30.0) or None,
    )


def gemma3(config: Config) -> Decoder:
    """Five layers of six have a sliding window and their own rotary base. Queries and keys are normed."""
    return Decoder(
        _gemma3_layers(config, _query_scale(config, layers_of_27b=62)),
        embedding_scale=math.sqrt(config.width),
        logit_cap=config.keys.number("final_logit_softcapping", 0.0) or None,
        stream_divisor=_GEMMA3_DIVISOR,
    )


def gemma_embedding(config: Config) -> Encoder:
    return Encoder(_gemma3_layers(config), embedding_scale=math.sqrt(config.width), stream_divisor=_GEMMA3_DIVISOR)


def _gemma3_layers(config: Config, scale: float | None = None) -> list[Block]:
    def layer(window: int | None) -> Block:
        attention = Attention(_LOCAL_ROTARY if window else Rotary(), window, QKNorm.PER_HEAD, scale=scale)
        return sandwich(attention, FeedForward(geglu))

    return [layer(window) for window in sliding_windows(config, period=6, default=0)]


def gemma4(config: Config) -> Decoder:
    """Gemma 3 with normed values, shared KV caches, per-layer embeddings, and experts beside the dense block."""
    windows = sliding_windows(config, period=None)
    embedding_width = config.keys.size("embedding_length_per_layer_input", least=0)
    feed_forward = _dense_and_experts if config.experts else Chain(RmsNorm("ffn_norm"), FeedForward(geglu))

    def layer(window: int | None, cache_of: int | None) -> Block:
        attention = Attention(
            _LOCAL_ROTARY if window else Rotary(),
            window,
            QKNorm.PER_HEAD,
            value_norm=True,
            scale=1.0,
            keys_may_be_values=True,
            cache_of=cache_of,
        )
        return Chain(
            post_norm(Chain(RmsNorm("attn_norm"), attention), feed_forward),
            *([Residual(LayerEmbedding(embedding_width), RmsNorm("post_norm"))] if embedding_width else []),
            LearnedScale("layer_output_scale"),
        )

    return Decoder(
        list(map(layer, windows, _cache_owners(config, windows), strict=True)),
        embedding_scale=math.sqrt(config.width),
        for_layers=LayerEmbedding(embedding_width).looked_up if embedding_width else None,
        logit_cap=config.keys.number("final_logit_softcapping", 30.0) or None,
    )


def _dense_and_experts(scope: Scope, x: Op) -> Op:
    """A layer without a router has only the dense block."""
    dense = Chain(RmsNorm("ffn_norm"), FeedForward(geglu))
    if not scope.has("ffn_gate_inp.weight"):
        return dense(scope, x)
    experts = Experts(Router(scores=normed_scores), geglu, input_norm=RmsNorm("pre_ffw_norm_2"))
    return Parallel(Chain(dense, RmsNorm("post_ffw_norm_1")), Chain(experts, RmsNorm("post_ffw_norm_2")))(scope, x)


def _cache_owners(config: Config, windows: list[int | None]) -> list[int | None]:
    """The last layers have no KV cache. Each reads that of the last sliding or the last full layer that has one."""
    shared = config.keys.size("attention.shared_kv_layers", 0, least=0, most=max(config.layers - 2, 0))
    own = config.layers - shared
    owners = [own - (2 if window else 1) for window in windows[own:]]
    if [windows[owner] for owner in owners] != windows[own:]:
        expected = "a count that leaves a sliding layer and then a full layer to share"
        raise config.keys.invalid("attention.shared_kv_layers", expected)
    return [*[None] * own, *owners]


def _query_scale(config: Config, layers_of_27b: int) -> float | None:
    """Files do not say that the 27B models scale queries by width / heads. llama.cpp knows them by their depth."""
    if config.layers != layers_of_27b:
        return None
    return float(max(config.width // config.per_layer("attention.head_count")[0], 1) ** -0.5)
