"""DeepSeek V2 and V3, and the models that took their latent attention."""

from ggmlc.frontends.models.blocks.experts import Experts
from ggmlc.frontends.models.blocks.latent_attention import LatentAttention, LatentRotary
from ggmlc.frontends.models.blocks.routing import Router, Scoring
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import dense_then, pre_norm

_GLM_FLASH_LAYERS, _GLM_FLASH_TOKENS = (47, 48), 154_880


def deepseek2(config: Config) -> Decoder:
    return _decoder(config, LatentRotary())


def mistral4(config: Config) -> Decoder:
    return _decoder(config, LatentRotary(scores_only=False))


def _decoder(config: Config, rotary: LatentRotary) -> Decoder:
    """The first files of GLM-4.7-Flash do not say that it scores by sigmoid. llama.cpp knows it by its sizes."""
    is_flash = config.layers in _GLM_FLASH_LAYERS and config.keys.integer("vocab_size", 0) == _GLM_FLASH_TOKENS
    experts = Experts(Router.from_keys(config.keys, Scoring.SIGMOID if is_flash else Scoring.SOFTMAX))
    return Decoder([pre_norm(LatentAttention(rotary), block) for block in dense_then(experts, config)])
