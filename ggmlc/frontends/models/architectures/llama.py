"""Llama, and the architectures that differ little from it."""

from ggmlc.frontends.models.blocks.attention import WINDOW_KEYS, Attention, QKNorm, sliding_windows
from ggmlc.frontends.models.blocks.rotary import Rotary, WindowRotary
from ggmlc.frontends.models.blocks.wiring import Chain, Scale
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import dense_or_experts, post_norm, pre_norm


def llama(config: Config) -> Decoder:
    layer = pre_norm(Attention(Rotary(interleaved=True)), dense_or_experts(config))
    return Decoder([layer] * config.layers, unused_keys=WINDOW_KEYS)


def mistral3(config: Config) -> Decoder:
    temperature = config.keys.number("attention.temperature_scale", 0.0)
    attention = Attention(Rotary(interleaved=True, tuned_yarn=True), query_temperature=temperature)
    return Decoder([pre_norm(attention, dense_or_experts(config))] * config.layers, unused_keys=WINDOW_KEYS)


def granite(config: Config) -> Decoder:
    """Llama with four fixed scales. For three of them, 0 means that there is none."""
    keys = config.keys
    if not (logit_divisor := keys.number("logit_scale")):
        raise keys.invalid("logit_scale", "other than zero")
    rotary = Rotary(interleaved=True) if keys.flag("rope.scaling.finetuned", True) else None
    attention = Attention(rotary, scale=keys.number("attention.scale", 0.0) or None)
    residual = Scale(keys.number("residual_scale", 0.0) or 1.0)
    return Decoder(
        [pre_norm(Chain(attention, residual), Chain(dense_or_experts(config), residual))] * config.layers,
        embedding_scale=keys.number("embedding_scale", 0.0) or 1.0,
        logit_scale=1 / logit_divisor,
        # The converter of the hybrid Granite models also writes those that have only attention.
        unused_keys=(*WINDOW_KEYS, "ssm.*", *([] if rotary else ["rope.*"])),
    )


def smollm3(config: Config) -> Decoder:
    """Every fourth layer has no position embedding."""
    rotaries = [None if index % 4 == 3 else Rotary(interleaved=True) for index in range(config.layers)]
    layers = [pre_norm(Attention(rotary), dense_or_experts(config)) for rotary in rotaries]
    return Decoder(layers, unused_keys=(*WINDOW_KEYS, "attention.rope_pattern"))


def phi3(config: Config) -> Decoder:
    """Its files give a sliding window, which llama.cpp does not apply."""
    return Decoder([pre_norm(Attention(), dense_or_experts(config))] * config.layers, unused_keys=WINDOW_KEYS)


def olmo2(config: Config) -> Decoder:
    """Also OLMo 3, in which three layers of four have a sliding window."""

    def attention(window: int | None) -> Attention:
        return Attention(WindowRotary(scaled=False) if window else Rotary(), window, QKNorm.ALL_HEADS)

    windows = sliding_windows(config, period=4, default=0)
    return Decoder([post_norm(attention(window), dense_or_experts(config)) for window in windows])
