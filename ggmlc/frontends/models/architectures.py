"""Each architecture as a record of how it differs from llama.

Biases, fused projections, experts and output scales need no entry: the decoder uses them where a file has them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.ir import ops


class Axes(Enum):
    """How a vision model shares the rotary frequencies among time, height, width and a fourth axis."""

    SECTIONED = auto()
    INTERLEAVED = auto()


class QKNorm(Enum):
    PER_HEAD = auto()
    WHOLE = auto()


class Routing(Enum):
    """Whether the softmax that weights the experts runs over the chosen ones or over all."""

    CHOSEN = auto()
    ALL = auto()


@dataclass(frozen=True)
class Norms:
    """The tensor names of a layer's norms."""

    before_attention: str | None = "attn_norm"
    after_attention: str | None = None
    before_feed_forward: str | None = "ffn_norm"
    after_feed_forward: str | None = None


@dataclass(frozen=True)
class Window:
    """Sliding-window layers, and what their rotary embedding shares with that of the other layers."""

    period: int | None  # the last of each so many layers sees everything; None where files must list the layers
    size: int | None = None  # where the file gives none; None requires the key, and 0 means no window
    own_base: float | None = None  # the base where the file gives no `rope.freq_base_swa`; None shares the other's
    scaled: bool = True


@dataclass(frozen=True)
class Sizes:
    width: int
    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class Scales:
    embedding: float = 1.0
    residual: float = 1.0
    attention: float | None = None  # by default one over the root of the head size
    logits: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    query_temperature: float = 0.0


@dataclass(frozen=True)
class Architecture:
    interleaved_rotary: bool = False  # pairs neighbours, not element i with element i + half
    rotary_axes: Axes | None = None
    rotates: Callable[[Metadata, int], bool] = lambda keys, layer: True
    tuned_yarn: bool = False  # llama.cpp reads YaRN's betas and log multiplier for this architecture
    norms: Norms = Norms()
    qk_norm: QKNorm | None = None
    value_norm: bool = False
    window: Window | None = None
    sinks: bool = False
    gated_attention: bool = False  # each query head is followed by a gate for its output
    activation: type[ops.Silu | ops.Gelu] = ops.Silu
    clamped_gate: bool = False  # gpt-oss's variant of SwiGLU
    routing: Routing = Routing.CHOSEN
    shared_expert: bool = False
    experts_beside_dense: bool = False
    shares_layers: bool = False  # late layers reuse earlier caches, keys may be values, each layer has an embedding
    recurrent: bool = False
    scales: Callable[[Metadata, Sizes], Scales] = lambda keys, sizes: Scales()
    stream_divisor: int = 1  # a power of two that brings a residual stream known to be huge within float16

    def __post_init__(self) -> None:
        if self.interleaved_rotary and self.qk_norm:
            raise NotImplementedError("the decoder reorders interleaved queries and keys, but not their norms' gains")


def _granite_scales(keys: Metadata, sizes: Sizes) -> Scales:
    if not (divisor := keys.number("logit_scale")):
        raise keys.invalid("logit_scale", "other than zero")
    return Scales(
        embedding=keys.number("embedding_scale", 0.0) or 1.0,
        residual=keys.number("residual_scale", 0.0) or 1.0,
        attention=keys.number("attention.scale", 0.0) or None,
        logits=1 / divisor,
    )


def _gemma_scales(keys: Metadata, sizes: Sizes, *, layers_of_27b: int = 0, logit_cap: float = 0.0) -> Scales:
    # Files do not say that the 27B models scale queries by width / heads; llama.cpp knows them by their depth.
    size = sizes.width // sizes.heads if sizes.layers == layers_of_27b else sizes.head_size
    cap = keys.number("final_logit_softcapping", logit_cap) or None
    return Scales(embedding=math.sqrt(sizes.width), attention=max(size, 1) ** -0.5, logit_cap=cap)


def _gemma2_scales(keys: Metadata, sizes: Sizes) -> Scales:
    scales = _gemma_scales(keys, sizes, layers_of_27b=46, logit_cap=30.0)
    return replace(scales, attention_cap=keys.number("attn_logit_softcapping", 50.0) or None)


_LLAMA = Architecture(interleaved_rotary=True)
_QWEN3 = Architecture(qk_norm=QKNorm.PER_HEAD)
_SANDWICH = Norms(after_attention="post_attention_norm", after_feed_forward="post_ffw_norm")
_RENAMED = Norms(before_feed_forward="post_attention_norm")
_GEMMA3 = Architecture(
    norms=_SANDWICH,
    qk_norm=QKNorm.PER_HEAD,
    window=Window(period=6, size=0, own_base=10_000.0, scaled=False),
    activation=ops.Gelu,
    scales=lambda keys, sizes: _gemma_scales(keys, sizes, layers_of_27b=62),
    stream_divisor=32,
)

ARCHITECTURES: dict[str, Architecture] = {
    "llama": _LLAMA,
    "mistral3": replace(
        _LLAMA,
        tuned_yarn=True,
        scales=lambda keys, sizes: Scales(query_temperature=keys.number("attention.temperature_scale", 0.0)),
    ),
    "granite": replace(
        _LLAMA, rotates=lambda keys, layer: keys.flag("rope.scaling.finetuned", True), scales=_granite_scales
    ),
    "smollm3": replace(_LLAMA, rotates=lambda keys, layer: layer % 4 != 3),
    "phi3": Architecture(),
    "olmo2": Architecture(
        norms=replace(_SANDWICH, before_attention=None, before_feed_forward=None),
        qk_norm=QKNorm.WHOLE,
        window=Window(period=4, size=0, scaled=False),
    ),
    "qwen2": Architecture(),
    "qwen2moe": Architecture(routing=Routing.ALL, shared_expert=True),
    "qwen2vl": Architecture(rotary_axes=Axes.SECTIONED),
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3,
    "qwen3vl": replace(_QWEN3, rotary_axes=Axes.INTERLEAVED),
    "qwen35": replace(_QWEN3, rotary_axes=Axes.INTERLEAVED, norms=_RENAMED, gated_attention=True, recurrent=True),
    "gemma": Architecture(activation=ops.Gelu, scales=lambda keys, sizes: Scales(embedding=math.sqrt(sizes.width))),
    "gemma2": Architecture(
        norms=_SANDWICH, window=Window(period=2, size=4096), activation=ops.Gelu, scales=_gemma2_scales
    ),
    "gemma3": _GEMMA3,
    "gemma4": replace(
        _GEMMA3,
        value_norm=True,
        window=Window(period=None, own_base=10_000.0, scaled=False),
        experts_beside_dense=True,
        shares_layers=True,
        scales=lambda keys, sizes: replace(_gemma_scales(keys, sizes, logit_cap=30.0), attention=1.0),
        stream_divisor=1,
    ),
    "gpt-oss": Architecture(norms=_RENAMED, window=Window(period=2), sinks=True, clamped_gate=True),
}
