"""Qwen 2 to 3.5. Of the vision models, this is the text decoder."""

from ggmlc.frontends.models.blocks.attention import Attention, OutputGate, QKNorm
from ggmlc.frontends.models.blocks.delta_net import GatedDeltaNet
from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.feed_forward import FeedForward
from ggmlc.frontends.models.blocks.rotary import Axes, Rotary
from ggmlc.frontends.models.blocks.routing import Router
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import dense_or_experts, pre_norm
from ggmlc.frontends.models.tracer import Block


def qwen2(config: Config) -> Decoder:
    """Also Phi-3 and EXAONE. Phi-3's files give a sliding window, which llama.cpp does not apply."""
    return Decoder([pre_norm(Attention(), dense_or_experts(config))] * config.layers)


def qwen2moe(config: Config) -> Decoder:
    return Decoder([pre_norm(Attention(), Experts(Router(normalised=False)))] * config.layers)


def qwen2vl(config: Config) -> Decoder:
    """Its output layer has no bias in Transformers, which ignores one in a checkpoint, as llama.cpp does in a file."""
    layer = pre_norm(Attention(Rotary(axes=Axes.SECTIONED)), dense_or_experts(config))
    return Decoder([layer] * config.layers, unused_tensors=("output.bias",))


def qwen3(config: Config) -> Decoder:
    return Decoder([pre_norm(Attention(qk_norm=QKNorm.PER_HEAD), _feed_forward(config))] * config.layers)


def qwen3vl(config: Config) -> Decoder:
    layer = pre_norm(Attention(Rotary(axes=Axes.INTERLEAVED), qk_norm=QKNorm.PER_HEAD), _feed_forward(config))
    return Decoder([layer] * config.layers)


def qwen3next(config: Config) -> Decoder:
    return _hybrid(config, Rotary(), cycling_heads=False)


def qwen35(config: Config) -> Decoder:
    return _hybrid(config, Rotary(axes=Axes.INTERLEAVED), cycling_heads=True)


def _hybrid(config: Config, rotary: Rotary, cycling_heads: bool) -> Decoder:
    """Three layers of four are gated delta networks, and the fourth has attention with an output gate."""
    if "attention.recurrent_layers" in config.keys:
        recurrent = config.per_layer("attention.recurrent_layers", least=0)
    else:
        period = config.keys.size("full_attention_interval", 4)
        recurrent = [(index + 1) % period for index in range(config.layers)]
    delta_net = GatedDeltaNet(config.keys.flag("ssm.v_head_reordered", cycling_heads))
    attention = Attention(rotary, qk_norm=QKNorm.PER_HEAD, gate=OutputGate.QUERY_PROJECTION)
    mixers = [delta_net if is_recurrent else attention for is_recurrent in recurrent]
    return Decoder([pre_norm(mixer, _feed_forward(config), "post_attention_norm") for mixer in mixers])


def _feed_forward(config: Config) -> Block:
    """Only Ollama's files say whether the chosen experts' weights add up to one."""
    normalised = config.keys.flag("norm_top_k_prob", True)
    return Experts(Router(normalised=normalised)) if config.experts else FeedForward()
