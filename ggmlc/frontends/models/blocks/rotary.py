"""Rotary position embedding (RoPE). Every variant comes down to a frequency for each pair of elements, and a gain."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from functools import reduce

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ggmlc.frontends.gguf.dialects import TUNED_YARN
from ggmlc.frontends.gguf.metadata import MAX_SIZE, Metadata
from ggmlc.frontends.models.config import Config
from ggmlc.frontends.models.tracer import Tracer
from ggmlc.ir import ops
from ggmlc.ir.node import Op
from ggmlc.support.errors import UnsupportedModelError, quoted

Frequencies = NDArray[np.float64]

_LONG, _SHORT = "rope_factors_long.weight", "rope_factors_short.weight"
_DEFAULT_BASE = 10_000.0
_STILL = 3  # the fourth axis, on which every position is zero


class Axes(Enum):
    """How a vision model divides the frequencies among time, height, width and a fourth axis."""

    SECTIONED = auto()
    INTERLEAVED = auto()


class Rotary(Struct, frozen=True):
    interleaved: bool = False  # it pairs neighbouring elements, instead of element i with element i + half
    axes: Axes | None = None
    tuned_yarn: bool = False  # llama.cpp reads YaRN's betas and log multiplier only for some architectures
    alpha_scaled: bool = False  # likewise for the factor that raises the base

    def tables(self, tracer: Tracer, head_size: int) -> tuple[Op, Op]:
        """The cosines and the sines at the tokens' positions. Layers that rotate alike share them."""

        def read() -> tuple[Op, Op]:
            array, gain = self.rotation(tracer, head_size)
            if self.axes:
                axis_of = _axis_of_each_pair(tracer.config.keys, self.axes, len(array))
                if tracer.axes:
                    return tables_over_axes(tracer.axes, axis_of, array, gain)
                array = array * (axis_of < _STILL)  # text has its position on all the other axes
            frequencies = tuple(array.tolist())
            cos, sin = (ops.RotaryTable(tracer.positions, frequencies, gain, sine) for sine in (False, True))
            return tracer.once((frequencies, gain), lambda: (cos, sin))

        return tracer.once((self, head_size), read)

    def head_order(self, span: int, size: int) -> NDArray[np.intp] | None:
        """The order that puts each pair of a head's elements half a span apart, unless they are already."""
        return halves_order(span, size) if self.interleaved else None

    def rotation(self, tracer: Tracer, head_size: int) -> tuple[Frequencies, float]:
        keys = tracer.config.keys
        span, base = _span(keys, "rope.dimension_count", head_size), _base(keys, "rope.freq_base", _DEFAULT_BASE)
        if self.alpha_scaled and (alpha := keys.number("rope.scaling.alpha", 0.0)) > 1 and head_size > 2:
            base *= alpha ** (head_size / (head_size - 2))
        stretch, gain = self.stretch(tracer.config, base, span)
        return _frequencies(base, span) / _divisors(tracer, span // 2) * stretch, gain

    def stretch(self, config: Config, base: float, span: int) -> tuple[Frequencies | float, float]:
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

        def pair_that_turns(times: float) -> float:
            return span * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(base))

        # YaRN keeps the pairs that turn often within the trained length, stretches the slow ones, and ramps between.
        first = max(0, math.floor(pair_that_turns(self._tuned(keys, "yarn_beta_fast", 32.0))))
        last = min(span - 1, math.ceil(pair_that_turns(self._tuned(keys, "yarn_beta_slow", 1.0))))
        ramp = ((np.arange(span // 2) - first) / max(0.001, last - first)).clip(0, 1)
        return 1 - ramp + ramp / factor, gain * self.yarn_gain(keys, growth=0.1 * math.log(max(factor, 1.0)))

    def yarn_gain(self, keys: Metadata, growth: float) -> float:
        return (1 + growth) / (1 + growth * self._tuned(keys, "yarn_log_multiplier", 0.0))

    def _tuned(self, keys: Metadata, key: str, default: float) -> float:
        value = keys.number(f"rope.scaling.{key}", default) if keys.flag(TUNED_YARN, self.tuned_yarn) else default
        if value < 0 or (default and not value):
            raise keys.invalid(f"rope.scaling.{key}", "positive")
        return value


class WindowRotary(Rotary, frozen=True):
    """For sliding-window layers, which have keys of their own for the base and the span."""

    base: float | None = None  # if the file gives no `rope.freq_base_swa`; None takes that of the other layers
    scaled: bool = True  # linear or YaRN scaling applies to these layers too

    def rotation(self, tracer: Tracer, head_size: int) -> tuple[Frequencies, float]:
        keys = tracer.config.keys
        span_key = "rope.dimension_count_swa" if "rope.dimension_count_swa" in keys else "rope.dimension_count"
        span, shared_base = _span(keys, span_key, head_size), _base(keys, "rope.freq_base", _DEFAULT_BASE)
        base = _base(keys, "rope.freq_base_swa", self.base or shared_base)
        stretch, gain = self.stretch(tracer.config, base, span)
        return (_frequencies(base, span) * stretch, gain) if self.scaled else (_frequencies(base, span), 1.0)


def tables_over_axes(
    positions: Sequence[Op], axis_of: NDArray[np.int64], frequencies: Frequencies, gain: float
) -> tuple[Op, Op]:
    """Each pair turns with the position on one axis. On the others its cosine is 1 and its sine is 0."""
    own = [tuple((frequencies * (axis_of == axis)).tolist()) for axis in range(len(positions))]

    def tables(sine: bool) -> list[Op]:
        return [ops.RotaryTable(*each, 1.0, sine) for each in zip(positions, own, strict=True)]

    return ops.scaled(reduce(ops.Multiply, tables(False)), gain), ops.scaled(reduce(ops.Add, tables(True)), gain)


def halves_order(span: int, size: int) -> NDArray[np.intp]:
    """The order of a head's elements that puts each pair of neighbours in its first `span` half a span apart."""
    return np.asarray(np.r_[0:span:2, 1:span:2, span:size])


def original_context(config: Config) -> int:
    """The length that the model was trained on before its rotary embedding was stretched."""
    return config.keys.size("rope.scaling.original_context_length", 0, least=0) or config.trained_context


def _span(keys: Metadata, key: str, head_size: int) -> int:
    """How many elements of a head are rotated."""
    if (span := keys.size(key, head_size, most=head_size)) % 2:
        raise keys.invalid(key, "even")
    return span


def _base(keys: Metadata, key: str, default: float) -> float:
    if (base := keys.number(key, default)) <= 1:
        raise keys.invalid(key, "above 1")
    return base


def _frequencies(base: float, span: int) -> Frequencies:
    return np.asarray(base ** (np.arange(0, span, 2) / -span))


def _divisors(tracer: Tracer, pairs: int) -> Frequencies:
    """The divisors of Llama 3 or of LongRoPE, if the file has any."""
    tensors = tracer.tensors
    name = _longrope_factors(tracer) if _LONG in tensors or _SHORT in tensors else "rope_freqs.weight"
    if name == "rope_freqs.weight" and name not in tensors:
        return np.ones(pairs)
    divisors = tensors.constant(name, pairs).array().astype(np.float64)
    if not (divisors > 0).all():
        raise UnsupportedModelError(f"The tensor {quoted(name)} has a factor that is not positive.")
    return divisors


def _longrope_factors(tracer: Tracer) -> str:
    """As in llama.cpp, the context chooses between the two sets. That changes the answers at every position."""
    tracer.tensors.skip([_LONG, _SHORT])
    original = original_context(tracer.config)
    if tracer.context > original:
        tracer.notes.append(
            f"LongRoPE uses its long factors, because the context is over {original:,} tokens. "
            f"For the short factors, which suit short texts better, give --context {original} or less."
        )
        return _LONG
    if original < tracer.config.trained_context:
        tracer.notes.append(
            f"LongRoPE uses its short factors, because the context is within {original:,} tokens. "
            f"For the long factors, give a --context above {original}."
        )
    return _SHORT


def _axis_of_each_pair(keys: Metadata, axes: Axes, pairs: int) -> NDArray[np.int64]:
    if (order := keys.text("rope.section_order", "tyxz")) != "tyxz":
        raise UnsupportedModelError(f"The order {quoted(order)} of rotary sections is not supported.")
    sections = keys.array("rope.dimension_sections")
    if len(sections) != 4 or sections.dtype.kind == "f" or sections.min() < 0 or not 0 < sections.max() <= MAX_SIZE:
        raise keys.invalid("rope.dimension_sections", "four counts of rotary pairs")
    sections = sections.astype(np.int64)
    places = np.arange(pairs) % sections.sum()
    if axes is Axes.SECTIONED:
        return np.asarray(sections.cumsum().searchsorted(places, side="right"))
    return np.where(places < 3 * sections[places % 3], places % 3, _STILL)
