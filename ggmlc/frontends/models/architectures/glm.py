"""GLM-4 and its successors. Of the vision models, this is the text decoder."""

import numpy as np

from ggmlc.frontends.models.blocks.attention import Attention, QKNorm
from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.feed_forward import FeedForward
from ggmlc.frontends.models.blocks.rotary import Axes, Rotary
from ggmlc.frontends.models.blocks.routing import Router, Scoring
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import dense_then, pre_norm, sandwich


def glm4(config: Config) -> Decoder:
    return Decoder([sandwich(Attention(_rotary(config, interleaved=True)), FeedForward())] * config.layers)


def glm4moe(config: Config) -> Decoder:
    attention = Attention(_rotary(config, interleaved=False), qk_norm=QKNorm.PER_HEAD, optional_qk_norm=True)
    blocks = dense_then(Experts(Router.from_keys(config.keys, Scoring.SIGMOID)), config)
    return Decoder([pre_norm(attention, block, "post_attention_norm") for block in blocks])


def _rotary(config: Config, interleaved: bool) -> Rotary:
    """A vision model's file has sections, and its converter has put the pairs half a span apart."""
    key = "rope.dimension_sections"
    sees = key in config.keys and np.count_nonzero(config.keys.array(key)[:2]) == 2
    return Rotary(axes=Axes.SECTIONED) if sees else Rotary(interleaved=interleaved)
