"""The usual ways to wire a token mixer and a feed-forward block into a layer."""

from collections.abc import Callable

from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.feed_forward import FeedForward
from ggmlc.frontends.models.blocks.norms import RmsNorm
from ggmlc.frontends.models.blocks.wiring import Chain, Parallel, Residual
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.tracer import Block

Norm = Callable[[str], Block]  # given the name of its tensors


def pre_norm(mixer: Block, feed_forward: Block, second_norm: str = "ffn_norm", norm: Norm = RmsNorm) -> Block:
    return Chain(Residual(norm("attn_norm"), mixer), Residual(norm(second_norm), feed_forward))


def post_norm(mixer: Block, feed_forward: Block, norm: Norm = RmsNorm) -> Block:
    return Chain(Residual(mixer, norm("post_attention_norm")), Residual(feed_forward, norm("post_ffw_norm")))


def sandwich(mixer: Block, feed_forward: Block, norm_after: Norm = RmsNorm) -> Block:
    """Each block has a norm before it and a norm after it."""
    return post_norm(Chain(RmsNorm("attn_norm"), mixer), Chain(RmsNorm("ffn_norm"), feed_forward), norm_after)


def side_by_side(mixer: Block, feed_forward: Block, norm: Norm) -> Block:
    """Both blocks read one norm."""
    return Residual(norm("attn_norm"), Parallel(mixer, feed_forward))


def dense_or_experts(config: Config) -> Block:
    """Some architectures, such as llama with Mixtral, have one name for their dense models and their mixtures."""
    return Experts() if config.experts else FeedForward()


def dense_then(experts: Block, config: Config) -> list[Block]:
    """A feed-forward block for each layer of a mixture whose first layers are dense."""
    dense = config.keys.size("leading_dense_block_count", 0, least=0)
    return [FeedForward() if index < dense else experts for index in range(config.layers)]


def without_attention(config: Config) -> list[bool]:
    """A hybrid model marks its other layers by giving them no heads of keys."""
    key = "attention.head_count_kv" if "attention.head_count_kv" in config.keys else "attention.head_count"
    return [not heads for heads in config.per_layer(key, least=0)]
