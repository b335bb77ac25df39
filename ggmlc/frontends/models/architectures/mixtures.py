"""Mixtures of experts that have no family here. They differ in their routers, and in how they norm queries and keys."""

from ggmlc.frontends.models.architectures.llama import INTERLEAVED
from ggmlc.frontends.models.blocks.attention import Attention, QKNorm, sliding_windows
from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.feed_forward import FeedForward
from ggmlc.frontends.models.blocks.rotary import Rotary, WindowRotary
from ggmlc.frontends.models.blocks.routing import Router, Scoring, scoring
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import dense_then, pre_norm
from ggmlc.frontends.models.tracer import Block


def olmoe(config: Config) -> Decoder:
    return Decoder([pre_norm(Attention(qk_norm=QKNorm.ALL_HEADS), Experts(Router(normalised=False)))] * config.layers)


def mellum(config: Config) -> Decoder:
    experts = Experts(Router(scoring(config.keys, Scoring.SOFTMAX), config.keys.flag("expert_weights_norm", True)))

    def attention(window: int | None) -> Attention:
        return Attention(WindowRotary(scaled=False) if window else Rotary(), window, QKNorm.PER_HEAD)

    return Decoder([pre_norm(attention(window), experts) for window in sliding_windows(config, period=4, default=0)])


def ernie4_5(config: Config) -> Decoder:
    return _ernie([FeedForward()] * config.layers, step=1)


def ernie4_5_moe(config: Config) -> Decoder:
    return _ernie(dense_then(Experts(), config), config.keys.size("interleave_moe_layer_step"))


def _ernie(blocks: list[Block], step: int) -> Decoder:
    """Only every `step`th layer may have experts. llama.cpp does not add attention's output bias."""
    layers = [
        pre_norm(Attention(INTERLEAVED), FeedForward() if (index + 1) % step else block)
        for index, block in enumerate(blocks)
    ]
    return Decoder(layers, unused_tensors=("blk.*.attn_output.bias",))


def bailingmoe2(config: Config) -> Decoder:
    blocks = dense_then(Experts(Router.from_keys(config.keys)), config)
    return Decoder([pre_norm(Attention(qk_norm=QKNorm.PER_HEAD), block) for block in blocks])


def minimax_m2(config: Config) -> Decoder:
    layer = pre_norm(Attention(qk_norm=QKNorm.ALL_HEADS), Experts(Router(scoring(config.keys))))
    return Decoder([layer] * config.layers)
