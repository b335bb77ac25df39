"""Qwen 2 to 3.5. Of the vision models, this is the text decoder."""

from ggmlc.frontends.models.blocks.attention import WINDOW_KEYS, Attention, QKNorm
from ggmlc.frontends.models.blocks.delta_net import gated_delta_net
from ggmlc.frontends.models.blocks.experts import Experts, shared_expert, softmax_of_all
from ggmlc.frontends.models.blocks.rotary import Axes, Rotary
from ggmlc.frontends.models.blocks.wiring import Parallel
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import dense_or_experts, pre_norm


def qwen2(config: Config) -> Decoder:
    return Decoder([pre_norm(Attention(), dense_or_experts(config))] * config.layers, unused_keys=WINDOW_KEYS)


def qwen2moe(config: Config) -> Decoder:
    experts = Parallel(Experts(weighting=softmax_of_all), shared_expert)
    return Decoder([pre_norm(Attention(), experts)] * config.layers, unused_keys=WINDOW_KEYS)


def qwen2vl(config: Config) -> Decoder:
    layer = pre_norm(Attention(Rotary(axes=Axes.SECTIONED)), dense_or_experts(config))
    return Decoder([layer] * config.layers, unused_keys=WINDOW_KEYS)


def qwen3(config: Config) -> Decoder:
    layer = pre_norm(Attention(qk_norm=QKNorm.PER_HEAD), dense_or_experts(config))
    return Decoder([layer] * config.layers, unused_keys=WINDOW_KEYS)


def qwen3vl(config: Config) -> Decoder:
    layer = pre_norm(Attention(Rotary(axes=Axes.INTERLEAVED), qk_norm=QKNorm.PER_HEAD), dense_or_experts(config))
    return Decoder([layer] * config.layers, unused_keys=WINDOW_KEYS)


def qwen35(config: Config) -> Decoder:
    """Three layers of four are gated delta networks, and the fourth has attention with an output gate."""
    period = config.keys.size("full_attention_interval", 4)
    recurrent = [(index + 1) % period for index in range(config.layers)]
    if "attention.recurrent_layers" in config.keys:
        recurrent = config.per_layer("attention.recurrent_layers", least=0)
    attention = Attention(Rotary(axes=Axes.INTERLEAVED), qk_norm=QKNorm.PER_HEAD, gated=True)
    layers = [
        pre_norm(gated_delta_net if is_recurrent else attention, dense_or_experts(config), "post_attention_norm")
        for is_recurrent in recurrent
    ]
    absent = [] if any(recurrent) else ["ssm.*"]
    absent += ["attention.*", "rope.*"] if all(recurrent) else []
    return Decoder(layers, unused_keys=(*WINDOW_KEYS, *absent))
