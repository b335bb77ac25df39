"""BERT and its descendants. Files of RoBERTa and XLM-RoBERTa are written as BERT."""

from ggmlc.frontends.models.blocks.attention import Attention, sliding_windows
from ggmlc.frontends.models.blocks.embeddings import first_token_type, learned_positions
from ggmlc.frontends.models.blocks.feed_forward import GELU, FeedForward, Gating, exact_geglu, geglu, swiglu
from ggmlc.frontends.models.blocks.norms import LayerNorm
from ggmlc.frontends.models.blocks.rotary import Rotary, WindowRotary
from ggmlc.frontends.models.blocks.wiring import Chain, IfPresent, Residual
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.encoder import Encoder
from ggmlc.frontends.models.tracer import Block
from ggmlc.ir.ops import Pooling
from ggmlc.support.errors import UnsupportedModelError, quoted

_EMBEDDING_NORM = LayerNorm("token_embd_norm")
_GATINGS: dict[str, Gating] = {  # by `hidden_activation`
    **dict.fromkeys(("gelu", "gelu_python"), exact_geglu),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "geglu"), geglu),
    **dict.fromkeys(("silu", "swish", "swiglu"), swiglu),
}


def bert(config: Config) -> Encoder:
    layers = [_normed_sums(Attention(rotary=None), FeedForward(GELU))] * config.layers
    embedding = Chain(first_token_type, learned_positions, _EMBEDDING_NORM)
    return Encoder(layers, after_embedding=embedding, final_norm=Chain())


def nomic_bert(config: Config) -> Encoder:
    layers = [_normed_sums(Attention(), FeedForward())] * config.layers
    return Encoder(layers, after_embedding=Chain(first_token_type, _EMBEDDING_NORM), final_norm=Chain())


def modern_bert(config: Config) -> Encoder:
    """Two layers of three have a sliding window. The first layer needs no norm, because the embedding has one."""
    if config.keys.size("decision.block_count", 0, least=0):
        raise UnsupportedModelError("The model has a decision head, which is not supported.")
    if (activation := config.keys.text("hidden_activation", "gelu")) not in _GATINGS:
        raise UnsupportedModelError(f"The activation {quoted(activation)} is not supported.")

    def layer(index: int, window: int | None) -> Block:
        attention = Attention(WindowRotary(base=10_000.0, scaled=False) if window else Rotary(), window)
        norm = LayerNorm("attn_norm")
        return Chain(
            Residual(norm if index else IfPresent("attn_norm.weight", norm), attention),
            Residual(LayerNorm("ffn_norm"), FeedForward(_GATINGS[activation])),
        )

    return Encoder(
        [layer(*each) for each in enumerate(sliding_windows(config, period=3, default=0, full_first=True))],
        after_embedding=_EMBEDDING_NORM,
        final_norm=LayerNorm("output_norm"),
        classifier_pooling=Pooling.MEAN,
        classifier_activation="gelu",
    )


def _normed_sums(attention: Block, feed_forward: Block) -> Block:
    """A norm replaces the residual stream after each block."""
    return Chain(
        Residual(attention), LayerNorm("attn_output_norm"), Residual(feed_forward), LayerNorm("layer_output_norm")
    )
