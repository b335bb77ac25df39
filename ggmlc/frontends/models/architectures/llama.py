"""Llama, and the architectures that differ little from it."""

from functools import partial

from ggmlc.frontends.models.blocks.attention import Attention, OutputGate, QKNorm, sliding_windows
from ggmlc.frontends.models.blocks.feed_forward import SQUARED_RELU, FeedForward
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.rotary import Rotary, WindowRotary
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import dense_or_experts, post_norm, pre_norm, sandwich

INTERLEAVED = Rotary(interleaved=True)


def llama(config: Config) -> Decoder:
    return Decoder([pre_norm(Attention(INTERLEAVED), dense_or_experts(config))] * config.layers)


def mistral3(config: Config) -> Decoder:
    temperature = config.keys.number("attention.temperature_scale", 0.0)
    attention = Attention(Rotary(interleaved=True, tuned_yarn=True), query_temperature=temperature)
    return Decoder([pre_norm(attention, dense_or_experts(config))] * config.layers)


def smollm3(config: Config) -> Decoder:
    """Every fourth layer has no position embedding."""
    rotaries = [None if index % 4 == 3 else INTERLEAVED for index in range(config.layers)]
    return Decoder([pre_norm(Attention(rotary), dense_or_experts(config)) for rotary in rotaries])


def arcee(config: Config) -> Decoder:
    return Decoder([pre_norm(Attention(INTERLEAVED), FeedForward(SQUARED_RELU))] * config.layers)


def seed_oss(config: Config) -> Decoder:
    return Decoder([pre_norm(Attention(), FeedForward(), "post_attention_norm")] * config.layers)


def hunyuan_dense(config: Config) -> Decoder:
    attention = Attention(Rotary(alpha_scaled=True), qk_norm=QKNorm.PER_HEAD_AFTER_ROTARY)
    return Decoder([pre_norm(attention, FeedForward())] * config.layers)


def olmo2(config: Config) -> Decoder:
    """Also OLMo 3, in which three layers of four have a sliding window."""

    def attention(window: int | None) -> Attention:
        return Attention(WindowRotary(scaled=False) if window else Rotary(), window, QKNorm.ALL_HEADS)

    windows = sliding_windows(config, period=4, default=0)
    return Decoder([post_norm(attention(window), dense_or_experts(config)) for window in windows])


def exaone4(config: Config) -> Decoder:
    """llama.cpp knows the 32B model by its depth. Three of its layers in four slide, and only those have positions."""
    if config.layers != 64:
        return Decoder([post_norm(Attention(qk_norm=QKNorm.PER_HEAD), FeedForward())] * config.layers)
    windows = sliding_windows(config, period=4, default=4096)
    attentions = [Attention(Rotary() if window else None, window, QKNorm.PER_HEAD) for window in windows]
    return Decoder([post_norm(attention, FeedForward()) for attention in attentions])


def muse_glimmer(config: Config) -> Decoder:
    """Only the sliding layers have positions. The norms after the blocks have an epsilon of their own."""

    def attention(window: int | None) -> Attention:
        rotary = WindowRotary(interleaved=True, scaled=False) if window else None
        return Attention(rotary, window, QKNorm.PER_HEAD, gate=OutputGate.PER_ELEMENT)

    norm_after = partial(RmsNorm, epsilon=1e-8)
    return Decoder(
        [sandwich(attention(window), FeedForward(), norm_after) for window in sliding_windows(config, period=4)],
        after_embedding=RmsNorm(None),
        logit_scale=config.keys.number("logit_scale"),
        logit_cap=config.keys.number("final_logit_softcapping", 30.0) or None,
    )
