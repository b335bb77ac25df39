"""Granite and MiniCPM: llama with fixed scales on the embedding, the blocks' outputs and the logits."""

import math
from collections.abc import Sequence

from ggmlc.frontends.models.architectures.llama import INTERLEAVED
from ggmlc.frontends.models.blocks.attention import Attention
from ggmlc.frontends.models.blocks.mamba2 import mamba2
from ggmlc.frontends.models.blocks.wiring import Chain, Scale
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import dense_or_experts, pre_norm, without_attention
from ggmlc.frontends.models.tracer import Block


def granite(config: Config) -> Decoder:
    return _scaled(config, [_attention(config, may_lack_positions=True)] * config.layers)


def granitemoe(config: Config) -> Decoder:
    return _scaled(config, [_attention(config, may_lack_positions=False)] * config.layers)


def granitehybrid(config: Config) -> Decoder:
    attention = _attention(config, may_lack_positions=True)
    mixers = [mamba2 if recurrent else attention for recurrent in without_attention(config)]
    return _scaled(config, mixers, logit_divisor=1.0)


def minicpm(config: Config) -> Decoder:
    """Its first files have no keys for the scales."""
    mixers = [Attention(INTERLEAVED)] * config.layers
    return _scaled(config, mixers, 12.0, 1.4 / math.sqrt(config.layers), 256 / config.width)


def _attention(config: Config, may_lack_positions: bool) -> Block:
    positioned = not may_lack_positions or config.keys.flag("rope.scaling.finetuned", True)
    return Attention(INTERLEAVED if positioned else None, scale=config.keys.number("attention.scale", 0.0) or None)


def _scaled(
    config: Config,
    mixers: Sequence[Block],
    embedding: float = 0.0,
    residual: float = 0.0,
    logit_divisor: float | None = None,
) -> Decoder:
    """The arguments are the defaults of the file's keys. A scale of 0 means none."""
    keys = config.keys
    if not (divisor := keys.number("logit_scale", logit_divisor) or logit_divisor):
        raise keys.invalid("logit_scale", "other than zero")
    output = Scale(keys.number("residual_scale", residual) or 1.0)
    return Decoder(
        [pre_norm(Chain(mixer, output), Chain(dense_or_experts(config), output)) for mixer in mixers],
        embedding_scale=keys.number("embedding_scale", embedding) or 1.0,
        logit_scale=1 / divisor,
    )
