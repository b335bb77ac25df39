"""OpenAI's gpt-oss."""

from ggmlc.frontends.models.blocks.attention import Attention, sliding_windows
from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.feed_forward import clamped_swiglu
from ggmlc.frontends.models.blocks.rotary import Rotary, WindowRotary
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import pre_norm
from ggmlc.frontends.models.tracer import Block


def gpt_oss(config: Config) -> Decoder:
    """Sliding and full attention alternate, both with attention sinks. Every layer is a mixture of experts."""

    def layer(window: int | None) -> Block:
        attention = Attention(WindowRotary() if window else Rotary(), window, sinks=True)
        return pre_norm(attention, Experts(gating=clamped_swiglu), "post_attention_norm")

    return Decoder([layer(window) for window in sliding_windows(config, period=2)])
