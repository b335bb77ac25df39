"""The usual ways to wire a token mixer and a feed-forward block into a layer."""

from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.feed_forward import FeedForward
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.wiring import Chain, Residual
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.tracer import Block


def pre_norm(mixer: Block, feed_forward: Block, second_norm: str = "ffn_norm") -> Block:
    return Chain(Residual(RmsNorm("attn_norm"), mixer), Residual(RmsNorm(second_norm), feed_forward))


def post_norm(mixer: Block, feed_forward: Block) -> Block:
    return Chain(Residual(mixer, RmsNorm("post_attention_norm")), Residual(feed_forward, RmsNorm("post_ffw_norm")))


def sandwich(mixer: Block, feed_forward: Block) -> Block:
    """Each block has a norm before it and a norm after it."""
    return post_norm(Chain(RmsNorm("attn_norm"), mixer), Chain(RmsNorm("ffn_norm"), feed_forward))


def dense_or_experts(config: Config) -> Block:
    """Some architectures, such as llama with Mixtral, have one name for their dense models and their mixtures."""
    return Experts() if config.experts else FeedForward()
