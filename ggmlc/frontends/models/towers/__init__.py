"""Vision towers, which turn a picture into tokens for a language model. Each is a function of its projector file."""

from collections.abc import Callable
from typing import NamedTuple

from ggmlc.frontends.models.towers import gemma4, qwen, square
from ggmlc.frontends.models.towers.tracer import Tower, TowerTracer


class Kind(NamedTuple):
    trace: Callable[[TowerTracer], Tower]
    architectures: tuple[str, ...]  # of the language models that it is made for


_LLAMAS = ("llama", "phi3", "qwen2")
# By `clip.projector_type`.
PROJECTORS = {
    "gemma3": Kind(square.gemma3, ("gemma3",)),
    "gemma4v": Kind(gemma4.layered, ("gemma4",)),
    "gemma4uv": Kind(gemma4.unified, ("gemma4",)),
    "qwen2.5vl_merger": Kind(qwen.qwen2_5, ("qwen2vl",)),
    "qwen3vl_merger": Kind(qwen.qwen3, ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")),
    "mlp": Kind(square.llava, _LLAMAS),
    "idefics3": Kind(square.idefics3, _LLAMAS),
}
