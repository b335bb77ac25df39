"""Each architecture is a function from a model's hyperparameters to the blocks that it is made of.

Biases, fused projections and output scales need no mention here. A block uses them wherever a file has them.
"""

from collections.abc import Callable

from ggmlc.frontends.models.architectures import gemma, gpt_oss, llama, qwen
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.decoder import Decoder

ARCHITECTURES: dict[str, Callable[[Config], Decoder]] = {
    "llama": llama.llama,
    "mistral3": llama.mistral3,
    "granite": llama.granite,
    "smollm3": llama.smollm3,
    "phi3": llama.phi3,
    "olmo2": llama.olmo2,
    "qwen2": qwen.qwen2,
    "qwen2moe": qwen.qwen2moe,
    "qwen2vl": qwen.qwen2vl,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3,
    "qwen3vl": qwen.qwen3vl,
    "qwen35": qwen.qwen35,
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gpt-oss": gpt_oss.gpt_oss,
}
