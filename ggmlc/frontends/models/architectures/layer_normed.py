"""The architectures that use LayerNorm. Most have no gate in their feed-forward block, or run it beside attention."""

from collections.abc import Sequence
from typing import Any

from ggmlc.frontends.models.architectures.llama import INTERLEAVED
from ggmlc.frontends.models.blocks.attention import Attention, QKNorm, sliding_windows
from ggmlc.frontends.models.blocks.embeddings import learned_positions
from ggmlc.frontends.models.blocks.feed_forward import GELU, SQUARED_RELU, FeedForward
from ggmlc.frontends.models.blocks.norms import LayerNorm
from ggmlc.frontends.models.blocks.wiring import Chain, IfPresent, Parallel, Residual
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import pre_norm, side_by_side
from ggmlc.frontends.models.tracer import Block


def gpt2(config: Config) -> Decoder:
    layer = pre_norm(Attention(rotary=None), FeedForward(GELU), norm=LayerNorm)
    return _decoder([layer] * config.layers, after_embedding=learned_positions)


def starcoder2(config: Config) -> Decoder:
    return _decoder([pre_norm(Attention(), FeedForward(GELU), norm=LayerNorm)] * config.layers)


def nemotron(config: Config) -> Decoder:
    return _decoder([pre_norm(Attention(), FeedForward(SQUARED_RELU), norm=LayerNorm)] * config.layers)


def orion(config: Config) -> Decoder:
    return _decoder([pre_norm(Attention(), FeedForward(), norm=LayerNorm)] * config.layers)


def phi2(config: Config) -> Decoder:
    return _decoder([side_by_side(Attention(), FeedForward(GELU), LayerNorm)] * config.layers)


def gptneox(config: Config) -> Decoder:
    if not config.keys.flag("use_parallel_residual"):
        return starcoder2(config)
    return _decoder([_with_own_norms("attn_norm", "ffn_norm")] * config.layers)


def falcon(config: Config) -> Decoder:
    """In the larger models, attention has a norm of its own."""
    shared = side_by_side(Attention(), FeedForward(GELU), LayerNorm)
    return _decoder(
        [IfPresent("attn_norm_2.weight", _with_own_norms("attn_norm_2", "attn_norm"), shared)] * config.layers
    )


def stablelm(config: Config) -> Decoder:
    """The 12B model norms its queries and keys, and runs its blocks side by side."""
    blocks = Attention(qk_norm=QKNorm.LAYER_NORM_PER_HEAD, optional_qk_norm=True), FeedForward()
    layer = IfPresent("ffn_norm.weight", pre_norm(*blocks, norm=LayerNorm), side_by_side(*blocks, LayerNorm))
    return _decoder([layer] * config.layers)


def command_r(config: Config) -> Decoder:
    attention = Attention(INTERLEAVED, qk_norm=QKNorm.LAYER_NORM_PER_HEAD, optional_qk_norm=True)
    return _cohere(config, [attention] * config.layers)


def cohere2(config: Config) -> Decoder:
    """Three layers of four slide, and only those have positions."""
    windows = sliding_windows(config, period=4)
    return _cohere(config, [Attention(INTERLEAVED if window else None, window) for window in windows])


def _cohere(config: Config, attentions: Sequence[Block]) -> Decoder:
    layers = [side_by_side(attention, FeedForward(), LayerNorm) for attention in attentions]
    return _decoder(layers, logit_scale=config.keys.number("logit_scale", 0.0) or 1.0)


def _decoder(layers: Sequence[Block], **settings: Any) -> Decoder:
    return Decoder(layers, final_norm=LayerNorm("output_norm"), **settings)


def _with_own_norms(of_attention: str, of_feed_forward: str) -> Block:
    branches = Chain(LayerNorm(of_attention), Attention()), Chain(LayerNorm(of_feed_forward), FeedForward(GELU))
    return Residual(Parallel(*branches))
