"""Mamba 2, alone and beside attention. Granite's hybrid is with its family."""

from ggmlc.frontends.models.blocks import mamba2 as block
from ggmlc.frontends.models.blocks.attention import Attention
from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.feed_forward import SQUARED_RELU, FeedForward
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.routing import Router, Scoring
from ggmlc.frontends.models.blocks.wiring import Chain, Parallel, Residual
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import without_attention
from ggmlc.frontends.models.tracer import Block


def mamba2(config: Config) -> Decoder:
    return Decoder([Residual(RmsNorm("attn_norm"), block.mamba2)] * config.layers)


def falcon_h1(config: Config) -> Decoder:
    """llama.cpp applies neither rotary factors nor attention's output bias to it."""
    mixers = Residual(RmsNorm("attn_norm"), Parallel(Attention(), block.mamba2))
    layer = Chain(mixers, Residual(RmsNorm("ffn_norm", suffix=""), FeedForward()))
    return Decoder([layer] * config.layers, unused_tensors=("rope_freqs.weight", "blk.*.attn_output.bias"))


def nemotron_h(config: Config) -> Decoder:
    """Each layer has one block: a feed-forward block, or else attention without positions, or else Mamba 2."""
    keys = config.keys
    router = Router(
        Scoring.SIGMOID, keys.flag("expert_weights_norm", False), keys.number("expert_weights_scale", 0.0) or 1.0
    )
    feed_forward = Experts(router, SQUARED_RELU) if config.experts else FeedForward(SQUARED_RELU)

    def layer(hidden: int, recurrent: bool) -> Block:
        mixer = block.mamba2 if recurrent else Attention(rotary=None)
        return Residual(RmsNorm("attn_norm"), feed_forward if hidden else mixer)

    return Decoder(
        list(map(layer, config.per_layer("feed_forward_length", least=0), without_attention(config), strict=True))
    )
