"""Liquid AI's LFM, in which most layers have a short convolution in place of attention."""

from ggmlc.frontends.models.blocks.attention import Attention, OutputGate, QKNorm, sliding_windows
from ggmlc.frontends.models.blocks.convolution import short_convolution
from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.feed_forward import FeedForward
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.rotary import Rotary, WindowRotary
from ggmlc.frontends.models.blocks.routing import Router, scoring
from ggmlc.frontends.models.blocks.wiring import IfPresent
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import dense_then, pre_norm, sandwich, without_attention
from ggmlc.frontends.models.tracer import Block


def lfm2(config: Config) -> Decoder:
    window = config.keys.size("attention.sliding_window", 0, least=0) or None
    return _second_generation(config, window, [FeedForward()] * config.layers)


def lfm2moe(config: Config) -> Decoder:
    return _second_generation(config, None, dense_then(Experts(Router(scoring(config.keys))), config))


def lfm3(config: Config) -> Decoder:
    def mixer(recurrent: bool, window: int | None) -> Block:
        rotary = WindowRotary(scaled=False) if window else Rotary()
        return short_convolution if recurrent else Attention(rotary, window, QKNorm.PER_HEAD, gate=OutputGate.PER_HEAD)

    def norm_after(tensor: str) -> Block:
        return IfPresent(f"{tensor}.weight", RmsNorm(tensor))

    mixers = map(mixer, without_attention(config), sliding_windows(config, period=None), strict=True)
    return Decoder([sandwich(each, FeedForward(), norm_after) for each in mixers])


def _second_generation(config: Config, window: int | None, blocks: list[Block]) -> Decoder:
    attention = Attention(Rotary(), window, QKNorm.PER_HEAD)
    mixers = [short_convolution if recurrent else attention for recurrent in without_attention(config)]
    return Decoder(list(map(pre_norm, mixers, blocks, strict=True)), final_norm=RmsNorm("token_embd_norm"))
