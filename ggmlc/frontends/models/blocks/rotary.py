"""Every rotary variant comes down to one frequency for each pair of elements, and one gain."""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.gguf.tensors import Tensors
from ggmlc.frontends.models.architectures import Axes
from ggmlc.frontends.models.config import Config, LayerConfig, size
from ggmlc.support.errors import UnsupportedModelError, quoted

Frequencies = NDArray[np.float64]

_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"


class Rotation(NamedTuple):
    frequencies: tuple[float, ...]
    gain: float


def original_context(config: Config) -> int:
    """The length that the model was trained on before its rotary embedding was stretched."""
    return size(config.keys, "rope.scaling.original_context_length", 0, least=0) or config.trained_context


def longrope_note(config: Config, tensors: Container[str], context: int) -> str | None:
    """Which set of factors the context chooses. It changes the model's answers at every position."""
    original = original_context(config)
    if _LONG not in tensors or original >= config.trained_context:
        return None
    if context > original:
        return (
            f"LongRoPE uses its long factors, because the context is over {original:,} tokens. "
            f"For the short factors, which suit short texts better, give --context {original} or less."
        )
    return (
        f"LongRoPE uses its short factors, because the context is within {original:,} tokens. "
        f"For the long factors, give a --context above {original}."
    )


def read_rotation(config: Config, layer: LayerConfig, tensors: Tensors, context: int) -> Rotation:
    keys, window = config.keys, config.architecture.window if layer.window else None
    span_key = "rope.dimension_count"
    if window and keys.get("rope.dimension_count_swa") is not None:
        span_key = "rope.dimension_count_swa"
    if (span := size(keys, span_key, layer.head_size, most=layer.head_size)) % 2:
        raise keys.invalid(span_key, "even")
    base = _base(keys, "rope.freq_base", 10_000.0)
    if window:
        base = _base(keys, "rope.freq_base_swa", window.own_base or base)
    frequencies = base ** (np.arange(0, span, 2) / -span)
    if not window:
        frequencies /= _divisors(config, tensors, span // 2, context)
    stretch, gain = _stretch(config, base, span)
    if window is None or window.scaled:
        frequencies *= stretch
    else:
        gain = 1.0
    if axes := config.architecture.rotary_axes:
        frequencies *= _moving_pairs(keys, axes, span // 2)
    return Rotation(tuple(frequencies.tolist()), gain)


def _base(keys: Metadata, key: str, default: float) -> float:
    if (base := keys.number(key, default)) <= 1:
        raise keys.invalid(key, "above 1")
    return base


def _divisors(config: Config, tensors: Tensors, pairs: int, context: int) -> Frequencies:
    """Llama 3's divisors, or LongRoPE's. Like llama.cpp, we choose between the latter's two sets by the context."""
    name = "rope_freqs.weight"
    if _LONG in tensors or _SHORT in tensors:
        tensors.skip([_LONG, _SHORT])
        name = _LONG if context > original_context(config) else _SHORT
    elif name not in tensors:
        return np.ones(pairs)
    divisors = tensors.constant(name, pairs).array().astype(np.float64)
    if not (divisors > 0).all():
        raise UnsupportedModelError(f"The tensor {quoted(name)} has a factor that is not positive.")
    return divisors


def _stretch(config: Config, base: float, span: int) -> tuple[Frequencies | float, float]:
    """What linear or YaRN scaling multiplies the frequencies by, and the gain."""
    keys = config.keys
    kind = keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise UnsupportedModelError(f"The rotary scaling {quoted(kind)} is not supported.")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0)) or 1.0
    if factor < 0:
        raise keys.invalid("rope.scaling.factor", "positive")
    gain, trained = keys.number("rope.scaling.attn_factor", 1.0), original_context(config)
    if kind != "yarn":
        return 1.0 if kind == "none" else 1 / factor, gain

    def tuned(key: str, default: float) -> float:
        value = keys.number(f"rope.scaling.{key}", default) if config.architecture.tuned_yarn else default
        if value < 0 or (default and not value):
            raise keys.invalid(f"rope.scaling.{key}", "positive")
        return value

    def pair_that_turns(times: float) -> float:
        return span * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(base))

    # Pairs that turn often in the trained length keep their frequency, slow ones are stretched, and a ramp joins them.
    first = max(0, math.floor(pair_that_turns(tuned("yarn_beta_fast", 32.0))))
    last = min(span - 1, math.ceil(pair_that_turns(tuned("yarn_beta_slow", 1.0))))
    ramp = ((np.arange(span // 2) - first) / max(0.001, last - first)).clip(0, 1)
    growth = 0.1 * math.log(max(factor, 1.0))
    return 1 - ramp + ramp / factor, gain * (1 + growth) / (1 + growth * tuned("yarn_log_multiplier", 0.0))


def _moving_pairs(keys: Metadata, axes: Axes, pairs: int) -> NDArray[np.bool_]:
    """Text has its position on the first three axes and zero on the fourth, whose pairs therefore stand still."""
    sections = keys.array("rope.dimension_sections")
    if len(sections) != 4 or sections.dtype.kind == "f" or sections.min() < 0 or not 0 < sections.max() <= 2 * pairs:
        raise keys.invalid("rope.dimension_sections", "four counts of rotary pairs")
    sections = sections.astype(np.int64)
    places = np.arange(pairs) % sections.sum()
    moving: NDArray[np.bool_] = places < (sections[:3].sum() if axes is Axes.SECTIONED else 3 * sections[places % 3])
    return moving
